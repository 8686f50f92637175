/* Decides when credit goes back, and when a window grows. */
#include "reliable/credit.h"

#include "base/clock.h"
#include "reliable/controls.h"
#include "reliable/state.h"
#include "reliable/stream.h"

/* A window that the job's size has made small grows to this at its first use. */
enum { USEFUL_WINDOW_LOG2 = 15 };
#define TIME_BETWEEN_RECLAIMS (2 * MILLISECOND)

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
    credit->own_window_log2 = credit->told_window_log2 = (uint8_t)window_log2;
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
    list_init(&state_of(stream)->credit.in_grown);
    state_of(stream)->credit.limit = state_of(stream)->credit.window;
    credit_raise_limit(&state_of(stream)->credit);
    state_of(stream)->credit.limit_told = state_of(stream)->credit.limit_due;
}

static void give_up_growth(struct stream *stream)
{
    struct credit *credit = &state_of(stream)->credit;
    size_t growth =
        ((size_t)1 << credit->own_window_log2) - ((size_t)1 << first_own_window(stream));
    stream->lane->context->reliable->window_growth += CREDIT_MEMORY_FACTOR * growth;
    list_remove(&credit->in_grown);
}

void credit_destroy(struct stream *stream)
{
    give_up_growth(stream);
}

/* ---- Taking credit back ---- */

/* The peer has had nothing to send since the last look, and so is asked to go back to its first
 * window. Our headers say that window from now on, so that they do not undo its answer. */
void credit_reclaim(struct lane *lane)
{
    uint64_t now = lane_now(lane);
    if (now - lane->reliable->reclaimed_at < TIME_BETWEEN_RECLAIMS)
        return;
    lane->reliable->reclaimed_at = now;
    list_each (node, &lane->reliable->grown) {
        struct stream *stream = stream_at(node, credit.in_grown);
        struct credit *credit = &state_of(stream)->credit;
        bool is_idle = credit->consumed == credit->consumed_at_reclaim && credit->held == 0;
        credit->consumed_at_reclaim = credit->consumed;
        if (!is_idle || credit->told_window_log2 != credit->own_window_log2 ||
            !peer_lives(stream->peer) || !controls_reserve(stream))
            continue;
        credit->told_window_log2 = (uint8_t)first_own_window(stream);
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_RECLAIM,
                                                    .a = credit->told_window_log2});
    }
}

/* Surplus credit is spent on nothing, so that no running total has to go down. A stream with work
 * declines, since it may have sized a record for the larger window. */
static bool return_credit(struct stream *stream, uint64_t window_log2)
{
    struct reliable_stream *state = state_of(stream);
    struct credit *credit = &state->credit;
    if (window_log2 < WIRE_MIN_WINDOW_LOG2 || window_log2 > WIRE_MAX_WINDOW_LOG2)
        return false;
    if (!controls_reserve(stream))
        return true; /* which leaves that window as it is for good */
    bool agrees = list_empty(&state->outbox.queue) && state->work.begun == state->work.ended;
    uint32_t unused = credit->limit - credit->charged;
    uint32_t surplus = agrees ? unused - (uint32_t)min_u64(unused, UINT32_C(1) << window_log2) : 0;
    if (agrees)
        credit_set_window(stream, (unsigned)window_log2);
    credit->charged += surplus;
    controls_send(stream,
                  (struct wire_control){.kind = WIRE_CONTROL_RETURN, .a = surplus, .b = agrees});
    return true;
}

static bool take_returned_credit(struct stream *stream, uint64_t surplus, bool has_agreed)
{
    struct credit *credit = &state_of(stream)->credit;
    unsigned smaller = credit->told_window_log2;
    if (smaller == credit->own_window_log2 || surplus % WIRE_ALIGNMENT ||
        surplus > credit->limit_told - credit->arrived)
        return false;
    credit->arrived += (uint32_t)surplus;
    credit->consumed += (uint32_t)surplus;
    credit->told_window_log2 = credit->own_window_log2;
    if (has_agreed && credit->held == 0 &&
        credit->limit_due - credit->consumed <= UINT32_C(1) << smaller) {
        give_up_growth(stream);
        set_own_window(stream, smaller);
    }
    credit_raise_limit(credit);
    stream_signal(stream, 0);
    return true;
}

bool credit_take_control(struct stream *stream, const struct wire_control *control)
{
    return control->kind == WIRE_CONTROL_RECLAIM
               ? return_credit(stream, control->a)
               : take_returned_credit(stream, control->a, control->b);
}

/* ---- Growth ---- */

/* Growth must leave as much again for other streams, so late starters still get some. */
static bool afford_growth(struct lane *lane, size_t cost)
{
    atomic_size_t *growth = &lane->context->reliable->window_growth;
    for (size_t left = *growth; left >= 2 * cost;)
        if (atomic_compare_exchange_weak(growth, &left, left - cost))
            return true;
    uint64_t now = lane_now(lane);
    if (now - lane->reliable->asked_for_credit_at >= 2 * TIME_BETWEEN_RECLAIMS) {
        lane->reliable->asked_for_credit_at = now;
        lanes_defer(lane->context, DEFERRED_RECLAIM_CREDIT);
    }
    return false;
}

static inline bool is_busy(const struct credit *credit)
{
    return credit->consumed - credit->consumed_at_growth >=
               UINT32_C(1) << credit->own_window_log2 >> 1 ||
           credit->received - credit->received_at_growth >= 2 * credit->packets_per_ack;
}

__attribute__((noinline)) static void grow_window(struct stream *stream)
{
    struct credit *credit = &state_of(stream)->credit;
    do {
        size_t window = (size_t)1 << credit->own_window_log2;
        credit->received_at_growth = credit->received;
        credit->consumed_at_growth = credit->consumed;
        if (credit->own_window_log2 == WIRE_MAX_WINDOW_LOG2 || credit->held > window / 2 ||
            credit->told_window_log2 != credit->own_window_log2 ||
            !afford_growth(stream->lane, CREDIT_MEMORY_FACTOR * window))
            return;
        set_own_window(stream, credit->own_window_log2 + 1U);
        list_append_once(&stream->lane->reliable->grown, &credit->in_grown);
        stream_signal(stream, 0);
    } while (credit->own_window_log2 < USEFUL_WINDOW_LOG2);
}

void credit_review(struct stream *stream)
{
    struct credit *credit = &state_of(stream)->credit;
    if (!peer_lives(stream->peer))
        return;
    if (unlikely(is_busy(credit)))
        grow_window(stream);
    credit_raise_limit(credit);
    if (credit->received - credit->received_told >= credit->packets_per_ack ||
        credit->limit_due - credit->limit_told >=
            (UINT32_C(1) << credit->own_window_log2) / CREDIT_PARTS)
        stream_signal(stream, 0);
}

static bool is_stalled_by_keeping(const struct stream *stream)
{
    return stream->kind != STREAM_REPLIES && !stream_is_of_teams(stream);
}

void credit_hold(struct stream *stream, size_t bytes)
{
    state_of(stream)->credit.held += is_stalled_by_keeping(stream) ? bytes : 0;
    lane_count(stream->lane, HELD_BYTES, bytes);
}

void credit_let_go(struct stream *stream, size_t bytes)
{
    state_of(stream)->credit.held -= is_stalled_by_keeping(stream) ? bytes : 0;
    lane_discount(stream->lane, HELD_BYTES, bytes);
    credit_review(stream);
}
