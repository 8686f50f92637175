/* A stream's outgoing packets: batching, and posting them as credit and the link allow.
 *
 *   open --(full, or a pass comes)--> queued --(credit)--> posted --(completion)--> freed
 *                                                            ^  |
 *                                                            +--+ failed: same number, sent again
 *
 * A packet gets its header, its number and any waiting control messages only as it is posted. */
#pragma once

#include "base/budget.h"
#include "reliable/types.h"

enum outbox_urgency { OUTBOX_BATCH, OUTBOX_NOW };

/* The fields of a header that say whose stream it is. Alone, they open the stream at the far end.
 */
struct wire_header outbox_greeting(const struct stream *stream);

void outbox_init(struct stream *stream);
void outbox_abandon(struct stream *stream);

/* The largest record that the link, the peer and the window allow. It shrinks only while the
 * stream has no work. */
size_t outbox_record_limit(const struct stream *stream);
/* Whether a record sent now would be in a batch, with room for another like it. */
bool outbox_would_batch(const struct stream *stream, size_t record_size,
                        enum outbox_urgency urgency);

/* There are three ways to add a parcel's record, the cheapest first. Each says where to write it.
 *
 * 1. In the open packet, which is already due to leave, if that has the room. */
bool outbox_has_room(const struct stream *stream, size_t record_size);
unsigned char *outbox_append(struct stream *stream, size_t record_size);
/* 2. In the link's own memory, to leave at once; or NULL. outbox_commit_inject must be the next
 * call, and returns false if the parcel has to be queued after all. */
unsigned char *outbox_reserve_inject(struct stream *stream, size_t record_size,
                                     enum outbox_urgency urgency);
bool outbox_commit_inject(struct stream *stream, unsigned char *record, size_t record_size);
/* Or, where the link sends by a copy, from `record` and then `tail`. There must be room for a
 * header before the record. False if it has to be queued after all. */
bool outbox_copy_to_link(struct stream *stream, unsigned char *record, size_t written,
                         struct link_piece tail, bool is_lent);
/* 3. In the open packet or a new one. `written` leaves out the tail, which may be NULL. A parcel
 * with an `admitted` reservation is not refused. Fails with EAGAIN or ENOMEM. Otherwise
 * outbox_commit must follow, under the same lock. */
int outbox_reserve(struct stream *stream, size_t record_size, size_t written,
                   const struct reservation *admitted, unsigned char **record);
void outbox_commit(struct stream *stream, size_t written, struct outbox_tail *tail,
                   enum outbox_urgency urgency);

/* For a record that the peer will ignore: returns its tail now, unless the link has had it. */
void outbox_return_tail(struct outbox_tail *tail);

/* Posts all that can go now. */
void outbox_pump(struct stream *stream);
/* The same, but leaves the open packet to fill. */
void outbox_pump_full_packets(struct stream *stream);

/* Whether the next packet would have to wait for credit, or for the link. */
bool outbox_is_held_up(const struct stream *stream);
/* How many parcels it has accepted. */
uint64_t outbox_parcels(const struct stream *stream);

/* Whether the peer has all that was posted. If not, it can be asked, once, to say so soon. */
bool outbox_is_acknowledged(const struct stream *stream);
void outbox_ask_for_ack(struct stream *stream);
/* How many packets have been posted, which wraps around; and whether the peer has so many. */
uint32_t outbox_packets(const struct stream *stream);
bool outbox_has_delivered(const struct stream *stream, uint32_t packets);
