/* Decides when credit goes back, and when a window grows. */
#include "reliable/credit.h"

#include "reliable/state.h"
#include "reliable/stream.h"

static uint32_t packets_in(const struct stream *stream, uint32_t window)
{
    return (uint32_t)min_u64(max_u64(window / stream->link->traits.packet_cost, 2),
                             CREDIT_MAX_PACKETS);
}

void credit_set_window(struct stream *stream, unsigned window_log2)
{
    state_of(stream)->credit.window = UINT32_C(1) << window_log2;
    state_of(stream)->credit.packet_window = packets_in(stream, state_of(stream)->credit.window);
}

static void set_own_window(struct stream *stream, unsigned window_log2)
{
    struct credit *credit = &state_of(stream)->credit;
    credit->own_window_log2 = (uint8_t)window_log2;
    credit->packets_per_ack =
        (uint32_t)max_u64(packets_in(stream, UINT32_C(1) << window_log2) / CREDIT_PARTS, 1);
    credit->received_at_growth = credit->received;
    credit->consumed_at_growth = credit->consumed;
}

static unsigned first_own_window(const struct stream *stream)
{
    if (stream->kind == STREAM_REPLIES)
        return WIRE_REPLY_WINDOW_LOG2;
    return peer_is_guest(stream->peer) ? WIRE_GUEST_WINDOW_LOG2
                                       : stream->lane->context->address.window_log2;
}

void credit_init(struct stream *stream)
{
    credit_set_window(stream, stream->kind == STREAM_REPLIES ? WIRE_REPLY_WINDOW_LOG2
                                                             : stream->peer->first_window_log2);
    set_own_window(stream, first_own_window(stream));
    state_of(stream)->credit.limit = state_of(stream)->credit.window;
    credit_raise_limit(&state_of(stream)->credit);
    state_of(stream)->credit.limit_told = state_of(stream)->credit.limit_due;
}

void credit_destroy(struct stream *stream)
{
    size_t first = (size_t)1 << first_own_window(stream);
    stream->lane->reliable->window_growth +=
        CREDIT_MEMORY_FACTOR * (((size_t)1 << state_of(stream)->credit.own_window_log2) - first);
}

/* Growth must leave as much again for other streams, so late starters still get some. */
static bool grow_window(struct stream *stream)
{
    const struct credit *credit = &state_of(stream)->credit;
    size_t window = (size_t)1 << credit->own_window_log2;
    size_t cost = CREDIT_MEMORY_FACTOR * window;
    bool is_busy = credit->consumed - credit->consumed_at_growth >= window / 2 ||
                   credit->received - credit->received_at_growth >= 2 * credit->packets_per_ack;
    if (credit->own_window_log2 == WIRE_MAX_WINDOW_LOG2 || !is_busy || credit->held > window / 2 ||
        2 * cost > stream->lane->reliable->window_growth)
        return false;
    stream->lane->reliable->window_growth -= cost;
    set_own_window(stream, credit->own_window_log2 + 1U);
    return true;
}

void credit_review(struct stream *stream)
{
    struct credit *credit = &state_of(stream)->credit;
    if (!peer_lives(stream->peer))
        return;
    bool has_grown = grow_window(stream);
    credit_raise_limit(credit);
    if (has_grown || credit->received - credit->received_told >= credit->packets_per_ack ||
        credit->limit_due - credit->limit_told >=
            (UINT32_C(1) << credit->own_window_log2) / CREDIT_PARTS)
        stream_signal(stream, 0);
}

void credit_hold(struct stream *stream, size_t bytes)
{
    state_of(stream)->credit.held +=
        stream->kind == STREAM_PARCELS ? bytes : 0; /* kept replies stall nothing */
    lane_count(stream->lane, HELD_BYTES, bytes);
}

void credit_let_go(struct stream *stream, size_t bytes)
{
    state_of(stream)->credit.held -= stream->kind == STREAM_PARCELS ? bytes : 0;
    lane_discount(stream->lane, HELD_BYTES, bytes);
    credit_review(stream);
}
