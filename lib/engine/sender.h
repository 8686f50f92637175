/* Follows the parcels that need more than a copy into a packet.
 *
 * Such a send waits for up to three things, which may come in any order:
 *
 *   AWAITS_ACK   the receiver's word that it has the parcel, and has read what it wants
 *   AWAITS_TAIL   the link's completion, if the packet takes a piece from where it lies
 *   AWAITS_FENCE  only if the peer has ended: a sign that the link has stopped serving its reads
 *
 * The outcome is known once the first is over, and the buffers are free once all are. */
#pragma once

#include "base/error.h"
#include "engine/completion.h"
#include "engine/outbox.h"
#include "wire/layout.h"

#include <parcel/parcel.h>

struct send;
struct stream;

struct sender {
    struct list sends;
    /* Made for the first parcel that is read remotely, and broken when the peer is torn down. */
    void *validity_word;
    struct mr *validity_mr;
    struct wire_validity validity;
    struct posted fence;
};

void sender_init(struct sender *sender);
/* Accepts or refuses a parcel that lends its buffers or needs a control message. It may leave the
 * lock. */
int sender_follow(struct stream *stream, const parcel_message *message, uint64_t call,
                  struct wire_plan *plan, parcel_error *error);
/* A WIRE_CONTROL_ACK or WIRE_CONTROL_NO_ACTION has come. False if it matches no send. */
bool sender_take_ack(struct stream *stream, const struct wire_control *control);
void sender_tail_left(struct send *send);
void sender_abandon(struct stream *stream);
void sender_destroy(struct stream *stream);

static inline bool lends_buffers(const parcel_message *message)
{
    return completion_is_wanted(&message->completion) || message->flags & PARCEL_GIVE;
}

static inline bool needs_ack(const parcel_message *message, const struct wire_plan *plan)
{
    return completion_is_wanted(&message->completion) || plan->remote_count > 0 ||
           plan->flags & WIRE_SPILLED;
}

static inline enum outbox_urgency urgency_of(const parcel_message *message)
{
    return message->flags & PARCEL_NOW ? OUTBOX_NOW : OUTBOX_BATCH;
}

static inline int sender_explain_refusal(int status, parcel_error *error)
{
    return status == PARCEL_EAGAIN ? status : fail_plainly(error, status);
}
