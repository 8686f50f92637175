/* Barrier and drain: waves that go up a tree of the ranks and down again, and the goodbye that
 * follows the last.
 *
 * A barrier is one wave. A drain's waves add up the work begun and the work ended on every rank.
 * When one wave's "ended" equals the next wave's "begun", nothing was under way between the two,
 * and so nothing can start again. The state lives under the lock of lane 0, which carries the
 * control messages. */
#include "sync/sync.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

enum { FAN_OUT = 4 };

enum collective_phase {
    COLLECTIVE_IDLE,
    COLLECTIVE_GATHERING, /* waiting for the children, and in a drain for this rank's own work */
    COLLECTIVE_REPORTED,  /* waiting for the parent's result */
    COLLECTIVE_DECIDED,   /* the result has yet to go to the children */
    COLLECTIVE_LEAVING,   /* its control messages have yet to be posted */
};

struct wave {
    uint64_t begun, ended;
    uint64_t lost; /* a lost rank + 1, or 0 */
};

struct collective {
    atomic_bool is_awaited; /* a caller is in it */
    enum collective_phase phase;
    uint32_t round;
    unsigned heard, told, left; /* a bit for each child */
    struct wave gathered, result;
    bool has_earlier_wave;
    uint64_t ended_earlier;
    bool said_goodbye;
    uint64_t entered_at; /* if it is traced */
};

static parcel_peer parent_of(parcel_peer rank)
{
    return (rank - 1) / FAN_OUT;
}

static parcel_peer child_of(const struct context *context, unsigned index)
{
    return context->rank * FAN_OUT + 1 + index;
}

static unsigned child_count(const struct context *context)
{
    return child_of(context, 0) < context->ranks
               ? (unsigned)min_u64(context->ranks - child_of(context, 0), FAN_OUT)
               : 0;
}

static bool is_lost(struct context *context, parcel_peer rank)
{
    return peers_check(context->peers, rank, NULL) < 0;
}

/* The first living child that has no bit in `mask`, or PARCEL_NO_PEER. */
static parcel_peer first_missing(struct context *context, unsigned mask)
{
    for (unsigned index = 0; index < child_count(context); index++)
        if (!(mask >> index & 1) && !is_lost(context, child_of(context, index)))
            return child_of(context, index);
    return PARCEL_NO_PEER;
}

static void add_wave(struct wave *sum, struct wave part)
{
    sum->begun += part.begun;
    sum->ended += part.ended;
    sum->lost = sum->lost ? sum->lost : part.lost;
}

static bool take_control(struct stream *stream, const struct wire_control *control)
{
    struct context *context = stream->lane->context;
    parcel_peer from = stream->peer->id;
    if (stream->channel != 0 || stream->kind != STREAM_PARCELS ||
        control->collective >= COLLECTIVE_KINDS || control->c > context->ranks)
        return false;
    struct collective *collective = &context->collectives[control->collective];
    struct wave wave = {control->a, control->b, control->c};
    if (control->kind == WIRE_CONTROL_RESULT) {
        if (context->rank == 0 || from != parent_of(context->rank) ||
            collective->phase != COLLECTIVE_REPORTED || control->round != collective->round)
            return false;
        collective->result = wave;
        collective->phase = COLLECTIVE_DECIDED;
        return true;
    }
    if (from == 0 || from >= context->ranks || parent_of(from) != context->rank)
        return false;
    unsigned bit = 1U << (from - child_of(context, 0));
    if (control->kind == WIRE_CONTROL_GOODBYE) {
        collective->left |= bit;
        return true;
    }
    /* A child that has the result may start the next round while its siblings are being told. */
    if (collective->heard & bit || control->round != collective->round + !!(collective->told & bit))
        return false;
    collective->heard |= bit;
    add_wave(&collective->gathered, wave);
    return true;
}

bool collectives_open(struct context *context)
{
    context->take_collective_control = take_control;
    context->collectives = calloc(COLLECTIVE_KINDS, sizeof *context->collectives);
    return context->collectives != NULL;
}

/* False if memory is short. A lost rank counts as told. */
static bool tell(struct context *context, parcel_peer rank, struct wire_control control)
{
    struct stream *stream = NULL;
    int status = stream_open(context->lanes, rank, 0, STREAM_PARCELS, &stream, NULL);
    if (status == PARCEL_ENOMEM || (status == 0 && !controls_reserve(stream, 1))) {
        context->lanes->work |= WORK_LOOK_AGAIN;
        return false;
    }
    if (status == 0) {
        controls_send(stream, control);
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

/* Whether the link has yet to finish with something that we told this rank. Later control messages
 * do not count: they may wait for the credit of a rank that has stopped polling. */
static bool is_telling(struct context *context, parcel_peer rank)
{
    const struct stream *stream = stream_find(context->lanes, rank, 0, STREAM_PARCELS);
    if (!stream || !peer_lives(stream->peer))
        return false;
    const struct outbox *outbox = &stream->outbox;
    for (size_t i = 0; i < outbox->control_count; i++)
        if (outbox->controls[outbox->first_control + i].kind >= WIRE_CONTROL_GATHER)
            return true;
    return outbox->sending_controls > 0;
}

static parcel_peer first_being_told(struct context *context)
{
    for (unsigned index = 0; index < child_count(context); index++)
        if (is_telling(context, child_of(context, index)))
            return child_of(context, index);
    return PARCEL_NO_PEER;
}

/* This rank's part of a drain's wave. Returns how much local work is still open. A parcel that met
 * no handler ends at its sender, so that a drain also waits for the report. */
static uint64_t count_work(struct context *context, struct wave *wave)
{
    uint64_t open = 0;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        lane_lock(lane);
        list_each (struct stream, stream, &lane->streams, in_lane) {
            if (stream->is_torn_down || peer_is_guest(stream->peer))
                continue;
            wave->begun += stream->outbox.parcels + stream->work_begun;
            wave->ended += stream->inbox.handled - stream->inbox.returned +
                           stream->lender.unhandled + stream->work_ended;
            open += stream->work_begun - stream->work_ended;
        }
        lane_unlock(lane);
    }
    return open;
}

static void gather(struct context *context, enum collective_kind kind)
{
    struct collective *collective = &context->collectives[kind];
    struct wave wave = {0};
    if (first_missing(context, collective->heard) != PARCEL_NO_PEER)
        return;
    lane_unlock(context->lanes);
    uint64_t open = kind != COLLECTIVE_BARRIER ? count_work(context, &wave) : 0;
    lane_lock(context->lanes);
    parcel_peer lost = peers_first_lost_rank(context->peers);
    for (unsigned index = 0; index < child_count(context) && lost == PARCEL_NO_PEER; index++)
        if (!(collective->heard >> index & 1))
            lost = child_of(context, index); /* it has left without taking part */
    wave.lost = lost == PARCEL_NO_PEER ? 0 : lost + 1;
    add_wave(&wave, collective->gathered);
    if (open > 0 && !wave.lost)
        return; /* a wave now would only have to be repeated */
    if (context->rank != 0 && !tell(context, parent_of(context->rank),
                                    control_of(WIRE_CONTROL_GATHER, kind, collective->round, wave)))
        return;
    collective->result = wave;
    collective->gathered = (struct wave){0};
    collective->heard = 0;
    collective->phase = context->rank == 0 ? COLLECTIVE_DECIDED : COLLECTIVE_REPORTED;
}

static void spread(struct context *context, enum collective_kind kind)
{
    struct collective *collective = &context->collectives[kind];
    struct wave result = collective->result;
    for (parcel_peer child; (child = first_missing(context, collective->told)) != PARCEL_NO_PEER;) {
        if (!tell(context, child, control_of(WIRE_CONTROL_RESULT, kind, collective->round, result)))
            return;
        collective->told |= 1U << (child - child_of(context, 0));
    }
    bool is_last = kind == COLLECTIVE_BARRIER || result.lost ||
                   (collective->has_earlier_wave && collective->ended_earlier == result.begun);
    collective->told = 0;
    collective->round++;
    collective->has_earlier_wave = !is_last;
    collective->ended_earlier = result.ended;
    collective->phase = is_last ? COLLECTIVE_LEAVING : COLLECTIVE_GATHERING;
}

int collective_begin(struct context *context, enum collective_kind kind, parcel_error *error)
{
    struct collective *collective = &context->collectives[kind];
    if (atomic_exchange(&collective->is_awaited, true))
        return fail(error, PARCEL_ESTATE, "another thread is already in this port's %s",
                    kind == COLLECTIVE_BARRIER ? "barrier" : "drain");
    context->idle_waiters++;
    lane_lock(context->lanes);
    if (collective->phase == COLLECTIVE_IDLE)
        collective->phase = COLLECTIVE_GATHERING;
    collective->entered_at = lane_trace_time(context->lanes);
    lane_unlock(context->lanes);
    return 0;
}

static bool advance(struct context *context, enum collective_kind kind)
{
    struct collective *collective = &context->collectives[kind];
    lane_lock(context->lanes);
    uint32_t round = collective->round;
    if (collective->phase == COLLECTIVE_GATHERING)
        gather(context, kind);
    if (collective->phase == COLLECTIVE_REPORTED && is_lost(context, parent_of(context->rank))) {
        collective->result.lost = parent_of(context->rank) + 1;
        collective->phase = COLLECTIVE_DECIDED;
    }
    if (collective->phase == COLLECTIVE_DECIDED)
        spread(context, kind);
    if (collective->phase == COLLECTIVE_GATHERING && collective->round != round)
        context->lanes->work |= WORK_LOOK_AGAIN;
    /* The caller may stop polling once it leaves, and must not strand its children. */
    if (collective->phase == COLLECTIVE_LEAVING && first_being_told(context) == PARCEL_NO_PEER)
        collective->phase = COLLECTIVE_IDLE;
    bool is_over = collective->phase == COLLECTIVE_IDLE;
    lane_unlock(context->lanes);
    return is_over;
}

bool collective_is_over(struct context *context, enum collective_kind kind)
{
    if (kind == COLLECTIVE_CLOSE) {
        advance(context, COLLECTIVE_BARRIER);
        advance(context, COLLECTIVE_DRAIN);
    }
    return peers_are_aborted(context->peers) || advance(context, kind);
}

static int explain_loss(struct context *context, parcel_peer rank, parcel_error *error)
{
    int status = peers_check(context->peers, rank, error);
    if (status == 0)
        status = fail_peer(error, PARCEL_EPEER, rank,
                           "peer %" PRIu64 " is lost, as another rank has found", rank);
    const char *separator = "; so are ranks";
    for (uint32_t other = 0; other < context->ranks && status == PARCEL_EPEER; other++) {
        struct peer *peer = peers_hold_slot(context->peers, other);
        if (other != rank && peer_loss_reason(peer)) {
            error_append(error, "%s %" PRIu32, separator, other);
            separator = ",";
        }
        peer_drop(peer);
    }
    return status;
}

static int explain_wait(struct context *context, enum collective_kind kind, uint64_t open,
                        parcel_error *error)
{
    const struct collective *collective = &context->collectives[kind];
    const char *name = kind == COLLECTIVE_BARRIER ? "barrier" : "drain";
    parcel_peer child = collective->phase == COLLECTIVE_GATHERING
                            ? first_missing(context, collective->heard)
                            : first_being_told(context);
    if (open > 0)
        return fail(error, PARCEL_ETIMEDOUT,
                    "the drain timed out waiting for %" PRIu64
                    " kept parcels and unfinished transfers on this rank",
                    open);
    if (child != PARCEL_NO_PEER)
        fail_peer(error, PARCEL_ETIMEDOUT, child, "the %s timed out waiting for rank %" PRIu64 "%s",
                  name, child,
                  child * FAN_OUT + 1 < context->ranks ? ", or a rank that reports to it" : "");
    else if (context->rank != 0)
        fail_peer(error, PARCEL_ETIMEDOUT, parent_of(context->rank),
                  "the %s timed out waiting for rank %" PRIu64 " to hear from all the others", name,
                  parent_of(context->rank));
    else
        fail(error, PARCEL_ETIMEDOUT, "the %s timed out", name);
    if (collective->has_earlier_wave && collective->result.begun > collective->result.ended &&
        collective->phase == COLLECTIVE_GATHERING)
        error_append(error, "; %" PRIu64 " parcels were still under way",
                     collective->result.begun - collective->result.ended);
    return PARCEL_ETIMEDOUT;
}

int collective_end(struct context *context, enum collective_kind kind, parcel_error *error)
{
    struct collective *collective = &context->collectives[kind];
    uint64_t open = kind != COLLECTIVE_BARRIER ? count_work(context, &(struct wave){0}) : 0;
    int status = 0;
    lane_lock(context->lanes);
    if (peers_are_aborted(context->peers))
        status = peers_explain_abort(context->peers, error);
    else if (collective->phase != COLLECTIVE_IDLE)
        status = explain_wait(context, kind, open, error);
    else if (collective->result.lost)
        status = explain_loss(context, collective->result.lost - 1, error);
    if (collective->entered_at)
        lane_trace(context->lanes, NULL,
                   &(struct trace_event){kind == COLLECTIVE_BARRIER ? TRACE_BARRIER : TRACE_DRAIN,
                                         .began = collective->entered_at});
    lane_unlock(context->lanes);
    context->idle_waiters--;
    collective->is_awaited = false;
    return status;
}

static void diagnose_children(struct context *context, enum collective_kind kind, const char *name,
                              struct causes *causes)
{
    const struct collective *collective = &context->collectives[kind];
    unsigned named = collective->heard;
    for (parcel_peer child; (child = first_missing(context, named)) != PARCEL_NO_PEER;
         named |= 1U << (child - child_of(context, 0))) {
        bool is_leaf = child * FAN_OUT + 1 >= context->ranks;
        causes_add(causes, is_leaf ? CAUSE_ABSENCE : CAUSE_SYMPTOM,
                   "waits in %s for rank %" PRIu64 "%s%s", name, child,
                   is_leaf ? ", which has not entered it"
                           : ", or for a rank that reports to that one",
                   is_leaf && kind != COLLECTIVE_BARRIER ? ", or has work unfinished" : "");
    }
}

bool collectives_diagnose(struct context *context, struct causes *causes)
{
    static const char *const names[] = {"parcel_barrier", "parcel_drain", "parcel_close"};
    bool is_draining = false;
    for (enum collective_kind kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        const struct collective *collective = &context->collectives[kind];
        bool is_in = collective->phase != COLLECTIVE_IDLE;
        is_draining |= kind != COLLECTIVE_BARRIER && (is_in || collective->heard);
        if (!is_in && collective->heard)
            causes_add(causes, CAUSE_ABSENCE, "has not entered %s, in which rank %" PRIu64 " waits",
                       names[kind], child_of(context, (unsigned)__builtin_ctz(collective->heard)));
        else if (is_in && !collective->is_awaited)
            causes_add(causes, CAUSE_SUSPECT,
                       "has timed out of %s, which cannot end until it comes back", names[kind]);
        if (collective->phase == COLLECTIVE_GATHERING)
            diagnose_children(context, kind, names[kind], causes);
        else if (collective->phase == COLLECTIVE_REPORTED)
            causes_add(causes, CAUSE_IDLE,
                       "waits in %s for the others; the report of rank %" PRIu64 " says for whom",
                       names[kind], parent_of(context->rank));
    }
    return is_draining;
}

static enum goodbye goodbye_to_parent(struct context *context, struct collective *collective)
{
    parcel_peer parent = parent_of(context->rank);
    if (!collective->said_goodbye)
        collective->said_goodbye =
            tell(context, parent,
                 control_of(WIRE_CONTROL_GOODBYE, COLLECTIVE_CLOSE, 0, (struct wave){0}));
    if (!collective->said_goodbye || is_telling(context, parent))
        return GOODBYE_NEEDED;
    struct stream *stream = stream_find(context->lanes, parent, 0, STREAM_PARCELS);
    return !stream || !peer_lives(stream->peer) ||
                   outbox_confirm_delivery(stream, stream->outbox.last_sent)
               ? GOODBYE_OVER
               : GOODBYE_COURTEOUS;
}

enum goodbye collective_say_goodbye(struct context *context)
{
    struct collective *collective = &context->collectives[COLLECTIVE_CLOSE];
    lane_lock(context->lanes);
    enum goodbye goodbye =
        context->rank == 0 ? GOODBYE_OVER : goodbye_to_parent(context, collective);
    if (first_missing(context, collective->left) != PARCEL_NO_PEER)
        goodbye = GOODBYE_NEEDED;
    lane_unlock(context->lanes);
    return goodbye;
}
