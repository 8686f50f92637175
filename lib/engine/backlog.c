/* Lends the send budget to streams. */
#include "engine/backlog.h"

#include "engine/stream.h"

/* A callback cannot wait for room, so it may use the half of the budget that others may not. */
static enum loan_terms terms_for(const struct stream *stream, size_t size, bool overdraws,
                                 size_t most)
{
    const struct budget *budget = &stream->lane->send_budget;
    return budget_terms(budget, &stream->backlog.share, size,
                        overdraws ? budget->capacity : budget->capacity / 2,
                        overdraws ? SIZE_MAX : most);
}

bool backlog_can_spare(const struct stream *stream, size_t size)
{
    return terms_for(stream, size, false, SIZE_MAX) == LOAN_FITS;
}

void backlog_await_room(struct stream *stream, size_t size)
{
    stream->backlog.wanted = size;
    if (list_linked(&stream->backlog.in_lane))
        return;
    list_append(&stream->lane->want_room, &stream->backlog.in_lane);
    stream_begin_work(stream);
    lane_count(stream->lane, STALLS_BACKLOG, 1);
}

bool backlog_admit(struct stream *stream, size_t size, struct loan *loan)
{
    struct lane *lane = stream->lane;
    enum loan_terms terms = terms_for(stream, size, inside_callback, lane->engine->options.backlog);
    if (!budget_lend(&lane->send_budget, &stream->backlog.share, terms, size, loan)) {
        backlog_await_room(stream, size);
        return false;
    }
    lane_count(lane, BACKLOG_BYTES, size);
    return true;
}

struct loan backlog_overdraw(struct stream *stream, size_t size)
{
    lane_count(stream->lane, BACKLOG_BYTES, size);
    return budget_overdraw(&stream->lane->send_budget, &stream->backlog.share, size);
}

void backlog_repay(struct stream *stream, struct loan *loan)
{
    struct lane *lane = stream->lane;
    bool was_oversize = loan->oversize;
    lane_discount(lane, BACKLOG_BYTES, loan->size);
    budget_repay(&lane->send_budget, &stream->backlog.share, loan);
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
        if (terms_for(stream, stream->backlog.wanted, false, lane->engine->options.backlog / 2) !=
            LOAN_REFUSED)
            stop_waiting(stream);
    }
}

/* The sender is told to try again, and then learns of the loss. */
void backlog_abandon(struct stream *stream)
{
    if (list_linked(&stream->backlog.in_lane))
        stop_waiting(stream);
}
