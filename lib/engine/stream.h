/* A stream: both directions of one channel with one peer. It is made on first contact, and each of
 * its parts belongs to the module of that name. */
#pragma once

#include "engine/backlog.h"
#include "engine/credit.h"
#include "engine/dispatch.h"
#include "engine/flush.h"
#include "engine/inbox.h"
#include "engine/lane.h"
#include "engine/outbox.h"
#include "engine/reader.h"
#include "engine/sender.h"
#include "engine/watchdog.h"

/* A channel has two streams, so that replies never wait for the credit of parcels and requests. */
enum stream_kind { STREAM_PARCELS, STREAM_REPLIES, STREAM_KINDS };

struct stream {
    struct lane *lane;
    struct peer *peer;
    struct endpoint *endpoint;
    uint64_t address; /* of the peer's lane for this channel */
    uint32_t channel;
    enum stream_kind kind;
    unsigned holds;  /* by its route until the peer is torn down, and by whatever points to it */
    unsigned posted; /* operations that its link holds */
    bool is_torn_down;

    struct outbox outbox;
    struct credit credit;
    struct inbox inbox;
    struct receiver receiver;
    struct sender sender;
    struct backlog backlog;
    struct reader reader;
    struct flush_state flush;
    struct watchdog watchdog;
    struct stream_events events;
    struct list calls;      /* awaiting replies */
    struct list operations; /* every one with a completion, the oldest first */

    /* Local work that a drain waits for, since its callbacks may send. Both only grow. */
    uint64_t work_begun, work_ended;
    struct list in_lane, in_receive, in_transmit, in_retry;
};

/* A lane's streams with one peer. */
struct route {
    parcel_peer id;
    struct peer *peer;
    size_t stream_count;
    struct stream *streams[]; /* by their numbers on the wire */
};

/* The slow half of stream_open. */
int stream_create(struct lane *lane, parcel_peer id, uint32_t channel, enum stream_kind kind,
                  struct stream **stream, parcel_error *error);
/* Says how the stream's peer ended, and returns its status. */
int stream_explain_end(const struct stream *stream, parcel_error *error);
void stream_destroy(struct stream *stream);
/* Ends the work of every stream whose peer no longer lives. */
void streams_tear_down_lost(struct lane *lane);

/* The peer has broken the protocol; `offence` is a phrase from the parser. */
void stream_reject(struct stream *stream, const char *offence);
/* Counts one more of an operation's errors. Too many fail the peer. */
void stream_count_link_error(struct stream *stream, unsigned *errors);
/* Takes a post's status. A refusal is tried again on later passes; `refusals` counts the errors in
 * a row, and too many fail the peer. */
bool stream_link_accepted(struct stream *stream, int status, unsigned *refusals);
/* Memory or a registration was refused: tries again on later passes, until the
 * watchdog gives up. */
void stream_lacks(struct stream *stream, enum shortage shortage);

static inline size_t stream_number(uint32_t channel, enum stream_kind kind)
{
    return (size_t)channel * STREAM_KINDS + kind;
}

/* NULL if there is none yet. */
static inline struct stream *stream_find(const struct lane *lane, parcel_peer id, uint32_t channel,
                                         enum stream_kind kind)
{
    uint32_t slot = (uint32_t)id;
    size_t number = stream_number(channel, kind);
    const struct route *route = likely(slot < lane->route_count) ? lane->routes[slot] : NULL;
    return likely(route && route->id == id && number < route->stream_count) ? route->streams[number]
                                                                            : NULL;
}

/* Makes the stream if it is new. Fails with EINVAL, ENOMEM, EFABRIC, or the peer's status. */
static inline int stream_open(struct lane *lane, parcel_peer id, uint32_t channel,
                              enum stream_kind kind, struct stream **stream, parcel_error *error)
{
    *stream = stream_find(lane, id, channel, kind);
    if (unlikely(!*stream))
        return stream_create(lane, id, channel, kind, stream, error);
    return likely(peer_lives((*stream)->peer)) ? 0 : stream_explain_end(*stream, error);
}

static inline void stream_hold(struct stream *stream)
{
    stream->holds++;
}

static inline void stream_drop(struct stream *stream)
{
    if (--stream->holds == 0)
        stream_destroy(stream);
}

static inline void stream_begin_work(struct stream *stream)
{
    stream->work_begun++;
    stream_hold(stream);
}

static inline void stream_end_work(struct stream *stream)
{
    stream->work_ended++;
    stream_drop(stream);
}

static inline void stream_schedule_receive(struct stream *stream)
{
    list_append_once(&stream->lane->to_receive, &stream->in_receive);
}

static inline void stream_schedule_transmit(struct stream *stream)
{
    list_append_once(&stream->lane->to_transmit, &stream->in_transmit);
}

static inline void stream_retry_later(struct stream *stream)
{
    list_append_once(&stream->lane->to_retry, &stream->in_retry);
}

static inline void *stream_take_memory(struct stream *stream, size_t size)
{
    return cache_take(&stream->lane->cache, size);
}

static inline void stream_give_memory(struct stream *stream, void *memory)
{
    cache_give(&stream->lane->cache, memory);
}
