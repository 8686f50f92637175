/* Lends the send budget to streams. */
#include "engine/backlog.h"

#include "engine/stream.h"

static enum loan_terms terms_for(const struct stream *stream, enum account account, size_t size,
                                 size_t most)
{
    return budget_terms(&stream->lane->send_budgets[account], &stream->backlog.shares[account],
                        size, most);
}

bool backlog_can_spare(const struct stream *stream, size_t size)
{
    return terms_for(stream, ACCOUNT_ORDINARY, size, SIZE_MAX) == LOAN_FITS;
}

static void await_room(struct stream *stream, size_t size)
{
    stream->backlog.wanted = size;
    if (list_linked(&stream->backlog.in_lane))
        return;
    list_append(&stream->lane->want_room, &stream->backlog.in_lane);
    stream_begin_work(stream);
    lane_count(stream->lane, STALLS_BACKLOG, 1);
}

void backlog_await_pins(struct stream *stream)
{
    stream->backlog.lacks_pins = true;
    await_room(stream, 1);
}

bool backlog_admit(struct stream *stream, size_t size, struct loan *loan)
{
    struct lane *lane = stream->lane;
    if (stream->kind == STREAM_REPLIES) {
        *loan = backlog_extend(stream, &(struct loan){.account = ACCOUNT_REPLIES}, size);
        return true;
    }
    enum account account = ACCOUNT_ORDINARY;
    enum loan_terms terms = terms_for(stream, account, size, lane->engine->options.backlog);
    if (terms != LOAN_FITS && inside_callback) {
        account = ACCOUNT_OVERDRAFT;
        terms = terms_for(stream, account, size, SIZE_MAX);
    }
    if (!budget_lend(&lane->send_budgets[account], &stream->backlog.shares[account], terms, size,
                     loan)) {
        await_room(stream, size);
        return false;
    }
    loan->account = (uint8_t)account;
    lane_count(lane, BACKLOG_BYTES, size);
    return true;
}

struct loan backlog_extend(struct stream *stream, const struct loan *first, size_t size)
{
    struct loan loan = budget_overdraw(&stream->lane->send_budgets[first->account],
                                       &stream->backlog.shares[first->account], size);
    loan.account = first->account;
    lane_count(stream->lane, BACKLOG_BYTES, size);
    return loan;
}

void backlog_repay(struct stream *stream, struct loan *loan)
{
    struct lane *lane = stream->lane;
    bool was_oversize = loan->oversize;
    lane_discount(lane, BACKLOG_BYTES, loan->size);
    budget_repay(&lane->send_budgets[loan->account], &stream->backlog.shares[loan->account], loan);
    if (was_oversize)
        lanes_assign(lane->engine, CHORE_OFFER_ROOM);
    else if (!list_empty(&lane->want_room))
        lane->own_chores |= CHORE_OFFER_ROOM;
}

static void stop_waiting(struct stream *stream)
{
    list_remove(&stream->backlog.in_lane);
    events_raise(stream, PARCEL_EVENT_ROOM);
    stream_end_work(stream);
}

/* Room is announced at half the limit, so that one event is good for many sends. */
void backlog_offer_room(struct lane *lane)
{
    list_each (node, &lane->want_room) {
        struct stream *stream = container_of(node, struct stream, backlog.in_lane);
        if (!stream->backlog.lacks_pins &&
            terms_for(stream, ACCOUNT_ORDINARY, stream->backlog.wanted,
                      lane->engine->options.backlog / 2) != LOAN_REFUSED)
            stop_waiting(stream);
    }
}

/* The sender is told to try again, and then learns of the loss. */
void backlog_abandon(struct stream *stream)
{
    if (list_linked(&stream->backlog.in_lane))
        stop_waiting(stream);
}
