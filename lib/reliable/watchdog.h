/* Notices streams that are stuck. A lost inject raises no error, so a stream whose packets stay
 * unacknowledged asks the peer what it has received. */
#pragma once

#include "reliable/types.h"

/* Looks at each of the lane's watched streams. */
void watchdog_tick(struct lane *lane);
/* The stream is waiting for this many reads from its peer; and one of them has succeeded. */
void watchdog_expect_reads(struct stream *stream, size_t count);
void watchdog_count_read(struct stream *stream);
