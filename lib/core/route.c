/* Makes routes, connections and streams on first contact, and takes them apart when their peer is
 * lost. */
#include "base/error.h"
#include "core/receive.h"

#include <inttypes.h>
#include <stdlib.h>

/* A slot is not reused while any route holds its peer, so a route that is there is this peer's. */
static struct route *route_to(struct lane *lane, struct peer *peer)
{
    uint32_t slot = (uint32_t)peer->id;
    if (slot >= lane->route_count) {
        size_t count = max_u64(lane->context->ranks, 2 * (size_t)slot);
        struct route **routes = realloc(lane->routes, count * sizeof(struct route *));
        if (!routes)
            return NULL;
        memset(routes + lane->route_count, 0, (count - lane->route_count) * sizeof(struct route *));
        lane->routes = routes;
        lane->route_count = count;
    }
    size_t count = (size_t)peer->channels * STREAM_KINDS;
    struct route *route = lane->routes[slot];
    if (route || !(route = calloc(1, sizeof *route + count * sizeof(struct stream *) +
                                         peer->lanes * sizeof(struct link_connection))))
        return route;
    *route = (struct route){peer->id,
                            peer,
                            lane,
                            &lane->endpoints[peer->transport],
                            1,
                            count,
                            (void *)(route->streams + count)};
    peer_hold(peer);
    return lane->routes[slot] = route;
}

void route_drop(struct route *route)
{
    struct link *link = route->endpoint->link;
    if (--route->holds > 0)
        return;
    for (unsigned far = 0; far < route->peer->lanes; far++) {
        const struct link_connection *connection = &route->connections[far];
        route->lane->unresolved -= connection->route && !connection->is_resolved;
        if (connection->is_resolved && link && link->methods->forget)
            link->methods->forget(link, connection->address);
    }
    peer_drop(route->peer);
    free(route);
}

/* A failure other than ENOMEM is the peer's end. */
static int resolve(struct route *route, unsigned far)
{
    struct peer *peer = route->peer;
    struct lane *lane = route->lane;
    struct link *link = route->endpoint->link;
    struct link_connection *connection = &route->connections[far];
    struct wire_name name = peer_link_name(peer, far);
    int status = link->methods->resolve(
        link,
        &(struct link_peer){name.bytes, name.size, peer->token, (uint32_t)peer->id, peer->our_slot,
                            far, (unsigned)(lane - lane->context->lanes), peer_is_guest(peer),
                            .connection = connection},
        &connection->address);
    if (status < 0 && status != PARCEL_ENOMEM)
        peer_fail(peer, "%s", link->trouble.text);
    connection->is_resolved = status == 0;
    lane->unresolved -= connection->is_resolved;
    return status;
}

/* It stays unresolved while the peer is being looked up. NULL if that fails, or memory is short. */
static struct link_connection *connection_to(struct lane *lane, struct peer *peer, unsigned far)
{
    struct route *route = route_to(lane, peer);
    struct link_connection *connection = route ? &route->connections[far] : NULL;
    if (!connection || connection->route)
        return connection;
    lane->unresolved++;
    if (peer_has_address(peer) && resolve(route, far) < 0) {
        lane->unresolved--;
        return NULL;
    }
    connection->route = route;
    for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++)
        connection->receive_window += (size_t)peer->channels
                                      << credit_first_window(lane->context, peer, kind);
    if (peer_is_on_network(peer) && route->endpoint->link != lane->first_link)
        lane->work |= WORK_POLL_NETWORKS;
    peer_contact(peer);
    return connection;
}

int route_greet(struct link *link, uint32_t slot, unsigned lane, uint64_t token)
{
    struct peers *peers = link->lane->context->peers;
    struct peer *peer = peers_hold_slot(peers, slot);
    if (!peer)
        return peers_is_joining(peers, slot, token) ? PARCEL_EAGAIN : PARCEL_EINVAL;
    int status = PARCEL_EINVAL;
    if (peer->token == token && link->lane->endpoints[peer->transport].link == link &&
        lane < peer->lanes && peer_lives(peer)) {
        const struct link_connection *connection = connection_to(link->lane, peer, lane);
        status = connection && connection->is_resolved ? 0 : PARCEL_EAGAIN;
    }
    peer_drop(peer);
    return status;
}

/* ---- Streams ---- */

static void init(struct stream *stream)
{
    static const struct actions none;
    struct lane *lane = stream->lane;
    struct context *context = lane->context;
    struct inbox *inbox = &stream->inbox;
    struct list *lists[] = {&stream->in_transmit,     &stream->in_receive,
                            &stream->in_announce,     &stream->in_retry,
                            &stream->in_delayed,      &stream->in_push,
                            &stream->calls,           &stream->fetches,
                            &stream->outbox.queue,    &stream->credit.in_grown,
                            &stream->backlog.in_lane, &stream->watchdog.in_lane,
                            &stream->lender.counted,  &stream->lender.sends,
                            &inbox->packets,          &inbox->queue,
                            &inbox->waiting,          &inbox->in_lane,
                            &inbox->fetched,          &stream->in_register};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    list_append(&lane->streams, &stream->in_lane);
    stream->outbox.last_sent = stream->outbox.probed = stream->connection->delivered;
    stream->watchdog.answers = stream->connection->answers;
    stream->backlog.account = stream_is_of_teams(stream) ? ACCOUNT_UNLIMITED : ACCOUNT_ORDINARY;
    inbox->plain_actions =
        stream->kind == STREAM_REPLIES || lane->trace ? &none : &context->actions;
    inbox->max_parcel = options_max_parcel(&context->options, peer_is_guest(stream->peer));
    if (stream_is_of_teams(stream) && !context->takes_collectives) {
        inbox->state = INBOX_PAUSED;
        list_append(&lane->paused, &inbox->in_lane);
    }
    outbox_init(stream);
    credit_init(stream);
    reader_init(stream);
}

static struct stream *create(struct lane *lane, struct peer *peer, uint32_t channel,
                             enum stream_kind kind)
{
    struct link_connection *connection = connection_to(lane, peer, channel % peer->lanes);
    struct stream *stream = connection ? malloc(sizeof *stream) : NULL;
    if (!stream)
        return NULL;
    struct route *route = connection->route;
    *stream = (struct stream){lane,
                              peer,
                              route->endpoint->link,
                              connection,
                              route->endpoint,
                              channel,
                              kind,
                              (uint32_t)stream_number(channel, kind),
                              .holds = 1};
    init(stream);
    route->holds++;
    return route->streams[stream_number(channel, kind)] = stream;
}

struct stream *stream_create(struct lane *lane, parcel_peer id, uint32_t channel,
                             enum stream_kind kind, int *status, parcel_error *error)
{
    struct peer *peer = NULL;
    struct stream *stream = NULL;
    *status = peers_hold(lane->context->peers, id, &peer, error);
    if (!peer)
        return NULL;
    if (channel >= peer->channels)
        *status = fail_peer(error, PARCEL_EINVAL, id,
                            "there is no channel %" PRIu32 " to peer %" PRIu64
                            ", only 0 to %d: raise the channels option at both ends",
                            channel, id, peer->channels - 1);
    else if ((stream = create(lane, peer, channel, kind)) == NULL)
        *status = peer_lives(peer) ? fail_plainly(error, PARCEL_ENOMEM)
                                   : peer_explain_status(peer, error);
    peer_drop(peer);
    return stream;
}

void stream_destroy(struct stream *stream)
{
    struct list *nodes[] = {&stream->in_lane,          &stream->in_transmit, &stream->in_receive,
                            &stream->in_retry,         &stream->in_delayed,  &stream->in_push,
                            &stream->watchdog.in_lane, &stream->in_register};
    for (size_t i = 0; i < count_of(nodes); i++)
        list_remove(nodes[i]);
    credit_give_up_growth(stream);
    withdraw_close_stream(stream);
    endpoint_deregister(stream->endpoint, stream->lender.validity_mr);
    cache_give(&stream->lane->cache, stream->lender.validity_word);
    route_drop(stream->connection->route);
    free(stream->outbox.controls);
    free(stream);
}

/* ---- Peers that have come or gone ---- */

static void resolve_looked_up(struct route *route)
{
    for (unsigned far = 0; far < route->peer->lanes && peer_lives(route->peer); far++) {
        const struct link_connection *connection = &route->connections[far];
        if (!connection->route || connection->is_resolved)
            continue;
        if (resolve(route, far) < 0)
            peer_fail(route->peer, "%s", route->endpoint->link->trouble.text);
        for (size_t number = 0; number < route->stream_count; number++)
            if (route->streams[number] && route->streams[number]->connection == connection) {
                outbox_init(route->streams[number]);
                stream_schedule_transmit(route->streams[number]);
            }
    }
}

static void note_for_next_flush(struct stream *stream)
{
    if (stream->kind == STREAM_REPLIES || stream->kind == STREAM_COLLECTIVES)
        return;
    if (!stream_is_flushed(stream))
        peer_replace(&stream->lane->unflushed, stream->peer);
    else if (!list_empty(&stream->lender.sends))
        peer_replace(&stream->lane->unfetched, stream->peer);
}

static void tear_down(struct route *route)
{
    struct link *link = route->endpoint->link;
    for (unsigned far = 0; far < route->peer->lanes; far++)
        if (route->connections[far].is_resolved && link->methods->abandon)
            link->methods->abandon(link, route->connections[far].address);
    for (size_t number = 0; number < route->stream_count; number++) {
        struct stream *stream = route->streams[number];
        if (!stream)
            continue;
        route->streams[number] = NULL;
        stream->is_torn_down = true;
        note_for_next_flush(stream);
        calls_abandon(stream);
        lend_abandon(stream);
        reader_abandon(stream);
        outbox_abandon(stream);
        backlog_abandon(stream);
        receive_abandon(stream);
        stream_drop(stream);
    }
    route_drop(route);
}

void routes_review(struct lane *lane)
{
    for (size_t slot = 0; slot < lane->route_count; slot++) {
        struct route *route = lane->routes[slot];
        if (route && lane->unresolved > 0 && peer_has_address(route->peer))
            resolve_looked_up(route);
        if (route && !peer_lives(route->peer)) {
            lane->routes[slot] = NULL;
            tear_down(route);
        }
    }
}

struct stream *stream_after(struct lane *lane, parcel_peer peer, const struct stream *stream)
{
    if (peer == PARCEL_ALL_PEERS) {
        struct list *next = stream ? stream->in_lane.next : lane->streams.next;
        return next == &lane->streams ? NULL : stream_at(next, in_lane);
    }
    struct stream *found = NULL;
    for (uint32_t number = stream ? stream->number + 1U : 0;
         !found && number < lane->context->options.channels * STREAM_KINDS; number++)
        found = stream_find(lane, peer, number / STREAM_KINDS, number % STREAM_KINDS);
    return found;
}
