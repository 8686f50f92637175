/* Reserves and sends the control messages that a received parcel owes. */
#include "am/answers.h"

#include "am/calls.h"
#include "reliable/outbox.h"

void answers_ack(struct stream *stream, uint64_t send)
{
    if (send)
        outbox_send_control(stream, (struct wire_control){.kind = WIRE_CONTROL_ACK, .a = send});
    else
        outbox_release_control(stream);
}

bool answers_find_action(const struct stream *stream, parcel_action id, uint64_t call,
                         struct action *action)
{
    return stream->kind == STREAM_REPLIES ? calls_expect(stream, call, action)
                                          : actions_find(stream->am->actions, id, action);
}

bool answers_reserve(parcel *p, struct wire_tags tags)
{
    bool is_call = tags.call && p->stream->kind == STREAM_PARCELS;
    if (!outbox_reserve_control(p->stream))
        return false;
    if (is_call && !outbox_reserve_control(p->stream)) {
        outbox_release_control(p->stream);
        return false;
    }
    p->call = is_call ? tags.call : 0;
    return true;
}

void answers_end_call(parcel *p)
{
    if (p->call)
        outbox_send_control(p->stream,
                            (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = p->call});
    p->call = 0;
}
