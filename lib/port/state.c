/* Describes every stream, and says why it might be stuck. */
#include "core/core.h"
#include "port/port.h"

#include <inttypes.h>
#include <sched.h>

#define TIME_TO_GET_A_LANE (500 * MILLISECOND)

enum { OLDEST_SHOWN = 3 };

static const char *const op_names[] = {
    [OP_SEND] = "send", [OP_CALL] = "call", [OP_FETCH] = "fetch"};

static uint64_t age_in_ms(const struct op *op)
{
    return time_until(op->is_timed ? clock_now() : clock_roughly_now(), op->begun) / MILLISECOND;
}

/* Finds a stream's oldest operations, and returns how many it has in all. */
static size_t oldest_ops(const struct stream *stream, const struct op *oldest[OLDEST_SHOWN])
{
    const struct list *lists[] = {&stream->lender.counted, &stream->lender.sends, &stream->calls,
                                  &stream->fetches};
    size_t count = 0;
    for (size_t i = 0; i < count_of(lists); i++)
        list_each (const struct op, op, lists[i], in_stream) {
            size_t place = min_u64(count++, OLDEST_SHOWN);
            for (; place > 0 && oldest[place - 1]->begun > op->begun; place--)
                if (place < OLDEST_SHOWN)
                    oldest[place] = oldest[place - 1];
            if (place < OLDEST_SHOWN)
                oldest[place] = op;
        }
    return count;
}

/* ---- Describing ---- */

static void describe_waits(const struct stream *stream, FILE *out)
{
    const struct inbox *inbox = &stream->inbox;
    const struct {
        bool holds;
        const char *words;
    } waits[] = {
        {!stream->connection->is_resolved, "waits for its address"},
        {stream->outbox.lacks_credit, "waits for credit"},
        {list_linked(&stream->in_retry), "waits for its link"},
        {list_linked(&stream->backlog.in_lane), "backlog full"},
        {stream->backlog.holds_up_calls, "holds up calls"},
        {inbox->state == INBOX_PAUSED, "waits for parcel_team_of_job"},
        {inbox->state != INBOX_PAUSED && list_linked(&inbox->in_lane), "waits for receive_budget"},
        {inbox->state == INBOX_RUNNING, "in a handler"},
    };
    for (size_t i = 0; i < count_of(waits); i++)
        if (waits[i].holds)
            fprintf(out, " [%s]", waits[i].words);
}

static void describe_stream(const struct stream *stream, FILE *out)
{
    static const char *const kinds[STREAM_KINDS] = {"", ", replies", ", layers", ", collectives"};
    const struct credit *credit = &stream->credit;
    const struct op *oldest[OLDEST_SHOWN];
    fprintf(out, "    peer %" PRIu64 ", channel %" PRIu32 "%s:", stream->peer->id, stream->channel,
            kinds[stream->kind]);
    describe_waits(stream, out);
    fprintf(out,
            "\n      out: %" PRIu64 " parcels accepted, %zu packets queued, credit %" PRIu32
            " of %" PRIu32 " B\n",
            stream->outbox.parcels, list_length(&stream->outbox.queue), credit->left,
            credit->window);
    fprintf(out, "      in: %zu packets waiting, %zu reads, %zu of %zu B of credit held\n",
            list_length(&stream->inbox.packets), stream->reader.reads, credit->held,
            (size_t)1 << credit->own_window_log2);
    fprintf(out, "      %" PRIu64 " parcels handled, %zu parcels waiting\n", stream->inbox.handled,
            list_length(&stream->inbox.queue));
    size_t count = oldest_ops(stream, oldest);
    for (size_t i = 0; i < count && i < OLDEST_SHOWN; i++)
        fprintf(out, "      pending %s for action %" PRIu32 ", %" PRIu64 " ms old\n",
                op_names[oldest[i]->kind], oldest[i]->action, age_in_ms(oldest[i]));
    if (count > OLDEST_SHOWN)
        fprintf(out, "      and %zu younger ones\n", count - OLDEST_SHOWN);
}

/* A lane whose thread is stuck inside a link must not make the dump stick too. */
bool inspect_lock(struct lane *lane)
{
    uint64_t deadline = clock_now() + TIME_TO_GET_A_LANE;
    uint64_t mark = lane_progress(lane);
    while (biased_lock_seems_held(&lane->lock) && lane_progress(lane) == mark) {
        if (clock_now() >= deadline)
            return false;
        sched_yield();
    }
    biased_lock_acquire_politely(&lane->lock);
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
                lane_pass(lane) - 1, list_length(&lane->kept));
        for (struct stream *stream = NULL;
             (stream = stream_after(lane, PARCEL_ALL_PEERS, stream)) != NULL;)
            describe_stream(stream, out);
        lane_unlock(lane);
    }
}

/* ---- Diagnosing ---- */

struct holdings {
    size_t parcels, calls, unfetched;
    parcel_action action; /* of the oldest */
};

static struct holdings holdings_of(const struct stream *stream)
{
    struct holdings held = {0};
    list_each (const parcel, p, &stream->lane->kept, in_order) {
        if (p->stream != stream)
            continue;
        if (held.parcels++ == 0)
            held.action = p->record.action;
        held.calls += p->owes_reply;
        held.unfetched += p->owes_ack;
    }
    return held;
}

static void diagnose_kept(const struct stream *stream, bool is_draining, struct causes *causes)
{
    struct holdings held = holdings_of(stream);
    size_t window = (size_t)1 << stream->credit.own_window_log2;
    enum likelihood likelihood = CAUSE_ROOT;
    const char *effect =
        "they hold all of its credit, so it can send no more until some are released";
    if (held.parcels == 0)
        return;
    if (list_linked(&stream->inbox.in_lane)) {
        effect = "its next parcel has no room in receive_budget until some are released";
    } else if (is_draining) {
        effect = "the drain cannot end until they are released";
    } else if (stream->credit.held + window / CREDIT_PARTS <= window) {
        likelihood = held.calls + held.unfetched > 0 ? CAUSE_SUSPECT : CAUSE_IDLE;
        effect = held.calls       ? "it waits for their replies"
                 : held.unfetched ? "it waits for their chunks to be fetched"
                                  : "a drain would wait for them";
    }
    causes_add(causes, likelihood,
               "keeps %zu %s from %s on channel %" PRIu32 ", the oldest of action %" PRIu32 ": %s",
               held.parcels, held.calls ? "calls" : "parcels", peer_title(stream->peer).text,
               stream->channel, held.action, effect);
}

/* A handler is named once two calls in a row have found it running. */
static void diagnose_receiving(struct stream *stream, bool is_draining, struct causes *causes)
{
    struct inbox *inbox = &stream->inbox;
    if (inbox->state == INBOX_RUNNING && inbox->seen_running_at == inbox->handled + 1)
        causes_add(
            causes, CAUSE_ROOT,
            "is in a handler that has not returned, for a parcel from %s on channel %" PRIu32,
            peer_title(stream->peer).text, stream->channel);
    inbox->seen_running_at = inbox->state == INBOX_RUNNING ? inbox->handled + 1 : 0;
    diagnose_kept(stream, is_draining, causes);
    if (inbox->state == INBOX_PAUSED)
        causes_add(causes, CAUSE_ABSENCE, "has not entered parcel_team_of_job, in which %s waits",
                   peer_title(stream->peer).text);
    else if (list_linked(&inbox->in_lane))
        causes_add(causes, CAUSE_SUSPECT, "has no room in receive_budget for a parcel from %s",
                   peer_title(stream->peer).text);
}

static void diagnose_sending(const struct stream *stream, struct causes *causes)
{
    struct words peer = peer_title(stream->peer);
    if (!stream->connection->is_resolved)
        causes_add(causes, CAUSE_SYMPTOM, "waits for the address of %s", peer.text);
    else if (stream->watchdog.short_ticks > 0)
        causes_add(causes, CAUSE_ROOT, "is too short of memory or descriptors to serve %s",
                   peer.text);
    else if (stream->watchdog.fruitless_ticks * LANE_TICK >= SECOND)
        causes_add(causes, CAUSE_ROOT,
                   "gets nothing through to %s on channel %" PRIu32 ", although that is polling: "
                   "look for a firewall or a failed link",
                   peer.text, stream->channel);
    else if (stream->outbox.lacks_credit)
        causes_add(causes, CAUSE_SYMPTOM,
                   "waits for credit from %s on channel %" PRIu32 ", which %s", peer.text,
                   stream->channel,
                   stream->watchdog.silent_ticks > 1
                       ? "does not answer, and so is making no progress"
                       : "is keeping earlier parcels, or has not handled them");
    else if (list_linked(&stream->backlog.in_lane))
        causes_add(causes, CAUSE_SYMPTOM, "waits for room in its backlog to %s on channel %" PRIu32,
                   peer.text, stream->channel);
}

static void diagnose_ops(const struct stream *stream, struct causes *causes)
{
    const struct op *oldest[OLDEST_SHOWN];
    if (stream->backlog.holds_up_calls)
        causes_add(causes, CAUSE_SUSPECT,
                   "holds up the calls of %s on channel %" PRIu32 " until it takes its replies",
                   peer_title(stream->peer).text, stream->channel);
    if (oldest_ops(stream, oldest) > 0 && age_in_ms(oldest[0]) >= 100)
        causes_add(causes, CAUSE_SYMPTOM,
                   "has waited %" PRIu64 " ms for %s to finish a %s of action %" PRIu32,
                   age_in_ms(oldest[0]), peer_title(stream->peer).text, op_names[oldest[0]->kind],
                   oldest[0]->action);
}

void inspect_diagnose(struct context *context, struct causes *causes)
{
    bool is_draining = false;
    peers_diagnose(context->peers, causes);
    uint64_t unhandled = context->last_unhandled;
    if (unhandled > 0)
        causes_add(causes, CAUSE_ABSENCE,
                   "has been sent parcels for action %" PRIu64 ", which had no handler",
                   unhandled - 1);
    for (unsigned index = 0; index < context->lane_count; index++) {
        struct lane *lane = &context->lanes[index];
        if (!inspect_lock(lane)) {
            causes_add(causes, CAUSE_ROOT, "has a thread stuck inside the link of lane %u", index);
            continue;
        }
        if (index == 0)
            is_draining = collectives_diagnose(context, causes);
        list_each (struct stream, stream, &lane->streams, in_lane) {
            if (!peer_lives(stream->peer))
                continue;
            diagnose_receiving(stream, is_draining, causes);
            diagnose_sending(stream, causes);
            diagnose_ops(stream, causes);
        }
        lane_unlock(lane);
    }
}
