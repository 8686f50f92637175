/* Calls each layer in its turn. */
#include "engine/pass.h"

#include "am/calls.h"
#include "am/dispatch.h"
#include "engine/streams.h"
#include "reliable/backlog.h"
#include "reliable/controls.h"
#include "reliable/credit.h"
#include "reliable/events.h"
#include "reliable/inbox.h"
#include "reliable/outbox.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "reliable/watchdog.h"
#include "sync/flush.h"
#include "transfer/completion.h"
#include "transfer/fence.h"
#include "transfer/reader.h"
#include "transfer/withdrawal.h"

enum { STREAMS_PER_PASS = 64, PASSES_PER_DELAY = 256 };

static void announce_peers(struct lane *lane)
{
    lane_leave_for_callback(lane);
    while (peers_announce_one(lane->context->peers, &lane->context->watchers))
        continue;
    lane_return_from_callback(lane);
}

__attribute__((noinline)) static void do_deferred(struct lane *lane)
{
    unsigned work = lane_take_deferred(lane);
    if (work & DEFERRED_OFFER_ROOM)
        backlog_offer_room(lane);
    if (work & DEFERRED_OFFER_MEMORY)
        dispatch_offer_memory(lane);
    if (work & DEFERRED_RECLAIM_CREDIT)
        credit_reclaim(lane);
    if (work & DEFERRED_REVIEW_PEERS) {
        routes_resolve_new_addresses(lane);
        streams_tear_down_lost(lane);
        announce_peers(lane);
    }
    lane_count_progress(lane);
}

static void pump(struct stream *stream)
{
    reader_pump(stream);
    outbox_pump(stream);
    if (unlikely(peer_is_guest(stream->peer)))
        fence_pump(stream);
}

__attribute__((noinline)) static void transmit(struct lane *lane)
{
    streams_transmit(lane, pump);
}

/* The reads that handlers ask for start here, so that one which is done at once completes in this
 * pass, and its ack can travel with what its callback sends. */
__attribute__((noinline, flatten)) static void receive(struct stream *stream,
                                                       struct link_packet *lone)
{
    stream_hold(stream);
    dispatch_run(stream, lone);
    inbox_return_buffers(stream);
    if (likely(peer_lives(stream->peer))) {
        reader_pump(stream);
        flush_report(stream);
        credit_review(stream);
    }
    stream_drop(stream);
}

/* A packet that comes alone is in a conversation, where every instruction before its handler adds
 * to the latency. */
static void poll_links(struct lane *lane)
{
    struct lone_packet lone = inbox_poll(lane);
    if (!lone.stream)
        return;
    if (likely(!lane_has(lane, QUEUE_RECEIVE) && dispatch_is_idle(lone.stream) &&
               !lane_deferred_by_others(lane)))
        receive(lone.stream, lone.packet);
    else
        inbox_queue(lone.stream, lone.packet);
}

static void keep_time(struct lane *lane)
{
    uint64_t now = 0;
    bool is_tick = false;
    if (likely(!lane_reads_clock(lane, &now, &is_tick)))
        return;
    calls_expire(lane, now);
    withdrawal_keep_time(lane, now, is_tick);
    if (!is_tick)
        return;
    watchdog_tick(lane);

    if (!streams_still_need_pushing(lane) && !lane_has(lane, QUEUE_DELAYED))
        lane_dismiss_pusher(lane);
    /* For those that wait for a lease to run out. */
    backlog_offer_room(lane);
    dispatch_offer_memory(lane);
}

bool pass_run(struct lane *lane)
{
    uint64_t before = lane_progress_mark(lane);
    lane_begin_pass(lane);
    /* Batched parcels go first, or they would wait for this pass's handlers. */
    if (lane_has(lane, QUEUE_TRANSMIT))
        transmit(lane);
    if (unlikely(lane_has(lane, QUEUE_BORROWED)))
        dispatch_return_packets(lane);
    poll_links(lane);
    if (unlikely(lane_has_retries(lane))) {
        streams_retry(lane);
        inbox_route_again(lane);
    }
    /* Before the handlers, so that a guest is announced before its first parcel. */
    if (unlikely(lane_deferred_by_others(lane)))
        do_deferred(lane);
    for (int i = 0; i < STREAMS_PER_PASS && lane_has(lane, QUEUE_RECEIVE); i++)
        receive(streams_next_to_receive(lane), NULL);
    keep_time(lane);
    if (lane_has(lane, QUEUE_COMPLETIONS))
        completions_run(lane);
    if (unlikely(lane_deferred_here(lane)))
        do_deferred(lane);
    if (unlikely(lane_has(lane, QUEUE_EVENTS)))
        events_announce(lane);
    /* After a pass that ran callbacks, the caller may be about to answer. */
    if (unlikely(lane_has(lane, QUEUE_DELAYED)) &&
        (lane_progress_mark(lane) == before || lane_pass(lane) % PASSES_PER_DELAY == 0))
        controls_end_delays(lane);
    if (lane_has(lane, QUEUE_TRANSMIT))
        transmit(lane);
    return lane_progress_mark(lane) != before;
}

void pass_push(struct lane *lane)
{
    streams_retry_transmits(lane);
    transmit(lane);
    controls_end_delays(lane);
    transmit(lane);
}

void pass_push_alone(struct lane *lane)
{
    if (streams_still_need_pushing(lane))
        inbox_poll_and_queue(lane);
    pass_push(lane);
    if (!streams_still_need_pushing(lane))
        lane_dismiss_pusher(lane);
}

void pass_run_last(struct lane *lane)
{
    lane_lock(lane);
    lane_disarm(lane);
    inbox_forget_unrouted(lane);
    dispatch_return_packets(lane);
    streams_tear_down_lost(lane);
    lane_close_links(lane);
    while (lane_has(lane, QUEUE_COMPLETIONS) || lane_has(lane, QUEUE_EVENTS)) {
        completions_run(lane);
        events_announce(lane);
    }
    announce_peers(lane);
    lane_unlock(lane);
}
