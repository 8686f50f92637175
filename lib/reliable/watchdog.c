/* Probes quiet streams, and fails the peers of those that stay stuck for stall_timeout. */
#include "reliable/watchdog.h"

#include "base/text.h"
#include "reliable/state.h"
#include "reliable/stream.h"

#include <inttypes.h>

void watchdog_expect_reads(struct stream *stream, size_t count)
{
    state_of(stream)->watchdog.reads = count;
    if (count > 0)
        stream_watch(stream);
}

/* It got the memory that it needed, so any shortage only slows the stream. */
void watchdog_count_read(struct stream *stream)
{
    state_of(stream)->watchdog.has_read = true;
    state_of(stream)->watchdog.short_ticks = 0;
}

/* Ticks are counted, not timed, so that a pause in this process blames nobody. */
static bool is_too_long(const struct context *context, uint64_t ticks)
{
    return context->options.stall_timeout > 0 && ticks * LANE_TICK > context->options.stall_timeout;
}

static void check_shortage(struct stream *stream)
{
    struct watchdog *dog = &state_of(stream)->watchdog;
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
    return state_of(stream)->credit.acknowledged != state_of(stream)->credit.sent ||
           state_of(stream)->watchdog.reads > 0;
}

static void check_quiet_stream(struct stream *stream)
{
    struct watchdog *dog = &state_of(stream)->watchdog;
    struct context *context = stream->lane->context;
    bool is_polling = peer_take_answer(stream->peer, stream->channel % stream->peer->lanes);
    /* It must be seen to poll, since a peer that is computing answers nothing either. */
    dog->fruitless_ticks += dog->answered ? is_owed_something(stream) : is_polling;
    if (dog->answered)
        dog->silent_ticks = 0;
    else
        peer_ask_if_polling(stream->peer);
    if (is_too_long(context, 4 * (uint64_t)dog->fruitless_ticks) && dog->reads > 0 &&
        stream->link->methods->fail_over)
        stream->link->methods->fail_over(stream->link, stream->address);
    if (is_too_long(context, dog->fruitless_ticks))
        peer_fail(stream->peer,
                  "it is polling, but nothing has got through on channel %" PRIu32 " for %s%s",
                  stream->channel, text_of_duration(context->options.stall_timeout).text,
                  stream->link->counters->of[PACKETS_UNAUTHENTICATED] > 0
                      ? "; packets have failed authentication, so something alters them"
                      : "");
    /* Probes use no credit, so those to a peer that is not polling get ever rarer. */
    dog->silent_ticks++;
    if ((dog->silent_ticks & (dog->silent_ticks - 1)) == 0) {
        stream_signal(stream, WIRE_PROBE);
        if (dog->silent_ticks >= SECOND / LANE_TICK)
            peer_doubt(stream->peer);
    }
}

static void tick(struct stream *stream)
{
    struct watchdog *dog = &state_of(stream)->watchdog;
    const struct credit *credit = &state_of(stream)->credit;
    if (!peer_lives(stream->peer)) {
        list_remove(&dog->in_lane);
        return;
    }
    check_shortage(stream);
    bool waits = credit->acknowledged != credit->sent || state_of(stream)->outbox.lacks_credit ||
                 state_of(stream)->watchdog.reads > 0 || dog->was_put_off;
    bool advanced = credit->acknowledged != dog->acknowledged || dog->has_read;
    bool moved = advanced || credit->sent != dog->sent;
    if (advanced || !waits || (dog->answered && !is_owed_something(stream)))
        dog->silent_ticks = dog->fruitless_ticks = 0;
    dog->has_read = dog->was_put_off = false;
    dog->acknowledged = credit->acknowledged;
    dog->sent = credit->sent;
    if (waits && !moved && dog->short_ticks == 0)
        check_quiet_stream(stream);
    else if (!waits && dog->short_ticks == 0)
        list_remove(&dog->in_lane);
    dog->answered = false;
}

void watchdog_tick(struct lane *lane)
{
    list_each (node, lane_queue(lane, QUEUE_WATCHED))
        tick(stream_at(node, watchdog.in_lane));
}
