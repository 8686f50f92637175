/* Makes, frees and describes this layer's state, and takes in what receivers say of our parcels. */
#include "am/am.h"

#include "am/calls.h"
#include "am/handle.h"
#include "am/state.h"
#include "am/withdrawals.h"
#include "reliable/events.h"
#include "transfer/sender.h"

#include <inttypes.h>
#include <stdlib.h>

bool am_open(struct context *context)
{
    context->am = lane_allocate_part(sizeof *context->am);
    if (context->am)
        *context->am = (struct am_context){.lease_end = 0};
    return context->am != NULL;
}

void am_set_budget(struct context *context)
{
    budget_pool_init(&context->am->receive_budget, context->options.receive_budget / 2,
                     context->options.lanes, &context->am->lease_end);
}

void am_close(struct context *context)
{
    if (context->am)
        actions_destroy(&context->am->actions);
    free(context->am);
}

bool am_open_lane(struct lane *lane)
{
    struct am_lane *mine = lane->am = lane_allocate_part(sizeof *mine);
    if (!mine)
        return false;
    *mine = (struct am_lane){.receive_budget.pool = &lane->context->am->receive_budget};
    list_init(&mine->want_memory);
    list_init(&mine->paused);
    list_init(&mine->kept);
    return true;
}

void am_close_lane(struct lane *lane)
{
    if (!lane->am)
        return;
    handles_orphan(lane);
    ids_destroy(&lane->am->calls);
    free(lane->am);
}

bool am_open_stream(struct stream *stream)
{
    struct am_stream *mine = stream->am = malloc(sizeof *mine);
    if (!mine)
        return false;
    const struct context *context = stream->lane->context;
    *mine = (struct am_stream){
        stream, &context->am->actions,
        .max_parcel = options_max_parcel(&context->options, peer_is_guest(stream->peer))};
    struct list *lists[] = {&mine->queue, &mine->waiting, &mine->in_lane, &mine->calls};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    if (stream_is_of_teams(stream) && !context->am->takes_collectives) {
        mine->state = DISPATCH_PAUSED;
        list_append(&stream->lane->am->paused, &mine->in_lane);
    }
    return true;
}

void am_close_stream(struct stream *stream)
{
    if (stream->am)
        withdrawals_close_stream(stream);
    free(stream->am);
}

int am_set_handler(struct context *context, parcel_action id, parcel_handler *handler, void *arg,
                   bool on_body)
{
    struct actions *actions = &context->am->actions;
    int status = actions_set(actions, id, handler, arg, on_body);
    if (stream_kind_of(id) == STREAM_COLLECTIVES &&
        actions_find(actions, id ^ 1, &(struct action){0}))
        am_take_collectives(context);
    return status;
}

void am_take_collectives(struct context *context)
{
    if (!atomic_exchange(&context->am->takes_collectives, true))
        lanes_defer(context, DEFERRED_OFFER_MEMORY);
}

static bool take_unhandled(struct stream *stream, uint64_t send, parcel_action action,
                           uint64_t call)
{
    bool is_reported = false;
    calls_refused(stream, call, PARCEL_ENOACTION);
    if (send && !sender_take_ack(stream, send, PARCEL_ENOACTION, &is_reported))
        return false;
    stream->am->unhandled++;
    if (!is_reported && !call) {
        stream->am->unhandled_action = action;
        stream->am->has_unreported = true;
        events_raise(stream, PARCEL_EVENT_NO_ACTION, action);
    }
    return true;
}

bool am_take_control(struct stream *stream, const struct wire_control *control)
{
    if (control->kind == WIRE_CONTROL_ACK)
        return sender_take_ack(stream, control->a, 0, &(bool){false});
    if (control->kind == WIRE_CONTROL_WITHDRAWN) { /* a repeated request may be answered twice */
        sender_take_ack(stream, control->a, PARCEL_ECANCELED, &(bool){false});
        return true;
    }
    if (control->kind == WIRE_CONTROL_NO_ACTION)
        return take_unhandled(stream, control->a, (parcel_action)control->b, control->c);
    calls_refused(stream, control->c, PARCEL_ENOREPLY);
    return true;
}

struct am_totals am_totals_of(const struct stream *stream)
{
    return (struct am_totals){stream->am->handled, stream->am->returned, stream->am->unhandled};
}

bool am_has_unreported(const struct stream *stream)
{
    return stream->am->has_unreported;
}

void am_take_unreported(struct stream *stream, parcel_error *error)
{
    peer_explain_no_action(stream->peer->id, stream->am->unhandled_action, error);
    stream->am->has_unreported = false;
}

void am_mention_unhandled(const struct context *context, parcel_error *error)
{
    uint64_t action = context->am->last_unhandled;
    if (action > 0)
        error_append(
            error, "; this port has been sent parcels for action %" PRIu64 ", which had no handler",
            action - 1);
}

size_t am_kept_count(const struct lane *lane)
{
    return list_length(&lane->am->kept);
}

void am_describe_waits(const struct stream *stream, FILE *out)
{
    const struct am_stream *am = stream->am;
    fprintf(out, "%s%s",
            am->state == DISPATCH_PAUSED ? " [waits for parcel_team_of_job]"
            : list_linked(&am->in_lane)  ? " [waits for receive_budget]"
                                         : "",
            am->state == DISPATCH_RUNNING ? " [in a handler]" : "");
}

void am_describe(const struct stream *stream, FILE *out)
{
    fprintf(out, "      %" PRIu64 " parcels handled, %zu parcels waiting\n", stream->am->handled,
            list_length(&stream->am->queue));
}
