/* Takes packets in from the links. It checks each against its stream's credit, acts on its control
 * messages, and then passes it to receive.c, or queues it until its stream's turn. */
#include "core/receive.h"

enum { EVENTS_PER_PASS = 32 };

void inbox_report_handled(struct stream *stream)
{
    if (stream->flush.reported >= min_u64(stream->flush.wanted, stream->inbox.handled))
        return;
    if (!controls_reserve(stream, 1)) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return;
    }
    stream->flush.reported = stream->inbox.handled;
    controls_send(stream,
                  (struct wire_control){.kind = WIRE_CONTROL_HANDLED, .a = stream->flush.reported});
}

/* False if it breaks the protocol. */
static bool take_control(struct stream *stream, const struct wire_control *control)
{
    switch (control->kind) {
    case WIRE_CONTROL_ACK:
    case WIRE_CONTROL_NO_ACTION:
    case WIRE_CONTROL_WITHDRAWN:
        return lend_take_control(stream, control);
    case WIRE_CONTROL_NO_REPLY:
        call_refuse(stream, control->c, PARCEL_ENOREPLY);
        return true;
    case WIRE_CONTROL_WITHDRAW:
        withdraw_take_request(stream, control->a);
        return true;
    case WIRE_CONTROL_WINDOW:
    case WIRE_CONTROL_RECLAIM:
    case WIRE_CONTROL_RETURN:
        return credit_take_control(stream, control);
    case WIRE_CONTROL_FLUSH:
        stream->flush.wanted = max_u64(stream->flush.wanted, control->a);
        inbox_report_handled(stream);
        return true;
    case WIRE_CONTROL_HANDLED:
        if (control->a <= stream->outbox.parcels)
            stream->flush.confirmed = max_u64(stream->flush.confirmed, control->a);
        return control->a <= stream->outbox.parcels;
    case WIRE_CONTROL_HOLD_ACKS:
        stream->outbox.holds_acks = control->a;
        stream_schedule_transmit(stream);
        return true;
    case WIRE_CONTROL_GATHER:
    case WIRE_CONTROL_RESULT:
    case WIRE_CONTROL_GOODBYE:
        return stream->lane->context->take_collective_control(stream, control);
    default:
        return false;
    }
}

OUT_OF_LINE static void take_answers(struct stream *stream, struct wire_header header,
                                     const unsigned char *controls)
{
    bool is_sound = true;
    for (unsigned index = 0; is_sound && index < header.control_count; index++) {
        struct wire_control control;
        memcpy(&control, controls + index * sizeof control, sizeof control);
        is_sound = take_control(stream, &control);
    }
    if (!is_sound || !lend_take_acks(stream, header.acks))
        stream_reject(stream, "a control message that answers nothing");
    stream->credit.left += header.credit * (uint32_t)WIRE_CREDIT_UNIT;
    if (header.credit > 0 && stream->outbox.lacks_credit)
        stream_schedule_transmit(stream);
}

/* Returns whether the packet has parcels. If so, its size then leaves out the control messages. */
static IN_LINE bool take_header(struct stream *stream, struct link_packet *packet,
                                struct wire_header header)
{
    size_t size = packet->size - sizeof header - header.control_count * sizeof(struct wire_control);
    uint32_t charge = wire_charge(size, header.record_count);
    stream->bytes_received += packet->size;
    if (unlikely(size > packet->size) || (header.record_count == 0 ? size > 0 : size == 0))
        return stream_reject(stream, "a packet whose header contradicts its size");
    if (unlikely(charge > stream->credit.limit - stream->credit.arrived))
        return stream_reject(stream, "more than its credit allows");
    stream->credit.arrived += charge;
    packet->size = sizeof header + size;
    packet->charge = charge;
    packet->record_count = header.record_count;
    if (wire_get((const void *)&header) & WIRE_HEADER_ANSWERS)
        take_answers(stream, header, packet->data + packet->size);
    return size > 0;
}

/* Copies the packets that have to wait, so that a slow stream never holds the buffers that the
 * link needs for the others. The newest are the borrowed ones. */
void inbox_return_buffers(struct stream *stream)
{
    struct inbox *inbox = &stream->inbox;
    const size_t offset = wire_padded(sizeof(struct link_packet));
    for (struct list *node = inbox->packets.previous; inbox->borrowed > 0; node = node->previous) {
        struct link_packet *packet = packet_at(node);
        if (!packet->lender)
            continue;
        struct link_packet *copy = cache_take(&stream->lane->cache, offset + packet->size);
        if (!copy) {
            stream_lacks(stream, SHORT_OF_MEMORY);
            return;
        }
        *copy = *packet;
        copy->lender = NULL;
        copy->data = memcpy((unsigned char *)copy + offset, packet->data, packet->size);
        list_insert_before(node, &copy->node);
        list_remove(node);
        packet_discard(stream->lane, packet);
        inbox->borrowed--;
        node = &copy->node;
    }
}

static void queue_packet(struct stream *stream, struct link_packet *packet)
{
    struct inbox *inbox = &stream->inbox;
    list_append(&inbox->packets, &packet->node);
    inbox->borrowed++;
    if (inbox->state == INBOX_IDLE)
        inbox->state = INBOX_WAITING;
    stream_schedule_receive(stream);
}

/* Returns false if memory is short. */
OUT_OF_LINE static bool route(struct lane *lane, struct link_packet *packet)
{
    struct peer *peer = packet->from->route->peer;
    struct stream *stream = NULL;
    struct wire_header header = {0};
    int status = PARCEL_EINVAL;
    memcpy(&header, packet->data, min_u64(packet->size, sizeof header));
    uint32_t channel = (uint32_t)header.stream / STREAM_KINDS;
    if (packet->size >= sizeof header && lane_of_channel(lane->context, channel) == lane)
        status = stream_open(lane, peer->id, channel, header.stream % STREAM_KINDS, &stream, NULL);
    if (status == PARCEL_ENOMEM)
        return false;
    list_remove(&packet->node);
    if (status < 0 && peer_lives(peer))
        peer_fail(peer, "it sent a packet for no stream");
    lane->counters.of[PACKETS_DROPPED] += status < 0;
    if (status == 0 && take_header(stream, packet, header))
        queue_packet(stream, packet);
    else
        packet_discard(lane, packet);
    return true;
}

void inbox_route_again(struct lane *lane)
{
    while (!list_empty(&lane->unrouted)) {
        struct route *held = packet_at(lane->unrouted.next)->from->route;
        if (!route(lane, packet_at(lane->unrouted.next)))
            return;
        route_drop(held);
    }
    lane->work &= ~(unsigned)WORK_ROUTE;
}

static IN_LINE void take_packet(struct lane *lane, struct link_packet *packet, bool may_handle)
{
    struct route *from = packet->from->route;
    struct wire_header header = {0};
    struct stream *stream = NULL;
    lane->counters.of[PACKETS_RECEIVED]++;
    lane->counters.of[BYTES_RECEIVED] += packet->size;
    if (likely(packet->size >= sizeof header && !(lane->work & WORK_ROUTE))) {
        memcpy(&header, packet->data, sizeof header);
        stream = likely(header.stream < from->stream_count) ? from->streams[header.stream] : NULL;
    }
    if (unlikely(!stream)) {
        from->holds++;
        list_append(&lane->unrouted, &packet->node);
        lane->work |= WORK_ROUTE;
        inbox_route_again(lane);
    } else if (!take_header(stream, packet, header)) {
        packet_discard(lane, packet);
    } else if (likely(may_handle && stream->inbox.state == INBOX_IDLE && !lane_deferred(lane) &&
                      peer_lives(stream->peer))) {
        receive_packet(stream, packet);
    } else { /* deferred work goes first, so that a guest is announced before its first parcel */
        queue_packet(stream, packet);
        if (!may_handle && stream->link->traits.has_costly_packets)
            inbox_return_buffers(stream); /* no pass may come for long */
    }
}

OUT_OF_LINE void inbox_take_events(struct lane *lane, struct link *link, struct link_event *event,
                                   bool may_handle)
{
    int left = EVENTS_PER_PASS;
    do {
        lane_count_progress(lane);
        if (likely(event->packet)) {
            event->packet->lender = link;
            event->packet->is_alone = event->is_alone;
            take_packet(lane, event->packet, may_handle);
        } else if (event->op) {
            endpoint_end(event->op, event->status);
        }
    } while (!event->is_alone && --left > 0 && link->methods->poll(link, event, 1));
    if (unlikely(link->owes))
        lane->work |= WORK_PUSH_FABRIC;
}
