/* Runs the waves of barriers and drains, and the goodbye that follows the last. */
#include "engine/collective.h"

#include "base/error.h"
#include "engine/stream.h"

#include <inttypes.h>

enum { FAN_OUT = 4 };

static parcel_peer parent_of(parcel_peer rank)
{
    return (rank - 1) / FAN_OUT;
}

static parcel_peer child_of(const struct engine *engine, unsigned index)
{
    return engine->rank * FAN_OUT + 1 + index;
}

static unsigned child_count(const struct engine *engine)
{
    return child_of(engine, 0) < engine->ranks
               ? (unsigned)min_u64(engine->ranks - child_of(engine, 0), FAN_OUT)
               : 0;
}

static bool is_lost(struct engine *engine, parcel_peer rank)
{
    return peers_check(engine, rank, NULL) < 0;
}

/* The first living child that has no bit in `mask`, or PARCEL_NO_PEER. */
static parcel_peer first_missing(struct engine *engine, unsigned mask)
{
    for (unsigned index = 0; index < child_count(engine); index++)
        if (!(mask >> index & 1) && !is_lost(engine, child_of(engine, index)))
            return child_of(engine, index);
    return PARCEL_NO_PEER;
}

static void add_wave(struct wave *sum, struct wave part)
{
    sum->begun += part.begun;
    sum->ended += part.ended;
    sum->lost = sum->lost ? sum->lost : part.lost;
}

bool collective_take_control(struct stream *stream, const struct wire_control *control)
{
    struct engine *engine = stream->lane->engine;
    parcel_peer from = stream->peer->id;
    if (stream_number(stream->channel, stream->kind) != 0 ||
        control->collective >= COLLECTIVE_KINDS || control->c > engine->ranks)
        return false;
    struct collective *collective = &engine->collectives[control->collective];
    struct wave wave = {control->a, control->b, control->c};
    if (control->kind == WIRE_CONTROL_RESULT) {
        if (engine->rank == 0 || from != parent_of(engine->rank) ||
            collective->phase != COLLECTIVE_REPORTED || control->round != collective->round)
            return false;
        collective->result = wave;
        collective->phase = COLLECTIVE_DECIDED;
        return true;
    }
    if (from == 0 || from >= engine->ranks || parent_of(from) != engine->rank)
        return false;
    unsigned bit = 1U << (from - child_of(engine, 0));
    if (control->kind == WIRE_CONTROL_GOODBYE) {
        collective->left |= bit;
        outbox_signal(stream, 0);
        return true;
    }
    /* A child that has the result may start the next round while its siblings are being told. */
    if (collective->heard & bit || control->round != collective->round + !!(collective->told & bit))
        return false;
    collective->heard |= bit;
    add_wave(&collective->gathered, wave);
    return true;
}

/* False if memory is short. A lost rank counts as told. */
static bool tell(struct engine *engine, parcel_peer rank, struct wire_control control)
{
    struct stream *stream = NULL;
    int status = stream_open(engine->lanes, rank, 0, STREAM_PARCELS, &stream, NULL);
    if (status == PARCEL_ENOMEM || (status == 0 && !outbox_reserve_control(stream))) {
        engine->lanes->own_deferred |= DEFERRED_LOOK_AGAIN;
        return false;
    }
    if (status == 0) {
        outbox_send_control(stream, control);
        outbox_pump(stream);
    }
    return true;
}

static struct wire_control control_of(enum wire_control_kind what, enum collective_kind kind,
                                      uint32_t round, struct wave wave)
{
    return (struct wire_control){(uint16_t)what, (uint16_t)kind, round,
                                 wave.begun,     wave.ended,     wave.lost};
}

/* Whether the link has yet to finish with something that we told this rank. */
static bool is_telling(struct engine *engine, parcel_peer rank)
{
    const struct stream *stream = stream_find(engine->lanes, rank, 0, STREAM_PARCELS);
    return stream && peer_lives(stream->peer) && outbox_has_controls_to_send(&stream->outbox);
}

static parcel_peer first_being_told(struct engine *engine)
{
    for (unsigned index = 0; index < child_count(engine); index++)
        if (is_telling(engine, child_of(engine, index)))
            return child_of(engine, index);
    return PARCEL_NO_PEER;
}

/* This rank's part of a drain's wave. Returns how much local work is still open. A parcel that met
 * no handler ends at its sender, so that a drain also waits for the report. */
static uint64_t count_work(struct engine *engine, struct wave *wave)
{
    uint64_t open = 0;
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        lane_lock(lane);
        list_each (node, &lane->streams) {
            const struct stream *stream = container_of(node, struct stream, in_lane);
            if (stream->is_torn_down || peer_is_guest(stream->peer))
                continue;
            wave->begun += stream->outbox.parcels + stream->work_begun;
            wave->ended += stream->receiver.handled - stream->receiver.unknown +
                           stream->flush.unhandled + stream->work_ended;
            open += stream->work_begun - stream->work_ended;
        }
        lane_unlock(lane);
    }
    return open;
}

static void gather(struct engine *engine, enum collective_kind kind)
{
    struct collective *collective = &engine->collectives[kind];
    struct wave wave = {0};
    if (first_missing(engine, collective->heard) != PARCEL_NO_PEER)
        return;
    lane_unlock(engine->lanes);
    uint64_t open = kind != COLLECTIVE_BARRIER ? count_work(engine, &wave) : 0;
    lane_lock(engine->lanes);
    parcel_peer lost = engine->peers.first_lost_rank;
    for (unsigned index = 0; index < child_count(engine) && lost == PARCEL_NO_PEER; index++)
        if (!(collective->heard >> index & 1))
            lost = child_of(engine, index); /* it has left without taking part */
    wave.lost = lost == PARCEL_NO_PEER ? 0 : lost + 1;
    add_wave(&wave, collective->gathered);
    if (open > 0 && !wave.lost)
        return; /* a wave now would only have to be repeated */
    if (engine->rank != 0 && !tell(engine, parent_of(engine->rank),
                                   control_of(WIRE_CONTROL_GATHER, kind, collective->round, wave)))
        return;
    collective->result = wave;
    collective->gathered = (struct wave){0};
    collective->heard = 0;
    collective->phase = engine->rank == 0 ? COLLECTIVE_DECIDED : COLLECTIVE_REPORTED;
}

static void spread(struct engine *engine, enum collective_kind kind)
{
    struct collective *collective = &engine->collectives[kind];
    struct wave result = collective->result;
    for (parcel_peer child; (child = first_missing(engine, collective->told)) != PARCEL_NO_PEER;) {
        if (!tell(engine, child, control_of(WIRE_CONTROL_RESULT, kind, collective->round, result)))
            return;
        collective->told |= 1U << (child - child_of(engine, 0));
    }
    bool is_last = kind == COLLECTIVE_BARRIER || result.lost ||
                   (collective->has_earlier_wave && collective->ended_earlier == result.begun);
    collective->told = 0;
    collective->round++;
    collective->has_earlier_wave = !is_last;
    collective->ended_earlier = result.ended;
    collective->phase = is_last ? COLLECTIVE_LEAVING : COLLECTIVE_GATHERING;
}

int collective_begin(struct engine *engine, enum collective_kind kind, parcel_error *error)
{
    struct collective *collective = &engine->collectives[kind];
    if (atomic_exchange(&collective->is_awaited, true))
        return fail(error, PARCEL_ESTATE, "another thread is already in this port's %s",
                    kind == COLLECTIVE_BARRIER ? "barrier" : "drain");
    engine->gatherings++;
    /* A child that is waited for must be watched, even if it has never sent anything. */
    for (unsigned index = 0; index < child_count(engine); index++) {
        struct peer *child = peers_hold_slot(engine, (uint32_t)child_of(engine, index));
        peer_contact(engine, child);
        peer_drop(engine, child);
    }
    lane_lock(engine->lanes);
    if (collective->phase == COLLECTIVE_IDLE)
        collective->phase = COLLECTIVE_GATHERING;
    lane_unlock(engine->lanes);
    return 0;
}

static bool advance(struct engine *engine, enum collective_kind kind)
{
    struct collective *collective = &engine->collectives[kind];
    lane_lock(engine->lanes);
    uint32_t round = collective->round;
    if (collective->phase == COLLECTIVE_GATHERING)
        gather(engine, kind);
    if (collective->phase == COLLECTIVE_REPORTED && is_lost(engine, parent_of(engine->rank))) {
        collective->result.lost = parent_of(engine->rank) + 1;
        collective->phase = COLLECTIVE_DECIDED;
    }
    if (collective->phase == COLLECTIVE_DECIDED)
        spread(engine, kind);
    if (collective->phase == COLLECTIVE_GATHERING && collective->round != round)
        engine->lanes->own_deferred |= DEFERRED_LOOK_AGAIN;
    /* The caller may stop polling once it leaves, and must not strand its children. */
    if (collective->phase == COLLECTIVE_LEAVING && first_being_told(engine) == PARCEL_NO_PEER)
        collective->phase = COLLECTIVE_IDLE;
    bool is_over = collective->phase == COLLECTIVE_IDLE;
    lane_unlock(engine->lanes);
    return is_over;
}

bool collective_is_over(struct engine *engine, enum collective_kind kind)
{
    if (kind == COLLECTIVE_CLOSE) {
        advance(engine, COLLECTIVE_BARRIER);
        advance(engine, COLLECTIVE_DRAIN);
    }
    return engine_is_aborted(engine) || advance(engine, kind);
}

static int explain_loss(struct engine *engine, parcel_peer rank, parcel_error *error)
{
    int status = peers_check(engine, rank, error);
    if (status == 0)
        status = fail_peer(error, PARCEL_EPEER, rank,
                           "peer %" PRIu64 " is lost, as another rank has found", rank);
    const char *separator = "; so are ranks";
    for (uint32_t other = 0; other < engine->ranks && status == PARCEL_EPEER; other++) {
        struct peer *peer = peers_hold_slot(engine, other);
        if (other != rank && !peer_lives(peer) && !peer->has_left) {
            error_append(error, "%s %" PRIu32, separator, other);
            separator = ",";
        }
        peer_drop(engine, peer);
    }
    return status;
}

static int explain_wait(struct engine *engine, enum collective_kind kind, uint64_t open,
                        parcel_error *error)
{
    const struct collective *collective = &engine->collectives[kind];
    const char *name = kind == COLLECTIVE_BARRIER ? "barrier" : "drain";
    parcel_peer child = collective->phase == COLLECTIVE_GATHERING
                            ? first_missing(engine, collective->heard)
                            : first_being_told(engine);
    if (open > 0)
        return fail(error, PARCEL_ETIMEDOUT,
                    "the drain timed out waiting for %" PRIu64
                    " kept parcels and unfinished transfers on this rank",
                    open);
    if (child != PARCEL_NO_PEER)
        fail_peer(error, PARCEL_ETIMEDOUT, child, "the %s timed out waiting for rank %" PRIu64 "%s",
                  name, child,
                  child * FAN_OUT + 1 < engine->ranks ? ", or a rank that reports to it" : "");
    else if (engine->rank != 0)
        fail_peer(error, PARCEL_ETIMEDOUT, parent_of(engine->rank),
                  "the %s timed out waiting for rank %" PRIu64 " to hear from all the others", name,
                  parent_of(engine->rank));
    else
        fail(error, PARCEL_ETIMEDOUT, "the %s timed out", name);
    if (collective->has_earlier_wave && collective->result.begun > collective->result.ended &&
        collective->phase == COLLECTIVE_GATHERING)
        error_append(error, "; %" PRIu64 " parcels were still under way",
                     collective->result.begun - collective->result.ended);
    return PARCEL_ETIMEDOUT;
}

int collective_end(struct engine *engine, enum collective_kind kind, parcel_error *error)
{
    struct collective *collective = &engine->collectives[kind];
    uint64_t open = kind != COLLECTIVE_BARRIER ? count_work(engine, &(struct wave){0}) : 0;
    int status = 0;
    lane_lock(engine->lanes);
    if (engine_is_aborted(engine))
        status = engine_explain_abort(engine, error);
    else if (collective->phase != COLLECTIVE_IDLE)
        status = explain_wait(engine, kind, open, error);
    else if (collective->result.lost)
        status = explain_loss(engine, collective->result.lost - 1, error);
    lane_unlock(engine->lanes);
    engine->gatherings--;
    collective->is_awaited = false;
    return status;
}

static enum goodbye goodbye_to_parent(struct engine *engine, struct collective *collective)
{
    parcel_peer parent = parent_of(engine->rank);
    if (!collective->said_goodbye)
        collective->said_goodbye =
            tell(engine, parent,
                 control_of(WIRE_CONTROL_GOODBYE, COLLECTIVE_CLOSE, 0, (struct wave){0}));
    if (!collective->said_goodbye || is_telling(engine, parent))
        return GOODBYE_NEEDED;
    const struct stream *stream = stream_find(engine->lanes, parent, 0, STREAM_PARCELS);
    return stream && peer_lives(stream->peer) && stream->credit.acknowledged != stream->credit.sent
               ? GOODBYE_COURTEOUS
               : GOODBYE_OVER;
}

enum goodbye collective_say_goodbye(struct engine *engine)
{
    struct collective *collective = &engine->collectives[COLLECTIVE_CLOSE];
    lane_lock(engine->lanes);
    enum goodbye goodbye = engine->rank == 0 ? GOODBYE_OVER : goodbye_to_parent(engine, collective);
    if (first_missing(engine, collective->left) != PARCEL_NO_PEER)
        goodbye = GOODBYE_NEEDED;
    lane_unlock(engine->lanes);
    return goodbye;
}
