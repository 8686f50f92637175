/* The core, as a port sees it. It has no threads, sleeping or providers of its own, and never
 * blocks, so the simulator runs it just as a port does. These take the lanes' locks themselves,
 * unless they say otherwise. docs/architecture.md follows a parcel through it. */
#pragma once

#include "core/receive.h"

/* ---- actions.c ---- */

/* A NULL handler removes the action. */
int actions_set(struct context *context, parcel_action id, parcel_handler *handler, void *arg,
                bool on_body);
/* The messages of collectives wait for this, which follows once they have their handlers. */
void actions_take_collectives(struct context *context);
void actions_destroy(struct actions *actions);

/* ---- pass.c, which needs the lane's lock ---- */

/* The parts of pass_run, which return whether anything got done. */
bool pass_run_with_work(struct lane *lane);
bool pass_finish(struct lane *lane, uint64_t progress_before);

static inline bool pass_has_work(const struct lane *lane)
{
    return lane->work | lane_deferred(lane) || unlikely(lane->passes_until_clock <= 0);
}

/* Polls the links, runs callbacks, and sends what is due. It leaves the lock while user code runs.
 * Returns whether anything got done. */
static IN_LINE bool pass_run(struct lane *lane)
{
    struct link_event event;
    atomic_store_explicit(&lane->pass, lane_pass(lane) + 1, memory_order_relaxed);
    lane->passes_until_clock--;
    if (unlikely(lane->work & (WORK_TRANSMIT | WORK_RETURN_PACKETS)))
        return pass_run_with_work(lane);
    if (!lane->first_link->methods->poll(lane->first_link, &event, 1))
        return unlikely(pass_has_work(lane)) && pass_finish(lane, lane_progress(lane));
    lane->first_link_busy_at = lane_pass(lane);
    receive_events(lane, lane->first_link, &event, true);
    if (pass_has_work(lane))
        pass_finish(lane, lane_progress(lane) - 1);
    return true;
}

/* The sending part alone, which runs no callback. */
void pass_push(struct lane *lane);
/* The same for the pusher. It takes in credit and connections too, and serves reads. */
void pass_push_alone(struct lane *lane);

/* ---- send.c, call.c and withdraw.c ---- */

/* EAGAIN is too frequent to get a sentence. */
int send_message(struct context *context, const parcel_message *message, parcel_error *error);

struct call_terms {
    int deadline_ms;
    parcel_reply_handler *handler;
    void *arg;
    bool is_admitted; /* it carries on a layer's operation that has room in the backlog */
};

int call_start(struct context *context, const parcel_message *request,
               const struct call_terms *terms, parcel_call_id *id, parcel_error *error);
int call_cancel(struct context *context, parcel_call_id id);
/* It needs the lock, and may leave it. */
int call_reply(parcel *request, const parcel_message *reply, enum wire_reply_action action,
               parcel_error *error);

/* Withdraws the sends to `peer`, or to PARCEL_ALL_PEERS, whose completion has `arg`. Returns how
 * many there were. */
int withdraw_sends(struct context *context, parcel_peer peer, const void *arg, int grace_ms);
