/* Queues control messages, and decides whether acks can wait. */
#include "reliable/controls.h"

#include "reliable/state.h"
#include "reliable/stream.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* Far more than an honest peer can cause: each control message answers a send in its backlog. */
enum { MAX_WAITING_CONTROLS = 1 << 22, MOST_DELAYED_ACKS = 2 };

__attribute__((noinline)) static bool make_room(struct outbox *outbox, size_t needed)
{
    size_t capacity = max_u64(2 * needed, outbox->control_capacity);
    struct wire_control *controls = needed <= MAX_WAITING_CONTROLS
                                        ? realloc(outbox->controls, capacity * sizeof *controls)
                                        : NULL;
    if (!controls)
        return false;
    memmove(controls, controls + outbox->first_control, outbox->control_count * sizeof *controls);
    outbox->controls = controls;
    outbox->control_capacity = capacity;
    outbox->first_control = 0;
    return true;
}

bool controls_reserve(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    size_t needed = outbox->control_count + outbox->controls_reserved + 1;
    if (unlikely(outbox->first_control + needed > outbox->control_capacity) &&
        !make_room(outbox, needed))
        return false;
    outbox->controls_reserved++;
    return true;
}

void controls_release(struct stream *stream)
{
    state_of(stream)->outbox.controls_reserved--;
}

void controls_send(struct stream *stream, struct wire_control control)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    assert(outbox->controls_reserved > 0);
    outbox->controls_reserved--;
    outbox->controls[outbox->first_control + outbox->control_count++] = control;
    outbox->has_urgent_controls |= control.kind != WIRE_CONTROL_ACK;
    stream_schedule_transmit(stream);
}

bool controls_are_unsent(const struct stream *stream)
{
    return state_of(stream)->outbox.control_count > 0 ||
           state_of(stream)->outbox.sending_controls > 0;
}

bool controls_of_kinds_are_unsent(const struct stream *stream, unsigned first, unsigned last)
{
    const struct outbox *outbox = &state_of(stream)->outbox;
    for (size_t i = outbox->first_control; i < outbox->first_control + outbox->control_count; i++)
        if (outbox->controls[i].kind >= first && outbox->controls[i].kind <= last)
            return true;
    return outbox->sending_controls > 0;
}

/* An ack alone costs a system call at each end. So once a parcel has followed one closely, as in a
 * conversation, the next waits for such a parcel, as TCP's do. */
bool controls_delay(struct stream *stream)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    if (outbox->has_urgent_controls || outbox->header_due || stream->link->traits.has_cheap_packets)
        return false;
    if (outbox->delays_acks && outbox->control_count <= MOST_DELAYED_ACKS &&
        lane_ask_for_pusher(stream->lane)) {
        list_append_once(lane_queue(stream->lane, QUEUE_DELAYED), &state_of(stream)->in_delayed);
        return true;
    }
    outbox->lone_ack_pass = lane_pass(stream->lane);
    return false;
}

void controls_end_delays(struct lane *lane)
{
    while (lane_has(lane, QUEUE_DELAYED)) {
        struct stream *stream = stream_at(list_pop(lane_queue(lane, QUEUE_DELAYED)), in_delayed);
        if (state_of(stream)->outbox.control_count == 0)
            continue;
        state_of(stream)->outbox.delays_acks = false;
        state_of(stream)->outbox.has_urgent_controls = true;
        stream_schedule_transmit(stream);
    }
}
