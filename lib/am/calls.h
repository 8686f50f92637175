/* The caller's side of calls. A call is in its lane's table from its acceptance until the first of:
 *
 *   the reply | a control message that none will come | its deadline | cancel | the peer's end
 *
 * Whatever comes for it after that finds nothing there, and is dropped. */
#pragma once

#include "reliable/types.h"

struct action;

struct call_terms {
    int deadline_ms;
    parcel_reply_handler *handler;
    void *arg;
};

/* These two take the lane's lock themselves. */
int calls_start(struct context *context, const parcel_message *request,
                const struct call_terms *terms, parcel_call_id *id, parcel_error *error);
int calls_cancel(struct context *context, parcel_call_id id);

/* Says how the reply to a call is to be received. False if it is no longer wanted. */
bool calls_expect(const struct stream *replies, uint64_t id, struct action *style);
/* Hands over a reply that is expected. It leaves the lane's lock meanwhile. */
void calls_deliver(struct stream *replies, uint64_t id, parcel *reply);
/* The peer says that no reply will come. */
void calls_refused(struct stream *stream, uint64_t id, int status);
void calls_expire(struct lane *lane, uint64_t now);
void calls_abandon(struct stream *stream);
