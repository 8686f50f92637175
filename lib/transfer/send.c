/* A send's life, from its admission to its end. */
#include "transfer/send.h"

#include "reliable/backlog.h"
#include "reliable/stream.h"

#include <stdlib.h>

static void release_resources(struct send *send)
{
    struct stream *stream = send->completion.stream;
    if (send->id)
        ids_remove(&stream->lane->transfer->sends, send->id);
    while (send->mr_count > 0)
        endpoint_deregister(stream->endpoint, send->mrs[--send->mr_count]);
    for (size_t i = 0; i < send->given_count; i++)
        stream_give_memory(stream, send->given[i]);
    stream_give_memory(stream, send->staging);
    backlog_release(stream, &send->reservation);
    lane_count_transfer(stream->lane, false);
}

void send_refuse(struct send *send)
{
    release_resources(send);
    send->completion.started = NEVER;
    completion_end(&send->completion, 0);
}

static void forget_withdrawal(struct withdrawal *withdrawal)
{
    hash_table_remove(&withdrawal->send->completion.stream->transfer->sender.by_arg,
                      &withdrawal->by_arg);
    list_remove(&withdrawal->in_lane);
    free(withdrawal);
}

void send_stop_awaiting(struct send *send, unsigned what, int status)
{
    send->awaits &= ~what;
    if (send->awaits == 0) {
        backlog_offer_mrs(send->completion.stream);
        release_resources(send);
        list_remove(&send->in_stream);
        if (unlikely(send->withdrawal))
            forget_withdrawal(send->withdrawal);
        completion_end(&send->completion, status);
    } else if (!(send->awaits & AWAITS_ACK)) {
        completion_settle(&send->completion, status);
    }
}

static void tail_returned(struct outbox_tail *tail)
{
    send_stop_awaiting(container_of(tail, struct send, tail), AWAITS_TAIL, 0);
}

int send_create(struct stream *stream, parcel_action action, size_t extra, size_t charge,
                bool needs_id, struct send **created)
{
    struct reservation reservation;
    if (!backlog_admit(stream, pool_cost(sizeof(struct send) + extra) + charge, &reservation))
        return PARCEL_EAGAIN;
    struct send *send = stream_take_memory(stream, sizeof *send + extra);
    uint64_t id = send && needs_id ? ids_add(&stream->lane->transfer->sends, send) : 0;
    if (!send || (needs_id && !id)) {
        stream_give_memory(stream, send);
        backlog_release(stream, &reservation);
        return PARCEL_ENOMEM;
    }
    send->id = id;
    send->reservation = reservation;
    send->awaits = send->mr_count = 0;
    send->staging = NULL;
    send->given_count = 0;
    send->withdrawal = NULL;
    lane_count_transfer(stream->lane, true);
    /* The user's callbacks are added on acceptance, so that a refusal runs none. */
    completion_begin(&send->completion, stream, OPERATION_SEND, action);
    *created = send;
    return 0;
}

void send_accept(struct send *send, const parcel_message *message, uint64_t ordinal,
                 struct link_piece tail)
{
    struct stream *stream = send->completion.stream;
    send->ordinal = ordinal;
    send->awaits = (send->id ? AWAITS_ACK : 0U) | (tail.size ? AWAITS_TAIL : 0U);
    if (tail.size)
        send->tail = (struct outbox_tail){tail, tail_returned, NULL};
    send->completion.callbacks = message->completion;
    if (unlikely(stream->lane->context->options.timing))
        send->completion.started = lane_now(stream->lane);
    list_append(&stream->transfer->sender.sends, &send->in_stream);
}

/* A peer on the local link is of our own user, and shares the pool anyway. */
int stream_expose(struct stream *stream, const void *data, size_t size, struct mr **mr)
{
    return unlikely(peer_is_guest(stream->peer)) && stream->peer->transport == TRANSPORT_FABRIC
               ? endpoint_register_for_guest(stream->endpoint, data, size, stream->address, mr)
               : endpoint_register(stream->endpoint, data, size, LINK_SOURCE | LINK_FOR_RANKS, mr);
}

int send_expose(struct send *send, const void *data, size_t size)
{
    int status = stream_expose(send->completion.stream, data, size, &send->mrs[send->mr_count]);
    send->mr_count += status == 0;
    return status;
}

struct link_piece send_gather(struct send *send, parcel_chunk piece)
{
    struct endpoint *endpoint = send->completion.stream->endpoint;
    struct mr **mr = &send->mrs[send->mr_count];
    if (endpoint_would_pin(endpoint, piece.data, piece.size) ||
        endpoint_register_local(endpoint, piece.data, piece.size, LINK_SOURCE, mr) < 0)
        return (struct link_piece){0};
    send->mr_count++;
    return mr_piece(*mr, piece.data, piece.size);
}
