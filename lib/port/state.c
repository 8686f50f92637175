/* Has each layer describe its part of every stream, and say why it might be stuck. */
#include "port/inspect.h"

#include "am/am.h"
#include "reliable/reliable.h"
#include "reliable/stream.h"
#include "sync/barrier.h"
#include "transfer/transfer.h"

#include <inttypes.h>
#include <sched.h>

#define TIME_TO_GET_A_LANE (500 * MILLISECOND)

static void dump_stream(const struct stream *stream, FILE *out)
{
    static const char *const kinds[STREAM_KINDS] = {"", ", replies", ", layers", ", collectives"};
    fprintf(out, "    peer %" PRIu64 ", channel %" PRIu32 "%s:", stream->peer->id, stream->channel,
            kinds[stream->kind]);
    reliable_describe_waits(stream, out);
    am_describe_waits(stream, out);
    fputc('\n', out);
    reliable_describe(stream, out);
    am_describe(stream, out);
    transfer_describe(stream, out);
}

/* A lane whose thread is stuck inside a link must not make the dump stick too. */
bool inspect_lock(struct lane *lane)
{
    uint64_t deadline = clock_now() + TIME_TO_GET_A_LANE;
    uint64_t mark = lane_progress_mark(lane);
    while (lane_seems_held(lane) && lane_progress_mark(lane) == mark) {
        if (clock_now() >= deadline)
            return false;
        sched_yield();
    }
    lane_lock_politely(lane);
    return true;
}

void inspect_describe_lanes(struct context *context, FILE *out)
{
    for (unsigned index = 0; index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        if (!inspect_lock(lane)) {
            fprintf(out, "  lane %u: a thread holds it, and is getting nothing done\n", index);
            continue;
        }
        fprintf(out, "  lane %u: %" PRIu64 " passes, %zu kept parcels\n", index,
                lane_pass(lane) - 1, am_kept_count(lane));
        for (struct stream *stream = NULL; (stream = streams_after(lane, stream)) != NULL;)
            dump_stream(stream, out);
        lane_unlock(lane);
    }
}

void inspect_diagnose(struct context *context, struct causes *causes)
{
    bool is_draining = false;
    peers_diagnose(context->peers, causes);
    am_diagnose_actions(context, causes);
    for (unsigned index = 0; index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        if (!inspect_lock(lane)) {
            causes_add(causes, CAUSE_ROOT, "has a thread stuck inside the link of lane %u", index);
            continue;
        }
        if (index == 0)
            is_draining = collectives_diagnose(context, causes);
        for (struct stream *stream = NULL; (stream = streams_after(lane, stream)) != NULL;) {
            if (!peer_lives(stream->peer))
                continue;
            am_diagnose(stream, is_draining, causes);
            reliable_diagnose(stream, causes);
            transfer_diagnose(stream, causes);
        }
        lane_unlock(lane);
    }
}
