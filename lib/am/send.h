/* Where a parcel enters the engine. Most are copied into a packet and forgotten; sender.h follows
 * the rest. */
#pragma once

#include "reliable/types.h"

/* These two take the lane's lock themselves. EAGAIN is too frequent to get a sentence. */
int post_body(struct context *context, parcel_peer to, parcel_action action, const void *body,
              size_t size);
int post_message(struct context *context, const parcel_message *message, parcel_error *error);
/* The same for a few words that can join a batch at once. False leaves it for post_message. */
bool post_into_batch(struct context *context, const parcel_message *message);

/* `action` replaces the message's. `call` goes in the record's tags: the id of a request, or of the
 * call that a reply answers. */
int post_on_stream(struct stream *stream, const parcel_message *message, parcel_action action,
                   uint64_t call, parcel_error *error);
