/* Asks the peer for pieces, and takes them as they come. */
#include "local/bounces.h"

#include "base/clock.h"
#include "local/bells.h"
#include "local/pipeline.h"
#include "local/producer.h"
#include "local/sources.h"

#include <string.h>

static void ask(struct outbound *outbound)
{
    struct segment *segment = outbound->segment;
    uint32_t before = outbound->bounces_asked;
    list_each (node, &outbound->bounced) {
        struct link_op *op = container_of(node, struct link_op, in_link);
        struct read_part *rest = &local_op_of(op)->rest;
        while (rest->from < rest->to &&
               outbound->bounces_asked - outbound->bounces_taken < BOUNCES) {
            uint32_t slot = outbound->bounces_asked++ % BOUNCES;
            struct link_rma next = read_part_take(rest, BOUNCE_SIZE);
            outbound->bounces[slot] = (struct bounce){op, next.local.data, next.local.size};
            segment->bounce_requests[slot] =
                (struct copy_request){next.address, next.key, next.local.size};
        }
        if (rest->from < rest->to)
            break;
    }
    if (outbound->bounces_asked == before)
        return;
    atomic_store_explicit(&segment->bounces_asked, outbound->bounces_asked, memory_order_release);
    bells_ring_if_wanted(outbound);
}

static void take(struct outbound *outbound)
{
    uint32_t slot = outbound->bounces_taken++ % BOUNCES;
    const struct bounce *bounce = &outbound->bounces[slot];
    if (!bounce->op)
        return;
    struct local_op *read = local_op_of(bounce->op);
    if (outbound->segment->bounce_succeeded[slot])
        memcpy(bounce->into, outbound->segment->bounces[slot], bounce->size);
    else
        read->status = sources_explain(outbound->local, EFAULT);
    local_count(outbound->local, BYTES_READ_RELAYED, bounce->size);
    read->awaited -= bounce->size;
    if (read->awaited == 0) {
        list_remove(&bounce->op->in_link);
        local_finish(outbound->local, bounce->op, read->status);
        if (read->segment_count > 0) {
            uint64_t began = outbound->pipeline.began_at;
            outbound->pipeline.began_at = clock_now();
            pipeline_time(outbound, true,
                          link_size_of_segments(read->segments, read->segment_count),
                          outbound->pipeline.began_at - began);
        }
    }
}

bool bounces_advance(struct outbound *outbound)
{
    int taken = 0;
    for (; taken < BOUNCES && outbound->bounces_taken != outbound->bounces_asked &&
           outbound->bounces_taken !=
               atomic_load_explicit(&outbound->segment->bounces_answered, memory_order_acquire);
         taken++) {
        take(outbound);
        ask(outbound);
    }
    return taken > 0;
}

int bounces_read(struct outbound *outbound, struct read_part whole, struct link_op *op)
{
    int status = producer_begin(outbound);
    if (status < 0)
        return status;
    *local_op_of(op) = (struct local_op){.rest = whole, .awaited = whole.to};
    list_append(&outbound->bounced, &op->in_link);
    ask(outbound);
    local_await_peer(outbound);
    return 0;
}

void bounces_abandon(struct outbound *outbound)
{
    for (int slot = 0; slot < BOUNCES; slot++)
        outbound->bounces[slot].op = NULL;
    while (!list_empty(&outbound->bounced))
        local_finish(outbound->local,
                     container_of(list_pop(&outbound->bounced), struct link_op, in_link),
                     sources_explain(outbound->local, ECANCELED));
}
