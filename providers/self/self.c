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
    struct list spare, arrived;
    struct buffer *reserved;
    struct link_connection *connection;   /* a lane has only one, to itself */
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

static int self_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    self_of(link)->connection = peer->connection;
    *address = 0;
    return 0;
}

static int self_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    struct self *self = self_of(link);
    (void)to, (void)size;
    self->reserved = take_buffer(self);
    if (!self->reserved)
        return PARCEL_EAGAIN;
    *packet = self->reserved->bytes;
    return 0;
}

static int self_commit(struct link *link, uint64_t to, size_t size)
{
    struct buffer *buffer = self_of(link)->reserved;
    (void)to;
    buffer->packet = (struct link_packet){
        .data = buffer->bytes, .size = size, .from = self_of(link)->connection};
    list_append(&self_of(link)->arrived, &buffer->node);
    self_of(link)->connection->sent++;
    return 0;
}

/* The address never left this lane, so it can be believed. */
static int self_read(struct link *link, uint64_t from, const struct link_rma *rma, size_t count,
                     struct link_op *op)
{
    const void *source = (const void *)(uintptr_t)rma->address; // NOLINT(*-int-to-ptr)
    (void)link, (void)from, (void)count, (void)op;
    memmove(rma->local.data, source, rma->local.size);
    return LINK_DONE;
}

static int self_poll(struct link *link, struct link_event *event, int most)
{
    struct self *self = self_of(link);
    (void)most;
    if (list_empty(&self->arrived))
        return 0;
    self->connection->delivered++;
    *event = (struct link_event){
        .packet = &container_of(list_pop(&self->arrived), struct buffer, node)->packet};
    return 1;
}

static void self_probe(struct link *link, uint64_t to)
{
    (void)to;
    self_of(link)->connection->answers++;
}

static void self_forget(struct link *link, uint64_t address)
{
    (void)address;
    while (!list_empty(&self_of(link)->arrived))
        list_append(&self_of(link)->spare, list_pop(&self_of(link)->arrived));
}

static void self_recycle(struct link *link, struct link_packet *packet)
{
    list_prepend(&self_of(link)->spare, &container_of(packet, struct buffer, packet)->node);
}

static bool self_arm(struct link *link)
{
    return list_empty(&self_of(link)->arrived);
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
        .forget = self_forget,
        .reserve = self_reserve,
        .commit = self_commit,
        .probe = self_probe,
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
        .gather_size = KIB,
        .small_chunk = 256,
        .read_size = MIB,
        .read_window = MIB,
        .read_ahead = 256 * KIB,
    };
    self->link.descriptor = -1;
    list_init(&self->spare);
    list_init(&self->arrived);
    return &self->link;
}
