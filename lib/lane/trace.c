/* Records events, and counts parcels by size. */
#include "lane/lane.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

bool lane_open_trace(struct lane *lane)
{
    const struct options *options = &lane->context->options;
    size_t capacity = options->trace_size / options->lanes / sizeof(struct trace_event);
    lane->counted_from = LANE_SMALLEST_SIZES + 1;
    if (options->trace[0] == '\0')
        return true;
    lane->counted_from = 0;
    if ((lane->trace = malloc(sizeof *lane->trace + capacity * sizeof(struct trace_event))) != NULL)
        *lane->trace = (struct trace){.capacity = capacity};
    return lane->trace != NULL;
}

void lane_trace(struct lane *lane, const struct peer *peer, struct trace_event *event)
{
    static _Thread_local int32_t thread;
    if (thread == 0)
        thread = (int32_t)syscall(SYS_gettid);
    event->ended = lane_now(lane);
    event->thread = thread;
    event->peer = peer ? peer->id : PARCEL_NO_PEER;
    event->our_slot = peer ? peer->our_slot : 0;
    lane->trace->events[lane->trace->count++ % lane->trace->capacity] = *event;
}

void lane_count_size(struct lane *lane, uint64_t size)
{
    if (size > LANE_SMALLEST_SIZES)
        lane->sizes[min_u64(log2_ceil(size) - log2_ceil(LANE_SMALLEST_SIZES),
                            LANE_SIZE_CLASSES - 1)]++;
}
