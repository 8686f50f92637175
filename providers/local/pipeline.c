/* Times CMA against the bounce buffers, and finishes a stalled bounce by CMA. */
#include "local/pipeline.h"

#include "base/clock.h"
#include "local/sources.h"

#define LONGEST_STALL (200 * MICROSECOND)

/* Each pipeline touches half a MiB, so a link with many peers has none. */
enum { MOST_PEERS = 8, READS_PER_TRIAL = 64, READS_IN_TRIAL = 3 };

bool pipeline_is_next(struct outbound *outbound)
{
    struct pipeline *pipeline = &outbound->pipeline;
    if (outbound->local->outbound_count > MOST_PEERS || !outbound->segment ||
        outbound->shared_copy.op ||
        atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed))
        return false;
    if (list_empty(&outbound->bounced)) {
        if (outbound->bounces_asked !=
            atomic_load_explicit(&outbound->segment->bounces_answered, memory_order_acquire))
            return false; /* it has yet to answer those that were taken back */
        outbound->bounces_taken = outbound->bounces_asked;
        pipeline->moved_at = pipeline->began_at = clock_now();
    }
    bool is_better = pipeline->costs[true] > 0 && pipeline->costs[true] < pipeline->costs[false];
    bool is_trial = ++pipeline->reads % READS_PER_TRIAL >= READS_PER_TRIAL - READS_IN_TRIAL;
    return is_better != is_trial;
}

/* A better time is believed at once. A worse one may include an interruption, or a cold start. */
void pipeline_time(struct outbound *outbound, bool was_piped, size_t size, uint64_t nanoseconds)
{
    uint64_t *cost = &outbound->pipeline.costs[was_piped];
    uint64_t sample = 1 + nanoseconds * 64 * KIB / size;
    *cost = *cost == 0 || sample < *cost ? sample : (3 * *cost + min_u64(sample, 3 * *cost)) / 4;
}

bool pipeline_watch(struct outbound *outbound, bool has_moved)
{
    uint64_t now = clock_now();
    if (has_moved)
        outbound->pipeline.moved_at = now;
    if (now - outbound->pipeline.moved_at < LONGEST_STALL)
        return false;
    bool has_ended_any = false;
    list_each (node, &outbound->bounced) {
        struct link_op *op = container_of(node, struct link_op, in_link);
        const struct local_op *read = local_op_of(op);
        struct read_part whole = {read->segments, read->segment_count, 0,
                                  link_size_of_segments(read->segments, read->segment_count)};
        if (whole.count == 0 || !outbound->inbound || sources_copy(outbound->inbound, whole) != 0)
            continue;
        for (int slot = 0; slot < BOUNCES; slot++)
            if (outbound->bounces[slot].op == op)
                outbound->bounces[slot].op = NULL;
        list_remove(node);
        pipeline_time(outbound, true, whole.to, clock_now() - outbound->pipeline.began_at);
        local_count(outbound->local, BYTES_READ_CROSSED, read->awaited);
        local_finish(outbound->local, op, 0);
        has_ended_any = true;
    }
    outbound->pipeline.moved_at = now;
    return has_ended_any;
}
