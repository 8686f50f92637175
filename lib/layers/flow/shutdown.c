/* Fails the producer's side and the consumer's together. */
#include "layers/flow/shutdown.h"

#include "base/error.h"
#include "layers/flow/eof.h"
#include "layers/flow/queues.h"
#include "layers/flow/room.h"
#include "layers/flow/senders.h"

void flow_fail(parcel_flow *flow, int code, const char *why)
{
    if (flow->error.code == 0)
        fail(&flow->error, code, code == PARCEL_EABORTED ? "the flow was aborted: %s" : "%s", why);
    senders_fail_all(flow);
    queues_stop(flow);
    room_note_change(flow);
    eof_note_change(flow);
    parcel_wake(flow->port);
}
