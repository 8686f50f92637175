/* Accepts parcels, and follows those that need more than a copy into a packet.
 *
 * Such a send waits for up to three things, which may come in any order:
 *
 *   AWAITS_NOTE   the receiver's word that it has the parcel, and has read what it wants
 *   AWAITS_TAIL   the link's completion, if the packet takes a piece from where it lies
 *   AWAITS_FENCE  only if the peer has ended: a sign that the link has stopped serving its reads
 *
 * The outcome is known once the first is over, and the buffers are free once all are. */
#pragma once

#include "engine/rail.h"
#include "wire/format.h"

#include <parcel/parcel.h>

struct engine;
struct send;
struct stream;

struct sender {
    struct list sends;
    /* Made for the first parcel that is read remotely, and broken when the peer is buried. */
    void *seal_word;
    struct pin *seal_pin;
    struct wire_seal seal;
    struct posted fence;
};

/* These two take the lane's lock themselves. EAGAIN is too frequent to get a sentence. */
int sender_send(struct engine *engine, parcel_peer to, parcel_action action, const void *body,
                size_t size);
int sender_post(struct engine *engine, const parcel_message *message, parcel_error *error);

/* `call` goes in the record's tags: the id of a request, or of the call that a reply answers. */
int sender_post_on(struct stream *stream, const parcel_message *message, uint64_t call,
                   parcel_error *error);

void sender_init(struct sender *sender);
/* A WIRE_NOTE_DONE or WIRE_NOTE_NO_ACTION has come. False if it matches no send. */
bool sender_take_note(struct stream *stream, const struct wire_note *note);
void sender_tail_left(struct send *send);
void sender_abandon(struct stream *stream);
void sender_destroy(struct stream *stream);
