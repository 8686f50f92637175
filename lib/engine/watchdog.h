/* Notices streams that are stuck. A lost inject raises no error, so a stream whose packets stay
 * unacknowledged asks the peer what it has received. */
#pragma once

#include "base/clock.h"
#include "base/list.h"

#define WATCHDOG_TICK (250 * MILLISECOND)

struct stream;

enum shortage { SHORT_OF_NOTHING, SHORT_OF_MEMORY, SHORT_OF_MRS };

struct watchdog {
    struct list in_lane;
    uint32_t acknowledged, sent; /* as of the last tick */
    uint64_t silent_ticks;       /* since the peer last answered */
    uint64_t fruitless_ticks;    /* in which it was polling, and yet nothing got through */
    uint64_t short_ticks;
    enum shortage shortage;  /* met since the last tick */
    bool answered, has_read; /* since the last tick */
};

void watchdog_watch(struct stream *stream);
void watchdog_tick(struct stream *stream);

/* A transfer has got the memory that it needed, so any shortage only slows the stream. */
static inline void watchdog_end_shortage(struct watchdog *watchdog)
{
    watchdog->short_ticks = 0;
}
