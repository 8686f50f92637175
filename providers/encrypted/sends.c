/* The buffers of ciphertext. They are kept for the next packet, since each may be registered. */
#include "base/error.h"
#include "encrypted/state.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SPARE (4 * MIB)
enum { SMALLEST_CLASS = 10 };

struct buffer {
    struct link_op op; /* whose in_link lists it while it is spare */
    struct list in_link;
    struct send_request request;
    struct link_mr mr;
    unsigned size_class;
    _Alignas(CACHE_LINE) unsigned char bytes[];
};

static size_t size_of_class(unsigned size_class)
{
    return ((size_t)1 << size_class) + ENCRYPTED_OVERHEAD;
}

/* NULL on failure, with the reason in `trouble`. */
static struct buffer *make_buffer(struct encrypted *self, unsigned size_class)
{
    struct link *inner = self->inner;
    size_t size = size_of_class(size_class);
    struct buffer *buffer = aligned_alloc(CACHE_LINE, round_up(sizeof *buffer + size, CACHE_LINE));
    if (!buffer) {
        fail_plainly(&self->link.trouble, PARCEL_ENOMEM);
        return NULL;
    }
    *buffer = (struct buffer){.size_class = size_class};
    int status = 0;
    if (inner->traits.needs_local_mr) {
        /* A peer could read it, so it must not show what the heap held. */
        explicit_bzero(buffer->bytes, size);
        status = inner->methods->register_memory(inner, buffer->bytes, size, LINK_SOURCE,
                                                 &buffer->mr, &inner->trouble);
    }
    if (encrypted_after(self, status) < 0) {
        free(buffer);
        return NULL;
    }
    list_append(&self->buffers, &buffer->in_link);
    return buffer;
}

static struct buffer *take_buffer(struct encrypted *self, size_t plaintext_size)
{
    unsigned size_class = log2_ceil(max_u64(plaintext_size, 1 << SMALLEST_CLASS));
    if (list_empty(&self->spare_buffers[size_class]))
        return make_buffer(self, size_class);
    self->spare_bytes -= size_of_class(size_class);
    return container_of(list_pop(&self->spare_buffers[size_class]), struct buffer, op.in_link);
}

static void give_buffer(struct encrypted *self, struct buffer *buffer)
{
    if (self->spare_bytes < MOST_SPARE) {
        self->spare_bytes += size_of_class(buffer->size_class);
        list_prepend(&self->spare_buffers[buffer->size_class], &buffer->op.in_link);
        return;
    }
    if (self->inner->traits.needs_local_mr)
        self->inner->methods->deregister_memory(self->inner, &buffer->mr);
    list_remove(&buffer->in_link);
    free(buffer);
}

static int encrypt_into(struct encrypted *self, const struct send_request *request,
                        const struct iovec *pieces, size_t count, unsigned char *packet)
{
    struct encrypted_peer *peer = request->peer;
    return cipher_encrypt(&peer->sending, peer->our_slot, (uint8_t)request->kind, pieces, count,
                          packet)
               ? 0
               : fail(&self->link.trouble, PARCEL_ESYSTEM, "OpenSSL could not encrypt a packet");
}

static int inject(struct encrypted *self, const struct send_request *request,
                  const struct iovec *pieces, size_t count, size_t size)
{
    struct link *inner = self->inner;
    uint64_t to = request->peer->address;
    unsigned char *packet = NULL;
    int status = encrypted_after(self, inner->methods->reserve(inner, to, size, &packet));
    if (status < 0 || (status = encrypt_into(self, request, pieces, count, packet)) < 0)
        return status;
    return encrypted_after(self, inner->methods->commit(inner, to, size));
}

static int send_in_buffer(struct encrypted *self, const struct send_request *request,
                          const struct iovec *pieces, size_t count, size_t size)
{
    struct link *inner = self->inner;
    struct encrypted_peer *peer = request->peer;
    struct buffer *buffer = take_buffer(self, size - ENCRYPTED_OVERHEAD);
    if (!buffer)
        return self->link.trouble.code;
    struct link_piece packet = {buffer->bytes, size, buffer->mr.descriptor};
    int status = encrypt_into(self, request, pieces, count, buffer->bytes);
    if (status == 0)
        status = encrypted_after(
            self, inner->methods->send(inner, peer->address, &packet, 1, &buffer->op));
    if (status != 0) {
        give_buffer(self, buffer);
        return status;
    }
    buffer->request = *request;
    peer->sends++;
    peer->reply_sends += request->kind == READ_REPLY;
    return 0;
}

int encrypted_post(struct encrypted *self, const struct send_request *request,
                   const struct iovec *pieces, size_t count)
{
    size_t size = ENCRYPTED_OVERHEAD;
    for (size_t i = 0; i < count; i++)
        size += pieces[i].iov_len;
    int status = !request->op && size <= self->inner->traits.inject_size
                     ? inject(self, request, pieces, count, size)
                     : send_in_buffer(self, request, pieces, count, size);
    if (status != PARCEL_EAGAIN)
        cipher_count_as_sent(&request->peer->sending);
    self->unprepared = request->peer;
    return status;
}

struct send_request encrypted_end_send(struct encrypted *self, struct link_op *op)
{
    struct buffer *buffer = container_of(op, struct buffer, op);
    struct send_request request = buffer->request;
    request.peer->sends--;
    request.peer->reply_sends -= request.kind == READ_REPLY;
    give_buffer(self, buffer);
    return request;
}

void encrypted_free_buffers(struct encrypted *self)
{
    list_each (struct buffer, buffer, &self->buffers, in_link)
        free(buffer);
}
