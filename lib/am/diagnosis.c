/* This layer's likely causes of a hang. */
#include "am/am.h"
#include "am/receive.h"
#include "reliable/reliable.h"

#include <inttypes.h>

struct holdings {
    size_t parcels, calls, unfetched;
    parcel_action action; /* of the oldest */
};

static struct holdings holdings_of(const struct stream *stream)
{
    struct holdings held = {0};
    list_each (node, &stream->lane->am->kept) {
        const struct receive *receive = container_of(node, struct receive, in_order);
        if (receive->parcel.stream != stream)
            continue;
        if (held.parcels++ == 0)
            held.action = receive->parcel.action;
        held.calls += receive->parcel.call != 0;
        held.unfetched += receive->pieces.owes_ack;
    }
    return held;
}

static void diagnose_kept(const struct stream *stream, bool is_draining, struct causes *causes)
{
    struct holdings held = holdings_of(stream);
    enum likelihood likelihood = CAUSE_ROOT;
    const char *effect =
        "they hold all of its credit, so it can send no more until some are released";
    if (held.parcels == 0)
        return;
    if (list_linked(&stream->am->in_lane)) {
        effect = "its next parcel has no room in receive_budget until some are released";
    } else if (is_draining) {
        effect = "the drain cannot end until they are released";
    } else if (!reliable_holds_all_credit(stream)) {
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

void am_diagnose(struct stream *stream, bool is_draining, struct causes *causes)
{
    struct am_stream *am = stream->am;
    if (am->state == DISPATCH_RUNNING && am->seen_running_at == am->handled + 1)
        causes_add(
            causes, CAUSE_ROOT,
            "is in a handler that has not returned, for a parcel from %s on channel %" PRIu32,
            peer_title(stream->peer).text, stream->channel);
    am->seen_running_at = am->state == DISPATCH_RUNNING ? am->handled + 1 : 0;
    diagnose_kept(stream, is_draining, causes);
    if (am->state == DISPATCH_PAUSED)
        causes_add(causes, CAUSE_ABSENCE, "has not entered parcel_team_of_job, in which %s waits",
                   peer_title(stream->peer).text);
    else if (list_linked(&am->in_lane))
        causes_add(causes, CAUSE_SUSPECT, "has no room in receive_budget for a parcel from %s",
                   peer_title(stream->peer).text);
}

void am_diagnose_actions(const struct context *context, struct causes *causes)
{
    uint64_t action = context->am->last_unhandled;
    if (action > 0)
        causes_add(causes, CAUSE_ABSENCE,
                   "has been sent parcels for action %" PRIu64 ", which had no handler",
                   action - 1);
}
