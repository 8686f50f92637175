/* Probes quiet streams, and fails the peers of those that stay stuck for stall_timeout. */
#include "engine/watchdog.h"

#include "base/text.h"
#include "engine/stream.h"

#include <inttypes.h>

void watchdog_watch(struct stream *stream)
{
    list_append_once(&stream->lane->watched, &stream->watchdog.in_lane);
}

/* Ticks are counted, not timed, so that a pause in this process blames nobody. */
static bool is_too_long(const struct engine *engine, uint64_t ticks)
{
    return engine->options.stall_timeout > 0 &&
           ticks * WATCHDOG_TICK > engine->options.stall_timeout;
}

static void check_shortage(struct stream *stream)
{
    struct watchdog *dog = &stream->watchdog;
    struct engine *engine = stream->lane->engine;
    dog->short_ticks = dog->shortage == SHORT_OF_NOTHING ? 0 : dog->short_ticks + 1;
    if (is_too_long(engine, dog->short_ticks))
        peer_fail(engine, stream->peer, "this port could not serve it for %s: %s",
                  text_of_duration(engine->options.stall_timeout).text,
                  dog->shortage == SHORT_OF_MRS ? stream->endpoint->link->trouble.text
                                                : "out of memory");
    dog->shortage = SHORT_OF_NOTHING;
}

static bool is_owed_something(const struct stream *stream)
{
    return stream->credit.acknowledged != stream->credit.sent || stream->reader.reads > 0;
}

static void check_quiet_stream(struct stream *stream)
{
    struct watchdog *dog = &stream->watchdog;
    struct engine *engine = stream->lane->engine;
    uint64_t its_lane = UINT64_C(1) << stream->channel % stream->peer->lanes % 64;
    bool is_polling = atomic_fetch_and(&stream->peer->polling_lanes, ~its_lane) & its_lane;
    /* It must be seen to poll, since a peer that is computing answers nothing either. */
    dog->fruitless_ticks += dog->answered ? is_owed_something(stream) : is_polling;
    if (dog->answered)
        dog->silent_ticks = 0;
    else
        stream->peer->is_doubted = true;
    if (is_too_long(engine, dog->fruitless_ticks))
        peer_fail(engine, stream->peer,
                  "it is polling, but nothing has got through on channel %" PRIu32 " for %s",
                  stream->channel, text_of_duration(engine->options.stall_timeout).text);
    /* Probes use no credit, so those to a peer that is not polling get ever rarer. */
    dog->silent_ticks++;
    if ((dog->silent_ticks & (dog->silent_ticks - 1)) == 0)
        outbox_signal(stream, WIRE_PROBE);
}

void watchdog_tick(struct stream *stream)
{
    struct watchdog *dog = &stream->watchdog;
    const struct credit *credit = &stream->credit;
    if (!peer_lives(stream->peer)) {
        list_remove(&dog->in_lane);
        return;
    }
    check_shortage(stream);
    bool waits = credit->acknowledged != credit->sent || stream->outbox.lacks_credit ||
                 stream->reader.reads > 0 || list_linked(&stream->in_retry);
    bool advanced = credit->acknowledged != dog->acknowledged || dog->has_read;
    bool moved = advanced || credit->sent != dog->sent;
    if (advanced || !waits || (dog->answered && !is_owed_something(stream)))
        dog->silent_ticks = dog->fruitless_ticks = 0;
    dog->has_read = false;
    dog->acknowledged = credit->acknowledged;
    dog->sent = credit->sent;
    if (waits && !moved)
        check_quiet_stream(stream);
    else if (!waits && dog->short_ticks == 0)
        list_remove(&dog->in_lane);
    dog->answered = false;
}
