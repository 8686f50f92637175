/* Reads, as a request and its replies. A peer may ask only for what the core has registered, and
 * gets nothing once it has been abandoned. */
#pragma once

#include "encrypted/sends.h"

enum { MOST_SEGMENTS = 8 }; /* so that a request fits the smallest packet */

int encrypted_register(struct link *link, void *base, size_t size, unsigned access,
                       struct link_mr *mr);
void encrypted_deregister(struct link *link, struct link_mr *mr);
int encrypted_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                   struct link_op *op);

/* Acts on an authentic packet of any kind but FOR_CORE. Returns the read that it completes, or
 * NULL. */
struct link_op *reads_take_packet(struct encrypted *self, struct encrypted_peer *peer,
                                  enum packet_kind kind, const struct link_packet *packet);
/* A request or a reply may not have arrived, so its read is to fail, and the core will repeat it.
 */
void reads_take_failed_send(struct encrypted *self, const struct send_request *request);
/* Sends what replies it can. False if some must wait for something that makes no event. */
bool reads_send_replies(struct encrypted *self);
/* There must be one. */
struct link_event reads_take_failed(struct encrypted *self);
/* A packet has come from a peer with reads. If the oldest has not moved for a while, a piece may be
 * lost. Requests are served in order, so the reply to an empty one will tell. */
void reads_probe_if_stuck(struct encrypted *self, struct encrypted_peer *peer);
/* Fails the reads from a peer, and drops those that it has asked for. */
void reads_abandon(struct encrypted *self, struct encrypted_peer *peer);
void reads_close(struct encrypted *self);
