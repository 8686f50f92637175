/* A stream's incoming packets: who sent them, put in order, with repeats dropped and control
 * messages acted on.
 *
 * A packet is read where the link put it. Only one that has to wait is copied, so that a slow
 * stream never holds the buffers that the link needs for the others. */
#pragma once

#include "reliable/types.h"
#include "wire/parse.h"

/* A packet that came alone, and is simply the next of its stream's parcels. */
struct lone_packet {
    struct stream *stream; /* NULL if there was none */
    struct link_packet *packet;
};

/* Takes in what the lane's links have, and runs no callback. The first leaves a lone packet to its
 * caller, who must handle it or queue it. */
struct lone_packet inbox_poll(struct lane *lane);
void inbox_poll_and_queue(struct lane *lane);
void inbox_queue(struct stream *stream, struct link_packet *packet);
void inbox_route_again(struct lane *lane);
void inbox_forget_unrouted(struct lane *lane);

bool inbox_is_empty(const struct stream *stream);
/* The next packet with parcels, of an inbox that is not empty. inbox_finish must follow. */
struct link_packet *inbox_next(struct stream *stream);
void inbox_finish(struct stream *stream, struct link_packet *packet);
/* Its reader counts as one of a packet's `borrowers`, and may add others, who each call this. */
void inbox_give_back(struct lane *lane, struct link_packet *packet);
/* Copies the packets that are still waiting out of the link's buffers. */
void inbox_return_buffers(struct stream *stream);
void inbox_abandon(struct stream *stream);

static inline struct wire_cursor inbox_records_of(const struct link_packet *packet)
{
    return (struct wire_cursor){packet->data + sizeof(struct wire_header),
                                packet->data + packet->records_end};
}
