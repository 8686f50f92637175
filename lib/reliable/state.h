/* This layer's state, which no other layer may include. Each struct belongs to the file
 * of its name. */
#pragma once

#include "base/budget.h"
#include "reliable/types.h"
#include "wire/layout.h"

struct credit {
    /* What the peer allows us. */
    uint32_t sent, acknowledged, packet_window; /* packets */
    uint32_t charged, limit, window;            /* bytes */

    /* What we allow the peer. */
    uint32_t received, received_told, packets_per_ack;
    uint32_t arrived, consumed, limit_due, limit_told;
    uint32_t received_at_growth, consumed_at_growth;
    uint32_t consumed_at_reclaim;
    uint8_t own_window_log2;
    uint8_t told_window_log2; /* less than that while the peer is being asked for credit back */
    struct list in_grown;
    size_t held; /* by parcels that are waiting or kept */
};

struct packet {
    unsigned char *bytes;
    uint32_t size; /* so far, with the header */
    uint32_t
        controls_size; /* once posted. They follow in `bytes`, but after any tail on the wire */
    uint32_t capacity;
    uint32_t record_count;
    uint32_t sequence; /* once posted */
    struct list in_outbox;
    struct reservation reservation;
    struct stream *stream;
    struct mr *mr;
    struct link_piece tail;         /* sent after `bytes`, from where it lies */
    struct outbox_tail *tail_owner; /* told when the link is done with it */
    unsigned attempts;
    bool is_numbered;
    struct posted posted;
};

struct outbox {
    /* The fast path appends to the open packet through these alone; the packet catches up later. */
    unsigned char *cursor;
    size_t room;
    uint64_t parcels; /* accepted so far */

    struct packet *open;     /* the last in the queue, if it may take more parcels */
    uint64_t parcels_before; /* the open packet's */
    uint64_t busy_pass;      /* the pass in which a parcel last left */
    struct list queue, failed;
    size_t batch_size; /* follows the traffic, so that light streams hold little memory */
    size_t packet_limit, inject_limit;
    struct wire_words fixed_header;

    struct wire_control *controls;
    size_t first_control, control_count, controls_reserved, control_capacity;
    size_t sending_controls; /* packets with control messages that the link has not finished with */
    bool has_urgent_controls; /* any but acks */
    bool delays_acks;         /* since a parcel has been following them closely */
    uint64_t lone_ack_pass;   /* the pass in which acks last left with no parcel */
    bool header_due;          /* a packet must go, even with nothing but a header */
    uint8_t header_flags;     /* for the next one */
    uint32_t probed;          /* the packets sent when outbox_is_acknowledged last asked */
    bool lacks_credit;
    uint64_t stalled_at; /* when that began, if it is being traced */
    unsigned refusals;   /* posts in a row that ended in an error */
};

struct inbox {
    struct list early; /* ahead of a gap, by sequence number */
    struct list ready; /* in order, with parcels for the layer above */
    size_t borrowed;   /* how many of those are in the link's buffers */
};

/* The send budget's halves. A callback cannot wait for room, so it alone may use the second.
 * Replies and collectives are never refused, and count against neither. */
enum account { ACCOUNT_ORDINARY, ACCOUNT_OVERDRAFT, ACCOUNTS, ACCOUNT_UNLIMITED = ACCOUNTS };

struct backlog {
    struct quota quotas[ACCOUNTS];
    struct list in_lane; /* while a refused sender waits for room */
    size_t wanted;       /* the size last refused */
    bool lacks_mrs;      /* there is no room until one of the stream's sends has ended */
};

struct watchdog {
    struct list in_lane;
    size_t reads;                /* that the layer above is waiting for */
    uint32_t acknowledged, sent; /* as of the last tick */
    uint64_t silent_ticks;       /* since the peer last answered */
    uint64_t fruitless_ticks;    /* in which it was polling, and yet nothing got through */
    uint64_t short_ticks;
    enum shortage shortage;               /* met since the last tick */
    bool answered, has_read, was_put_off; /* since the last tick */
};

struct events {
    struct list in_lane;
    unsigned kinds; /* a bit for each parcel_event_kind still to announce */
    parcel_action action;
};

struct reliable_stream {
    struct stream stream;
    unsigned holds;  /* by its route until it is torn down, and by whatever points to it */
    unsigned posted; /* operations that its link holds */
    bool is_torn_down;
    bool lacks_address; /* it is being looked up, and meanwhile nothing leaves or is taken in */
    struct traffic traffic;
    struct outbox outbox;
    struct credit credit;
    struct inbox inbox;
    struct backlog backlog;
    struct watchdog watchdog;
    struct events events;
    struct stream_work work;
    struct list in_lane, in_receive, in_transmit, in_retry, in_delayed, in_pushed;
};

/* A lane's streams with one peer. */
struct route {
    parcel_peer id;
    struct peer *peer;
    size_t stream_count;
    struct stream *streams[]; /* by their numbers on the wire */
};

struct reliable_lane {
    struct route **routes; /* by peer slot; NULL until contacted */
    size_t route_count;
    struct list streams;
    struct list want_room;
    struct budget send_budgets[ACCOUNTS];
    size_t lacking_addresses; /* streams */
    struct list grown;        /* streams whose windows are above their first */
    uint64_t asked_for_credit_at, reclaimed_at;
};

struct reliable_context {
    struct budget_pool send_budgets[ACCOUNTS];
    const struct stream_callbacks *callbacks;
    _Atomic uint64_t lease_end;
    atomic_size_t window_growth; /* receive budget left for widening windows */
};

static inline struct reliable_stream *state_of(const struct stream *stream)
{
    return container_of(without_const(stream), struct reliable_stream, stream);
}

#define stream_at(node, member) (&container_of(node, struct reliable_stream, member)->stream)

static inline size_t stream_number(uint32_t channel, enum stream_kind kind)
{
    return (size_t)channel * STREAM_KINDS + kind;
}

/* ---- Credit, where a call would cost too much ---- */

static inline bool comes_after(uint32_t total, uint32_t other)
{
    return (int32_t)(total - other) > 0;
}

static inline bool credit_allows(const struct credit *credit, uint32_t charge)
{
    return credit->sent - credit->acknowledged < credit->packet_window &&
           charge <= credit->limit - credit->charged;
}

/* Takes in what a header says of our packets. A total that could not be ahead is an old one. */
static inline void credit_learn(struct credit *credit, const struct wire_header *header)
{
    uint32_t packets = (header->received - credit->acknowledged) & WIRE_16_BITS;
    uint32_t bytes =
        ((header->limit - credit->limit / WIRE_ALIGNMENT) & WIRE_24_BITS) * WIRE_ALIGNMENT;
    if (packets <= credit->sent - credit->acknowledged)
        credit->acknowledged += packets;
    if (credit->limit + bytes - credit->charged <= UINT32_C(1) << WIRE_MAX_WINDOW_LOG2)
        credit->limit += bytes;
}

/* Works out the limit for the next header, so that a send need not. */
static inline void credit_raise_limit(struct credit *credit)
{
    uint32_t window = UINT32_C(1) << credit->own_window_log2;
    uint32_t due = credit->consumed + (credit->held < window ? window - (uint32_t)credit->held : 0);
    if (comes_after(due, credit->limit_due))
        credit->limit_due = due;
}
