/* Writes a packet's header and control messages as it leaves, and records what they have said.
 * These are on every send's path, and only this directory may include them. */
#pragma once

#include "reliable/credit.h"
#include "reliable/state.h"
#include "reliable/stream.h"

#include <string.h>

enum { HEADER_SIZE = sizeof(struct wire_header), CONTROL_SIZE = sizeof(struct wire_control) };

static inline struct wire_header header_for(const struct stream *stream, uint32_t record_count,
                                            size_t control_count)
{
    const struct credit *credit = &state_of(stream)->credit;
    bool is_numbered = record_count > 0 || control_count > 0;
    return (struct wire_header){
        .flags = (state_of(stream)->outbox.header_flags | (is_numbered ? WIRE_NUMBERED : 0U)) & 7U,
        .window_log2 = credit->told_window_log2 & 31U,
        .control_count = control_count & WIRE_MAX_CONTROLS,
        .sequence = (uint16_t)credit->sent,
        .received = (uint16_t)credit->received,
        .limit = credit->limit_due / WIRE_ALIGNMENT & WIRE_24_BITS,
        .record_count = (uint16_t)record_count,
    };
}

/* How many control messages can follow `size` bytes. */
static inline size_t controls_that_fit(const struct stream *stream, size_t size, size_t capacity)
{
    size_t waiting = state_of(stream)->outbox.control_count;
    if (likely(waiting == 0) || !credit_allows(&state_of(stream)->credit, 0))
        return 0;
    return min_u64(min_u64(waiting, WIRE_MAX_CONTROLS), (capacity - size) / CONTROL_SIZE);
}

/* Writes the header, and the control messages that follow the `size` bytes. */
static inline void stamp(const struct stream *stream, unsigned char *bytes, size_t size,
                         uint32_t record_count, size_t controls)
{
    const struct outbox *outbox = &state_of(stream)->outbox;
    if (unlikely(controls > 0))
        memcpy(bytes + size, outbox->controls + outbox->first_control, controls * CONTROL_SIZE);
    wire_write_header(bytes, &outbox->fixed_header, header_for(stream, record_count, controls));
}

/* The link has taken a packet just stamped, so what its header says now counts as said. */
static inline void take_as_sent(struct stream *stream, uint32_t charge, size_t controls)
{
    struct outbox *outbox = &state_of(stream)->outbox;
    struct credit *credit = &state_of(stream)->credit;
    credit->received_told = credit->received;
    credit->limit_told = credit->limit_due;
    outbox->header_due = false;
    outbox->header_flags = 0;
    lane_count_progress(stream->lane);
    if (charge == 0 && controls == 0)
        return;
    credit->sent++;
    credit->charged += charge;
    if (controls > 0) {
        lane_tell_idle_waiters(stream->lane);
        outbox->control_count -= controls;
        outbox->first_control = outbox->control_count > 0 ? outbox->first_control + controls : 0;
        outbox->has_urgent_controls &= outbox->control_count > 0;
        list_remove(&state_of(stream)->in_delayed);
    }
    stream_watch(stream);
}

static inline int commit_to_link(struct stream *stream, size_t size)
{
    int status = stream->link->methods->commit(stream->link, stream->address, size);
    if (likely(status == 0)) {
        lane_count(stream->lane, PACKETS_INJECTED, 1);
        lane_count(stream->lane, BYTES_INJECTED, size);
        state_of(stream)->traffic.sent += size;
    }
    return status;
}
