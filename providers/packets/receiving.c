/* Finds each packet's connection, and puts the packets in order. */
#include "base/cache.h"
#include "packets/state.h"

#include <string.h>

enum { HEADER_SIZE = sizeof(struct packet_header), COPY_OFFSET = 128 };
static_assert(sizeof(struct link_packet) <= COPY_OFFSET, "a copy's bytes follow it");

/* What a packet can hold that takes no credit. */
#define UNCREDITED_BYTES (4 * KIB)

static struct link_packet *discard(struct packets *self, struct link_packet *packet)
{
    self->inner->methods->recycle(self->inner, packet);
    packets_after(self, 0);
    return NULL;
}

static struct link_packet *drop(struct packets *self, struct link_packet *packet)
{
    self->link.counters->of[PACKETS_DROPPED]++;
    return discard(self, packet);
}

static struct link_packet *put_off(struct packets *self, struct link_packet *packet)
{
    list_append(&self->put_off, &packet->node);
    self->link.is_disarmed = true;
    return NULL;
}

void packets_recycle(struct link *link, struct link_packet *packet)
{
    if (unlikely(packet->is_copy_of_early)) {
        cache_give(link->cache, packet);
        return;
    }
    packet->data -= HEADER_SIZE;
    discard(packets_of(link), packet);
}

void packets_drop_from(struct packets *self, struct list *packets,
                       const struct link_connection *connection)
{
    list_each (struct link_packet, packet, packets, node)
        if (!connection || packet->from == connection) {
            list_remove(&packet->node);
            packets_recycle(&self->link, packet);
        }
}

static struct packets_peer *find_sender(const struct packets *self,
                                        const struct packet_header *header)
{
    struct hash_node *node =
        hash_table_find(&self->peers, packets_key(header->source, header->lane));
    struct packets_peer *peer = node ? container_of(node, struct packets_peer, by_slot) : NULL;
    return peer && peer->header.token == header->token ? peer : NULL;
}

/* A count that could not be ahead is from a header that has been overtaken. */
static void learn(struct packets *self, struct packets_peer *peer,
                  const struct packet_header *header)
{
    struct link_connection *connection = peer->connection;
    uint32_t more = (header->received - connection->delivered) & PACKET_NUMBER_MASK;
    if (more <= connection->sent - connection->delivered)
        connection->delivered += more;
    if (unlikely(header->flags & PACKET_PROBE))
        packets_owe(self, peer, PACKET_ANSWER);
    if (unlikely(header->flags & PACKET_ANSWER)) {
        connection->answers++;
        peer->is_in_doubt = false;
    }
}

/* It is copied, since the link beneath needs its buffers for the packets that fill the gap. */
static struct link_packet *keep_early(struct packets *self, struct packets_peer *peer,
                                      struct link_packet *packet, uint32_t ahead)
{
    size_t size = packet->size - HEADER_SIZE;
    struct list *before = peer->early.previous;
    while (before != &peer->early && packet_at(before)->sequence - peer->received > ahead)
        before = before->previous;
    if (ahead >= PACKETS_MOST_IN_FLIGHT ||
        (before != &peer->early && packet_at(before)->sequence - peer->received == ahead) ||
        peer->early_bytes >
            peer->connection->receive_window + PACKETS_MOST_IN_FLIGHT * UNCREDITED_BYTES)
        return drop(self, packet);
    struct link_packet *copy = cache_take(self->link.cache, COPY_OFFSET + size);
    if (!copy)
        return put_off(self, packet);
    *copy = (struct link_packet){(unsigned char *)copy + COPY_OFFSET, size, peer->connection,
                                 .sequence = peer->received + ahead, .is_copy_of_early = true};
    memcpy(copy->data, packet->data + HEADER_SIZE, size);
    list_insert_before(before->next, &copy->node);
    peer->early_bytes += size;
    return discard(self, packet);
}

static void count_received(struct packets *self, struct packets_peer *peer)
{
    peer->received++;
    if (unlikely(peer->overtaken > 0) && --peer->overtaken == 0)
        packets_owe(self, peer, PACKET_ANSWER);
}

/* Returns the packet if it is its connection's next. */
static struct link_packet *take(struct packets *self, struct link_packet *packet)
{
    struct packet_header header;
    if (unlikely(packet->size < HEADER_SIZE))
        return drop(self, packet);
    memcpy(&header, packet->data, HEADER_SIZE);
    struct packets_peer *peer = find_sender(self, &header);
    if (unlikely(!peer)) {
        int status = self->link.greet(&self->link, header.source, header.lane, header.token);
        if (status == PARCEL_EAGAIN)
            return put_off(self, packet);
        peer = find_sender(self, &header);
    }
    if (unlikely(!peer || peer->is_abandoned))
        return drop(self, packet);
    if (unlikely(header.flags & PACKET_GREETING))
        return discard(self, packet);
    uint32_t ahead = (header.sequence - peer->received) & PACKET_NUMBER_MASK;
    learn(self, peer, &header);
    if (unlikely(ahead > 0) && header.flags & PACKET_PROBE && ahead <= PACKETS_MOST_IN_FLIGHT)
        peer->overtaken = (uint32_t)max_u64(peer->overtaken, ahead + (packet->size > HEADER_SIZE));
    if (packet->size == HEADER_SIZE)
        return discard(self, packet);
    if (unlikely(ahead > 0))
        return keep_early(self, peer, packet, ahead);
    count_received(self, peer);
    while (unlikely(!list_empty(&peer->early)) &&
           packet_at(peer->early.next)->sequence == peer->received) {
        peer->early_bytes -= packet_at(peer->early.next)->size;
        list_append(&self->ready, list_pop(&peer->early));
        peer->unclaimed++;
        count_received(self, peer);
    }
    packet->data += HEADER_SIZE;
    packet->size -= HEADER_SIZE;
    packet->from = peer->connection;
    packet->is_copy_of_early = false;
    return packet;
}

static bool has_retries(const struct packets *self)
{
    return self->link.owes || !list_empty(&self->failed) || !list_empty(&self->put_off);
}

/* Whatever it has for the core is first in `ready`, unless it is returned. */
static struct link_event retry(struct packets *self)
{
    struct list waiting;
    packets_push(&self->link);
    list_move(&waiting, &self->put_off);
    while (!list_empty(&waiting)) {
        struct list *before = self->ready.previous;
        struct link_packet *packet = take(self, packet_at(list_pop(&waiting)));
        if (!packet)
            continue;
        list_insert_before(before->next, &packet->node);
        packets_peer_at(packet->from->address)->unclaimed++;
    }
    struct link_event event = {0};
    for (size_t left = list_length(&self->failed); left > 0 && !event.op; left--)
        event = packets_post_again(self);
    return event;
}

static struct link_event take_event(struct packets *self, struct link_event event)
{
    packets_after(self, event.status);
    if (event.packet)
        return (struct link_event){.packet = take(self, event.packet)};
    return event.op ? packets_end_op(self, event) : event;
}

static struct link_event take_ready(struct packets *self)
{
    struct link_packet *packet = packet_at(list_pop(&self->ready));
    packets_peer_at(packet->from->address)->unclaimed--;
    return (struct link_event){.packet = packet};
}

int packets_poll(struct link *link, struct link_event *event, int most)
{
    struct packets *self = packets_of(link);
    (void)most;
    if (self->next_event == self->last_event && list_empty(&self->ready)) {
        if (unlikely(has_retries(self)) && (*event = retry(self)).op)
            return 1;
        self->inner->counters = link->counters;
        int count = self->inner->methods->poll(self->inner, self->events, count_of(self->events));
        packets_after(self, 0);
        if (count == 0 && list_empty(&self->ready))
            return 0;
        self->next_event = self->events;
        self->last_event = self->events + count;
    }
    *event = unlikely(!list_empty(&self->ready)) ? take_ready(self)
                                                 : take_event(self, *self->next_event++);
    event->is_alone = self->next_event == self->last_event && list_empty(&self->ready);
    link->is_disarmed |= !event->is_alone;
    return 1;
}
