/* Writes a WIRE_ONE_CHUNK record, straight into the link where it can. */
#include "transfer/one_chunk.h"

#include "transfer/send.h"
#include "transfer/sender.h"
#include "wire/layout.h"

enum { LARGEST_BODY = 256, LARGEST_START = 128 + LARGEST_BODY };

/* A record, and whichever part of its chunk comes with it. */
struct one_chunk {
    const parcel_message *message;
    parcel_action action;
    struct wire_tags tags;
    struct wire_iov iov;
    size_t size; /* padded */
};

static bool has_the_shape(const struct stream *stream, const parcel_message *message)
{
    const parcel_chunk *chunk = message->chunks;
    return message->chunk_count == 1 && completion_is_wanted(&message->completion) &&
           !(message->flags & PARCEL_GIVE) && message->body_size <= LARGEST_BODY &&
           (message->body || message->body_size == 0) && chunk && chunk->data && chunk->size > 0 &&
           !(chunk->reserved[0] | chunk->reserved[1]) &&
           chunk->size <= stream->peer->max_parcel - message->body_size;
}

static bool goes_eagerly(const struct stream *stream, const parcel_chunk *chunk, size_t record_size,
                         size_t limit)
{
    struct link *link = stream->link;
    return record_size <= limit &&
           (chunk->size <= link->traits.small_chunk || !link->methods->prefers_read ||
            !link->methods->prefers_read(link, stream->address, chunk->data, chunk->size));
}

static inline void write_whole(unsigned char *record, const struct one_chunk *one)
{
    const parcel_message *message = one->message;
    if (one->iov.size & WIRE_EAGER)
        memset(record + one->size - WIRE_ALIGNMENT, 0, WIRE_ALIGNMENT);
    wire_write_one_chunk(record, message, one->action, one->tags, one->iov);
    if (one->iov.size & WIRE_EAGER)
        memcpy(record + wire_one_chunk_size(message->body_size), message->chunks->data,
               message->chunks->size);
}

/* These two add the record with no packet made for it, if they can. */

static bool add_whole(struct stream *stream, const struct one_chunk *one)
{
    enum outbox_urgency urgency = urgency_of(one->message);
    bool is_batched = outbox_has_room(stream, one->size) && urgency == OUTBOX_BATCH;
    unsigned char *record = is_batched ? outbox_append(stream, one->size)
                                       : outbox_reserve_inject(stream, one->size, urgency);
    if (record)
        write_whole(record, one);
    return record && (is_batched || outbox_commit_inject(stream, record, one->size));
}

static bool add_gathered(struct stream *stream, const struct one_chunk *one)
{
    _Alignas(WIRE_ALIGNMENT) unsigned char packet[LARGEST_START];
    unsigned char *record = packet + sizeof(struct wire_header);
    const parcel_chunk *chunk = one->message->chunks;
    wire_write_one_chunk(record, one->message, one->action, one->tags, one->iov);
    return outbox_copy_to_link(stream, record, wire_one_chunk_size(one->message->body_size),
                               (struct link_piece){chunk->data, chunk->size, NULL}, true);
}

__attribute__((noinline)) static bool enqueue(struct send *send, const struct one_chunk *one,
                                              bool gathers)
{
    struct stream *stream = send->completion.stream;
    const parcel_message *message = one->message;
    struct link_piece tail = gathers ? send_gather(send, *message->chunks) : (struct link_piece){0};
    size_t written = tail.size ? wire_one_chunk_size(message->body_size) : one->size;
    unsigned char *record = NULL;
    if (outbox_reserve(stream, one->size, one->size - tail.size, &send->reservation, &record) < 0)
        return false;
    if (tail.size)
        wire_write_one_chunk(record, message, one->action, one->tags, one->iov);
    else
        write_whole(record, one);
    send_accept(send, message, outbox_parcels(stream), tail);
    outbox_commit(stream, written, tail.size ? &send->tail : NULL, urgency_of(message));
    return true;
}

static bool add(struct send *send, struct one_chunk *one)
{
    struct stream *stream = send->completion.stream;
    const parcel_chunk *chunk = one->message->chunks;
    bool is_eager = one->iov.size & WIRE_EAGER;
    if (!is_eager) {
        if (send_expose(send, chunk->data, chunk->size) < 0)
            return false;
        one->iov = iov_of(send->mrs[0], chunk->data, chunk->size);
    }
    /* A gathered chunk ends its batch, which costs more than a copy if others could follow. */
    bool gathers = is_eager && chunk->size >= stream->link->traits.gather_size &&
                   !outbox_would_batch(stream, one->size, urgency_of(one->message));
    if (!(gathers ? add_gathered(stream, one) : add_whole(stream, one)))
        return enqueue(send, one, gathers);
    send_accept(send, one->message, outbox_parcels(stream) - 1, (struct link_piece){0});
    return true;
}

__attribute__((flatten)) bool one_chunk_post(struct stream *stream, const parcel_message *message,
                                             parcel_action action, uint64_t call)
{
    if (!has_the_shape(stream, message))
        return false;
    const parcel_chunk *chunk = message->chunks;
    size_t limit = outbox_record_limit(stream);
    struct one_chunk one = {
        message,
        action,
        {0, call},
        {.size = chunk->size | WIRE_EAGER},
        round_up(wire_one_chunk_size(message->body_size) + chunk->size, WIRE_ALIGNMENT)};
    if (!goes_eagerly(stream, chunk, one.size, limit)) {
        one.iov.size = chunk->size;
        one.size = wire_rendezvous_size(message->body_size);
        if (!stream->transfer->sender.has_told_validity || one.size > limit)
            return false;
    }
    struct send *send = NULL;
    if (send_create(stream, action, sizeof(struct mr *), 0, true, &send) < 0)
        return false;
    one.tags.send = send->id;
    if (add(send, &one))
        return true;
    send_refuse(send);
    return false;
}
