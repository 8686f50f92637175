/* Makes, frees and describes this layer's state. */
#include "reliable/reliable.h"

#include "reliable/backlog.h"
#include "reliable/credit.h"
#include "reliable/inbox.h"
#include "reliable/outbox.h"
#include "reliable/state.h"

#include <inttypes.h>
#include <stdlib.h>

bool reliable_open(struct context *context, const struct stream_callbacks *callbacks)
{
    context->reliable = lane_allocate_part(sizeof *context->reliable);
    if (context->reliable)
        *context->reliable = (struct reliable_context){.callbacks = callbacks};
    return context->reliable != NULL;
}

void reliable_set_budgets(struct context *context)
{
    const struct options *options = &context->options;
    struct reliable_context *mine = context->reliable;
    for (int account = 0; account < ACCOUNTS; account++)
        budget_pool_init(&mine->send_budgets[account], options->send_budget / ACCOUNTS,
                         options->lanes, &mine->lease_end);
    mine->window_growth = options->receive_budget / 4;
}

void reliable_close(struct context *context)
{
    free(context->reliable);
}

bool reliable_open_lane(struct lane *lane)
{
    struct budget_pool *pools = lane->context->reliable->send_budgets;
    struct reliable_lane *mine = lane->reliable = lane_allocate_part(sizeof *mine);
    if (!mine)
        return false;
    *mine = (struct reliable_lane){.send_budgets = {{.pool = &pools[0]}, {.pool = &pools[1]}}};
    list_init(&mine->grown);
    list_init(&mine->streams);
    list_init(&mine->want_room);
    return true;
}

void reliable_close_lane(struct lane *lane)
{
    if (!lane->reliable)
        return;
    assert(list_empty(&lane->reliable->streams));
    free(lane->reliable->routes);
    free(lane->reliable);
}

void reliable_abandon(struct stream *stream)
{
    outbox_abandon(stream);
    backlog_abandon(stream);
    inbox_abandon(stream);
}

void reliable_diagnose(const struct stream *stream, struct causes *causes)
{
    const struct reliable_stream *state = state_of(stream);
    struct words peer = peer_title(stream->peer);
    if (state->lacks_address)
        causes_add(causes, CAUSE_SYMPTOM, "waits for the address of %s", peer.text);
    else if (state->watchdog.short_ticks > 0)
        causes_add(causes, CAUSE_ROOT, "is too short of memory or descriptors to serve %s",
                   peer.text);
    else if (state->watchdog.fruitless_ticks * LANE_TICK >= SECOND)
        causes_add(causes, CAUSE_ROOT,
                   "gets nothing through to %s on channel %" PRIu32 ", although that is polling: "
                   "look for a firewall or a failed link",
                   peer.text, stream->channel);
    else if (state->outbox.lacks_credit)
        causes_add(causes, CAUSE_SYMPTOM,
                   "waits for credit from %s on channel %" PRIu32 ", which %s", peer.text,
                   stream->channel,
                   state->watchdog.silent_ticks > 1
                       ? "does not answer, and so is making no progress"
                       : "is keeping earlier parcels, or has not handled them");
    else if (list_linked(&state->backlog.in_lane))
        causes_add(causes, CAUSE_SYMPTOM, "waits for room in its backlog to %s on channel %" PRIu32,
                   peer.text, stream->channel);
}

bool reliable_holds_all_credit(const struct stream *stream)
{
    const struct credit *credit = &state_of(stream)->credit;
    size_t window = (size_t)1 << credit->own_window_log2;
    return credit->held + window / CREDIT_PARTS > window;
}

struct traffic reliable_traffic_of(const struct stream *stream)
{
    return state_of(stream)->traffic;
}

void reliable_describe_waits(const struct stream *stream, FILE *out)
{
    const struct reliable_stream *state = state_of(stream);
    fprintf(out, "%s%s%s",
            state->lacks_address         ? " [waits for its address]"
            : state->outbox.lacks_credit ? " [waits for credit]"
                                         : "",
            list_linked(&state->in_retry) ? " [waits for its link]" : "",
            list_linked(&state->backlog.in_lane) ? " [backlog full]" : "");
}

void reliable_describe(const struct stream *stream, FILE *out)
{
    const struct reliable_stream *state = state_of(stream);
    const struct credit *credit = &state->credit;
    fprintf(out,
            "      out: %" PRIu64 " parcels accepted, %zu packets queued, %" PRIu32
            " unacknowledged, credit %" PRIu32 " of %" PRIu32 " B\n",
            state->outbox.parcels, list_length(&state->outbox.queue),
            credit->sent - credit->acknowledged, credit->limit - credit->charged, credit->window);
    fprintf(out, "      in: %zu packets waiting, %zu reads, %zu of %zu B of credit held\n",
            list_length(&state->inbox.ready) + list_length(&state->inbox.early),
            state->watchdog.reads, credit->held, (size_t)1 << credit->own_window_log2);
}
