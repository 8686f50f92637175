/* Lends the send budget to streams. */
#include "reliable/backlog.h"

#include "reliable/events.h"
#include "reliable/state.h"
#include "reliable/stream.h"

static enum reservation_kind terms_for(const struct stream *stream, enum account account,
                                       size_t size, size_t most)
{
    return budget_check(&stream->lane->reliable->send_budgets[account],
                        &state_of(stream)->backlog.quotas[account], size, most);
}

bool backlog_can_spare(const struct stream *stream, size_t size)
{
    return terms_for(stream, ACCOUNT_ORDINARY, size, SIZE_MAX) == RESERVATION_FITS;
}

static void await_room(struct stream *stream, size_t size)
{
    state_of(stream)->backlog.wanted = size;
    if (list_linked(&state_of(stream)->backlog.in_lane))
        return;
    list_append(&stream->lane->reliable->want_room, &state_of(stream)->backlog.in_lane);
    stream_begin_work(stream);
    lane_count(stream->lane, STALLS_BACKLOG, 1);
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

bool backlog_admit(struct stream *stream, size_t size, struct reservation *reservation)
{
    struct lane *lane = stream->lane;
    if (stream->kind == STREAM_REPLIES) {
        *reservation =
            backlog_extend(stream, &(struct reservation){.account = ACCOUNT_REPLIES}, size);
        return true;
    }
    enum account account = ACCOUNT_ORDINARY;
    enum reservation_kind terms = terms_for(stream, account, size, lane->context->options.backlog);
    if (terms != RESERVATION_FITS && inside_callback) {
        account = ACCOUNT_OVERDRAFT;
        terms = terms_for(stream, account, size, SIZE_MAX);
    }
    if (!budget_reserve(&lane->reliable->send_budgets[account],
                        &state_of(stream)->backlog.quotas[account], terms, size, reservation)) {
        await_room(stream, size);
        return false;
    }
    reservation->account = (uint8_t)account;
    lane_count(lane, BACKLOG_BYTES, size);
    return true;
}

struct reservation backlog_extend(struct stream *stream, const struct reservation *first,
                                  size_t size)
{
    struct reservation reservation =
        budget_overdraw(&stream->lane->reliable->send_budgets[first->account],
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
void backlog_offer_room(struct lane *lane)
{
    list_each (node, &lane->reliable->want_room) {
        struct stream *stream = stream_at(node, backlog.in_lane);
        if (!state_of(stream)->backlog.lacks_mrs &&
            terms_for(stream, ACCOUNT_ORDINARY, state_of(stream)->backlog.wanted,
                      lane->context->options.backlog / 2) != RESERVATION_REFUSED)
            stop_waiting(stream);
    }
}

/* The sender is told to try again, and then learns of the loss. */
void backlog_abandon(struct stream *stream)
{
    if (list_linked(&state_of(stream)->backlog.in_lane))
        stop_waiting(stream);
}
