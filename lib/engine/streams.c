/* What the reliable layer calls when a stream begins or ends, or a control message comes. */
#include "engine/streams.h"

#include "am/am.h"
#include "am/calls.h"
#include "am/dispatch.h"
#include "am/withdrawals.h"
#include "reliable/credit.h"
#include "reliable/reliable.h"
#include "reliable/routes.h"
#include "sync/barrier.h"
#include "sync/flush.h"
#include "transfer/transfer.h"

static bool open_stream(struct stream *stream)
{
    return transfer_open_stream(stream) && am_open_stream(stream) && flush_open_stream(stream);
}

static void close_stream(struct stream *stream)
{
    flush_close_stream(stream);
    am_close_stream(stream);
    transfer_close_stream(stream);
    stream_destroy(stream);
}

static bool take_control(struct stream *stream, const struct wire_control *control)
{
    static bool (*const takers[])(struct stream *, const struct wire_control *) = {
        [WIRE_CONTROL_ACK] = am_take_control,
        [WIRE_CONTROL_NO_ACTION] = am_take_control,
        [WIRE_CONTROL_NO_REPLY] = am_take_control,
        [WIRE_CONTROL_WITHDRAWN] = am_take_control,
        [WIRE_CONTROL_WITHDRAW] = withdrawals_take_control,
        [WIRE_CONTROL_RECLAIM] = credit_take_control,
        [WIRE_CONTROL_RETURN] = credit_take_control,
        [WIRE_CONTROL_FLUSH] = flush_take_control,
        [WIRE_CONTROL_HANDLED] = flush_take_control,
        [WIRE_CONTROL_GATHER] = collective_take_control,
        [WIRE_CONTROL_RESULT] = collective_take_control,
        [WIRE_CONTROL_GOODBYE] = collective_take_control,
    };
    if (control->kind < count_of(takers) && takers[control->kind])
        return takers[control->kind](stream, control);
    return control->kind & WIRE_CONTROL_OPTIONAL;
}

const struct stream_callbacks stream_callbacks = {open_stream, close_stream, take_control};

static void abandon(struct stream *stream)
{
    flush_abandon(stream);
    calls_abandon(stream);
    transfer_abandon(stream);
    reliable_abandon(stream);
    dispatch_abandon(stream);
}

void streams_tear_down_lost(struct lane *lane)
{
    routes_tear_down_lost(lane, abandon);
}
