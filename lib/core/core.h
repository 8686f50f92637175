/* The core, as a port sees it. It has no threads, sleeping or providers of its own, and never
 * blocks, so the simulator runs it just as a port does. These take the lanes' locks themselves,
 * unless they say otherwise. docs/architecture.md follows a parcel through it. */
#pragma once

#include "base/causes.h"
#include "core/receive.h"

/* ---- core.c ---- */

struct core_setup {
    parcel_peer rank;
    size_t ranks;
    uint64_t incarnation;
    bool shares_pool; /* with a local link's peers */
};

/* After this, options, handlers and watchers may be set. False if memory is short, and
 * core_destroy must follow either way. */
bool core_init(struct context *context, struct host *host);
/* Builds the lanes. They then need links, and every rank an introduction (peers.h). */
int core_open(struct context *context, const struct core_setup *setup, parcel_error *error);
/* Each takes a link for every lane, and owns them even if it fails. A fabric may also be added
 * later, while no guest is shaking hands. */
int core_add_fabric(struct context *context, struct link **links, const char *protocol,
                    parcel_error *error);
int core_add_local(struct context *context, struct link **links, uint64_t host_id,
                   parcel_error *error);
/* Fails whatever is left, and runs the last completions. */
void core_shut(struct context *context);
/* Shuts it, if that has not been done, and frees everything. */
void core_destroy(struct context *context);
/* Appends this port's address record. False if memory is short. */
bool core_write_address(const struct context *context, struct bytes *record);
void core_read_counters(struct context *context, struct counters *total);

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

/* ---- send.c, call.c, handle.c and withdraw.c ---- */

/* EAGAIN is too frequent to get a sentence. */
int send_body(struct context *context, parcel_peer to, parcel_action action, const void *body,
              size_t size);
int send_message(struct context *context, const parcel_message *message, parcel_error *error);

struct call_terms {
    int deadline_ms;
    parcel_reply_handler *handler;
    void *arg;
};

int call_start(struct context *context, const parcel_message *request,
               const struct call_terms *terms, parcel_call_id *id, parcel_error *error);
int call_cancel(struct context *context, parcel_call_id id);
/* As parcel_reply_error. The caller gets `code` if it is one of the library's layers. */
int handle_reply_error(parcel *request, int32_t code, const char *text);

/* Withdraws the sends to `peer`, or to PARCEL_ALL_PEERS, whose completion has `arg`. Returns how
 * many there were. */
int withdraw_sends(struct context *context, parcel_peer peer, const void *arg, int grace_ms);

/* ---- flush.c ---- */

#define FLUSH_ALL_GUESTS (PARCEL_NO_PEER - 1)
#define FLUSH_ALL_RANKS (PARCEL_NO_PEER - 2)

/* One caller's flush. */
struct flush {
    parcel_peer peer;
    bool awaits_fetches; /* as well as handlers */
    struct flush_goal *goals;
    size_t goal_count;
    parcel_error failure; /* the first; its code is 0 while there is none */
};

/* flush_end must follow. */
void flush_begin(struct flush *flush, struct context *context, parcel_peer peer,
                 bool awaits_fetches);
bool flush_is_over(struct flush *flush);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int flush_end(struct flush *flush, parcel_error *error);
/* Of one guest or all: one with which this port still has calls, transfers, kept parcels or
 * undelivered packets; or PARCEL_NO_PEER. */
parcel_peer flush_first_busy_guest(struct context *context, parcel_peer guest);

/* ---- barrier.c ---- */

/* A close is a drain of its own kind, so that it is never taken for one that timed out. */
enum collective_kind { COLLECTIVE_BARRIER, COLLECTIVE_DRAIN, COLLECTIVE_CLOSE, COLLECTIVE_KINDS };

/* Enters one, or goes back into one that timed out. Fails with ESTATE if a caller is in it. */
int collective_begin(struct context *context, enum collective_kind kind, parcel_error *error);
/* Moves it along, and a close moves those that timed out too. Nothing else does, so a wave waits at
 * a rank whose caller has left. */
bool collective_is_over(struct context *context, enum collective_kind kind);
/* Returns the result; if it is not over, a time-out that says what was missing. */
int collective_end(struct context *context, enum collective_kind kind, parcel_error *error);

/* After the last drain, a closing port must stay until its result has reached its children. */
enum goodbye {
    GOODBYE_NEEDED,    /* a child has not confirmed, or our own goodbye has not been posted */
    GOODBYE_COURTEOUS, /* only the parent's acknowledgement is missing, and it may have gone */
    GOODBYE_OVER,
};

enum goodbye collective_say_goodbye(struct context *context);
/* It needs the lock of lane 0. Returns whether a drain is under way, as far as this rank knows. */
bool collectives_diagnose(struct context *context, struct causes *causes);
