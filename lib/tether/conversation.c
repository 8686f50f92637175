/* What is said over a tether, and what follows from it. */
#include "base/error.h"
#include "base/random.h"
#include "base/text.h"
#include "engine/lane.h"
#include "tether/tether.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static_assert(FRAME_KEY_SIZE == sizeof((struct options *)NULL)->access_key, "a key is sent whole");

static struct engine *engine_of(const struct tether *tether)
{
    return tether->tethers->engine;
}

void tether_part(struct tether *tether, const char *format, ...)
{
    char text[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tether_send(tether,
                (struct frame){.kind = FRAME_PARTED, .payload_size = (uint32_t)strlen(text)}, text);
    tether_cut(tether);
}

void tether_lost(struct tether *tether, const char *reason)
{
    if (tether->peer)
        peer_fail(engine_of(tether), tether->peer, "%s", reason);
    tether_review(tether);
    tether_cut(tether);
}

void tether_review(struct tether *tether)
{
    const struct peer *peer = tether->peer;
    if (!peer || peer_lives(peer) || tether->state == TETHER_CUT)
        return;
    if (peer->status == PARCEL_EABORTED) {
        tether_part(tether, "it aborted: %s", engine_of(tether)->abort_reason.text);
    } else if (peer->has_left) {
        tether_send(tether, (struct frame){.kind = FRAME_LEAVING}, NULL);
        tether_cut(tether);
    } else {
        tether_part(tether, "it has declared this port lost, because %s",
                    peer->reason ? peer->reason : "of an error");
    }
}

/* `why` lacks its subject, and is true of the other end. Both ends hear it. */
static void refuse(struct tether *tether, const char *why)
{
    parcel_error result;
    fail(&result, PARCEL_EREFUSED, "the port at %s %s",
         tether->visit ? net_print(&tether->visit->address).text : "", why);
    if (tether->visit)
        tether_report_visit(tether, &result);
    else
        log_line(&engine_of(tether)->log, LOG_LEVEL_WARN, "refused a port that %s", why);
    tether_part(tether, "it refuses a port that %s", why);
}

/* ---- Handshakes ---- */

/* Guests get a token of their own, and never the incarnation that the job's tokens
 * are made from. */
static bool send_card(struct tether *tether, struct frame frame, const char *key)
{
    size_t key_size = key ? FRAME_KEY_SIZE : 0;
    size_t size = 0;
    unsigned char *card = engine_write_card(engine_of(tether), &size);
    unsigned char *payload = card ? calloc(1, key_size + size) : NULL;
    if (payload) {
        snprintf((char *)payload, key_size, "%s", key ? key : "");
        memset(card + offsetof(struct wire_card, incarnation), 0, sizeof(uint64_t));
        memcpy(payload + key_size, card, size);
        frame.payload_size = (uint32_t)(key_size + size);
        tether_send(tether, frame, payload);
    }
    bool is_sent = payload != NULL;
    free(card);
    free(payload);
    return is_sent;
}

void tether_connected(struct tether *tether)
{
    struct engine *engine = engine_of(tether);
    if (!tether->visit) {
        tether_send(tether,
                    (struct frame){.kind = FRAME_HELLO,
                                   .slot = (uint32_t)engine->rank,
                                   .value = tether->peer->token},
                    NULL);
        tether->state = TETHER_HOLDING;
    } else if (send_card(tether, (struct frame){.kind = FRAME_JOIN},
                         tether->tethers->engine->options.access_key)) {
        tether->state = TETHER_JOINING;
    } else {
        tether_cut(tether);
    }
}

static void greet_rank(struct tether *tether)
{
    struct engine *engine = engine_of(tether);
    struct peer *peer =
        tether->frame.slot < engine->ranks ? peers_hold_slot(engine, tether->frame.slot) : NULL;
    if (!peer || peer->token != tether->frame.value) {
        if (peer)
            peer_drop(engine, peer);
        tether_part(tether, "another process is at its address now");
        return;
    }
    peer->was_contacted = true; /* one tether serves both ends */
    tether->peer = peer;
    tether->state = TETHER_HOLDING;
    tether_review(tether);
}

static bool is_our_key(const struct tether *tether)
{
    const char *offered = (const char *)tether->payload;
    return text_is_secret(tether->tethers->engine->options.access_key, offered,
                          strnlen(offered, FRAME_KEY_SIZE));
}

static bool admit(struct tether *tether, size_t offset, uint64_t token)
{
    parcel_error mismatch;
    if (peers_admit(engine_of(tether), tether->payload + offset,
                    tether->frame.payload_size - offset, token, &tether->peer, &mismatch) == 0)
        return true;
    refuse(tether, mismatch.text);
    return false;
}

static void welcome_guest(struct tether *tether)
{
    uint64_t token = 0;
    if (!tether->tethers->takes_guests)
        refuse(tether, "is not of the job, since this port has no listen option");
    else if (tether->frame.payload_size < FRAME_KEY_SIZE || !is_our_key(tether))
        refuse(tether, "has another access_key");
    else if (random_take(&(struct random){0}, &token, NULL) < 0)
        tether_cut(tether);
    else if (admit(tether, FRAME_KEY_SIZE, token) &&
             send_card(tether,
                       (struct frame){.kind = FRAME_WELCOME,
                                      .slot = (uint32_t)tether->peer->id,
                                      .value = token},
                       NULL))
        tether->state = TETHER_WELCOMED;
}

/* The visitor is ready for packets before the listener's application can hear of it. Packets that
 * beat READY to the listener wait there (inbox.c), so none is lost either way. */
static void be_welcomed(struct tether *tether)
{
    if (!admit(tether, 0, tether->frame.value))
        return;
    peers_welcome(engine_of(tether), tether->peer, tether->frame.slot);
    tether_send(tether, (struct frame){.kind = FRAME_READY, .slot = (uint32_t)tether->peer->id},
                NULL);
    tether->state = TETHER_CONFIRMING;
}

static void become_ready(struct tether *tether)
{
    if (tether->state == TETHER_WELCOMED) {
        peers_welcome(engine_of(tether), tether->peer, tether->frame.slot);
        tether_send(tether, (struct frame){.kind = FRAME_READY}, NULL);
    } else {
        tether_report_visit(tether, &(parcel_error){0});
    }
    tether->state = TETHER_HOLDING;
}

/* ---- Afterwards ---- */

/* A lane that has done the chore set by the last such question has polled since. */
static uint64_t lanes_that_polled(struct tether *tether)
{
    struct engine *engine = engine_of(tether);
    uint64_t lanes = 0;
    for (unsigned index = 0; tether->has_asked_lanes && index < engine->lane_count; index++)
        lanes |= (uint64_t) !(atomic_load(&engine->lanes[index].chores) & CHORE_LOOK_AGAIN)
                 << index;
    lanes_assign(engine, CHORE_LOOK_AGAIN);
    return lanes;
}

static void answer_ping(struct tether *tether)
{
    bool asks = tether->frame.value != 0;
    tether_send(tether,
                (struct frame){.kind = FRAME_PONG, .value = asks ? lanes_that_polled(tether) : 0},
                NULL);
    tether->has_asked_lanes |= asks;
}

static void hear_parting(struct tether *tether)
{
    const char *text = (const char *)tether->payload;
    parcel_error result;
    if (tether->visit) {
        fail(&result, PARCEL_EREFUSED, "cannot connect to %s: %.400s",
             net_print(&tether->visit->address).text, text);
        tether_report_visit(tether, &result);
    } else if (tether->state == TETHER_WELCOMED) {
        log_line(&engine_of(tether)->log, LOG_LEVEL_WARN, "a guest would not stay: %.400s", text);
    }
    if (tether->peer)
        peer_fail(engine_of(tether), tether->peer, "%.400s", text);
    tether_cut(tether);
}

static void hear_leaving(struct tether *tether)
{
    tether->has_heard_leaving = true;
    if (peer_is_guest(tether->peer))
        peer_leave(engine_of(tether), tether->peer);
    tether_break(tether, 0);
}

static void hear_pong(struct tether *tether)
{
    atomic_store(&tether->peer->polling_lanes, tether->frame.value);
}

void tether_hear(struct tether *tether)
{
    static const struct {
        enum tether_state state;
        enum frame_kind kind;
        void (*act)(struct tether *tether);
    } moves[] = {
        {TETHER_STRANGER, FRAME_HELLO, greet_rank},
        {TETHER_STRANGER, FRAME_JOIN, welcome_guest},
        {TETHER_JOINING, FRAME_WELCOME, be_welcomed},
        {TETHER_WELCOMED, FRAME_READY, become_ready},
        {TETHER_CONFIRMING, FRAME_READY, become_ready},
        {TETHER_HOLDING, FRAME_PING, answer_ping},
        {TETHER_HOLDING, FRAME_PONG, hear_pong},
        {TETHER_HOLDING, FRAME_LEAVING, hear_leaving},
    };
    if (tether->frame.kind == FRAME_PARTED) {
        hear_parting(tether);
        return;
    }
    if (tether->frame.version != WIRE_VERSION) {
        char why[80];
        snprintf(why, sizeof why, "speaks wire version %u, and not version %d",
                 tether->frame.version, WIRE_VERSION);
        refuse(tether, why);
        return;
    }
    for (size_t i = 0; i < count_of(moves); i++)
        if (moves[i].state == tether->state && moves[i].kind == tether->frame.kind) {
            moves[i].act(tether);
            return;
        }
    tether_lost(tether, "it broke the handshake's protocol");
}
