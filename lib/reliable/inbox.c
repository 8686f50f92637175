/* Sorts packets into their streams, and into order. */
#include "reliable/inbox.h"

#include "lane/polling.h"
#include "reliable/credit.h"
#include "reliable/routes.h"
#include "reliable/state.h"
#include "reliable/stream.h"
#include <assert.h>

/* A copy's bytes follow its link_packet. A packet's `owner` is its link, or NULL for a copy. */
#define COPY_OFFSET round_up(sizeof(struct link_packet), WIRE_ALIGNMENT)

enum { JOINED_SIZE = 4096, LARGEST_TO_JOIN = 120 };
static_assert(EVENTS_PER_POLL * LARGEST_TO_JOIN + 2 * sizeof(struct link_packet) <= JOINED_SIZE,
              "a poll's packets must fit");

static struct link_packet *packet_at(struct list *node)
{
    return container_of(node, struct link_packet, in_engine);
}

static void discard(struct lane *lane, struct link_packet *packet)
{
    struct link *link = packet->owner;
    if (link)
        link->methods->recycle(link, packet);
    else
        cache_give(lane_cache(lane), packet);
}

static void drop(struct lane *lane, struct link_packet *packet, const char *what)
{
    log_line(&lane->context->log, LOG_LEVEL_DEBUG, "dropped %s", what);
    lane_count(lane, PACKETS_DROPPED, 1);
    discard(lane, packet);
}

static void queue_for_receiver(struct stream *stream, struct link_packet *packet)
{
    list_append(&state_of(stream)->inbox.ready, &packet->in_engine);
    state_of(stream)->inbox.borrowed += packet->owner != NULL;
}

__attribute__((noinline)) static void take_controls(struct stream *stream,
                                                    const unsigned char *controls, unsigned count)
{
    for (unsigned index = 0; index < count; index++) {
        struct wire_control control = wire_control_at(controls, index);
        if (!stream->lane->context->reliable->callbacks->take_control(stream, &control)) {
            stream_reject(stream, "a control message that answers nothing");
            return;
        }
    }
}

/* The packet is the next in sequence. */
static void accept_next(struct stream *stream, struct link_packet *packet,
                        const struct wire_packet *parsed)
{
    state_of(stream)->credit.received++;
    take_controls(stream, parsed->records.end, parsed->header.control_count);
    if (packet->charge == 0)
        discard(stream->lane, packet);
    else
        queue_for_receiver(stream, packet);
}

static void accept_early_ones(struct stream *stream)
{
    struct inbox *inbox = &state_of(stream)->inbox;
    while (!list_empty(&inbox->early) &&
           packet_at(inbox->early.next)->sequence == state_of(stream)->credit.received) {
        struct link_packet *packet = packet_at(list_pop(&inbox->early));
        struct wire_packet parsed = {0};
        inbox->borrowed -= packet->owner != NULL;
        wire_parse_packet(packet->data, packet->size, &parsed); /* checked when it came */
        accept_next(stream, packet, &parsed);
    }
}

/* Where an early packet belongs, or NULL if its number has been seen. */
static struct list *place_for(struct stream *stream, uint32_t sequence)
{
    struct list *early = &state_of(stream)->inbox.early;
    if (comes_after(state_of(stream)->credit.received, sequence))
        return NULL;
    struct list *before = early->previous;
    while (before != early && comes_after(packet_at(before)->sequence, sequence))
        before = before->previous;
    return before != early && packet_at(before)->sequence == sequence ? NULL : before->next;
}

static void take_numbered(struct stream *stream, struct link_packet *packet,
                          const struct wire_packet *parsed)
{
    struct credit *credit = &state_of(stream)->credit;
    const struct wire_header *header = &parsed->header;
    int32_t ahead = (int16_t)(uint16_t)(header->sequence - credit->received);
    uint32_t sequence = credit->received + (uint32_t)ahead;
    uint32_t charge =
        wire_charge((uint32_t)(parsed->records.end - parsed->records.at), header->record_count);
    bool is_next = sequence == credit->received;
    struct list *place = is_next ? NULL : place_for(stream, sequence);
    if (unlikely(!is_next && !place)) {
        drop(stream->lane, packet, "a repeated packet");
        return;
    }
    if (unlikely(sequence - credit->received >= CREDIT_MAX_PACKETS ||
                 charge > credit->limit_told - credit->arrived)) {
        stream_reject(stream, "more than its credit allows");
        discard(stream->lane, packet);
        return;
    }
    credit->arrived += charge;
    packet->sequence = sequence;
    packet->charge = charge;
    packet->record_count = header->record_count;
    packet->records_end = (uint32_t)(parsed->records.end - packet->data);
    if (likely(is_next)) {
        accept_next(stream, packet, parsed);
        accept_early_ones(stream);
    } else {
        list_insert_before(place, &packet->in_engine);
        state_of(stream)->inbox.borrowed++;
    }
    stream_schedule_receive(stream);
}

static bool is_from(struct lane *lane, const struct peer *peer, const struct link *link,
                    const struct wire_header *header)
{
    return peer && peer->token == header->token &&
           endpoint_link(lane_endpoint(lane, peer->transport)) == link && peer_lives(peer);
}

static struct stream *known_stream(const struct lane *lane, const struct wire_header *header)
{
    const struct reliable_lane *mine = lane->reliable;
    const struct route *route =
        header->source < mine->route_count ? mine->routes[header->source] : NULL;
    return route && header->channel < route->stream_count ? route->streams[header->channel] : NULL;
}

/* Fails with ENOMEM if the packet must wait, for memory or for its guest's handshake to end; or
 * with something else for a packet that is not ours. */
static int find_stream(struct lane *lane, const struct link *link, const struct wire_header *header,
                       struct stream **stream)
{
    *stream = known_stream(lane, header);
    if (likely(*stream))
        return is_from(lane, (*stream)->peer, link, header) ? 0 : PARCEL_EINVAL;
    struct peer *peer = peers_hold_slot(lane->context->peers, header->source);
    uint32_t channel = header->channel / STREAM_KINDS;
    int status = !peer && peers_is_joining(lane->context->peers, header->source, header->token)
                     ? PARCEL_ENOMEM
                     : PARCEL_EINVAL;
    if (is_from(lane, peer, link, header) && lane_of_channel(lane->context, channel) == lane)
        status = stream_open(lane, peer->id, channel, header->channel % STREAM_KINDS, stream, NULL);
    if (peer)
        peer_drop(peer);
    return status;
}

__attribute__((noinline)) static void route(struct lane *lane, struct link_packet *packet)
{
    struct wire_packet parsed;
    struct stream *stream = NULL;
    const char *flaw = wire_parse_packet(packet->data, packet->size, &parsed);
    int status = flaw ? PARCEL_EINVAL : find_stream(lane, packet->owner, &parsed.header, &stream);
    if (status == 0 && unlikely(state_of(stream)->lacks_address))
        status = PARCEL_ENOMEM;
    if (unlikely(status < 0)) {
        if (status == PARCEL_ENOMEM)
            list_append(lane_queue(lane, QUEUE_UNROUTED), &packet->in_engine);
        else
            drop(lane, packet, flaw ? flaw : "a packet from no living peer");
        return;
    }
    if (unlikely(wire_is_greeting(&parsed.header))) {
        discard(lane, packet);
        return;
    }
    state_of(stream)->traffic.received += packet->size;
    credit_learn(&state_of(stream)->credit, &parsed.header);
    /* A header that has been overtaken may be from before a RECLAIM. */
    if (unlikely(UINT32_C(1) << parsed.header.window_log2 > state_of(stream)->credit.window) &&
        (int16_t)(uint16_t)(parsed.header.sequence - state_of(stream)->credit.received) >= 0)
        credit_set_window(stream, parsed.header.window_log2);
    if (unlikely(state_of(stream)->outbox.lacks_credit))
        stream_schedule_transmit(stream);
    if (unlikely(parsed.header.flags & WIRE_PROBE))
        stream_signal(stream, WIRE_ANSWER);
    if (unlikely(parsed.header.flags & WIRE_ANSWER)) {
        state_of(stream)->watchdog.answered = true;
        credit_set_window(
            stream,
            log2_floor(
                state_of(stream)->credit.window)); /* lets packets go, if it was waited for */
    }
    if (parsed.header.flags & WIRE_NUMBERED)
        take_numbered(stream, packet, &parsed);
    else
        discard(lane, packet);
}

/* The fast path, in the manner of TCP's header prediction: the next packet of a known stream, with
 * parcels in it. Any other is left untouched for route(). */
static inline struct stream *take_expected(struct lane *lane, const struct link *link,
                                           struct link_packet *packet)
{
    struct wire_header header;
    if (packet->size <= sizeof header)
        return NULL;
    memcpy(&header, packet->data, sizeof header);
    struct stream *stream = known_stream(lane, &header);
    if (!stream || stream->link != link || stream->peer->token != header.token)
        return NULL;
    struct credit *credit = &state_of(stream)->credit;
    size_t controls = header.control_count * sizeof(struct wire_control);
    uint32_t charge =
        wire_charge((uint32_t)(packet->size - sizeof header - controls), header.record_count);
    if (header.version != WIRE_VERSION || header.flags != WIRE_NUMBERED ||
        header.record_count == 0 || controls >= packet->size - sizeof header ||
        UINT32_C(1) << header.window_log2 != credit->window ||
        header.sequence != (uint16_t)credit->received ||
        charge > credit->limit_told - credit->arrived ||
        !list_empty(&state_of(stream)->inbox.early) || state_of(stream)->outbox.lacks_credit)
        return NULL;
    credit_learn(credit, &header);
    credit->arrived += charge;
    credit->received++;
    state_of(stream)->traffic.received += packet->size;
    packet->charge = charge;
    packet->record_count = header.record_count;
    packet->records_end = (uint32_t)(packet->size - controls);
    if (controls > 0)
        take_controls(stream, packet->data + packet->records_end, header.control_count);
    return stream;
}

/* Returns the packet's stream if the caller must still queue the packet, or handle it. */
static inline struct stream *take_packet(struct lane *lane, struct link *link,
                                         struct link_packet *packet)
{
    lane_count(lane, PACKETS_RECEIVED, 1);
    lane_count(lane, BYTES_RECEIVED, packet->size);
    packet->owner = link;
    struct stream *stream = take_expected(lane, link, packet);
    if (unlikely(!stream))
        route(lane, packet);
    return stream;
}

/* Small packets that come together are joined into one copy, as a NIC's receive offload would, so
 * that their handlers run as a batch. NULL if memory is short. */
static struct link_packet *begin_joining(struct stream *stream)
{
    struct link_packet *joined = stream_take_memory(stream, JOINED_SIZE);
    if (!joined)
        return NULL;
    *joined = (struct link_packet){(unsigned char *)joined + COPY_OFFSET,
                                   .size = sizeof(struct wire_header)};
    inbox_queue(stream, joined);
    return joined;
}

static inline void join(struct link *link, struct link_packet *joined, struct link_packet *packet)
{
    for (size_t at = sizeof(struct wire_header); at < packet->size;
         at += WIRE_ALIGNMENT, joined->size += WIRE_ALIGNMENT)
        memcpy(joined->data + joined->size, packet->data + at, WIRE_ALIGNMENT);
    joined->records_end = (uint32_t)joined->size;
    joined->charge += packet->charge;
    joined->record_count += packet->record_count;
    link->methods->recycle(link, packet);
}

__attribute__((noinline)) static void take_events(struct lane *lane, struct endpoint *endpoint,
                                                  const struct link_event *events, int count)
{
    struct link *link = endpoint_link(endpoint);
    struct link_packet *joined = NULL;
    const struct stream *joined_for = NULL;
    for (const struct link_event *event = events; event < events + count; event++) {
        struct link_packet *packet = event->packet;
        struct stream *stream = packet ? take_packet(lane, link, packet) : NULL;
        bool may_join =
            stream && count > 2 && packet->size <= LARGEST_TO_JOIN &&
            packet->records_end == packet->size &&
            packet->size % WIRE_ALIGNMENT == sizeof(struct wire_header) % WIRE_ALIGNMENT;
        if (may_join && stream != joined_for)
            joined = begin_joining(stream);
        joined_for = may_join && joined ? stream : NULL;
        if (joined_for)
            join(link, joined, packet);
        else if (stream)
            inbox_queue(stream, packet);
        else if (event->op)
            endpoint_end(endpoint, event->op, event->status);
    }
}

struct lone_packet inbox_poll(struct lane *lane)
{
    struct link_event events[EVENTS_PER_POLL];
    struct endpoint *endpoint = NULL;
    int count = lane_poll_self(lane, events);
    if (unlikely(count > 0))
        take_events(lane, lane_endpoint(lane, TRANSPORT_SELF), events, count);
    if ((count = lane_poll_second_link(lane, events)) > 0)
        take_events(lane, lane_endpoint(lane, TRANSPORT_FABRIC), events, count);
    count = lane_poll_first_link(lane, events, &endpoint);
    if (count == 1 && events->packet)
        return (struct lone_packet){take_packet(lane, endpoint_link(endpoint), events->packet),
                                    events->packet};
    if (count > 0)
        take_events(lane, endpoint, events, count);
    return (struct lone_packet){0};
}

void inbox_poll_and_queue(struct lane *lane)
{
    struct lone_packet lone = inbox_poll(lane);
    if (lone.stream)
        inbox_queue(lone.stream, lone.packet);
}

void inbox_queue(struct stream *stream, struct link_packet *packet)
{
    queue_for_receiver(stream, packet);
    stream_schedule_receive(stream);
}

void inbox_route_again(struct lane *lane)
{
    struct list waiting;
    list_move(&waiting, lane_queue(lane, QUEUE_UNROUTED));
    while (!list_empty(&waiting))
        route(lane, packet_at(list_pop(&waiting)));
}

static void discard_all(struct lane *lane, struct list *packets)
{
    while (!list_empty(packets))
        discard(lane, packet_at(list_pop(packets)));
}

void inbox_forget_unrouted(struct lane *lane)
{
    discard_all(lane, lane_queue(lane, QUEUE_UNROUTED));
}

void inbox_abandon(struct stream *stream)
{
    discard_all(stream->lane, &state_of(stream)->inbox.early);
    discard_all(stream->lane, &state_of(stream)->inbox.ready);
    state_of(stream)->inbox.borrowed = 0;
}

bool inbox_is_empty(const struct stream *stream)
{
    return list_empty(&state_of(stream)->inbox.ready);
}

struct link_packet *inbox_next(struct stream *stream)
{
    struct link_packet *packet = packet_at(list_pop(&state_of(stream)->inbox.ready));
    state_of(stream)->inbox.borrowed -= packet->owner != NULL;
    return packet;
}

void inbox_finish(struct stream *stream, struct link_packet *packet)
{
    state_of(stream)->credit.consumed += packet->charge;
    credit_raise_limit(&state_of(stream)->credit);
    inbox_give_back(stream->lane, packet);
}

void inbox_give_back(struct lane *lane, struct link_packet *packet)
{
    if (--packet->borrowers == 0)
        discard(lane, packet);
}

/* Goes from the back, where the newest and so the borrowed ones are. */
static bool copy_out(struct stream *stream, struct list *packets)
{
    for (struct list *node = packets->previous;
         node != packets && state_of(stream)->inbox.borrowed > 0; node = node->previous) {
        struct link_packet *packet = packet_at(node);
        if (!packet->owner)
            continue;
        struct link_packet *copy = stream_take_memory(stream, COPY_OFFSET + packet->size);
        if (!copy)
            return false;
        *copy = *packet;
        copy->owner = NULL;
        copy->data = memcpy((unsigned char *)copy + COPY_OFFSET, packet->data, packet->size);
        list_insert_before(node, &copy->in_engine);
        list_remove(node);
        discard(stream->lane, packet);
        state_of(stream)->inbox.borrowed--;
        node = &copy->in_engine;
    }
    return true;
}

void inbox_return_buffers(struct stream *stream)
{
    if (state_of(stream)->inbox.borrowed > 0 &&
        !(copy_out(stream, &state_of(stream)->inbox.early) &&
          copy_out(stream, &state_of(stream)->inbox.ready)))
        stream_lacks(stream, SHORT_OF_MEMORY);
}
