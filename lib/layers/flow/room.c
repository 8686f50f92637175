/* A refusal never makes the handler due by itself, so a handler that tries again cannot spin. */
#include "layers/flow/producer.h"

void parcel_flow_on_room(parcel_output *output, parcel_room_handler *handler, void *arg)
{
    flow_lock(output->flow);
    output->room_handler = handler;
    output->room_arg = arg;
    flow_unlock(output->flow);
}

void room_note_refusal(parcel_output *output, struct route *route)
{
    if (!output->room_handler)
        return;
    output->wants_room = true;
    if (!route)
        return;
    /* A key has one queue, but a load or a chooser may lead to another once that has room. */
    for (size_t i = 0; i < route->sender_count; i++) {
        struct sender *sender = route->senders[i];
        sender->has_refused |=
            route->policy == PARCEL_BY_KEY ? sender == route->chosen : !sender_has_room(sender);
    }
}

void room_note_output(parcel_output *output)
{
    parcel_flow *flow = output->flow;
    if (!output->wants_room || (flow->error.code == 0 && output->is_paused))
        return;
    output->wants_room = false;
    list_append_once(&flow->writable, &output->in_writable);
    flow_schedule(flow);
}

void room_note_sender(struct sender *sender)
{
    sender->has_refused = false;
    room_note_output(sender->route->output);
}

void room_note_change(parcel_flow *flow)
{
    list_each (parcel_output, output, &flow->outputs, in_flow)
        room_note_output(output);
}

void room_report(parcel_flow *flow)
{
    while (!list_empty(&flow->writable)) {
        parcel_output *output = container_of(list_pop(&flow->writable), parcel_output, in_writable);
        parcel_room_handler *handler = output->room_handler;
        void *arg = output->room_arg;
        if (!handler || flow->is_closed)
            continue;
        flow_enter_callback(flow);
        handler(output, arg);
        flow_leave_callback(flow);
    }
}
