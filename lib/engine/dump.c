/* Prints peers, streams and the oldest operations. */
#include "engine/dump.h"

#include "engine/completion.h"
#include "engine/stream.h"

#include <inttypes.h>
#include <sched.h>

enum { OLDEST_SHOWN = 3 };
#define TIME_TO_GET_A_LANE (500 * MILLISECOND)

void dump_peers(struct engine *engine, const char *provider, FILE *out)
{
    const char *links[] = {
        [TRANSPORT_FABRIC] = provider, [TRANSPORT_LOCAL] = "local", [TRANSPORT_SELF] = "self"};
    lock_acquire(&engine->peers.lock);
    for (size_t slot = 0; slot < engine->peers.slot_count; slot++) {
        const struct peer *peer = engine->peers.slots[slot].peer;
        parcel_error end;
        if (!peer)
            continue;
        if (!peer_lives(peer))
            peer_explain_status(engine, peer, &end);
        fprintf(out, "  %s %" PRIu64 ": link %s, %s\n", peer_is_guest(peer) ? "guest" : "rank",
                peer->id, links[peer->transport],
                !peer_lives(peer)                   ? end.text
                : peer->transport == TRANSPORT_SELF ? "this port"
                : peer->was_contacted               ? "alive"
                                                    : "never contacted");
    }
    lock_release(&engine->peers.lock);
}

static size_t length_of(const struct list *list)
{
    size_t length = 0;
    list_each (node, list)
        length++;
    return length;
}

static void dump_operations(const struct stream *stream, FILE *out)
{
    static const char *const kinds[] = {
        [OPERATION_SEND] = "send", [OPERATION_CALL] = "call", [OPERATION_FETCH] = "fetch"};
    size_t count = 0;
    list_each (node, &stream->operations) {
        const struct completion *operation = container_of(node, struct completion, in_stream);
        if (count++ < OLDEST_SHOWN)
            fprintf(out, "      pending %s for action %" PRIu32 ", %" PRIu64 " ms old\n",
                    kinds[operation->kind], operation->action,
                    (clock_roughly_now() - operation->begun) / MILLISECOND);
    }
    if (count > OLDEST_SHOWN)
        fprintf(out, "      and %zu younger ones\n", count - OLDEST_SHOWN);
}

static void dump_stream(const struct stream *stream, FILE *out)
{
    const struct credit *credit = &stream->credit;
    fprintf(out, "    peer %" PRIu64 ", channel %" PRIu32 "%s:%s%s%s%s%s\n", stream->peer->id,
            stream->channel, stream->kind == STREAM_REPLIES ? ", replies" : "",
            stream->outbox.lacks_credit ? " [waits for credit]" : "",
            list_linked(&stream->in_retry) ? " [waits for its link]" : "",
            list_linked(&stream->backlog.in_lane) ? " [backlog full]" : "",
            list_linked(&stream->receiver.in_lane) ? " [waits for receive_budget]" : "",
            stream->receiver.running ? " [in a handler]" : "");
    fprintf(out,
            "      out: %" PRIu64 " parcels accepted, %zu packets queued, %" PRIu32
            " unacknowledged, credit %" PRIu32 " of %" PRIu32 " B\n",
            stream->outbox.parcels, length_of(&stream->outbox.queue),
            credit->sent - credit->acknowledged, credit->limit - credit->charged, credit->window);
    fprintf(
        out,
        "      in: %" PRIu64 " parcels handled, %zu packets and %zu parcels waiting, %zu reads, "
        "%zu of %zu B of credit held\n",
        stream->receiver.handled, length_of(&stream->inbox.ready) + length_of(&stream->inbox.early),
        length_of(&stream->receiver.queue), stream->reader.reads, credit->held,
        (size_t)1 << credit->own_window_log2);
    dump_operations(stream, out);
}

/* A lane whose thread is stuck inside a link must not make the dump stick too. */
static bool is_stuck(struct lane *lane)
{
    uint64_t deadline = clock_now() + TIME_TO_GET_A_LANE;
    uint64_t mark = lane_progress_mark(lane);
    while (biased_lock_seems_held(&lane->lock) && lane_progress_mark(lane) == mark) {
        if (clock_now() >= deadline)
            return true;
        sched_yield();
    }
    return false;
}

void dump_lanes(struct engine *engine, FILE *out)
{
    for (unsigned index = 0; index < engine->lane_count; index++) {
        struct lane *lane = &engine->lanes[index];
        if (is_stuck(lane)) {
            fprintf(out, "  lane %u: a thread holds it, and is getting nothing done\n", index);
            continue;
        }
        lane_lock(lane);
        fprintf(out, "  lane %u: %" PRIu64 " passes, %zu kept parcels\n", index, lane->pass - 1,
                length_of(&lane->kept));
        list_each (node, &lane->streams)
            dump_stream(container_of(node, struct stream, in_lane), out);
        lane_unlock(lane);
    }
}
