/* The events that a lane records, and port/timeline.c writes out. */
#pragma once

#include <parcel/parcel.h>

enum trace_kind {
    TRACE_SEND,
    TRACE_HANDLER,
    TRACE_LENT, /* these three are operations, until their callbacks have run */
    TRACE_CALL,
    TRACE_FETCH,
    TRACE_READ,
    TRACE_NO_CREDIT,
    TRACE_NO_ROOM,
    TRACE_NO_MEMORY,
    TRACE_LINK_BUSY,
    TRACE_BARRIER,
    TRACE_DRAIN,
    TRACE_KINDS
};

struct trace_event {
    uint8_t kind;
    uint16_t stream; /* its number on the wire */
    parcel_action action;
    uint64_t began; /* 0 for one that takes no time */
    uint64_t size;
    uint64_t ordinal;
    /* lane_trace fills in the rest. */
    uint64_t ended;
    parcel_peer peer;
    uint32_t our_slot; /* in that peer's directory */
    int32_t thread;
};

/* A ring, in which new events overwrite old ones. */
struct trace {
    uint64_t count; /* so far */
    size_t capacity;
    struct trace_event events[];
};
