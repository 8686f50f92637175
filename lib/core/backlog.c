/* Bounds the memory of unsent parcels: who gets "try again", and when they hear of room. */
#include "core/send.h"

static bool fits(const struct stream *stream, enum account account, size_t size, size_t most)
{
    return budget_fits(&stream->lane->send_budgets[account], &stream->backlog.quotas[account], size,
                       most);
}

bool backlog_can_spare(const struct stream *stream, size_t size)
{
    return fits(stream, ACCOUNT_ORDINARY, size, SIZE_MAX);
}

void backlog_await_room(struct stream *stream, size_t size)
{
    stream->backlog.wanted = size;
    if (list_linked(&stream->backlog.in_lane))
        return;
    list_append(&stream->lane->want_room, &stream->backlog.in_lane);
    stream_begin_work(stream);
    stream_watch(stream); /* a lease may run out */
    stream->lane->counters.of[STALLS_BACKLOG]++;
    stream_trace(stream, (struct trace_event){.kind = TRACE_NO_ROOM});
}

static IN_LINE struct reservation reserve(struct stream *stream, enum account account, size_t size)
{
    struct lane *lane = stream->lane;
    lane->counters.of[BACKLOG_BYTES] += size;
    if (account != ACCOUNT_UNLIMITED)
        budget_reserve(&lane->send_budgets[account], &stream->backlog.quotas[account], size);
    return (struct reservation){.size = size, .account = (uint8_t)account};
}

struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size)
{
    return reserve(stream, first->account, size);
}

OUT_OF_LINE static bool overdraw_or_lease(struct stream *stream, size_t size,
                                          struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    enum account account = inside_callback ? ACCOUNT_OVERDRAFT : ACCOUNT_ORDINARY;
    if (inside_callback && fits(stream, account, size, SIZE_MAX)) {
        *reservation = reserve(stream, account, size);
        return true;
    }
    if (!budget_lease(&lane->send_budgets[account], &stream->backlog.quotas[account], size,
                      lane_now(lane), reservation)) {
        backlog_await_room(stream, size);
        return false;
    }
    reservation->account = (uint8_t)account;
    lane->counters.of[BACKLOG_BYTES] += size;
    return true;
}

bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation)
{
    if (stream->backlog.account != ACCOUNT_ORDINARY)
        *reservation = reserve(stream, stream->backlog.account, size);
    else if (likely(fits(stream, ACCOUNT_ORDINARY, size, stream->lane->context->options.backlog)))
        *reservation = reserve(stream, ACCOUNT_ORDINARY, size);
    else
        return overdraw_or_lease(stream, size, reservation);
    return true;
}

/* ---- Replies ---- */

static struct stream *sibling(const struct stream *stream, enum stream_kind kind)
{
    return stream->connection->route->streams[stream_number(stream->channel, kind)];
}

/* One reply is always allowed, so a caller that takes its replies is served whatever others hold.
 */
bool backlog_holds_up_calls(const struct stream *stream)
{
    struct stream *replies = sibling(stream, STREAM_REPLIES);
    enum account account = backlog_account_for_replies_to(stream);
    if (likely(!replies || replies->backlog.quotas[account].held == 0 ||
               fits(replies, account, 0, SIZE_MAX)))
        return false;
    replies->backlog.holds_up_calls = true;
    return true;
}

static void resume_calls(struct stream *replies)
{
    replies->backlog.holds_up_calls = false;
    for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++)
        if (kind != STREAM_REPLIES && sibling(replies, kind))
            stream_schedule_receive(sibling(replies, kind));
}

/* ---- Room ---- */

void backlog_release(struct stream *stream, const struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    lane->counters.of[BACKLOG_BYTES] -= reservation->size;
    if (reservation->account == ACCOUNT_UNLIMITED)
        return;
    budget_release(&lane->send_budgets[reservation->account],
                   &stream->backlog.quotas[reservation->account], reservation);
    if (unlikely(reservation->oversize))
        lanes_defer(lane->context, WORK_OFFER_ROOM);
    else if (unlikely(!list_empty(&lane->want_room)))
        lane->work |= WORK_OFFER_ROOM;
    if (unlikely(stream->backlog.holds_up_calls))
        resume_calls(stream);
}

static void stop_waiting(struct stream *stream)
{
    list_remove(&stream->backlog.in_lane);
    stream_raise(stream, PARCEL_EVENT_ROOM);
    stream_end_work(stream);
}

/* Room is announced at half the limit, so that one event is good for many sends. */
static bool has_room(const struct stream *stream)
{
    struct lane *lane = stream->lane;
    const struct backlog *backlog = &stream->backlog;
    return !backlog->lacks_mrs &&
           (fits(stream, ACCOUNT_ORDINARY, backlog->wanted, lane->context->options.backlog / 2) ||
            budget_may_lease(&lane->send_budgets[ACCOUNT_ORDINARY],
                             &backlog->quotas[ACCOUNT_ORDINARY], backlog->wanted, lane_now(lane)));
}

void backlog_offer_room(struct lane *lane)
{
    list_each (struct stream, stream, &lane->want_room, backlog.in_lane)
        if (has_room(stream))
            stop_waiting(stream);
}

/* The sender is told to try again, and then learns of the loss. */
void backlog_abandon(struct stream *stream)
{
    if (list_linked(&stream->backlog.in_lane))
        stop_waiting(stream);
}
