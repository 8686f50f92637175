/* Makes streams on first contact, and takes them apart when their peer is lost. */
#include "engine/stream.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct route *route_to(struct lane *lane, const struct peer *peer)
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
        struct route *route = calloc(1, sizeof *route + peer->channels * sizeof(struct stream *));
        if (!route)
            return NULL;
        route->id = peer->id;
        route->channels = peer->channels;
        lane->routes[slot] = route;
    }
    return lane->routes[slot];
}

/* Channels that meet the same lane at both ends share one address. */
static int find_address(struct rail *rail, const struct route *route, const struct peer *peer,
                        uint32_t channel, uint64_t *address)
{
    for (uint32_t other = channel % peer->lanes; other < route->channels; other += peer->lanes)
        if (route->streams[other]) {
            *address = route->streams[other]->address;
            return 0;
        }
    struct wire_name name = wire_card_name(peer->names, channel % peer->lanes);
    return rail->link->methods->resolve(rail->link, name.bytes, name.size, address);
}

static void init(struct stream *stream)
{
    list_append(&stream->lane->streams, &stream->in_lane);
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

static int create(struct lane *lane, struct peer *peer, uint32_t channel, struct stream **created,
                  parcel_error *error)
{
    struct rail *rail = &lane->rails[peer->rail];
    struct route *route = route_to(lane, peer);
    struct stream *stream = route ? malloc(sizeof *stream) : NULL;
    if (!stream)
        return fail_plainly(error, PARCEL_ENOMEM);
    *stream =
        (struct stream){.lane = lane, .peer = peer, .rail = rail, .channel = channel, .holds = 1};
    int status = find_address(rail, route, peer, channel, &stream->address);
    if (status < 0) {
        free(stream);
        peer_fail(lane->engine, peer, "%s", rail->link->trouble.text);
        return peer_explain_status(peer, error);
    }
    init(stream);
    route->streams[channel] = stream;
    *created = stream;
    log_line(&lane->engine->log, LOG_LEVEL_DEBUG,
             "first contact with peer %" PRIu64 " on channel %" PRIu32, peer->id, channel);
    return 0;
}

int stream_open(struct lane *lane, parcel_peer id, uint32_t channel, struct stream **stream,
                parcel_error *error)
{
    *stream = stream_find(lane, id, channel);
    if (likely(*stream && peer_lives((*stream)->peer)))
        return 0;
    int status = peers_check(lane->engine, id, error);
    if (status < 0)
        return status;
    struct peer *peer = peers_at(&lane->engine->peers, (uint32_t)id);
    if (channel >= peer->channels)
        return fail_peer(error, PARCEL_EINVAL, id,
                         "there is no channel %" PRIu32 " to peer %" PRIu64
                         ", only 0 to %d: raise the channels option at both ends",
                         channel, id, peer->channels - 1);
    return create(lane, peer, channel, stream, error);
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
    free(stream);
}

/* Operations that a link still holds, and kept parcels, end later and hold the stream till then. */
static void bury(struct stream *stream)
{
    stream->buried = true;
    flush_abandon(stream);
    sender_abandon(stream);
    outbox_abandon(stream);
    backlog_abandon(stream);
    reader_abandon(stream);
    inbox_abandon(stream);
    receiver_abandon(stream);
    stream_drop(stream);
}

void streams_bury_lost(struct lane *lane)
{
    for (size_t slot = 0; slot < lane->route_count; slot++) {
        struct route *route = lane->routes[slot];
        if (!route || peer_lives(peers_at(&lane->engine->peers, (uint32_t)slot)))
            continue;
        lane->routes[slot] = NULL;
        for (uint32_t channel = 0; channel < route->channels; channel++)
            if (route->streams[channel])
                bury(route->streams[channel]);
        free(route);
    }
}

void stream_reject(struct stream *stream, const char *offence)
{
    lane_count(stream->lane, PACKETS_DROPPED, 1);
    peer_fail(stream->lane->engine, stream->peer, "it sent %s", offence);
}

bool stream_link_accepted(struct stream *stream, int status, unsigned *refusals)
{
    if (likely(status == 0)) {
        *refusals = 0;
        return true;
    }
    lane_count(stream->lane, status == PARCEL_EAGAIN ? STALLS_LINK : RETRIES, 1);
    if (status != PARCEL_EAGAIN && ++*refusals == RAIL_ATTEMPTS)
        peer_fail(stream->lane->engine, stream->peer, "%s", stream->rail->link->trouble.text);
    stream_retry_later(stream);
    return false;
}

void stream_lacks(struct stream *stream, enum shortage shortage)
{
    stream->watchdog.shortage = shortage;
    watchdog_watch(stream);
    stream_retry_later(stream);
}
