/* Lends the send budget to streams. */
#include "reliable/backlog.h"

#include "reliable/events.h"
#include "reliable/state.h"
#include "reliable/stream.h"

static bool fits(const struct stream *stream, enum account account, size_t size, size_t most)
{
    return budget_fits(&stream->lane->reliable->send_budgets[account],
                       &state_of(stream)->backlog.quotas[account], size, most);
}

bool backlog_can_spare(const struct stream *stream, size_t size)
{
    return fits(stream, ACCOUNT_ORDINARY, size, SIZE_MAX);
}

static void await_room(struct stream *stream, size_t size)
{
    state_of(stream)->backlog.wanted = size;
    if (list_linked(&state_of(stream)->backlog.in_lane))
        return;
    list_append(&stream->lane->reliable->want_room, &state_of(stream)->backlog.in_lane);
    stream_begin_work(stream);
    stream_watch(stream); /* a lease may run out */
    lane_count(stream->lane, STALLS_BACKLOG, 1);
    stream_trace(stream, (struct trace_event){.kind = TRACE_NO_ROOM});
}

void backlog_await_mrs(struct stream *stream)
{
    state_of(stream)->backlog.lacks_mrs = true;
    await_room(stream, 1);
}

void backlog_offer_mrs(struct stream *stream)
{
    state_of(stream)->backlog.lacks_mrs = false;
}

__attribute__((noinline)) static bool admit_slowly(struct stream *stream, size_t size,
                                                   struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    enum account account = inside_callback ? ACCOUNT_OVERDRAFT : ACCOUNT_ORDINARY;
    if (inside_callback && fits(stream, account, size, SIZE_MAX)) {
        *reservation =
            backlog_extend(stream, &(struct reservation){.account = ACCOUNT_OVERDRAFT}, size);
        return true;
    }
    if (!budget_lease(&lane->reliable->send_budgets[account],
                      &state_of(stream)->backlog.quotas[account], size, lane_now(lane),
                      reservation)) {
        await_room(stream, size);
        return false;
    }
    reservation->account = (uint8_t)account;
    lane_count(lane, BACKLOG_BYTES, size);
    return true;
}

bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation)
{
    enum account account = stream->kind == STREAM_REPLIES || stream_is_of_teams(stream)
                               ? ACCOUNT_UNLIMITED
                               : ACCOUNT_ORDINARY;
    if (account == ACCOUNT_ORDINARY &&
        unlikely(!fits(stream, account, size, stream->lane->context->options.backlog)))
        return admit_slowly(stream, size, reservation);
    *reservation = backlog_extend(stream, &(struct reservation){.account = (uint8_t)account}, size);
    return true;
}

struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size)
{
    struct reservation reservation =
        first->account == ACCOUNT_UNLIMITED
            ? (struct reservation){.size = size}
            : budget_reserve(&stream->lane->reliable->send_budgets[first->account],
                             &state_of(stream)->backlog.quotas[first->account], size);
    reservation.account = first->account;
    lane_count(stream->lane, BACKLOG_BYTES, size);
    return reservation;
}

void backlog_release(struct stream *stream, struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    bool was_oversize = reservation->oversize;
    lane_discount(lane, BACKLOG_BYTES, reservation->size);
    if (reservation->account == ACCOUNT_UNLIMITED) {
        *reservation = (struct reservation){0};
        return;
    }
    budget_release(&lane->reliable->send_budgets[reservation->account],
                   &state_of(stream)->backlog.quotas[reservation->account], reservation);
    if (was_oversize)
        lanes_defer(lane->context, DEFERRED_OFFER_ROOM);
    else if (!list_empty(&lane->reliable->want_room))
        lane_defer(lane, DEFERRED_OFFER_ROOM);
}

static void stop_waiting(struct stream *stream)
{
    list_remove(&state_of(stream)->backlog.in_lane);
    events_raise(stream, PARCEL_EVENT_ROOM, 0);
    stream_end_work(stream);
}

/* Room is announced at half the limit, so that one event is good for many sends. */
static bool has_room(const struct stream *stream)
{
    struct lane *lane = stream->lane;
    const struct backlog *backlog = &state_of(stream)->backlog;
    return !backlog->lacks_mrs &&
           (fits(stream, ACCOUNT_ORDINARY, backlog->wanted, lane->context->options.backlog / 2) ||
            budget_may_lease(&lane->reliable->send_budgets[ACCOUNT_ORDINARY],
                             &backlog->quotas[ACCOUNT_ORDINARY], backlog->wanted, lane_now(lane)));
}

void backlog_offer_room(struct lane *lane)
{
    list_each (node, &lane->reliable->want_room)
        if (has_room(stream_at(node, backlog.in_lane)))
            stop_waiting(stream_at(node, backlog.in_lane));
        else
            stream_watch(stream_at(node, backlog.in_lane));
}

/* The sender is told to try again, and then learns of the loss. */
void backlog_abandon(struct stream *stream)
{
    if (list_linked(&state_of(stream)->backlog.in_lane))
        stop_waiting(stream);
}
