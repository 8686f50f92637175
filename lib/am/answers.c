/* Reserves and sends the control messages that a received parcel owes. */
#include "am/answers.h"

#include "am/calls.h"
#include "reliable/controls.h"
#include "reliable/outbox.h"
#include "reliable/stream.h"

void answers_ack(struct stream *stream, uint64_t send)
{
    if (send)
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_ACK, .a = send});
    else
        controls_release(stream);
}

void answers_drop_share(struct stream *stream, struct shared_ack *ack)
{
    if (--ack->holds > 0)
        return;
    if (ack->is_withdrawn)
        controls_send(stream,
                      (struct wire_control){.kind = WIRE_CONTROL_WITHDRAWN, .a = ack->send});
    else
        answers_ack(stream, ack->send);
    stream_give_memory(stream, ack);
}

void answers_finish_with(struct stream *stream, struct pieces *pieces)
{
    if (pieces->owes_ack)
        answers_ack(stream, pieces->send);
    else if (unlikely(pieces->shared_ack))
        answers_drop_share(stream, pieces->shared_ack);
    pieces->owes_ack = false;
    pieces->shared_ack = NULL;
}

bool answers_find_action(const struct stream *stream, parcel_action id, uint64_t call,
                         struct action *action)
{
    return stream->kind == STREAM_REPLIES ? calls_expect(stream, call, action)
                                          : actions_find(stream->am->actions, id, action);
}

bool answers_reserve(parcel *p, struct wire_tags tags)
{
    bool is_call = tags.call && p->stream->kind != STREAM_REPLIES;
    if (!controls_reserve(p->stream))
        return false;
    if (is_call && !controls_reserve(p->stream)) {
        controls_release(p->stream);
        return false;
    }
    p->call = is_call ? tags.call : 0;
    return true;
}

void answers_end_call(parcel *p)
{
    if (p->call)
        controls_send(p->stream,
                      (struct wire_control){.kind = WIRE_CONTROL_NO_REPLY, .c = p->call});
    p->call = 0;
}
