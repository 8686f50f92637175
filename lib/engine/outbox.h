/* A stream's outgoing packets: batching, and posting them as credit and the link allow.
 *
 *   open --(full, or a pass comes)--> queued --(credit)--> posted --(completion)--> freed
 *                                                            ^  |
 *                                                            +--+ failed: same number, sent again
 *
 * A packet gets its header, its number and any waiting control messages only as it is posted. */
#pragma once

#include "engine/endpoint.h"
#include "memory/budget.h"
#include "wire/layout.h"

struct send;
struct stream;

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
    struct link_piece tail;  /* sent after `bytes`, from where it lies */
    struct send *tail_owner; /* told when the link is done with it */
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
    size_t packet_limit, direct_limit;
    struct wire_words fixed_header;

    struct wire_control *controls;
    size_t first_control, control_count, controls_reserved, control_capacity;
    size_t sending_controls; /* packets with control messages that the link has not finished with */
    bool header_due;         /* a packet must go, even with nothing but a header */
    uint8_t header_flags;    /* for the next one */
    bool lacks_credit;
    unsigned refusals; /* posts in a row that ended in an error */
};

enum outbox_urgency { OUTBOX_BATCH, OUTBOX_NOW };

/* The largest packet that is built on the stack when nothing is ahead of it. */
enum { OUTBOX_DIRECT_SIZE = 2048 + 256 };

union direct_packet {
    struct wire_header header;
    _Alignas(WIRE_ALIGNMENT) unsigned char bytes[OUTBOX_DIRECT_SIZE];
};

void outbox_init(struct stream *stream);
void outbox_abandon(struct stream *stream);
void outbox_destroy(struct stream *stream);

/* The largest record that the link, the peer and the window allow. It never shrinks. */
size_t outbox_record_limit(const struct stream *stream);

/* Whether a record sent now would be in a batch, with room for another like it. */
bool outbox_would_batch(const struct stream *stream, size_t record_size,
                        enum outbox_urgency urgency);
/* Whether one parcel could leave now in a direct_packet, and need not be queued. */
bool outbox_may_inject(const struct stream *stream, size_t record_size,
                       enum outbox_urgency urgency);
/* Injects it; its record follows the header. False if it has to be queued after all. */
bool outbox_inject(struct stream *stream, unsigned char *bytes, size_t record_size);

/* Finds room for a record in the open packet or a new one; `written` leaves out its tail.
 * A parcel with an `admitted` reservation is not refused. Fails with EAGAIN or ENOMEM. Otherwise
 * outbox_commit must follow, under the same lock. */
int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record);
/* A `tail` follows the `written` bytes on the wire; `tail_owner` then gets sender_tail_left. */
void outbox_commit(struct stream *stream, size_t written, const struct link_piece *tail,
                   struct send *tail_owner, enum outbox_urgency urgency);

/* Control messages cannot be allowed to fail, so the room for one is reserved beforehand. */
bool outbox_reserve_control(struct stream *stream);
void outbox_send_control(struct stream *stream, struct wire_control reserved);
void outbox_release_control(struct stream *stream);
/* Has a header sent with the next pass, with `flags`. */
void outbox_signal(struct stream *stream, unsigned flags);

/* Posts all that can go now. */
void outbox_pump(struct stream *stream);
/* The same, but leaves the open packet to fill. */
void outbox_pump_full_packets(struct stream *stream);
/* Whether the next packet would have to wait for credit, or for the link. */
bool outbox_is_held_up(const struct stream *stream);

static inline bool outbox_has_controls_to_send(const struct outbox *outbox)
{
    return outbox->control_count > 0 || outbox->sending_controls > 0;
}

/* The fast path: accepts a parcel into the open packet, which is already due to leave and must have
 * the room. Returns where to write its record. */
static inline unsigned char *outbox_append(struct outbox *outbox, size_t record_size)
{
    unsigned char *record = outbox->cursor;
    outbox->cursor += record_size;
    outbox->room -= record_size;
    outbox->parcels++;
    return record;
}
