/* Packets are copied into a few buffers of the link's own, and reads are memcpy. */
#include "self/self.h"

#include <stdlib.h>
#include <string.h>

enum { PACKET_SIZE = 8192, BUFFER_COUNT = 32 };

struct buffer {
    struct link_packet packet;
    struct list node;
    _Alignas(16) unsigned char bytes[PACKET_SIZE];
};

struct self {
    struct link link;
    struct list spare, arrived, finished;
    struct buffer *buffers[BUFFER_COUNT]; /* made on first use, since most lanes need none */
    size_t buffer_count;
};

static struct self *self_of(struct link *link)
{
    return container_of(link, struct self, link);
}

static struct buffer *take_buffer(struct self *self)
{
    if (!list_empty(&self->spare))
        return container_of(list_pop(&self->spare), struct buffer, node);
    struct buffer *buffer = self->buffer_count < BUFFER_COUNT ? malloc(sizeof *buffer) : NULL;
    if (buffer)
        self->buffers[self->buffer_count++] = buffer;
    return buffer;
}

static int deliver(struct self *self, const struct link_piece *pieces, size_t count)
{
    struct buffer *buffer = take_buffer(self);
    if (!buffer)
        return PARCEL_EAGAIN;
    buffer->packet = (struct link_packet){.data = buffer->bytes};
    for (size_t i = 0; i < count; i++) {
        memcpy(buffer->bytes + buffer->packet.size, pieces[i].data, pieces[i].size);
        buffer->packet.size += pieces[i].size;
    }
    list_append(&self->arrived, &buffer->node);
    self->link.has_nothing = false;
    return 0;
}

static int self_resolve(struct link *link, const void *name, size_t size, uint64_t *address)
{
    (void)link, (void)name, (void)size;
    *address = 0;
    return 0;
}

static int self_inject(struct link *link, uint64_t to, const void *data, size_t size)
{
    (void)to;
    return deliver(self_of(link), &(struct link_piece){without_const(data), size, NULL}, 1);
}

static int self_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                     struct link_op *op)
{
    (void)to;
    int status = deliver(self_of(link), pieces, count);
    if (status == 0)
        list_append(&self_of(link)->finished, &op->in_link);
    return status;
}

static int self_read(struct link *link, uint64_t from, const struct link_piece *into,
                     uint64_t address, uint64_t key, struct link_op *op)
{
    (void)from, (void)key;
    /* The address never left this lane, so it can be believed. */
    memmove(into->data, (const void *)(uintptr_t)address, into->size); // NOLINT(*-int-to-ptr)
    list_append(&self_of(link)->finished, &op->in_link);
    link->has_nothing = false;
    return 0;
}

static int self_poll(struct link *link, struct link_event *events, int most)
{
    struct self *self = self_of(link);
    int count = 0;
    while (count < most && !list_empty(&self->finished))
        events[count++] = (struct link_event){
            .op = container_of(list_pop(&self->finished), struct link_op, in_link)};
    while (count < most && !list_empty(&self->arrived))
        events[count++] = (struct link_event){
            .packet = &container_of(list_pop(&self->arrived), struct buffer, node)->packet};
    link->has_nothing = list_empty(&self->finished) && list_empty(&self->arrived);
    return count;
}

static void self_recycle(struct link *link, struct link_packet *packet)
{
    list_prepend(&self_of(link)->spare, &container_of(packet, struct buffer, packet)->node);
}

static bool self_arm(struct link *link)
{
    return link->has_nothing;
}

static void self_close(struct link *link)
{
    struct self *self = self_of(link);
    for (size_t i = 0; i < self->buffer_count; i++)
        free(self->buffers[i]);
    free(self);
}

struct link *self_link_open(void)
{
    static const struct link_methods methods = {
        .resolve = self_resolve,
        .inject = self_inject,
        .send = self_send,
        .read = self_read,
        .poll = self_poll,
        .recycle = self_recycle,
        .arm = self_arm,
        .close = self_close,
    };
    struct self *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->link.methods = &methods;
    self->link.traits = (struct link_traits){
        .inject_size = PACKET_SIZE,
        .packet_size = PACKET_SIZE,
        .batch_size = PACKET_SIZE,
        .packet_cost = PACKET_SIZE,
        .gather_size = KIB,
        .small_chunk = 256,
        .read_size = MIB,
        .read_ahead = 256 * KIB,
        .has_cheap_packets = true,
        .reads_in_order = true,
    };
    self->link.descriptor = -1;
    self->link.has_nothing = true;
    list_init(&self->spare);
    list_init(&self->arrived);
    list_init(&self->finished);
    return &self->link;
}
