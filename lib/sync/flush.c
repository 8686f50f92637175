/* Both ends of a flush. */
#include "sync/flush.h"

#include "am/am.h"
#include "base/error.h"
#include "reliable/controls.h"
#include "reliable/outbox.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "transfer/sender.h"

#include <inttypes.h>
#include <stdlib.h>

struct sync_stream {
    uint64_t asked, confirmed; /* of the parcels that we sent */
    uint64_t wanted, reported; /* of the parcels that we receive */
};

/* Held: a peer whose end no flush has reported, though it left parcels unhandled, or unfetched. */
struct sync_lane {
    struct peer *unflushed, *unfetched;
};

static void set_held(struct peer **held, struct peer *peer)
{
    if (peer)
        peer_hold(peer);
    if (*held)
        peer_drop(*held);
    *held = peer;
}

bool flush_open_lane(struct lane *lane)
{
    lane->sync = calloc(1, sizeof *lane->sync);
    return lane->sync != NULL;
}

void flush_close_lane(struct lane *lane)
{
    free(lane->sync);
}

bool flush_open_stream(struct stream *stream)
{
    stream->sync = calloc(1, sizeof *stream->sync);
    return stream->sync != NULL;
}

void flush_close_stream(struct stream *stream)
{
    free(stream->sync);
}

bool flush_take_control(struct stream *stream, const struct wire_control *control)
{
    struct sync_stream *state = stream->sync;
    if (control->kind == WIRE_CONTROL_FLUSH)
        state->wanted = max_u64(state->wanted, control->a);
    else if (control->a <= outbox_parcels(stream))
        state->confirmed = max_u64(state->confirmed, control->a);
    else
        return false;
    return true;
}

void flush_report(struct stream *stream)
{
    struct sync_stream *state = stream->sync;
    if (likely(state->reported >= state->wanted) || state->reported == am_totals_of(stream).handled)
        return;
    if (!controls_reserve(stream)) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return;
    }
    state->reported = am_totals_of(stream).handled;
    controls_send(stream,
                  (struct wire_control){.kind = WIRE_CONTROL_HANDLED, .a = state->reported});
}

static bool is_flushed(const struct stream *stream)
{
    return stream->sync->confirmed == outbox_parcels(stream) && !am_has_unreported(stream);
}

void flush_abandon(struct stream *stream)
{
    if (stream->kind == STREAM_REPLIES || stream->kind == STREAM_COLLECTIVES)
        return;
    if (!is_flushed(stream))
        set_held(&stream->lane->sync->unflushed, stream->peer);
    else if (sender_awaits_any_of_first(stream, UINT64_MAX))
        set_held(&stream->lane->sync->unfetched, stream->peer);
}

/* Where a failure should be written: only the first is kept. */
static parcel_error *first_failure(struct flush *flush)
{
    return flush->failure.code == 0 ? &flush->failure : NULL;
}

/* The sends of a lost peer end too, and that must not pass for their having been fetched. */
static bool is_being_fetched(const struct flush *flush, const struct stream *stream,
                             uint64_t parcels)
{
    return flush->awaits_fetches &&
           (sender_awaits_any_of_first(stream, parcels) || stream_is_torn_down(stream));
}

/* A closing rank's goodbye goes another way, and must not overtake its acks: the sends that they
 * answer would fail. Those that it comes to owe later are not waited for. */
static bool owes_answers(const struct flush *flush, struct flush_goal *goal)
{
    if (flush->peer != FLUSH_ALL_RANKS)
        return false;
    if (!goal->has_sent_answers && controls_are_unsent(goal->stream))
        return true;
    if (!goal->has_sent_answers) {
        goal->has_sent_answers = true;
        goal->packets = outbox_packets(goal->stream);
        outbox_ask_for_ack(goal->stream);
    }
    return !outbox_has_delivered(goal->stream, goal->packets);
}

static bool add_goal(struct flush *flush, struct stream *stream)
{
    struct sync_stream *state = stream->sync;
    uint64_t parcels = outbox_parcels(stream);
    struct flush_goal goal = {stream, .parcels = parcels};
    if (!owes_answers(flush, &goal) && is_flushed(stream) &&
        !is_being_fetched(flush, stream, parcels))
        return true;
    if ((flush->goal_count & (flush->goal_count - 1)) == 0) {
        struct flush_goal *goals =
            realloc(flush->goals, max_u64(2 * flush->goal_count, 1) * sizeof *goals);
        if (!goals)
            return false;
        flush->goals = goals;
    }
    if (state->asked < parcels) {
        if (!controls_reserve(stream))
            return false;
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_FLUSH, .a = parcels});
        state->asked = parcels;
    }
    stream_hold(stream);
    flush->goals[flush->goal_count++] = goal;
    return true;
}

static bool is_meant(parcel_peer which, const struct stream *stream)
{
    if (which == FLUSH_ALL_GUESTS)
        return peer_is_guest(stream->peer) && peer_lives(stream->peer);
    return which == FLUSH_ALL_RANKS ? !peer_is_guest(stream->peer)
                                    : which == PARCEL_ALL_PEERS || which == stream->peer->id;
}

static void add_stream(struct flush *flush, struct stream *stream)
{
    /* Collectives are no parcels of the program's, and may wait for a rank to make its team. */
    if (stream && !stream_is_torn_down(stream) && is_meant(flush->peer, stream) &&
        (stream->kind != STREAM_COLLECTIVES || flush->peer == FLUSH_ALL_RANKS) &&
        !add_goal(flush, stream))
        fail_plainly(first_failure(flush), PARCEL_ENOMEM);
}

static void report_once(struct flush *flush, struct peer **held)
{
    if (*held)
        peer_explain_status(*held, first_failure(flush));
    set_held(held, NULL);
}

static void add_lane(struct flush *flush, struct lane *lane)
{
    if (flush->peer >= FLUSH_ALL_RANKS)
        for (struct stream *stream = NULL; (stream = streams_after(lane, stream)) != NULL;)
            add_stream(flush, stream);
    else
        for (uint32_t number = 0; number < lane->context->options.channels * STREAM_KINDS; number++)
            add_stream(flush, stream_find(lane, flush->peer, number / STREAM_KINDS,
                                          number % STREAM_KINDS));
    if (flush->peer == PARCEL_ALL_PEERS)
        report_once(flush, &lane->sync->unflushed);
    if (flush->peer == PARCEL_ALL_PEERS && flush->awaits_fetches)
        report_once(flush, &lane->sync->unfetched);
}

void flush_begin(struct flush *flush, struct context *context, parcel_peer peer,
                 bool awaits_fetches)
{
    *flush = (struct flush){.peer = peer, .awaits_fetches = awaits_fetches};
    if (peer < FLUSH_ALL_RANKS && peers_check(context->peers, peer, &flush->failure) < 0)
        return;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        add_lane(flush, lane);
        lane_unlock(lane);
    }
    /* A peer torn down since the first check has left no stream to wait for. */
    if (peer < FLUSH_ALL_RANKS)
        peers_check(context->peers, peer, first_failure(flush));
}

static bool settle_goal(struct flush *flush, struct flush_goal *goal)
{
    struct stream *stream = goal->stream;
    bool is_reached =
        stream->sync->confirmed >= goal->parcels && !is_being_fetched(flush, stream, goal->parcels);
    if (!stream_is_torn_down(stream) && (!is_reached || owes_answers(flush, goal)))
        return false;
    if (!is_reached && stream->kind != STREAM_REPLIES) { /* a caller that has gone wants no reply */
        peer_explain_status(stream->peer, first_failure(flush));
        if (stream->lane->sync->unflushed == stream->peer)
            set_held(&stream->lane->sync->unflushed, NULL);
        if (stream->lane->sync->unfetched == stream->peer)
            set_held(&stream->lane->sync->unfetched, NULL);
    } else if (am_has_unreported(stream)) {
        am_take_unreported(stream, first_failure(flush));
    }
    stream_drop(stream);
    return true;
}

bool flush_is_over(struct flush *flush)
{
    bool settled = true;
    while (settled && flush->goal_count > 0) {
        struct flush_goal *goal = &flush->goals[flush->goal_count - 1];
        struct lane *lane = goal->stream->lane;
        lane_lock(lane);
        settled = settle_goal(flush, goal);
        lane_unlock(lane);
        flush->goal_count -= settled;
    }
    return settled;
}

static bool is_quiet(struct stream *stream)
{
    struct stream_work work = stream_work_so_far(stream);
    /* Unasked, so that the peer's next flush does not take what we handled for lost. */
    stream->sync->wanted = max_u64(stream->sync->wanted, am_totals_of(stream).handled);
    flush_report(stream);
    if (work.begun != work.ended || controls_are_unsent(stream))
        return false;
    /* The goodbye goes another way, and must not overtake our last control messages. */
    outbox_ask_for_ack(stream);
    return outbox_is_acknowledged(stream);
}

parcel_peer flush_first_busy_guest(struct context *context, parcel_peer guest)
{
    parcel_peer busy = PARCEL_NO_PEER;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        for (struct stream *stream = NULL; (stream = streams_after(lane, stream)) != NULL;)
            if (is_meant(guest, stream) && peer_lives(stream->peer) && !is_quiet(stream))
                busy = stream->peer->id;
        lane_unlock(lane);
    }
    return busy;
}

int flush_end(struct flush *flush, parcel_error *error)
{
    while (flush->goal_count > 0) {
        struct flush_goal *goal = &flush->goals[--flush->goal_count];
        struct stream *stream = goal->stream;
        struct lane *lane = stream->lane;
        lane_lock(lane);
        if (!settle_goal(flush, goal)) {
            if (stream->sync->confirmed >= goal->parcels)
                fail_peer(first_failure(flush), PARCEL_ETIMEDOUT, stream->peer->id,
                          "timed out waiting for peer %" PRIu64
                          " to fetch or decline chunks on channel %" PRIu32,
                          stream->peer->id, stream->channel);
            else
                fail_peer(first_failure(flush), PARCEL_ETIMEDOUT, stream->peer->id,
                          "timed out waiting for peer %" PRIu64 " to handle %" PRIu64
                          " parcels on channel %" PRIu32,
                          stream->peer->id, goal->parcels - stream->sync->confirmed,
                          stream->channel);
            stream_drop(stream);
        }
        lane_unlock(lane);
    }
    free(flush->goals);
    if (error && flush->failure.code < 0)
        *error = flush->failure;
    return flush->failure.code;
}
