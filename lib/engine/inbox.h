/* A stream's incoming packets: who sent them, put in order, with repeats dropped and control
 * messages acted on.
 *
 * A packet is read where the link put it. Only one that has to wait is copied, so that a slow
 * stream never holds the buffers that the link needs for the others. */
#pragma once

#include "engine/endpoint.h"
#include "wire/parse.h"

struct lane;
struct stream;

struct inbox {
    struct list early; /* ahead of a gap, by sequence number */
    struct list ready; /* in order, with parcels for the receiver */
    size_t borrowed;   /* how many of those are in the link's buffers */
};

void inbox_init(struct inbox *inbox);
/* Takes a packet from a link, whoever sent it. If it is just the next of a stream's parcels, it
 * returns that stream, and the caller must queue the packet or run it. */
struct stream *inbox_take(struct endpoint *endpoint, struct link_packet *packet);
void inbox_queue(struct stream *stream, struct link_packet *packet);
void inbox_route_again(struct lane *lane);
void inbox_forget_unrouted(struct lane *lane);

/* The next packet with parcels, and its records; or NULL. inbox_finish must follow. */
struct link_packet *inbox_next(struct stream *stream, struct wire_cursor *records);
void inbox_finish(struct stream *stream, struct link_packet *packet);
/* Copies the packets that are still waiting out of the link's buffers. */
void inbox_return_buffers(struct stream *stream);
void inbox_abandon(struct stream *stream);

static inline struct wire_cursor inbox_records_of(const struct link_packet *packet)
{
    return (struct wire_cursor){packet->data + sizeof(struct wire_header),
                                packet->data + packet->records_end};
}
