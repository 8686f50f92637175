/* Follows the parcels that need more than a copy into a packet: those that lend their buffers, and
 * those that go by rendezvous, leaving pieces for the receiver to read. */
#pragma once

#include "base/error.h"
#include "reliable/outbox.h"
#include "transfer/completion.h"
#include "wire/layout.h"

/* Accepts or refuses a parcel that lends its buffers or needs a control message. It may leave the
 * lock. */
int sender_follow(struct stream *stream, const parcel_message *message, uint64_t call,
                  struct wire_plan *plan, parcel_error *error);
/* The receiver has finished with a send, and its outcome is `status`. False if the id names none.
 * *is_reported says whether a `done` will tell of it. */
bool sender_take_ack(struct stream *stream, uint64_t id, int status, bool *is_reported);
/* Whether any of the stream's first `parcels` is still being read, or has yet to be. */
bool sender_awaits_any_of_first(const struct stream *stream, uint64_t parcels);
void sender_abandon(struct stream *stream);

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
