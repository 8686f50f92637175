/* A pass: one turn of everything that a lane has to do. An idle one tests a word, and polls a link.
 */
#include "core/core.h"

enum {
    MOST_PASSES_PER_CLOCK_READING = 64,
    PASSES_PER_DELAY = 256,
    PASSES_TO_FALL_QUIET = 2048,
    PASSES_PER_UNUSED_POLL = 4096,
};

/* A poll of the network can be a system call, which takes as long as several local round trips. So
 * while the local link is busy and the network is not, the network gets this long between polls. */
#define FABRIC_PAUSE (2 * MICROSECOND)
/* The clock is read at least this often, as far as the passes allow. */
#define CLOCK_PERIOD (100 * MICROSECOND)
/* While only stalled peers keep the pusher busy, it looks ever less often. */
#define SHORTEST_PUSH_DELAY (LANE_PUSH_DELAY / 2)

static inline bool take_work(struct lane *lane, unsigned work)
{
    bool has_it = lane->work & work;
    if (has_it)
        lane->work &= ~work;
    return has_it;
}

/* ---- Polling ---- */

static bool poll_link(struct lane *lane, struct link *link, bool may_handle)
{
    struct link_event event;
    bool has_event = link->methods->poll(link, &event, 1);
    if (has_event)
        receive_events(lane, link, &event, may_handle);
    return has_event;
}

/* Even a network that no peer uses must turn strangers away now and then, or it would keep us
 * awake. */
static void poll_networks_beside_first_link(struct lane *lane, bool may_handle)
{
    bool pauses = lane->first_link_busy_at > 0 &&
                  lane_pass(lane) < lane->first_link_busy_at + PASSES_TO_FALL_QUIET;
    bool has_polled = false;
    bool has_event = false;
    for (enum transport transport = 0; transport < NETWORK_TRANSPORTS; transport++) {
        unsigned work = (unsigned)WORK_POLL_FABRIC << transport;
        struct link *link = lane->endpoints[transport].link;
        bool is_wanted = lane->work & work && link && link != lane->first_link;
        if (!is_wanted || !peers_need(lane->context->peers, transport))
            lane->work &= ~work;
        if (!is_wanted || (pauses && lane_now(lane) < lane->fabric_due_at))
            continue;
        has_polled = true;
        has_event |= poll_link(lane, link, may_handle);
    }
    if (has_polled)
        lane->fabric_due_at = pauses && !has_event ? lane_now(lane) + FABRIC_PAUSE : 0;
}

static inline void poll_other_links(struct lane *lane, bool may_handle)
{
    struct link *self = lane->endpoints[TRANSPORT_SELF].link;
    if (lane->work & WORK_POLL_SELF) {
        poll_link(lane, self, may_handle);
        if (self->methods->arm(self))
            lane->work &= ~(unsigned)WORK_POLL_SELF;
    }
    if (lane->work & WORK_POLL_NETWORKS)
        poll_networks_beside_first_link(lane, may_handle);
}

void pass_poll(struct lane *lane)
{
    uint64_t before = lane_progress(lane);
    poll_link(lane, lane->first_link, false);
    poll_other_links(lane, false);
    if (lane_progress(lane) != before)
        lane->work |= WORK_LOOK_AGAIN; /* a sleeper may have been waiting for what has come */
}

/* ---- The rest of the work ---- */

OUT_OF_LINE static void transmit(struct lane *lane)
{
    struct list due;
    list_move(&due, &lane->to_transmit);
    lane->work &= ~(unsigned)WORK_TRANSMIT;
    while (!list_empty(&due)) {
        struct stream *stream = stream_at(list_pop(&due), in_transmit);
        if (unlikely(!peer_lives(stream->peer)))
            continue;
        if (stream->reader.has_work)
            reader_pump(stream);
        outbox_pump(stream);
    }
}

OUT_OF_LINE static void register_memory(struct lane *lane)
{
    const struct key_service *service = lane->context->key_service;
    lane->work &= ~(unsigned)WORK_REGISTER;
    for (enum transport transport = 0; transport < NETWORK_TRANSPORTS; transport++)
        endpoint_add_wanted_arenas(&lane->endpoints[transport]);
    while (!list_empty(&lane->to_register))
        reader_register(stream_at(list_pop(&lane->to_register), in_register));
    if (service)
        service->serve(lane);
}

static inline void push_networks(struct lane *lane)
{
    if (!take_work(lane, WORK_PUSH_NETWORKS))
        return;
    for (enum transport transport = 0; transport < NETWORK_TRANSPORTS; transport++) {
        struct link *link = lane->endpoints[transport].link;
        if (link && link->owes)
            link->methods->push(link);
    }
}

static void announce_peers(struct lane *lane)
{
    lane_leave_for_callback(lane);
    while (peers_announce_one(lane->context->peers, &lane->context->watchers))
        continue;
    lane_return_from_callback(lane);
}

OUT_OF_LINE static void do_deferred(struct lane *lane)
{
    lane->work |= lane_deferred(lane) ? atomic_exchange(&lane->deferred, 0) : 0;
    take_work(lane, WORK_LOOK_AGAIN);
    if (take_work(lane, WORK_OFFER_ROOM))
        backlog_offer_room(lane);
    if (take_work(lane, WORK_OFFER_MEMORY))
        receive_resume(lane);
    if (take_work(lane, WORK_RECLAIM_CREDIT))
        credit_reclaim(lane);
    if (take_work(lane, WORK_REVIEW_PEERS)) {
        lane->work |= WORK_POLL_NETWORKS;
        routes_review(lane);
        announce_peers(lane);
    }
    lane_count_progress(lane);
}

static void retry(struct lane *lane)
{
    lane->work &= ~(unsigned)WORK_RETRY;
    while (!list_empty(&lane->to_retry)) {
        struct stream *stream = stream_at(list_pop(&lane->to_retry), in_retry);
        stream_schedule_receive(stream);
        stream_schedule_transmit(stream);
    }
    inbox_route_again(lane);
}

/* Those that are scheduled meanwhile wait for the next pass, so that this one ends. */
static void receive(struct lane *lane)
{
    for (size_t left = list_length(&lane->to_receive); left > 0 && !list_empty(&lane->to_receive);
         left--) {
        struct stream *stream = stream_at(list_pop(&lane->to_receive), in_receive);
        if (list_empty(&lane->to_receive))
            lane->work &= ~(unsigned)WORK_RECEIVE;
        receive_run(stream);
    }
    if (list_empty(&lane->to_receive))
        lane->work &= ~(unsigned)WORK_RECEIVE;
}

static bool serves_trial(const struct lane *lane)
{
    return lane == lane->context->lanes && lane->context->trial_ends_at > lane_now(lane);
}

/* How soon the pusher is needed, or NEVER. Forgets the streams that need no more pushing. A
 * window's first user needs its key from us. */
static uint64_t delay_for_pusher(struct lane *lane)
{
    uint64_t delay =
        lane->context->unattended_windows > 0 || serves_trial(lane) ? LANE_PUSH_DELAY : NEVER;
    list_each (struct stream, stream, &lane->to_push, in_push)
        if (!list_empty(&stream->outbox.queue) || controls_are_unsent(stream) ||
            stream->posted > 0 || stream->reader.one_sided > 0)
            delay = LANE_PUSH_DELAY;
        else if (!list_empty(&stream->lender.sends))
            delay = min_u64(delay, stream_delay_for_reads(stream));
        else
            list_remove(&stream->in_push);
    return delay;
}

/* The link's own puts raise no event, and a thread may be waiting for their bytes. */
static void tell_of_silent_puts(struct lane *lane)
{
    if (lane->context->unattended_windows > 0)
        host_tell_waiters(lane->host);
}

/* Setting a timer can take several microseconds, so it is left until the last safe reading. */
static void put_off_pusher(struct lane *lane, uint64_t now, uint64_t since_last_reading)
{
    if (lane->push_delay == 0 || now + since_last_reading + CLOCK_PERIOD < lane->push_at)
        return;
    uint64_t delay = delay_for_pusher(lane);
    if (!list_empty(&lane->delayed) || lane->has_asked_for_push)
        delay = LANE_PUSH_DELAY;
    lane->has_asked_for_push = false;
    tell_of_silent_puts(lane);
    lane_set_push_timer(lane, delay == NEVER ? 0 : delay);
}

static void keep_time(struct lane *lane)
{
    uint64_t now = lane_now(lane);
    uint64_t elapsed = now - lane->clock_read_at;
    lane->clock_read_at = now;
    lane->passes_until_clock = lane->passes_per_clock =
        elapsed > CLOCK_PERIOD
            ? 1
            : (int)min_u64(2 * (size_t)lane->passes_per_clock + 1, MOST_PASSES_PER_CLOCK_READING);
    put_off_pusher(lane, now, elapsed);
    calls_expire(lane, now);
    if (lane->timers.count == 0 && list_empty(&lane->withdrawals))
        lane->work &= ~(unsigned)WORK_READ_CLOCK;
    if (now < lane->next_tick)
        return;
    lane->next_tick = now + LANE_TICK;
    withdraw_tick(lane, now);
    watchdog_tick(lane);
    if (lane->endpoints[TRANSPORT_FABRIC].mr_cache.count > 0)
        mr_cache_review(&lane->endpoints[TRANSPORT_FABRIC]);
    /* For those that wait for a lease to run out. */
    backlog_offer_room(lane);
    receive_resume(lane);
}

/* What a pass in a conversation seldom has to do, before its completions run. */
OUT_OF_LINE static void do_rare_work(struct lane *lane)
{
    if (lane_pass(lane) >= lane->unused_poll_at) {
        lane->unused_poll_at = lane_pass(lane) + PASSES_PER_UNUSED_POLL;
        lane->work |= WORK_POLL_NETWORKS;
    }
    poll_other_links(lane, true);
    if (lane->work & (WORK_RETRY | WORK_ROUTE))
        retry(lane);
    if (lane_deferred(lane))
        do_deferred(lane);
    receive(lane);
    if (lane->work & WORK_READ_CLOCK || lane->passes_until_clock <= 0)
        keep_time(lane);
}

/* The same, after they have run. */
OUT_OF_LINE static void do_late_work(struct lane *lane, uint64_t progress_before)
{
    if (unlikely(lane->work & WORK_DEFERRED))
        do_deferred(lane);
    if (unlikely(lane->work & WORK_ANNOUNCE))
        streams_announce(lane);
    /* After a pass that ran callbacks, the caller may be about to answer. */
    if (lane->work & WORK_END_DELAYS &&
        (lane_progress(lane) == progress_before || lane_pass(lane) % PASSES_PER_DELAY == 0))
        controls_end_delays(lane);
    if (unlikely(lane->work & WORK_REGISTER))
        register_memory(lane);
}

/* ---- A pass that is not idle ---- */

OUT_OF_LINE bool pass_finish(struct lane *lane, uint64_t progress_before)
{
    const unsigned rare = WORK_POLL_SELF | WORK_POLL_NETWORKS | WORK_RETRY | WORK_ROUTE |
                          WORK_RECEIVE | WORK_READ_CLOCK;
    if (lane->work & rare || lane_deferred(lane) || lane->passes_until_clock <= 0)
        do_rare_work(lane);
    if (lane->work & WORK_COMPLETE)
        ops_complete(lane);
    if (unlikely(lane->work & (WORK_DEFERRED | WORK_ANNOUNCE | WORK_END_DELAYS | WORK_REGISTER)))
        do_late_work(lane, progress_before);
    if (lane->work & WORK_TRANSMIT)
        transmit(lane);
    push_networks(lane);
    return lane_progress(lane) != progress_before;
}

/* Batched parcels go first, or they would wait for this pass's handlers. */
OUT_OF_LINE bool pass_run_with_work(struct lane *lane)
{
    uint64_t before = lane_progress(lane);
    if (lane->work & WORK_TRANSMIT)
        transmit(lane);
    if (lane->work & WORK_RETURN_PACKETS)
        parcels_return_packets(lane);
    if (poll_link(lane, lane->first_link, true))
        lane->first_link_busy_at = lane_pass(lane);
    return pass_finish(lane, before);
}

void pass_push(struct lane *lane)
{
    list_each (struct stream, stream, &lane->to_retry, in_retry)
        stream_schedule_transmit(stream);
    transmit(lane);
    controls_end_delays(lane);
    if (unlikely(lane->work & WORK_REGISTER))
        register_memory(lane);
    transmit(lane);
    push_networks(lane);
}

void pass_push_alone(struct lane *lane)
{
    uint64_t before = lane_progress(lane);
    uint64_t delay = lane->push_delay;
    if (lane->context->unattended_windows > 0 && lane_deferred(lane) & WORK_REVIEW_PEERS)
        routes_review(lane); /* or a lost peer could go on writing */
    if (serves_trial(lane))
        lane->work |= WORK_POLL_FABRIC;
    pass_push(lane);
    if (delay_for_pusher(lane) != NEVER) {
        pass_poll(lane);
        pass_push(lane);
    }
    tell_of_silent_puts(lane);
    lane->push_delay = 0;
    if (delay_for_pusher(lane) != NEVER)
        lane_set_push_timer(lane, lane_progress(lane) != before || delay == 0
                                      ? SHORTEST_PUSH_DELAY
                                      : min_u64(2 * delay, LANE_LONGEST_PUSH_DELAY));
}

void pass_run_last(struct lane *lane)
{
    lane_lock(lane);
    lane->armed = false;
    inbox_route_again(lane); /* which drops them */
    parcels_return_packets(lane);
    routes_review(lane);
    if (lane->context->key_service)
        lane->context->key_service->serve(lane);
    for (enum transport transport = 0; transport < TRANSPORTS; transport++)
        endpoint_close(&lane->endpoints[transport]);
    while (lane->work & (WORK_COMPLETE | WORK_ANNOUNCE)) {
        ops_complete(lane);
        streams_announce(lane);
    }
    announce_peers(lane);
    lane_unlock(lane);
}
