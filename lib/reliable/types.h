/* A stream: both directions of one channel with one peer. Its packets arrive once and in order,
 * under credit. It is made on first contact. */
#pragma once

#include "lane/lane.h"

/* A channel has a stream for each kind of traffic, so that none waits for another's credit. */
enum stream_kind {
    STREAM_PARCELS,
    STREAM_REPLIES,
    STREAM_LAYERS,
    STREAM_COLLECTIVES,
    STREAM_KINDS
};

static inline bool action_is_of_library(parcel_action action)
{
    return action >= WIRE_LAYER_ACTIONS;
}

static inline enum stream_kind stream_kind_of(parcel_action action)
{
    if (likely(!action_is_of_library(action)))
        return STREAM_PARCELS;
    return action < WIRE_LAYER_ACTIONS + WIRE_COLLECTIVE_ACTIONS ? STREAM_COLLECTIVES
                                                                 : STREAM_LAYERS;
}

/* What other layers may read of a stream. None of it changes. */
struct stream {
    struct lane *lane;
    struct peer *peer;
    struct endpoint *endpoint;
    struct link *link; /* until the port shuts */
    uint64_t address;  /* of the peer's lane for this channel */
    uint32_t channel;
    enum stream_kind kind;

    /* Each layer above has a part, whose struct only it can see. */
    struct transfer_stream *transfer;
    struct am_stream *am;
    struct sync_stream *sync;
};

/* A team has only one operation under way, which bounds what it sends and keeps. Any limit that
 * teams shared would let one that is ahead starve the others. */
static inline bool stream_is_of_teams(const struct stream *stream)
{
    return stream->kind == STREAM_COLLECTIVES && !peer_is_guest(stream->peer);
}

/* The only calls that go up from here. The engine supplies them. */
struct stream_callbacks {
    /* Adds the upper layers' parts. False if memory is short, and then `close` follows. */
    bool (*open)(struct stream *stream);
    /* Nothing holds it any more. This must end with stream_destroy. */
    void (*close)(struct stream *stream);
    /* False if the message breaks the protocol. */
    bool (*take_control)(struct stream *stream, const struct wire_control *control);
};

/* Local work that a drain waits for, since its callbacks may send. Both only grow. */
struct stream_work {
    uint64_t begun, ended;
};

/* The bytes of a stream's packets, with their headers. */
struct traffic {
    uint64_t sent, received;
};

/* What this process lacks. A link says in its `trouble` what it is short of. */
enum shortage { SHORT_OF_NOTHING, SHORT_OF_MEMORY, SHORT_IN_LINK };

/* A piece that ends a packet, and is sent from where it lies. */
struct outbox_tail {
    struct link_piece piece;
    void (*returned)(struct outbox_tail *tail); /* the link has finished with it */
    struct packet *packet;
};
