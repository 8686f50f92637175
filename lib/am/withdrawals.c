/* Finds the parcel that is being withdrawn, or remembers it until it comes. */
#include "am/withdrawals.h"

#include "am/answers.h"
#include "am/receive.h"
#include "reliable/controls.h"
#include "reliable/stream.h"

#include <stdlib.h>

enum { MOST_REMEMBERED = 1 << 14 }; /* beyond that a request is ignored, and is repeated later */

static void agree(struct stream *stream, uint64_t send)
{
    controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_WITHDRAWN, .a = send});
}

static void give_up(struct receive *receive)
{
    receive->pieces.owes_ack = false;
    receive->pieces.is_withdrawn = true;
    if (receive->state == RECEIVE_DELIVERED)
        return;
    receive->state = RECEIVE_READY;
    list_remove(&receive->in_waiting);
    stream_schedule_receive(receive->parcel.stream);
}

/* Its index, or else the count. */
static size_t find_remembered(const struct am_stream *am, uint64_t send)
{
    size_t index = 0;
    while (index < am->withdrawn_count && am->withdrawn[index] != send)
        index++;
    return index;
}

static void remember(struct stream *stream, uint64_t send)
{
    struct am_stream *am = stream->am;
    if (am->withdrawn_count == MOST_REMEMBERED || find_remembered(am, send) < am->withdrawn_count)
        return;
    uint64_t *withdrawn = realloc(am->withdrawn, (am->withdrawn_count + 1) * sizeof *withdrawn);
    if (withdrawn)
        am->withdrawn = withdrawn;
    if (!withdrawn || !controls_reserve(stream))
        return;
    withdrawn[am->withdrawn_count++] = send;
    agree(stream, send);
}

void withdrawals_check(struct receive *receive)
{
    struct am_stream *am = receive->parcel.stream->am;
    size_t index = find_remembered(am, receive->pieces.send);
    if (index == am->withdrawn_count)
        return;
    am->withdrawn[index] = am->withdrawn[--am->withdrawn_count];
    controls_release(am->stream);
    give_up(receive);
}

static struct receive *find_in(struct list *receives, const struct stream *stream, uint64_t send)
{
    list_each (node, receives) {
        struct receive *receive = container_of(node, struct receive, in_order);
        if (receive->parcel.stream == stream && receive->pieces.send == send)
            return receive;
    }
    return NULL;
}

bool withdrawals_take_control(struct stream *stream, const struct wire_control *control)
{
    if (control->a == 0)
        return false;
    if (control->b >= stream->am->taken) {
        remember(stream, control->a);
        return true;
    }
    struct receive *receive = find_in(&stream->am->queue, stream, control->a);
    if (!receive)
        receive = find_in(&stream->lane->am->kept, stream, control->a);
    if (receive && receive->pieces.owes_ack && receive->state != RECEIVE_READING) {
        agree(stream, control->a);
        give_up(receive);
    } else if (receive &&
               receive->pieces.shared_ack) { /* it agrees when the ranges under way end */
        receive->pieces.shared_ack->is_withdrawn = receive->pieces.is_withdrawn = true;
        answers_finish_with(stream, &receive->pieces);
    }
    return true;
}
