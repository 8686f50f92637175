/* Makes outgoing packets, and ends them when the link has finished. */
#include "reliable/packet.h"

#include "reliable/backlog.h"
#include "reliable/headers.h"

/* The receiver drops a number that it has seen, so sending again never delivers twice. */
static void packet_ended(struct posted *posted, int status)
{
    struct packet *packet = container_of(posted, struct packet, posted);
    struct stream *stream = packet->stream;
    if (status < 0)
        stream_count_link_error(stream, &packet->attempts);
    if (status == 0 || !peer_lives(stream->peer)) {
        packet_destroy(packet);
        return;
    }
    lane_count(stream->lane, RETRIES, 1);
    list_append(&state_of(stream)->outbox.failed, &packet->in_outbox);
    stream_retry_later(stream);
}

struct packet *packet_create(struct stream *stream, size_t capacity)
{
    struct packet *packet = stream_take_memory(stream, sizeof *packet);
    unsigned char *bytes = packet ? stream_take_memory(stream, capacity) : NULL;
    if (!bytes) {
        stream_give_memory(stream, packet);
        return NULL;
    }
    *packet = (struct packet){.bytes = bytes,
                              .size = HEADER_SIZE,
                              .capacity = (uint32_t)capacity,
                              .stream = stream,
                              .posted.ended = packet_ended};
    list_init(&packet->in_outbox);
    stream_hold(stream);
    return packet;
}

void packet_destroy(struct packet *packet)
{
    struct stream *stream = packet->stream;
    list_remove(&packet->in_outbox);
    if (packet->controls_size > 0) {
        state_of(stream)->outbox.sending_controls--;
        lane_tell_idle_waiters(stream->lane);
    }
    if (packet->tail_owner)
        packet->tail_owner->returned(packet->tail_owner);
    endpoint_deregister(stream->endpoint, packet->mr);
    backlog_release(stream, &packet->reservation);
    stream_give_memory(stream, packet->bytes);
    stream_give_memory(stream, packet);
    stream_drop(stream);
}

uint32_t packet_charge(const struct packet *packet)
{
    return wire_charge(packet->size - HEADER_SIZE + (uint32_t)packet->tail.size,
                       packet->record_count);
}

__attribute__((noinline)) bool packet_replace_tail(struct packet *packet)
{
    struct stream *stream = packet->stream;
    size_t size = packet->size + packet->tail.size;
    unsigned char *bytes = stream_take_memory(stream, size);
    if (!bytes) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return false;
    }
    memcpy(memset(bytes, 0, size), packet->bytes, packet->size);
    endpoint_deregister(stream->endpoint, packet->mr);
    stream_give_memory(stream, packet->bytes);
    packet->mr = NULL;
    packet->bytes = bytes;
    packet->size = packet->capacity = (uint32_t)size;
    packet->tail.size = 0;
    return true;
}
