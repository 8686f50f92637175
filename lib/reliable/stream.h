/* What any layer may do to a stream: hold it, schedule it, and report its troubles. */
#pragma once

#include "reliable/types.h"

void stream_hold(struct stream *stream);
void stream_drop(struct stream *stream);
/* The same, for work that a drain must wait for. */
void stream_begin_work(struct stream *stream);
void stream_end_work(struct stream *stream);
struct stream_work stream_work_so_far(const struct stream *stream);
/* Whether this lane has ended its work with the peer, which follows the peer's end. */
bool stream_is_torn_down(const struct stream *stream);

void stream_schedule_receive(struct stream *stream);
void stream_schedule_transmit(struct stream *stream);
void stream_retry_later(struct stream *stream);
/* Has a header sent with the next pass, with `flags`. */
void stream_signal(struct stream *stream, unsigned flags);
/* Has the watchdog look at it every tick, for as long as it waits for something. */
void stream_watch(struct stream *stream);
/* Takes the first from the lane's queue, which must have one. */
struct stream *streams_next_to_receive(struct lane *lane);
/* Pumps those that are scheduled now, and whose peers live. */
void streams_transmit(struct lane *lane, void (*pump)(struct stream *stream));
/* Schedules those that were put off: wholly, or only to transmit. */
void streams_retry(struct lane *lane);
void streams_retry_transmits(struct lane *lane);
/* Forgets those of QUEUE_PUSHED whose parcels have left. */
bool streams_still_need_pushing(struct lane *lane);
/* All of a lane's streams in turn. It starts from NULL, and ends with NULL. */
struct stream *streams_after(struct lane *lane, struct stream *stream);

/* Whether the link may be given one more operation; and that it has taken one. */
bool stream_has_link_room(const struct stream *stream);
void stream_track(struct stream *stream, struct posted *posted);
/* Takes a post's status. A refusal is tried again on later passes; `refusals` counts the errors in
 * a row, and too many fail the peer. */
bool stream_link_accepted(struct stream *stream, int status, unsigned *refusals);
/* Counts one more of an operation's errors. Too many fail the peer. */
void stream_count_link_error(struct stream *stream, unsigned *errors);
/* The peer has broken the protocol; `offence` is a phrase from the parser. */
void stream_reject(struct stream *stream, const char *offence);
/* Memory or a registration was refused: tries again on later passes, until the
 * watchdog gives up. */
void stream_lacks(struct stream *stream, enum shortage shortage);

/* Records an event that ends now, if the lane is traced. */
static inline void stream_trace(struct stream *stream, struct trace_event event)
{
    if (unlikely(lane_is_traced(stream->lane))) {
        event.stream = (uint16_t)(stream->channel * STREAM_KINDS + stream->kind);
        lane_trace(stream->lane, stream->peer, &event);
    }
}

static inline void *stream_take_memory(struct stream *stream, size_t size)
{
    return cache_take(lane_cache(stream->lane), size);
}

static inline void stream_give_memory(struct stream *stream, void *memory)
{
    cache_give(lane_cache(stream->lane), memory);
}
