/* Makes, frees and describes this layer's state. */
#include "reliable/reliable.h"

#include "reliable/backlog.h"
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
