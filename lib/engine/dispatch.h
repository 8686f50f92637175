/* Runs a stream's handlers: one at a time, in order, on whichever thread gets there first.
 *
 * Parcels are handled straight from their packet while nothing is ahead of them. Behind one that
 * has to be read, they queue as receives (receive.h), and the reads of those that follow start
 * early. */
#pragma once

#include "base/list.h"
#include "memory/budget.h"
#include "wire/parse.h"

#include <parcel/parcel.h>

struct action;
struct receive;
struct lane;
struct stream;

struct receiver {
    struct link_packet *packet; /* the one being read, if any */
    struct wire_cursor records;
    uint64_t handled;    /* parcels finished with, in any way */
    uint64_t unknown;    /* of those, the ones sent back for want of a handler */
    bool running;        /* a thread is in here, perhaps with the lock left */
    struct list queue;   /* receives, in order */
    struct list waiting; /* those that want something, the most urgent first */
    struct quota quota;
    size_t read_ahead;   /* budget held by receives not yet delivered */
    struct list in_lane; /* while it waits for budget */
};

void receiver_init(struct receiver *receiver);
/* Handles what can be handled. It leaves the lane's lock while handlers run. */
void receiver_run(struct stream *stream);
/* The same for an idle receiver, beginning with a packet that has been in no queue. */
bool receiver_is_idle(const struct stream *stream);
void receiver_run_with(struct stream *stream, struct link_packet *packet);
void receiver_abandon(struct stream *stream);
void receiver_offer_memory(struct lane *lane);

/* For receives. */
/* NULL if the parcel has no handler, or is a reply that nobody wants. */
const struct action *receiver_action_for(const struct stream *stream, parcel_action action,
                                         uint64_t call);
/* Promises a control message for the sender, and for a call one more, which makes `p` owe an
 * answer. */
bool receiver_reserve_controls(parcel *p, struct wire_tags tags);
/* Tells the caller if `p` is a call that will now never be answered. */
void receiver_end_call(parcel *p);
bool receiver_reserve_budget(struct stream *stream, size_t size, struct reservation *reservation);
void receiver_release_budget(struct stream *stream, struct reservation *reservation);
/* A read of the receive's has ended. */
void receiver_resume(struct receive *receive);
/* Uses a reserved control message to say that the send with this id is done, or forgoes it for id
 * 0. */
void receiver_answer(struct stream *stream, uint64_t send);
