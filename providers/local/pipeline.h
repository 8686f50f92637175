/* Chooses how a large read of heap memory crosses. Between cores that share a cache, the two ends
 * copying through the bounce buffers at once beat the kernel's copy by half. Between others they
 * lose, and the scheduler can change which cores we have. So both ways are timed as the job runs.
 *
 * The pipeline needs the peer's progress, so its reads are taken back if the peer stops answering.
 */
#pragma once

#include "local/state.h"

#define WORTH_A_PIPELINE (256 * KIB)

bool pipeline_is_next(struct outbound *outbound);
void pipeline_time(struct outbound *outbound, bool was_piped, size_t size, uint64_t nanoseconds);
/* For an outbound with bounced reads. Returns whether it has ended any. */
bool pipeline_watch(struct outbound *outbound, bool has_moved);
