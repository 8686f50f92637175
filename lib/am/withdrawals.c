/* Finds the parcel that is being withdrawn, or remembers it until it comes. */
#include "am/withdrawals.h"

#include "am/answers.h"
#include "am/receive.h"
#include "reliable/controls.h"
#include "reliable/stream.h"

#include <stdlib.h>

enum { MOST_OF_GUEST = 1 << 14 }; /* beyond that a request is ignored, and is repeated later */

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

static void remember(struct stream *stream, uint64_t send)
{
    struct hash_table *withdrawn = &stream->am->withdrawn;
    if ((withdrawn->count == MOST_OF_GUEST && peer_is_guest(stream->peer)) ||
        hash_table_find(withdrawn, send))
        return;
    struct hash_node *node = malloc(sizeof *node);
    if (!node || !controls_reserve(stream)) {
        free(node);
        return;
    }
    hash_table_add(withdrawn, node, send);
    agree(stream, send);
}

void withdrawals_check(struct receive *receive)
{
    struct am_stream *am = receive->parcel.stream->am;
    struct hash_node *node = hash_table_find(&am->withdrawn, receive->pieces.send);
    if (!node)
        return;
    hash_table_remove(&am->withdrawn, node);
    free(node);
    controls_release(am->stream);
    give_up(receive);
}

static void free_node(struct hash_node *node)
{
    free(node);
}

void withdrawals_close_stream(struct stream *stream)
{
    hash_table_clear(&stream->am->withdrawn, free_node);
    hash_table_clear(&stream->am->receives, NULL);
}

bool withdrawals_take_control(struct stream *stream, const struct wire_control *control)
{
    if (control->a == 0)
        return false;
    if (control->b >= stream->am->taken) {
        remember(stream, control->a);
        return true;
    }
    struct hash_node *node = hash_table_find(&stream->am->receives, control->a);
    struct receive *receive = node ? container_of(node, struct receive, in_receives) : NULL;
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
