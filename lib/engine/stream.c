/* Makes streams on first contact, and takes them apart when their peer is lost. */
#include "engine/stream.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A slot is not reused while any route holds its peer, so a route that is there is this peer's. */
static struct route *route_to(struct lane *lane, struct peer *peer)
{
    uint32_t slot = (uint32_t)peer->id;
    if (slot >= lane->route_count) {
        size_t count = max_u64(lane->engine->ranks, 2 * (size_t)slot);
        struct route **routes = realloc(lane->routes, count * sizeof(struct route *));
        if (!routes)
            return NULL;
        memset(routes + lane->route_count, 0, (count - lane->route_count) * sizeof(struct route *));
        lane->routes = routes;
        lane->route_count = count;
    }
    if (!lane->routes[slot]) {
        size_t count = (size_t)peer->channels * STREAM_KINDS;
        struct route *route = calloc(1, sizeof *route + count * sizeof(struct stream *));
        if (!route)
            return NULL;
        *route = (struct route){.id = peer->id, .peer = peer, .stream_count = count};
        peer_hold(peer);
        lane->routes[slot] = route;
    }
    return lane->routes[slot];
}

static void init(struct stream *stream)
{
    list_append(&stream->lane->streams, &stream->in_lane);
    peer_hold(stream->peer);
    list_init(&stream->calls);
    list_init(&stream->operations);
    list_init(&stream->in_receive);
    list_init(&stream->in_transmit);
    list_init(&stream->in_retry);
    list_init(&stream->events.in_lane);
    list_init(&stream->watchdog.in_lane);
    list_init(&stream->backlog.in_lane);
    credit_init(stream);
    outbox_init(stream);
    inbox_init(&stream->inbox);
    receiver_init(&stream->receiver);
    sender_init(&stream->sender);
    reader_init(stream);
}

/* Whether packets could be lost until a probe has been answered. A peer that comes back shares its
 * old connection, which a stale read may yet tear down with our packets in it. */
static bool is_path_in_doubt(const struct stream *stream, const struct route *route)
{
    if (stream->endpoint->has_stale_reads && peer_is_guest(stream->peer))
        return true;
    if (!stream->endpoint->link->traits.loses_first_packets)
        return false;
    for (size_t number = 0; number < route->stream_count; number++)
        if (route->streams[number] && route->streams[number]->credit.packet_window > 0 &&
            route->streams[number]->address == stream->address)
            return false;
    return true;
}

static int create(struct lane *lane, struct peer *peer, uint32_t channel, enum stream_kind kind,
                  struct stream **created, parcel_error *error)
{
    struct engine *engine = lane->engine;
    struct endpoint *endpoint = &lane->endpoints[peer->transport];
    assert(biased_lock_seems_held(&lane->lock));
    if (channel >= peer->channels)
        return fail_peer(error, PARCEL_EINVAL, peer->id,
                         "there is no channel %" PRIu32 " to peer %" PRIu64
                         ", only 0 to %d: raise the channels option at both ends",
                         channel, peer->id, peer->channels - 1);
    struct route *route = route_to(lane, peer);
    struct stream *stream = route ? malloc(sizeof *stream) : NULL;
    if (!stream)
        return fail_plainly(error, PARCEL_ENOMEM);
    *stream = (struct stream){.lane = lane,
                              .peer = peer,
                              .endpoint = endpoint,
                              .channel = channel,
                              .kind = kind,
                              .holds = 1};
    struct wire_name name = wire_address_name(peer->names, channel % peer->lanes);
    if (endpoint->link->methods->resolve(endpoint->link, name.bytes, name.size, &stream->address) <
        0) {
        free(stream);
        peer_fail(engine, peer, "%s", endpoint->link->trouble.text);
        return peer_explain_status(engine, peer, error);
    }
    init(stream);
    if (is_path_in_doubt(stream, route)) {
        stream->credit.packet_window = 0;
        outbox_signal(stream, WIRE_PROBE);
    }
    route->streams[stream_number(channel, kind)] = stream;
    *created = stream;
    peer_contact(engine, peer);
    return 0;
}

int stream_create(struct lane *lane, parcel_peer id, uint32_t channel, enum stream_kind kind,
                  struct stream **stream, parcel_error *error)
{
    struct peer *peer = NULL;
    int status = peers_hold(lane->engine, id, &peer, error);
    if (!peer)
        return status;
    status = create(lane, peer, channel, kind, stream, error);
    peer_drop(lane->engine, peer);
    return status;
}

int stream_explain_end(const struct stream *stream, parcel_error *error)
{
    return peer_explain_status(stream->lane->engine, stream->peer, error);
}

void stream_destroy(struct stream *stream)
{
    list_remove(&stream->in_lane);
    list_remove(&stream->in_receive);
    list_remove(&stream->in_transmit);
    list_remove(&stream->in_retry);
    list_remove(&stream->watchdog.in_lane);
    credit_destroy(stream);
    outbox_destroy(stream);
    sender_destroy(stream);
    if (!stream->endpoint->closed && stream->endpoint->link->methods->forget)
        stream->endpoint->link->methods->forget(stream->endpoint->link, stream->address);
    peer_drop(stream->lane->engine, stream->peer);
    free(stream);
}

/* Operations that a link still holds, and kept parcels, end later and hold the stream till then. */
static void tear_down(struct stream *stream)
{
    struct link *link = stream->endpoint->link;
    stream->is_torn_down = true;
    if (link->methods->abandon)
        link->methods->abandon(link, stream->address);
    flush_abandon(stream);
    calls_abandon(stream);
    sender_abandon(stream);
    outbox_abandon(stream);
    backlog_abandon(stream);
    reader_abandon(stream);
    inbox_abandon(stream);
    receiver_abandon(stream);
    stream_drop(stream);
}

void streams_tear_down_lost(struct lane *lane)
{
    assert(biased_lock_seems_held(&lane->lock));
    for (size_t slot = 0; slot < lane->route_count; slot++) {
        struct route *route = lane->routes[slot];
        if (!route || peer_lives(route->peer))
            continue;
        lane->routes[slot] = NULL;
        for (size_t number = 0; number < route->stream_count; number++)
            if (route->streams[number])
                tear_down(route->streams[number]);
        peer_drop(lane->engine, route->peer);
        free(route);
    }
}

void stream_reject(struct stream *stream, const char *offence)
{
    lane_count(stream->lane, PACKETS_DROPPED, 1);
    peer_fail(stream->lane->engine, stream->peer, "it sent %s", offence);
}

void stream_count_link_error(struct stream *stream, unsigned *errors)
{
    if (peer_lives(stream->peer) && ++*errors == LINK_ATTEMPTS)
        peer_fail(stream->lane->engine, stream->peer, "%s", stream->endpoint->link->trouble.text);
}

bool stream_link_accepted(struct stream *stream, int status, unsigned *refusals)
{
    if (likely(status == 0)) {
        *refusals = 0;
        return true;
    }
    lane_count(stream->lane, status == PARCEL_EAGAIN ? STALLS_LINK : RETRIES, 1);
    if (status != PARCEL_EAGAIN)
        stream_count_link_error(stream, refusals);
    watchdog_watch(stream);
    stream_retry_later(stream);
    return false;
}

void stream_lacks(struct stream *stream, enum shortage shortage)
{
    stream->watchdog.shortage = shortage;
    watchdog_watch(stream);
    stream_retry_later(stream);
}
