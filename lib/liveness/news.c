/* Each rank passes each piece of news on once. */
#include "liveness/news.h"

#include "base/clock.h"
#include "liveness/connection.h"

#include <inttypes.h>
#include <stdio.h>

/* Returns false if it is old news. */
static bool spread(const struct connection *source, uint32_t rank, const char *reason)
{
    struct liveness *liveness = source->liveness;
    if (liveness->ranks[rank].was_reported)
        return false;
    liveness->ranks[rank].was_reported = true;
    list_each (node, &liveness->all) {
        struct connection *other = container_of(node, struct connection, node);
        if (other != source && other->state == CONNECTION_HOLDING && connection_rank(other) &&
            !other->is_temporary && other->peer->id != rank)
            connection_send_text(other, (struct frame){.kind = FRAME_LOST, .slot = rank}, reason);
    }
    return true;
}

/* A temporary connection cannot tell a rank that has left from one that has died. */
void news_of_loss(struct connection *connection, const char *reason)
{
    char text[sizeof((parcel_error *)NULL)->text];
    if (!connection_rank(connection) || connection->is_temporary || !peer_lives(connection->peer))
        return;
    snprintf(text, sizeof text, "%.400s, as rank %" PRIu64 " has found", reason,
             connection->liveness->context->rank);
    spread(connection, (uint32_t)connection->peer->id, text);
}

static bool can_judge(const struct liveness *liveness, uint32_t rank)
{
    list_each (node, &liveness->all) {
        const struct connection *connection = container_of(node, struct connection, node);
        if (connection->peer && connection->peer->id == rank && !connection->is_temporary &&
            connection->socket >= 0)
            return true;
    }
    return false;
}

/* A port with a connection of its own goes by that, since a network can fail for one pair alone. */
void news_take(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    struct context *context = liveness->context;
    uint32_t rank = connection->frame.slot;
    const char *reason = (const char *)connection->payload;
    if (!connection_rank(connection) || rank >= context->ranks || rank == context->rank ||
        !spread(connection, rank, reason) || can_judge(liveness, rank))
        return;
    struct peer *peer = peers_hold_slot(context->peers, rank);
    liveness->ranks[rank].knows_its_loss = true;
    peer_fail(peer, "%.480s", reason);
    peer_drop(peer);
}
