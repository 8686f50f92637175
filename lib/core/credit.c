/* A stream's flow control. Windows start small, and double with use while the budget allows. When
 * it does not, idle peers are asked to give theirs back. */
#include "core/send.h"

enum {
    USEFUL_WINDOW_LOG2 = 15, /* one that the job's size has made smaller grows to this at once */
    REVIEWS_PER_WINDOW = 16,
};

#define TIME_BETWEEN_RECLAIMS (2 * MILLISECOND)

unsigned credit_first_window(const struct context *context, const struct peer *peer,
                             enum stream_kind kind)
{
    if (kind == STREAM_REPLIES)
        return WIRE_REPLY_WINDOW_LOG2;
    return peer_is_guest(peer) ? WIRE_GUEST_WINDOW_LOG2 : context->address.window_log2;
}

static unsigned first_own_window(const struct stream *stream)
{
    return credit_first_window(stream->lane->context, stream->peer, stream->kind);
}

static uint32_t own_window(const struct stream *stream)
{
    return UINT32_C(1) << stream->credit.own_window_log2;
}

static void set_window(struct stream *stream, uint64_t window_log2)
{
    stream->connection->send_window -= stream->credit.window;
    stream->credit.window = UINT32_C(1) << window_log2;
    stream->connection->send_window += stream->credit.window;
}

static void set_own_window(struct stream *stream, unsigned window_log2)
{
    stream->connection->receive_window += ((size_t)1 << window_log2) - own_window(stream);
    stream->credit.own_window_log2 = (uint8_t)window_log2;
    stream->credit.use_since_growth = 0;
}

void credit_init(struct stream *stream)
{
    struct credit *credit = &stream->credit;
    set_window(stream, stream->kind == STREAM_REPLIES ? WIRE_REPLY_WINDOW_LOG2
                                                      : stream->peer->first_window_log2);
    credit->left = credit->window;
    credit->own_window_log2 = (uint8_t)first_own_window(stream);
    credit->limit = own_window(stream);
    credit->until_review = (int32_t)(credit->limit / REVIEWS_PER_WINDOW);
}

void credit_give_up_growth(struct stream *stream)
{
    size_t growth = own_window(stream) - ((size_t)1 << first_own_window(stream));
    stream->lane->context->window_growth += CREDIT_MEMORY_FACTOR * growth;
    set_own_window(stream, first_own_window(stream));
    list_remove(&stream->credit.in_grown);
}

static void tell_window(struct stream *stream)
{
    controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_WINDOW,
                                                .a = stream->credit.own_window_log2});
}

/* ---- Taking credit back ---- */

/* A peer that has had nothing to send since the last look is asked to go back to its first window.
 * The second control message is for telling it if that is not to be after all. */
void credit_reclaim(struct lane *lane)
{
    uint64_t now = lane_now(lane);
    if (now - lane->reclaimed_at < TIME_BETWEEN_RECLAIMS)
        return;
    lane->reclaimed_at = now;
    list_each (struct stream, stream, &lane->grown, credit.in_grown) {
        struct credit *credit = &stream->credit;
        bool is_idle = credit->consumed == credit->consumed_at_reclaim && credit->held == 0;
        credit->consumed_at_reclaim = credit->consumed;
        if (!is_idle || credit->is_reclaiming || !peer_lives(stream->peer) ||
            !controls_reserve(stream, 2))
            continue;
        credit->is_reclaiming = true;
        credit->limit -= stream->outbox.credit_due * WIRE_CREDIT_UNIT;
        stream->outbox.credit_due = 0;
        credit->until_review = 0;
        controls_send(stream, (struct wire_control){.kind = WIRE_CONTROL_RECLAIM,
                                                    .a = first_own_window(stream)});
    }
}

/* A stream with work declines, since it may have sized a record for the larger window. */
static void return_credit(struct stream *stream, uint64_t window_log2)
{
    struct credit *credit = &stream->credit;
    if (!controls_reserve(stream, 1))
        return; /* which leaves that window as it is for good */
    bool agrees = list_empty(&stream->outbox.queue) && stream->work_begun == stream->work_ended;
    uint32_t surplus =
        agrees ? credit->left - (uint32_t)min_u64(credit->left, UINT32_C(1) << window_log2) : 0;
    if (agrees)
        set_window(stream, window_log2);
    credit->left -= surplus;
    controls_send(stream,
                  (struct wire_control){.kind = WIRE_CONTROL_RETURN, .a = surplus, .b = agrees});
}

static bool take_returned_credit(struct stream *stream, uint64_t surplus, bool has_agreed)
{
    struct credit *credit = &stream->credit;
    if (!credit->is_reclaiming || surplus % WIRE_ALIGNMENT ||
        surplus + stream->outbox.credit_due * (uint64_t)WIRE_CREDIT_UNIT >
            credit->limit - credit->arrived)
        return false;
    credit->limit -= (uint32_t)surplus;
    credit->is_reclaiming = false;
    credit->until_review = 0;
    if (has_agreed && credit->held == 0 &&
        credit->limit - credit->consumed <= UINT32_C(1) << first_own_window(stream))
        credit_give_up_growth(stream);
    tell_window(stream);
    credit_review(stream);
    return true;
}

bool credit_take_control(struct stream *stream, const struct wire_control *control)
{
    if (control->kind == WIRE_CONTROL_RETURN)
        return take_returned_credit(stream, control->a, control->b);
    if (control->a < WIRE_MIN_WINDOW_LOG2 || control->a > WIRE_MAX_WINDOW_LOG2)
        return false;
    if (control->kind == WIRE_CONTROL_RECLAIM)
        return_credit(stream, control->a);
    else if (UINT32_C(1) << control->a > stream->credit.window)
        set_window(stream, control->a);
    return true;
}

/* ---- Giving it ---- */

/* Growth must leave as much again for other streams, so late starters still get some. */
static bool afford_growth(struct lane *lane, size_t cost)
{
    atomic_size_t *growth = &lane->context->window_growth;
    for (size_t left = *growth; left >= 2 * cost;)
        if (atomic_compare_exchange_weak(growth, &left, left - cost))
            return true;
    uint64_t now = lane_now(lane);
    if (now - lane->asked_for_credit_at >= 2 * TIME_BETWEEN_RECLAIMS) {
        lane->asked_for_credit_at = now;
        lanes_defer(lane->context, WORK_RECLAIM_CREDIT);
    }
    return false;
}

static void grow_window(struct stream *stream)
{
    struct credit *credit = &stream->credit;
    unsigned before = credit->own_window_log2;
    credit->use_since_growth = 0;
    if (before == WIRE_MAX_WINDOW_LOG2 || credit->held > own_window(stream) / 2 ||
        credit->is_reclaiming || !controls_reserve(stream, 1))
        return;
    while (credit->own_window_log2 < max_u64(before + 1, USEFUL_WINDOW_LOG2) &&
           afford_growth(stream->lane, (size_t)CREDIT_MEMORY_FACTOR * own_window(stream)))
        set_own_window(stream, credit->own_window_log2 + 1U);
    if (credit->own_window_log2 == before) {
        controls_release(stream, 1);
        return;
    }
    list_append_once(&stream->lane->grown, &credit->in_grown);
    tell_window(stream);
}

/* What is freed goes with the next packet, and in one of its own before a quarter has gathered. */
static void give_credit(struct stream *stream)
{
    struct credit *credit = &stream->credit;
    struct outbox *outbox = &stream->outbox;
    uint32_t window = own_window(stream);
    uint32_t due = credit->consumed + window - (uint32_t)min_u64(credit->held, window);
    int32_t units = (int32_t)(due - credit->limit) / WIRE_CREDIT_UNIT;
    if (units <= 0)
        return;
    credit->limit += (uint32_t)units * WIRE_CREDIT_UNIT;
    outbox->credit_due += (uint32_t)units;
    if (outbox->credit_due * WIRE_CREDIT_UNIT >=
        window / CREDIT_PARTS - window / REVIEWS_PER_WINDOW) {
        outbox->is_urgent = true;
        stream_schedule_transmit(stream);
    }
}

void credit_review(struct stream *stream)
{
    struct credit *credit = &stream->credit;
    int32_t step = (int32_t)(own_window(stream) / REVIEWS_PER_WINDOW);
    if (!peer_lives(stream->peer))
        return;
    credit->use_since_growth += (uint32_t)(step - credit->until_review);
    if (credit->use_since_growth >= own_window(stream) / 2)
        grow_window(stream);
    credit->until_review = (int32_t)(own_window(stream) / REVIEWS_PER_WINDOW);
    give_credit(stream);
}

static bool is_stalled_by_keeping(const struct stream *stream)
{
    return stream->kind != STREAM_REPLIES && !stream_is_of_teams(stream);
}

void credit_hold(struct stream *stream, size_t bytes)
{
    stream->credit.held += is_stalled_by_keeping(stream) ? bytes : 0;
    stream->lane->counters.of[HELD_BYTES] += bytes;
}

void credit_let_go(struct stream *stream, size_t bytes)
{
    stream->credit.held -= is_stalled_by_keeping(stream) ? bytes : 0;
    stream->lane->counters.of[HELD_BYTES] -= bytes;
    if (peer_lives(stream->peer))
        give_credit(stream);
}
