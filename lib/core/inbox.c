/* What a packet brings besides parcels that can be handled at once: it acts on control messages,
 * makes the stream for a first packet, and keeps the packets that have to wait. */
#include "core/receive.h"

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

/* Only ranks are given keys. A port that has never had a window refuses. */
static bool take_key_control(struct stream *stream, const struct wire_control *control)
{
    const struct key_service *service = stream->lane->context->key_service;
    bool asks = control->kind == WIRE_CONTROL_ASK_KEY;
    if (peer_is_guest(stream->peer) || !stream->link->traits.has_one_sided ||
        (asks && !controls_reserve(stream, 1)))
        return false;
    if (!service && asks)
        controls_send(stream, (struct wire_control){WIRE_CONTROL_KEY, .c = control->c});
    return !service || service->take_control(stream, control);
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
    case WIRE_CONTROL_ASK_KEY:
    case WIRE_CONTROL_KEY:
    case WIRE_CONTROL_RETURN_KEY:
        return take_key_control(stream, control);
    default:
        return false;
    }
}

void inbox_take_answers(struct stream *stream, struct wire_header header,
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

void inbox_queue_packet(struct stream *stream, struct link_packet *packet)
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
    if (status == 0 && inbox_take_header(stream, packet, header))
        inbox_queue_packet(stream, packet);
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
