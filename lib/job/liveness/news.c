/* Spreads the news that a rank has ended or fallen silent. Each rank passes each piece on once. */
#include "job/liveness/state.h"

#include <inttypes.h>
#include <stdio.h>

static void tell_neighbours(const struct connection *source, struct frame frame, const char *text)
{
    list_each (struct connection, other, &source->liveness->all, node)
        if (other != source && other->state == CONNECTION_HOLDING && connection_rank(other) &&
            !other->is_temporary && other->peer->id != frame.slot)
            connection_send_text(other, frame, text);
}

/* Returns false if it is old news. */
static bool spread(const struct connection *source, uint32_t rank, const char *reason)
{
    struct liveness *liveness = source->liveness;
    if (liveness->ranks[rank].was_reported)
        return false;
    liveness->ranks[rank].was_reported = liveness->has_news = true;
    liveness->has_departures |= !reason;
    tell_neighbours(source, (struct frame){.kind = FRAME_LOST, .slot = rank, .value = !reason},
                    reason ? reason : "");
    return true;
}

/* A temporary connection cannot tell a rank that has left from one that has died. */
void news_of_loss(struct connection *connection, const char *reason)
{
    char text[sizeof((parcel_error *)NULL)->text];
    if (!connection_rank(connection) || connection->is_temporary || !peer_lives(connection->peer))
        return;
    if (reason)
        snprintf(text, sizeof text, "%.400s, as rank %" PRIu64 " has found", reason,
                 connection->liveness->context->rank);
    spread(connection, (uint32_t)connection->peer->id, reason ? text : NULL);
}

static bool can_judge(const struct liveness *liveness, uint32_t rank)
{
    list_each (const struct connection, connection, &liveness->all, node)
        if (connection->peer && connection->peer->id == rank && !connection->is_temporary &&
            connection->socket.descriptor >= 0 && !connection->may_be_unaccepted)
            return true;
    return false;
}

/* A port with a connection of its own goes by that, since a network can fail for one pair alone. */
void news_take(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    struct context *context = liveness->context;
    uint32_t rank = connection->frame.slot;
    const char *reason = connection->frame.value ? NULL : (const char *)connection->payload;
    if (!connection_rank(connection) || rank >= context->ranks || rank == context->rank ||
        !spread(connection, rank, reason) || can_judge(liveness, rank))
        return;
    struct peer *peer = peers_rank(context->peers, rank);
    liveness->ranks[rank].knows_its_loss = true;
    if (reason)
        peer_fail(peer, "%.480s", reason);
    else
        peer_leave(peer);
}

void news_repeat(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    if (!liveness->has_news || connection->is_temporary)
        return;
    for (uint32_t rank = 0; rank < liveness->context->ranks; rank++) {
        struct peer *peer = peers_rank(liveness->context->peers, rank);
        const char *reason = peer_loss_reason(peer);
        if (liveness->ranks[rank].was_reported && peer->status == PARCEL_EPEER)
            connection_send_text(connection,
                                 (struct frame){.kind = FRAME_LOST, .slot = rank, .value = !reason},
                                 reason ? reason : "");
    }
}

static void hand_over(const struct connection *source, uint32_t rank)
{
    struct rank_state *state = &source->liveness->ranks[rank];
    if (!state->was_reported && !state->was_handed_over)
        tell_neighbours(source, (struct frame){.kind = FRAME_WATCH, .slot = rank}, "");
    state->was_handed_over = true;
}

void news_hand_over(struct connection *connection)
{
    if (connection_rank(connection) && !connection->is_temporary)
        hand_over(connection, (uint32_t)connection->peer->id);
}

void news_take_over(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    uint32_t rank = connection->frame.slot;
    if (!connection_rank(connection) || rank >= liveness->context->ranks ||
        rank == liveness->context->rank)
        return;
    if (peers_check(liveness->context->peers, rank, NULL) < 0)
        hand_over(connection, rank);
    else
        list_append_once(&liveness->inherited, &liveness->ranks[rank].in_inherited);
}
