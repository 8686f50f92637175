/* Probes streams that wait, and fails the peers of those that stay stuck for stall_timeout. A lost
 * packet raises no error, so only a probe can show it. */
#include "base/text.h"
#include "core/send.h"

#include <inttypes.h>

/* Ticks are counted, not timed, so that a pause in this process blames nobody. */
static bool is_too_long(const struct context *context, uint64_t ticks)
{
    return context->options.stall_timeout > 0 && ticks * LANE_TICK > context->options.stall_timeout;
}

static void check_shortage(struct stream *stream)
{
    struct watchdog *dog = &stream->watchdog;
    struct context *context = stream->lane->context;
    dog->short_ticks = dog->shortage == SHORT_OF_NOTHING ? 0 : dog->short_ticks + 1;
    if (is_too_long(context, dog->short_ticks))
        peer_fail(stream->peer, "this port could not serve it for %s: %s",
                  text_of_duration(context->options.stall_timeout).text,
                  dog->shortage == SHORT_IN_LINK ? stream->link->trouble.text : "out of memory");
    dog->shortage = SHORT_OF_NOTHING;
}

static bool is_owed_something(const struct stream *stream)
{
    return !outbox_is_delivered(stream, stream->outbox.last_sent) || stream->reader.reads > 0;
}

static void check_quiet_stream(struct stream *stream, bool has_answered)
{
    struct watchdog *dog = &stream->watchdog;
    struct context *context = stream->lane->context;
    struct link *link = stream->link;
    uint64_t address = stream->connection->address;
    bool is_polling = peer_take_answer(stream->peer, stream->channel % stream->peer->lanes);
    /* It must be seen to poll, since a peer that is computing answers nothing either. */
    dog->fruitless_ticks += has_answered ? is_owed_something(stream) : is_polling;
    if (has_answered)
        dog->silent_ticks = 0;
    else
        peer_ask_if_polling(stream->peer);
    dog->stuck_ticks += is_polling && !has_answered;
    if (is_too_long(context, dog->fruitless_ticks))
        peer_fail(stream->peer,
                  "it is polling, but nothing has got through on channel %" PRIu32 " for %s%s",
                  stream->channel, text_of_duration(context->options.stall_timeout).text,
                  link->counters->of[PACKETS_UNAUTHENTICATED] > 0
                      ? "; packets have failed authentication, so something alters them"
                      : "");
    /* Probes use no credit, so those to a peer that is not polling get ever rarer. */
    dog->silent_ticks++;
    if ((dog->silent_ticks & (dog->silent_ticks - 1)) == 0) {
        link->methods->probe(link, address);
        if (dog->silent_ticks >= SECOND / LANE_TICK)
            peer_doubt(stream->peer);
    }
}

/* Other traffic may be getting through meanwhile, so the oldest reads are timed by themselves. */
static void check_oldest_reads(struct stream *stream, bool is_polling)
{
    struct watchdog *dog = &stream->watchdog;
    struct reader *reader = &stream->reader;
    struct link *link = stream->link;
    const struct context *context = stream->lane->context;
    if (reader->reads_before_mark == 0) {
        reader->mark++;
        reader->reads_before_mark = reader->reads;
        dog->stuck_ticks = 0;
        return;
    }
    dog->stuck_ticks += is_polling;
    if (dog->silent_ticks == 0) /* or else it is being probed already */
        link->methods->probe(link, stream->connection->address);
    if (is_too_long(context, 4 * (uint64_t)dog->stuck_ticks) && link->methods->fail_over)
        link->methods->fail_over(link, stream->connection->address,
                                 context->options.stall_timeout / 4);
}

/* Only a peer that answers goes first for a lease, so a stream that may want one is probed too. */
static bool wants_budget(const struct stream *stream)
{
    return list_linked(&stream->backlog.in_lane) ||
           (list_linked(&stream->inbox.in_lane) && stream->inbox.state != INBOX_PAUSED);
}

static void tick(struct stream *stream)
{
    struct watchdog *dog = &stream->watchdog;
    const struct link_connection *connection = stream->connection;
    uint32_t sent = stream->outbox.last_sent;
    uint32_t delivered = outbox_is_delivered(stream, sent) ? sent : connection->delivered;
    check_shortage(stream);
    bool has_answered = connection->answers != dog->answers;
    bool waits = is_owed_something(stream) || stream->outbox.lacks_credit || dog->was_put_off ||
                 wants_budget(stream);
    bool advanced = delivered != dog->delivered || dog->has_read;
    /* New packets show nothing, while earlier ones have not arrived. */
    bool moved = advanced || (sent != dog->sent && dog->delivered == dog->sent);
    check_oldest_reads(stream, has_answered || advanced);
    if (advanced || !waits || (has_answered && !is_owed_something(stream)))
        dog->silent_ticks = dog->fruitless_ticks = 0;
    stream->inbox.quota.is_responsive = stream->backlog.quotas[ACCOUNT_ORDINARY].is_responsive =
        stream->backlog.quotas[ACCOUNT_OVERDRAFT].is_responsive =
            wants_budget(stream) && (has_answered || advanced);
    dog->has_read = dog->was_put_off = false;
    dog->answers = connection->answers;
    dog->delivered = delivered;
    dog->sent = sent;
    if (waits && !moved && dog->short_ticks == 0 && stream->connection->is_resolved)
        check_quiet_stream(stream, has_answered);
    else if (!waits && dog->short_ticks == 0)
        list_remove(&dog->in_lane);
}

void watchdog_tick(struct lane *lane)
{
    list_each (struct stream, stream, &lane->watched, watchdog.in_lane)
        if (peer_lives(stream->peer))
            tick(stream);
        else
            list_remove(&stream->watchdog.in_lane);
}
