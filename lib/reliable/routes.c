/* Makes streams on first contact, and takes them apart when their peer is lost. */
#include "reliable/routes.h"

#include "base/error.h"
#include "reliable/credit.h"
#include "reliable/outbox.h"
#include "reliable/state.h"
#include "reliable/stream.h"

#include <inttypes.h>
#include <stdlib.h>

static inline const struct route *find_route(const struct lane *lane, parcel_peer id)
{
    uint32_t slot = (uint32_t)id;
    const struct reliable_lane *mine = lane->reliable;
    const struct route *route = likely(slot < mine->route_count) ? mine->routes[slot] : NULL;
    return likely(route && route->id == id) ? route : NULL;
}

struct stream *stream_find(const struct lane *lane, parcel_peer id, uint32_t channel,
                           enum stream_kind kind)
{
    const struct route *route = find_route(lane, id);
    size_t number = stream_number(channel, kind);
    return likely(route && number < route->stream_count) ? route->streams[number] : NULL;
}

struct stream *stream_find_first(const struct lane *lane, parcel_peer id)
{
    const struct route *route = find_route(lane, id);
    return likely(route) ? route->streams[STREAM_PARCELS] : NULL;
}

/* A slot is not reused while any route holds its peer, so a route that is there is this peer's. */
static struct route *route_to(struct lane *lane, struct peer *peer)
{
    struct reliable_lane *mine = lane->reliable;
    uint32_t slot = (uint32_t)peer->id;
    if (slot >= mine->route_count) {
        size_t count = max_u64(lane->context->ranks, 2 * (size_t)slot);
        struct route **routes = realloc(mine->routes, count * sizeof(struct route *));
        if (!routes)
            return NULL;
        memset(routes + mine->route_count, 0, (count - mine->route_count) * sizeof(struct route *));
        mine->routes = routes;
        mine->route_count = count;
    }
    if (!mine->routes[slot]) {
        size_t count = (size_t)peer->channels * STREAM_KINDS;
        struct route *route = calloc(1, sizeof *route + count * sizeof(struct stream *));
        if (!route)
            return NULL;
        *route = (struct route){.id = peer->id, .peer = peer, .stream_count = count};
        peer_hold(peer);
        mine->routes[slot] = route;
    }
    return mine->routes[slot];
}

static void init(struct stream *stream)
{
    struct reliable_stream *state = state_of(stream);
    struct list *lists[] = {&state->in_receive,       &state->in_transmit,
                            &state->in_retry,         &state->in_delayed,
                            &state->in_pushed,        &state->events.in_lane,
                            &state->watchdog.in_lane, &state->backlog.in_lane,
                            &state->inbox.early,      &state->inbox.ready};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    list_append(&stream->lane->reliable->streams, &state->in_lane);
    peer_hold(stream->peer);
    credit_init(stream);
    outbox_init(stream);
}

/* Whether packets could be lost until a probe has been answered. */
static bool is_path_in_doubt(const struct stream *stream, const struct route *route)
{
    if (!stream->link->traits.loses_first_packets)
        return false;
    for (size_t number = 0; number < route->stream_count; number++)
        if (route->streams[number] && route->streams[number] != stream &&
            state_of(route->streams[number])->credit.packet_window > 0 &&
            route->streams[number]->address == stream->address)
            return false;
    return true;
}

static int resolve(struct stream *stream)
{
    const struct peer *peer = stream->peer;
    unsigned lane = stream->channel % peer->lanes;
    struct wire_name name = peer_link_name(peer, lane);
    struct link_peer far = {name.bytes,         name.size,      peer->token, {0},
                            (uint32_t)peer->id, peer->our_slot, lane,        peer_is_guest(peer)};
    struct wire_header greeting = outbox_greeting(stream);
    static_assert(sizeof greeting == sizeof far.greeting, "a greeting is a bare header");
    memcpy(far.greeting, &greeting, sizeof greeting);
    return stream->link->methods->resolve(stream->link, &far, &stream->address);
}

static void hold_back_if_need_be(struct stream *stream, const struct route *route)
{
    struct reliable_stream *state = state_of(stream);
    state->outbox.lacks_credit = state->lacks_address; /* which keeps packets off the fast path */
    if (!state->lacks_address && !is_path_in_doubt(stream, route))
        return;
    state->credit.packet_window = 0;
    if (!state->lacks_address)
        stream_signal(stream, WIRE_PROBE);
}

void routes_resolve_new_addresses(struct lane *lane)
{
    for (struct stream *stream = NULL;
         lane->reliable->lacking_addresses > 0 && (stream = streams_after(lane, stream)) != NULL;) {
        struct reliable_stream *state = state_of(stream);
        if (!state->lacks_address || !peer_has_address(stream->peer) || !peer_lives(stream->peer))
            continue;
        if (resolve(stream) < 0) {
            peer_fail(stream->peer, "%s", stream->link->trouble.text);
            continue;
        }
        state->lacks_address = false;
        lane->reliable->lacking_addresses--;
        credit_set_window(stream, log2_floor(state->credit.window));
        hold_back_if_need_be(stream, lane->reliable->routes[(uint32_t)stream->peer->id]);
        stream_schedule_transmit(stream);
    }
}

static int create(struct lane *lane, struct peer *peer, uint32_t channel, enum stream_kind kind,
                  struct stream **created, parcel_error *error)
{
    if (channel >= peer->channels)
        return fail_peer(error, PARCEL_EINVAL, peer->id,
                         "there is no channel %" PRIu32 " to peer %" PRIu64
                         ", only 0 to %d: raise the channels option at both ends",
                         channel, peer->id, peer->channels - 1);
    struct route *route = route_to(lane, peer);
    struct reliable_stream *state = route ? malloc(sizeof *state) : NULL;
    if (!state)
        return fail_plainly(error, PARCEL_ENOMEM);
    struct endpoint *endpoint = lane_endpoint(lane, peer->transport);
    struct link *link = endpoint_link(endpoint);
    struct stream *stream = &state->stream;
    *state = (struct reliable_stream){
        {lane, peer, endpoint, link, .channel = channel, .kind = kind}, .holds = 1};
    state->lacks_address = !peer_has_address(peer);
    int status = state->lacks_address ? 0 : resolve(stream);
    if (status < 0) {
        free(state);
        if (status == PARCEL_ENOMEM && peer_lives(peer))
            return fail_plainly(error, status);
        peer_fail(peer, "%s", link->trouble.text);
        return peer_explain_status(peer, error);
    }
    init(stream);
    lane->reliable->lacking_addresses += state->lacks_address;
    if (!lane->context->reliable->callbacks->open(stream)) {
        stream_drop(stream);
        return fail_plainly(error, PARCEL_ENOMEM);
    }
    hold_back_if_need_be(stream, route);
    route->streams[stream_number(channel, kind)] = stream;
    *created = stream;
    peer_contact(peer);
    return 0;
}

__attribute__((noinline)) static int open_slowly(struct lane *lane, parcel_peer id,
                                                 uint32_t channel, enum stream_kind kind,
                                                 struct stream **stream, parcel_error *error)
{
    struct peer *peer = NULL;
    int status = peers_hold(lane->context->peers, id, &peer, error);
    if (!peer)
        return status;
    status = create(lane, peer, channel, kind, stream, error);
    peer_drop(peer);
    return status;
}

int stream_open(struct lane *lane, parcel_peer id, uint32_t channel, enum stream_kind kind,
                struct stream **stream, parcel_error *error)
{
    *stream = stream_find(lane, id, channel, kind);
    if (unlikely(!*stream))
        return open_slowly(lane, id, channel, kind, stream, error);
    return likely(peer_lives((*stream)->peer)) ? 0 : peer_explain_status((*stream)->peer, error);
}

void stream_destroy(struct stream *stream)
{
    struct reliable_stream *state = state_of(stream);
    struct link *link = endpoint_link(stream->endpoint);
    list_remove(&state->in_lane);
    list_remove(&state->in_receive);
    list_remove(&state->in_transmit);
    list_remove(&state->in_retry);
    list_remove(&state->in_delayed);
    list_remove(&state->in_pushed);
    list_remove(&state->watchdog.in_lane);
    credit_destroy(stream);
    free(state->outbox.controls);
    stream->lane->reliable->lacking_addresses -= state->lacks_address;
    if (link && link->methods->forget && !state->lacks_address)
        link->methods->forget(link, stream->address);
    peer_drop(stream->peer);
    free(state);
}

static void tear_down(struct stream *stream, void (*abandon)(struct stream *stream))
{
    state_of(stream)->is_torn_down = true;
    if (stream->link->methods->abandon && !state_of(stream)->lacks_address)
        stream->link->methods->abandon(stream->link, stream->address);
    abandon(stream);
    stream_drop(stream);
}

void routes_tear_down_lost(struct lane *lane, void (*abandon)(struct stream *stream))
{
    for (size_t slot = 0; slot < lane->reliable->route_count; slot++) {
        struct route *route = lane->reliable->routes[slot];
        if (!route || peer_lives(route->peer))
            continue;
        lane->reliable->routes[slot] = NULL;
        for (size_t number = 0; number < route->stream_count; number++)
            if (route->streams[number])
                tear_down(route->streams[number], abandon);
        peer_drop(route->peer);
        free(route);
    }
}
