/* Flush: asks receivers how many parcels they have handled, until that is all that we had sent. */
#include "sync/sync.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

struct flush_goal {
    struct stream *stream;
    uint64_t parcels;
    uint32_t packets; /* that held its answers, once it has sent them */
    bool has_sent_answers;
};

/* Where a failure should be written: only the first is kept. */
static parcel_error *first_failure(struct flush *flush)
{
    return flush->failure.code == 0 ? &flush->failure : NULL;
}

/* The sends of a lost peer end too, and that must not pass for their having been fetched. */
static bool is_being_fetched(const struct flush *flush, const struct stream *stream,
                             uint64_t parcels)
{
    const struct list *sends = &stream->lender.sends;
    return flush->awaits_fetches &&
           ((!list_empty(sends) && send_at(sends->next)->ordinal < parcels) ||
            stream->is_torn_down);
}

/* A closing rank's goodbye goes another way, and must not overtake its acks: the sends that they
 * answer would fail. Those that it comes to owe later are not waited for. */
static bool owes_answers(const struct flush *flush, struct flush_goal *goal)
{
    if (flush->peer != FLUSH_ALL_RANKS)
        return false;
    if (!goal->has_sent_answers && controls_are_unsent(goal->stream))
        return true;
    if (!goal->has_sent_answers)
        goal->packets = goal->stream->outbox.last_sent;
    goal->has_sent_answers = true;
    return !outbox_confirm_delivery(goal->stream, goal->packets);
}

static bool add_goal(struct flush *flush, struct stream *stream)
{
    uint64_t parcels = stream->outbox.parcels;
    struct flush_goal goal = {stream, .parcels = parcels};
    if (!owes_answers(flush, &goal) && stream_is_flushed(stream) &&
        !is_being_fetched(flush, stream, parcels))
        return true;
    if ((flush->goal_count & (flush->goal_count - 1)) == 0) {
        struct flush_goal *goals =
            realloc(flush->goals, max_u64(2 * flush->goal_count, 1) * sizeof *goals);
        if (!goals)
            return false;
        flush->goals = goals;
    }
    if (stream->flush.asked < parcels) {
        if (!controls_reserve(stream, 1))
            return false;
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_FLUSH, .a = parcels});
        stream->flush.asked = parcels;
    }
    stream->holds++;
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
    if (!stream->is_torn_down && is_meant(flush->peer, stream) &&
        (stream->kind != STREAM_COLLECTIVES || flush->peer == FLUSH_ALL_RANKS) &&
        !add_goal(flush, stream))
        fail_plainly(first_failure(flush), PARCEL_ENOMEM);
}

static void report_once(struct flush *flush, struct peer **held)
{
    if (*held)
        peer_explain_status(*held, first_failure(flush));
    peer_replace(held, NULL);
}

static void add_lane(struct flush *flush, struct lane *lane)
{
    parcel_peer peer = flush->peer < FLUSH_ALL_RANKS ? flush->peer : PARCEL_ALL_PEERS;
    for (struct stream *stream = NULL; (stream = stream_after(lane, peer, stream)) != NULL;)
        add_stream(flush, stream);
    if (flush->peer == PARCEL_ALL_PEERS)
        report_once(flush, &lane->unflushed);
    if (flush->peer == PARCEL_ALL_PEERS && flush->awaits_fetches)
        report_once(flush, &lane->unfetched);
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
        stream->flush.confirmed >= goal->parcels && !is_being_fetched(flush, stream, goal->parcels);
    if (!stream->is_torn_down && (!is_reached || owes_answers(flush, goal)))
        return false;
    /* A caller that has gone wants no reply, and a layer has told the program what a loss cost. */
    bool is_excused = stream->kind == STREAM_REPLIES ||
                      (stream->kind == STREAM_LAYERS && flush->peer == FLUSH_ALL_GUESTS);
    if (!is_reached && !is_excused) {
        peer_explain_status(stream->peer, first_failure(flush));
        if (stream->lane->unflushed == stream->peer)
            peer_replace(&stream->lane->unflushed, NULL);
        if (stream->lane->unfetched == stream->peer)
            peer_replace(&stream->lane->unfetched, NULL);
    } else if (stream->lender.has_unreported) {
        peer_explain_no_action(stream->peer->id, stream->lender.unhandled_action,
                               first_failure(flush));
        stream->lender.has_unreported = false;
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
    stream->flush.wanted = max_u64(stream->flush.wanted, stream->inbox.handled);
    inbox_report_handled(stream);
    if (stream->work_begun != stream->work_ended || controls_are_unsent(stream))
        return false;
    /* The goodbye goes another way, and must not overtake our last control messages. */
    return outbox_confirm_delivery(stream, stream->outbox.last_sent);
}

parcel_peer flush_first_busy_guest(struct context *context, parcel_peer guest)
{
    parcel_peer busy = PARCEL_NO_PEER;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        for (struct stream *stream = NULL;
             (stream = stream_after(lane, PARCEL_ALL_PEERS, stream)) != NULL;)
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
            if (stream->flush.confirmed >= goal->parcels)
                fail_peer(first_failure(flush), PARCEL_ETIMEDOUT, stream->peer->id,
                          "timed out waiting for peer %" PRIu64
                          " to fetch or decline chunks on channel %" PRIu32,
                          stream->peer->id, stream->channel);
            else
                fail_peer(first_failure(flush), PARCEL_ETIMEDOUT, stream->peer->id,
                          "timed out waiting for peer %" PRIu64 " to handle %" PRIu64
                          " parcels on channel %" PRIu32,
                          stream->peer->id, goal->parcels - stream->flush.confirmed,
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
