/* A received parcel that needs a life of its own: it has chunks, has to wait, or has been kept.
 *
 *   WANTS_MEMORY --> WANTS_IOV_LIST --> READING --+
 *        |                                        |      (a spilled iov list is read first)
 *        +---------> WANTS_PAYLOAD <--------------+
 *                         |
 *                         +--> READING --> READY --> DELIVERED
 *
 * One that left nothing at the sender, or only chunks for its handler to fetch, starts at READY. */
#pragma once

#include "am/state.h"

enum receive_state {
    RECEIVE_WANTS_MEMORY,
    RECEIVE_WANTS_IOV_LIST,
    RECEIVE_WANTS_PAYLOAD,
    RECEIVE_READING,
    RECEIVE_READY,
    RECEIVE_DELIVERED,
};

struct receive {
    struct parcel parcel;
    struct list in_order;   /* in its stream until delivered, and then in its lane while kept */
    struct list in_waiting; /* while it wants something, or in its lane while it borrows */
    struct hash_node in_receives;
    struct lane *lane; /* NULL once the port has closed */
    struct pool *pool;

    struct pieces pieces; /* with no iov list, its `iovs` are the body */
    parcel_chunk only_chunk;
    struct link_packet *borrowed; /* that still has an eager chunk, or NULL */
    void *own_bytes; /* the block that holds them, unless they are still in their packet */
    void *payload;   /* the block for what was read */
    struct wire_iov spill;
    struct wire_remainder remainder;
    struct wire_tags tags;
    struct reservation reservation;
    size_t credit_held;

    atomic_uint holds; /* by dispatch.c until its handler returns, and by each handle */
    unsigned handles;
    uint8_t state;
    bool has_iov_list, on_body;
};

enum receive_result { RECEIVE_OK, RECEIVE_OVER_BUDGET, RECEIVE_SHORT, RECEIVE_MALFORMED };

/* `is_next` says that nothing is ahead of it: if it is then READY at once, it borrows the packet's
 * bytes, and must be delivered before the packet goes. A flaw fails the peer. */
enum receive_result receive_create(struct stream *stream, const struct wire_record *record,
                                   bool is_next, struct receive **created);
/* Makes a delivered receive out of a parcel on the stack, and takes over what that owes. NULL if
 * memory is short. A chunk that has yet to be fetched stays in its packet until the next pass,
 * since most are fetched before that. */
struct receive *receive_adopt(struct parcel *p);
/* Gives that packet back, if it has one: with no copy, or for all of a lane's with a copy. */
void receive_stop_borrowing(struct receive *receive);
void receives_copy_borrowed(struct lane *lane);
/* Takes one that wants something as far as it can go. */
enum receive_result receive_advance(struct receive *receive);
/* Moves borrowed bytes into a block of its own. */
bool receive_own_bytes(struct receive *receive);
/* Returns its credit and budget, and cuts it off from its stream. Harmless if done before. */
void receive_detach(struct receive *receive);
void receive_drop(struct receive *receive);

/* Receive budget has been freed: schedules the streams that were waiting for it. */
void receives_offer_memory(struct lane *lane);

static inline struct receive *receive_of(parcel *p)
{
    return container_of(p, struct receive, parcel);
}

static inline struct lane *lane_of(parcel *p)
{
    return p->is_receive ? receive_of(p)->lane : p->stream->lane;
}

/* A parcel on the stack leaves what it owes to its kept copy. */
static inline parcel *owner_of(parcel *p)
{
    return p->kept_copy ? p->kept_copy : p;
}
