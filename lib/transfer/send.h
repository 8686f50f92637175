/* A send that is being followed. Only this directory may include it.
 *
 * It waits for up to three things:
 *
 *   AWAITS_ACK    the receiver's word that it has the parcel, and has read what it wants
 *   AWAITS_TAIL   the link's completion, if the packet takes a piece from where it lies
 *   AWAITS_FENCE  after a guest's ack, the end of any read that it has begun (fence.h)
 *
 * The outcome is known once the first is over, and the buffers are free once all are. */
#pragma once

#include "reliable/outbox.h"
#include "transfer/completion.h"
#include "transfer/state.h"

enum { AWAITS_ACK = 1 << 0, AWAITS_TAIL = 1 << 1, AWAITS_FENCE = 1 << 2 };

/* Sends get these only when one is withdrawn, so that other programs do not pay for the index. */
struct withdrawal {
    struct hash_node by_arg;
    struct send *send;
    struct list in_lane; /* once it has been asked for */
    uint64_t evicts_at;
    bool is_overdue;
};

struct send {
    struct completion completion;
    struct list in_stream;
    unsigned awaits;
    uint32_t mr_count;
    uint64_t id;      /* while it awaits a control message */
    uint64_t ordinal; /* how many of its stream's parcels came before it */
    struct reservation reservation;
    struct outbox_tail tail;
    unsigned char *staging; /* a spilled iov list, then copies of pieces that were not lent */
    void **given;           /* pool blocks to free at the end */
    size_t given_count;
    struct withdrawal *withdrawal; /* once parcel_withdraw has indexed it */
    struct send *next_at_fence;
    struct mr *mrs[];
};

/* `extra` bytes follow the struct, and `charge` more are counted in the backlog. Fails with EAGAIN
 * or ENOMEM. Either send_accept or send_refuse must follow. */
int send_create(struct stream *stream, parcel_action action, size_t extra, size_t charge,
                bool needs_id, struct send **created);
/* Comes just before the record is added, or after it if that took no tail. */
void send_accept(struct send *send, const parcel_message *message, uint64_t ordinal,
                 struct link_piece tail);
void send_refuse(struct send *send);
/* Every wait ends here. `what` is 0 for a send that never had to wait. */
void send_stop_awaiting(struct send *send, unsigned what, int status);

/* Registers memory for the peer to read; the second in the next of `mrs`. */
int stream_expose(struct stream *stream, const void *data, size_t size, struct mr **mr);
int send_expose(struct send *send, const void *data, size_t size);
/* Has the link take a piece from where it lies. It comes back empty if it is better copied. */
struct link_piece send_gather(struct send *send, parcel_chunk piece);

static inline struct wire_iov iov_of(const struct mr *mr, const void *data, size_t size)
{
    return (struct wire_iov){size, mr_address(mr, data), mr_key(mr)};
}

static inline struct send *send_at(struct list *node)
{
    return container_of(node, struct send, in_stream);
}
