/* What is said over a liveness connection, and what follows from it. */
#include "base/error.h"
#include "base/random.h"
#include "base/text.h"
#include "engine/lane.h"
#include "liveness/connection.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static_assert(FRAME_KEY_SIZE == sizeof((struct options *)NULL)->access_key, "a key is sent whole");

static struct engine *engine_of(const struct connection *connection)
{
    return connection->liveness->engine;
}

void connection_part(struct connection *connection, const char *format, ...)
{
    char text[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    connection_send(connection,
                    (struct frame){.kind = FRAME_PARTED, .payload_size = (uint32_t)strlen(text)},
                    text);
    connection_cut(connection);
}

void connection_lost(struct connection *connection, const char *reason)
{
    if (connection->peer)
        peer_fail(engine_of(connection), connection->peer, "%s", reason);
    connection_review(connection);
    connection_cut(connection);
}

void connection_review(struct connection *connection)
{
    const struct peer *peer = connection->peer;
    if (!peer || peer_lives(peer) || connection->state == CONNECTION_CUT)
        return;
    if (peer->status == PARCEL_EABORTED) {
        connection_part(connection, "it aborted: %s", engine_of(connection)->abort_reason.text);
    } else if (peer->has_left) {
        connection_send(connection, (struct frame){.kind = FRAME_LEAVING}, NULL);
        connection_cut(connection);
    } else {
        connection_part(connection, "it has declared this port lost, because %s",
                        peer->reason ? peer->reason : "of an error");
    }
}

/* `why` lacks its subject, and is true of the other end. Both ends hear it. */
static void refuse(struct connection *connection, const char *why)
{
    parcel_error result;
    fail(&result, PARCEL_EREFUSED, "the port at %s %s",
         connection->request ? net_print(&connection->request->address).text : "", why);
    if (connection->request)
        connection_report_request(connection, &result);
    else
        log_line(&engine_of(connection)->log, LOG_LEVEL_WARN, "refused a port that %s", why);
    connection_part(connection, "it refuses a port that %s", why);
}

/* ---- Handshakes ---- */

/* Guests get a token of their own, and never the incarnation that the job's tokens
 * are made from. */
static bool send_address(struct connection *connection, struct frame frame, const char *key)
{
    size_t key_size = key ? FRAME_KEY_SIZE : 0;
    size_t size = 0;
    unsigned char *record = engine_write_address(engine_of(connection), &size);
    unsigned char *payload = record ? calloc(1, key_size + size) : NULL;
    if (payload) {
        snprintf((char *)payload, key_size, "%s", key ? key : "");
        memset(record + offsetof(struct wire_address, incarnation), 0, sizeof(uint64_t));
        memcpy(payload + key_size, record, size);
        frame.payload_size = (uint32_t)(key_size + size);
        connection_send(connection, frame, payload);
    }
    bool is_sent = payload != NULL;
    free(record);
    free(payload);
    return is_sent;
}

void connection_connected(struct connection *connection)
{
    struct engine *engine = engine_of(connection);
    if (!connection->request) {
        connection_send(connection,
                        (struct frame){.kind = FRAME_HELLO,
                                       .slot = (uint32_t)engine->rank,
                                       .value = connection->peer->token},
                        NULL);
        connection->state = CONNECTION_HOLDING;
    } else if (send_address(connection, (struct frame){.kind = FRAME_JOIN},
                            connection->liveness->engine->options.access_key)) {
        connection->state = CONNECTION_JOINING;
    } else {
        connection_cut(connection);
    }
}

static void greet_rank(struct connection *connection)
{
    struct engine *engine = engine_of(connection);
    struct peer *peer = connection->frame.slot < engine->ranks
                            ? peers_hold_slot(engine, connection->frame.slot)
                            : NULL;
    if (!peer || peer->token != connection->frame.value) {
        if (peer)
            peer_drop(engine, peer);
        connection_part(connection, "another process is at its address now");
        return;
    }
    peer->was_contacted = true; /* one liveness connection serves both ends */
    connection->peer = peer;
    connection->state = CONNECTION_HOLDING;
    connection_review(connection);
}

static bool is_our_key(const struct connection *connection)
{
    const char *offered = (const char *)connection->payload;
    return text_is_secret(connection->liveness->engine->options.access_key, offered,
                          strnlen(offered, FRAME_KEY_SIZE));
}

static bool admit(struct connection *connection, size_t offset, uint64_t token)
{
    parcel_error mismatch;
    if (peers_admit(engine_of(connection), connection->payload + offset,
                    connection->frame.payload_size - offset, token, &connection->peer,
                    &mismatch) == 0)
        return true;
    refuse(connection, mismatch.text);
    return false;
}

static void welcome_guest(struct connection *connection)
{
    uint64_t token = 0;
    if (!connection->liveness->takes_guests)
        refuse(connection, "is not of the job, since this port has no listen option");
    else if (connection->frame.payload_size < FRAME_KEY_SIZE || !is_our_key(connection))
        refuse(connection, "has another access_key");
    else if (random_take(&(struct random){0}, &token, NULL) < 0)
        connection_cut(connection);
    else if (admit(connection, FRAME_KEY_SIZE, token) &&
             send_address(connection,
                          (struct frame){.kind = FRAME_WELCOME,
                                         .slot = (uint32_t)connection->peer->id,
                                         .value = token},
                          NULL))
        connection->state = CONNECTION_WELCOMED;
}

/* The connecting port is ready for packets before the listener's application can hear of it.
 * Packets that beat READY to the listener wait there (inbox.c), so none is lost either way. */
static void be_welcomed(struct connection *connection)
{
    if (!admit(connection, 0, connection->frame.value))
        return;
    peers_welcome(engine_of(connection), connection->peer, connection->frame.slot);
    connection_send(connection,
                    (struct frame){.kind = FRAME_READY, .slot = (uint32_t)connection->peer->id},
                    NULL);
    connection->state = CONNECTION_CONFIRMING;
}

static void become_ready(struct connection *connection)
{
    if (connection->state == CONNECTION_WELCOMED) {
        peers_welcome(engine_of(connection), connection->peer, connection->frame.slot);
        connection_send(connection, (struct frame){.kind = FRAME_READY}, NULL);
    } else {
        connection_report_request(connection, &(parcel_error){0});
    }
    connection->state = CONNECTION_HOLDING;
}

/* ---- Afterwards ---- */

/* A lane that has done the deferred work set by the last such question has polled since. */
static uint64_t lanes_that_polled(struct connection *connection)
{
    struct engine *engine = engine_of(connection);
    uint64_t lanes = 0;
    for (unsigned index = 0; connection->has_asked_lanes && index < engine->lane_count; index++)
        lanes |= (uint64_t) !(atomic_load(&engine->lanes[index].deferred) & DEFERRED_LOOK_AGAIN)
                 << index;
    lanes_defer(engine, DEFERRED_LOOK_AGAIN);
    return lanes;
}

static void answer_ping(struct connection *connection)
{
    bool asks = connection->frame.value != 0;
    connection_send(
        connection,
        (struct frame){.kind = FRAME_PONG, .value = asks ? lanes_that_polled(connection) : 0},
        NULL);
    connection->has_asked_lanes |= asks;
}

static void hear_parting(struct connection *connection)
{
    const char *text = (const char *)connection->payload;
    parcel_error result;
    if (connection->request) {
        fail(&result, PARCEL_EREFUSED, "cannot connect to %s: %.400s",
             net_print(&connection->request->address).text, text);
        connection_report_request(connection, &result);
    } else if (connection->state == CONNECTION_WELCOMED) {
        log_line(&engine_of(connection)->log, LOG_LEVEL_WARN, "a guest would not stay: %.400s",
                 text);
    }
    if (connection->peer)
        peer_fail(engine_of(connection), connection->peer, "%.400s", text);
    connection_cut(connection);
}

static void hear_leaving(struct connection *connection)
{
    connection->has_heard_leaving = true;
    if (peer_is_guest(connection->peer))
        peer_leave(engine_of(connection), connection->peer);
    connection_break(connection, 0);
}

static void hear_pong(struct connection *connection)
{
    atomic_store(&connection->peer->polling_lanes, connection->frame.value);
}

void connection_hear(struct connection *connection)
{
    static const struct {
        enum connection_state state;
        enum frame_kind kind;
        void (*act)(struct connection *connection);
    } moves[] = {
        {CONNECTION_STRANGER, FRAME_HELLO, greet_rank},
        {CONNECTION_STRANGER, FRAME_JOIN, welcome_guest},
        {CONNECTION_JOINING, FRAME_WELCOME, be_welcomed},
        {CONNECTION_WELCOMED, FRAME_READY, become_ready},
        {CONNECTION_CONFIRMING, FRAME_READY, become_ready},
        {CONNECTION_HOLDING, FRAME_PING, answer_ping},
        {CONNECTION_HOLDING, FRAME_PONG, hear_pong},
        {CONNECTION_HOLDING, FRAME_LEAVING, hear_leaving},
    };
    if (connection->frame.kind == FRAME_PARTED) {
        hear_parting(connection);
        return;
    }
    if (connection->frame.version != WIRE_VERSION) {
        char why[80];
        snprintf(why, sizeof why, "speaks wire version %u, and not version %d",
                 connection->frame.version, WIRE_VERSION);
        refuse(connection, why);
        return;
    }
    for (size_t i = 0; i < count_of(moves); i++)
        if (moves[i].state == connection->state && moves[i].kind == connection->frame.kind) {
            moves[i].act(connection);
            return;
        }
    connection_lost(connection, "it broke the handshake's protocol");
}
