/* Both ends of a flush. */
#include "engine/flush.h"

#include "base/error.h"
#include "engine/stream.h"

#include <inttypes.h>
#include <stdlib.h>

bool flush_take_control(struct stream *stream, const struct wire_control *control)
{
    struct flush_state *state = &stream->flush;
    if (control->kind == WIRE_CONTROL_FLUSH)
        state->wanted = max_u64(state->wanted, control->a);
    else if (control->a <= stream->outbox.parcels)
        state->confirmed = max_u64(state->confirmed, control->a);
    else
        return false;
    return true;
}

void flush_report(struct stream *stream)
{
    struct flush_state *state = &stream->flush;
    if (likely(state->reported >= state->wanted) || state->reported == stream->receiver.handled)
        return;
    if (!outbox_reserve_control(stream)) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return;
    }
    state->reported = stream->receiver.handled;
    outbox_send_control(stream,
                        (struct wire_control){.kind = WIRE_CONTROL_HANDLED, .a = state->reported});
}

void flush_count_unhandled(struct stream *stream, parcel_action action, bool has_completion)
{
    stream->flush.unhandled++;
    if (has_completion)
        return;
    stream->flush.unknown_action = action;
    stream->flush.has_unreported = true;
    events_raise(stream, PARCEL_EVENT_NO_ACTION);
}

static void set_unflushed(struct lane *lane, struct peer *peer)
{
    if (peer)
        peer_hold(peer);
    if (lane->unflushed)
        peer_drop(lane->engine, lane->unflushed);
    lane->unflushed = peer;
}

void flush_abandon(struct stream *stream)
{
    if (stream->kind == STREAM_PARCELS &&
        (stream->flush.confirmed < stream->outbox.parcels || stream->flush.has_unreported))
        set_unflushed(stream->lane, stream->peer);
}

/* Where a failure should be written: only the first is kept. */
static parcel_error *first_failure(struct flush *flush)
{
    return flush->failure.code == 0 ? &flush->failure : NULL;
}

static bool add_goal(struct flush *flush, struct stream *stream)
{
    struct flush_state *state = &stream->flush;
    uint64_t parcels = stream->outbox.parcels;
    if (state->confirmed == parcels && !state->has_unreported)
        return true;
    if ((flush->goal_count & (flush->goal_count - 1)) == 0) {
        struct flush_goal *goals =
            realloc(flush->goals, max_u64(2 * flush->goal_count, 1) * sizeof *goals);
        if (!goals)
            return false;
        flush->goals = goals;
    }
    if (state->asked < parcels) {
        if (!outbox_reserve_control(stream))
            return false;
        outbox_send_control(stream,
                            (struct wire_control){.kind = WIRE_CONTROL_FLUSH, .a = parcels});
        state->asked = parcels;
    }
    stream_hold(stream);
    flush->goals[flush->goal_count++] = (struct flush_goal){stream, parcels};
    return true;
}

static bool add_route(struct flush *flush, const struct route *route)
{
    if (route && flush->peer == FLUSH_ALL_GUESTS &&
        !(peer_is_guest(route->peer) && peer_lives(route->peer)))
        return true;
    if (route && flush->peer == FLUSH_ALL_RANKS && peer_is_guest(route->peer))
        return true;
    for (size_t number = 0; route && number < route->stream_count; number++)
        if (route->streams[number] && !add_goal(flush, route->streams[number]))
            return false;
    return true;
}

static void add_lane(struct flush *flush, struct lane *lane)
{
    bool all = flush->peer >= FLUSH_ALL_RANKS;
    size_t end =
        all ? lane->route_count : min_u64((uint32_t)flush->peer + UINT64_C(1), lane->route_count);
    for (size_t slot = all ? 0 : (uint32_t)flush->peer; slot < end; slot++)
        if (!add_route(flush, lane->routes[slot]))
            fail_plainly(first_failure(flush), PARCEL_ENOMEM);
    if (flush->peer == PARCEL_ALL_PEERS && lane->unflushed) {
        peer_explain_status(lane->engine, lane->unflushed, first_failure(flush));
        set_unflushed(lane, NULL);
    }
}

void flush_begin(struct flush *flush, struct engine *engine, parcel_peer peer)
{
    *flush = (struct flush){.peer = peer};
    if (peer < FLUSH_ALL_RANKS && peers_check(engine, peer, &flush->failure) < 0)
        return;
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        add_lane(flush, lane);
        lane_unlock(lane);
    }
    /* A peer torn down since the first check has left no stream to wait for. */
    if (peer < FLUSH_ALL_RANKS)
        peers_check(engine, peer, first_failure(flush));
}

static bool settle_goal(struct flush *flush, const struct flush_goal *goal)
{
    struct stream *stream = goal->stream;
    bool is_reached = stream->flush.confirmed >= goal->parcels;
    if (!is_reached && !stream->is_torn_down)
        return false;
    if (!is_reached && stream->kind == STREAM_PARCELS) { /* a caller that has gone wants no reply */
        stream_explain_end(stream, first_failure(flush));
        if (stream->lane->unflushed == stream->peer)
            set_unflushed(stream->lane, NULL);
    } else if (stream->flush.has_unreported) {
        peer_explain_no_action(stream->peer->id, stream->flush.unknown_action,
                               first_failure(flush));
        stream->flush.has_unreported = false;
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
    /* Unasked, so that the peer's next flush does not take what we handled for lost. */
    stream->flush.wanted = max_u64(stream->flush.wanted, stream->receiver.handled);
    flush_report(stream);
    if (stream->work_begun != stream->work_ended || outbox_has_controls_to_send(&stream->outbox))
        return false;
    /* The goodbye goes another way, and must not overtake our last control messages. */
    if (stream->credit.acknowledged != stream->credit.sent &&
        stream->flush.probed != stream->credit.sent) {
        stream->flush.probed = stream->credit.sent;
        outbox_signal(stream, WIRE_PROBE);
    }
    return stream->credit.acknowledged == stream->credit.sent;
}

parcel_peer flush_first_busy_guest(struct engine *engine, parcel_peer guest)
{
    parcel_peer busy = PARCEL_NO_PEER;
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        list_each (node, &lane->streams) {
            struct stream *stream = container_of(node, struct stream, in_lane);
            bool is_meant =
                guest == FLUSH_ALL_GUESTS ? peer_is_guest(stream->peer) : stream->peer->id == guest;
            if (is_meant && peer_lives(stream->peer) && !is_quiet(stream))
                busy = stream->peer->id;
        }
        lane_unlock(lane);
    }
    return busy;
}

int flush_end(struct flush *flush, parcel_error *error)
{
    while (flush->goal_count > 0) {
        const struct flush_goal *goal = &flush->goals[--flush->goal_count];
        struct stream *stream = goal->stream;
        struct lane *lane = stream->lane;
        lane_lock(lane);
        if (!settle_goal(flush, goal)) {
            fail_peer(first_failure(flush), PARCEL_ETIMEDOUT, stream->peer->id,
                      "timed out waiting for peer %" PRIu64 " to handle %" PRIu64
                      " parcels on channel %" PRIu32,
                      stream->peer->id, goal->parcels - stream->flush.confirmed, stream->channel);
            stream_drop(stream);
        }
        lane_unlock(lane);
    }
    free(flush->goals);
    if (error && flush->failure.code < 0)
        *error = flush->failure;
    return flush->failure.code;
}
