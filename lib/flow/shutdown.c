/* Fails the producer's side and the consumer's together. */
#include "flow/shutdown.h"

#include "base/error.h"
#include "flow/eof.h"
#include "flow/queues.h"
#include "flow/room.h"
#include "flow/senders.h"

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
