/* The greetings, the pings and the last words. */
#include "base/error.h"
#include "base/files.h"
#include "base/random.h"
#include "base/text.h"
#include "job/liveness/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

enum { DESCRIPTORS_TO_ACCEPT = 4 }; /* a socket, and the three files of a same-host peer */
enum { TICKS_FOR_NEWS = 2 };

static struct context *context_of(const struct connection *connection)
{
    return connection->liveness->context;
}

void connection_part(struct connection *connection, bool is_ending, const char *format, ...)
{
    char text[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    connection_send_text(connection, (struct frame){.kind = FRAME_PARTED, .value = is_ending},
                         text);
    connection_cut(connection);
}

void connection_lost(struct connection *connection, const char *reason)
{
    news_of_loss(connection, reason);
    if (connection->peer)
        peer_fail(connection->peer, "%s", reason);
    connection_review(connection);
    connection_cut(connection);
}

/* A rank that refuses a new connection while others are leaving has probably left too. */
static bool may_have_left(const struct connection *connection)
{
    const struct liveness *liveness = connection->liveness;
    return connection_rank(connection) && peer_lives(connection->peer) &&
           !connection->is_temporary && !secure_is_trusted(&connection->socket) &&
           (liveness->is_closing || liveness->has_departures);
}

void connection_give_up(struct connection *connection, int cause)
{
    parcel_error reason;
    /* The rank may have left before our dial got there. If it has died, its neighbours say so. */
    if (connection->is_temporary && connection->liveness->is_closing &&
        peer_lives(connection->peer)) {
        connection_drop_peer(connection);
        connection_cut(connection);
        return;
    }
    if (may_have_left(connection) && connection->refusals++ < TICKS_FOR_NEWS) {
        connection_hang_up(connection);
        connection->state = CONNECTION_RESTING;
        return;
    }
    connection_explain_failure(connection, cause, &reason);
    connection_lost(connection, reason.text);
}

void connection_break(struct connection *connection, int cause)
{
    if (connection->request)
        connection->request->last_errno = cause;
    if (!connection->peer || peer_is_guest(connection->peer)) {
        connection_give_up(connection, cause);
        return;
    }
    connection->state = CONNECTION_BROKEN;
    connection->cause = cause;
    connection->liveness->has_broken = true;
}

void connection_review(struct connection *connection)
{
    const struct peer *peer = connection->peer;
    if (!peer || peer_lives(peer) || connection->state == CONNECTION_CUT)
        return;
    if (peer->status == PARCEL_EABORTED) {
        connection_part(connection, true, "it aborted: %s",
                        peers_abort_reason(context_of(connection)->peers));
    } else if (peer->status == PARCEL_EPEER && !peer_loss_reason(peer)) {
        connection_send(connection, (struct frame){.kind = FRAME_LEAVING}, NULL);
        connection_cut(connection);
    } else {
        news_hand_over(connection);
        connection_part(connection, false, "it has declared this port lost, because %s",
                        peer_loss_reason(peer) ? peer_loss_reason(peer) : "of an error");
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
        log_line(&context_of(connection)->log, LOG_LEVEL_WARN, "refused a port that %s", why);
    connection_part(connection, false, "it refuses a port that %s", why);
}

void connection_distrust(struct connection *connection, const parcel_error *why)
{
    parcel_error reason;
    if (connection->state == CONNECTION_STRANGER && why->code == PARCEL_EREFUSED) {
        refuse(connection, why->text);
        return;
    }
    if (connection->state == CONNECTION_STRANGER && why->code == PARCEL_ESYSTEM) {
        fail(&reason, 0, "it %.400s", why->text);
        connection_send_text(connection, (struct frame){.kind = FRAME_BUSY}, reason.text);
    }
    if (connection->request && why->code == PARCEL_ESYSTEM)
        connection->request->last_errno = errno;
    if (connection->request && why->code == PARCEL_EREFUSED) {
        fail(&reason, why->code, "the port at %s %s", net_print(&connection->request->address).text,
             why->text);
        connection_report_request(connection, &reason);
    }
    const struct tls *tls = connection->socket.handshake.tls;
    bool is_replaced = connection_rank(connection) && why->code == PARCEL_EREFUSED &&
                       !(tls && tls_is_established(tls));
    fail(&reason, 0, "%s %s", is_replaced ? "another process is at its address now, which" : "it",
         why->text);
    connection_lost(connection, reason.text);
}

/* ---- Greetings ---- */

static bool is_fabric_full(const struct liveness *liveness)
{
    return liveness->setup->overflow_host_id && liveness->setup->fabric_room < MAX_LANES;
}

static uint64_t host_id_for(const struct liveness *liveness, bool may_overflow)
{
    return may_overflow && liveness->setup->overflow_host_id ? liveness->setup->overflow_host_id
                                                             : liveness->context->address.host_id;
}

static bool send_address(struct connection *connection, struct frame frame, uint64_t host_id)
{
    struct bytes payload = {0};
    bool is_written = connection_write_address(connection, host_id, &payload);
    if (is_written) {
        frame.payload_size = (uint32_t)payload.size;
        connection_send(connection, frame, payload.data);
    }
    bytes_clear(&payload);
    return is_written;
}

void connection_connected(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    connection->state = connection->request ? CONNECTION_JOINING : CONNECTION_HOLDING;
    if (connection->request) {
        struct frame join = {.kind = FRAME_JOIN, .value = is_fabric_full(liveness)};
        if (!send_address(connection, join, host_id_for(liveness, true)))
            connection_cut(connection);
        return;
    }
    struct frame hello = {.kind = connection->is_temporary ? FRAME_ASKING : FRAME_HELLO,
                          .slot = (uint32_t)liveness->context->rank,
                          .value = connection->peer->token};
    connection_send(connection, hello, NULL);
    news_repeat(connection);
}

static void greet_rank(struct connection *connection)
{
    struct context *context = context_of(connection);
    struct peer *peer =
        connection->frame.slot < context->ranks && connection->frame.slot != context->rank
            ? peers_rank(context->peers, connection->frame.slot)
            : NULL;
    if (!peer || peer->token != connection->frame.value) {
        connection_part(connection, true, "another process is at its address now");
        return;
    }
    connection_hold_rank(connection, peer, connection->frame.kind == FRAME_ASKING);
    connection_leave_strangers(connection);
    connection->state = CONNECTION_HOLDING;
    news_repeat(connection);
    connection_review(connection);
}

static bool admit(struct connection *connection, uint64_t host_id, uint64_t token)
{
    parcel_error why;
    if (connection_admit(connection, host_id, token, &why) < 0) {
        refuse(connection, why.text);
        return false;
    }
    atomic_size_t *room = &connection->liveness->setup->fabric_room;
    if (connection->peer->transport == TRANSPORT_FABRIC)
        *room -= min_u64(*room, connection->peer->lanes);
    return true;
}

static void welcome_guest(struct connection *connection)
{
    uint64_t token = 0;
    uint64_t host_id = host_id_for(connection->liveness,
                                   connection->frame.value || is_fabric_full(connection->liveness));
    uint64_t most = context_of(connection)->options.max_guests;
    if (connection->liveness->guest_count >= most) {
        parcel_error why;
        fail(&why, 0, "would be a guest too many: max_guests is %" PRIu64, most);
        refuse(connection, why.text);
    } else if (random_fill(&token, sizeof token, NULL) < 0) {
        connection_cut(connection);
    } else if (admit(connection, host_id, token) &&
               send_address(connection,
                            (struct frame){.kind = FRAME_WELCOME,
                                           .slot = (uint32_t)connection->peer->id,
                                           .value = token},
                            host_id)) {
        connection_leave_strangers(connection);
        connection->state = CONNECTION_WELCOMED;
    }
}

/* The connecting port is ready for packets before the listener's application can hear of it.
 * Packets that beat READY to the listener wait in the link, so none is lost either way. */
static void say_ready(struct connection *connection, uint32_t our_slot)
{
    peer_welcome(connection->peer, our_slot);
    connection_send(connection,
                    (struct frame){.kind = FRAME_READY, .slot = (uint32_t)connection->peer->id},
                    NULL);
    connection->state = connection->request ? CONNECTION_CONFIRMING : CONNECTION_HOLDING;
}

static void begin_trial(struct connection *connection)
{
    peer_begin_trial(connection->peer, connection->frame.slot);
    connection->state = CONNECTION_TRYING;
}

static void be_welcomed(struct connection *connection)
{
    if (!admit(connection, host_id_for(connection->liveness, true), connection->frame.value))
        return;
    if (!connection->needs_trial) {
        say_ready(connection, connection->frame.slot);
        return;
    }
    begin_trial(connection);
    connection_send(connection,
                    (struct frame){.kind = FRAME_TRYING, .slot = (uint32_t)connection->peer->id},
                    NULL);
    connection->request->on_trial = connection->peer->id;
    context_of(connection)->host->wake(context_of(connection)->host);
    connection_review_trial(connection); /* an earlier attempt's outcome still holds */
}

void connection_review_trial(struct connection *connection)
{
    if (connection->state != CONNECTION_TRYING || !connection->request)
        return;
    if (connection->request->fabric_works) {
        say_ready(connection, connection->peer->our_slot);
    } else if (connection->request->avoids_fabric) {
        peer_leave(connection->peer);
        connection_review(connection); /* which cuts it, to be dialled again */
    }
}

static void hear_ready(struct connection *connection)
{
    if (connection->state == CONNECTION_CONFIRMING) {
        connection_report_request(connection, &(parcel_error){0});
        connection->state = CONNECTION_HOLDING;
    } else if (connection->request) {
        connection_lost(connection, "it broke the handshake's protocol");
    } else {
        say_ready(connection, connection->frame.slot);
    }
}

/* ---- Afterwards ---- */

/* The peer asks because nothing is getting through. If that may be for our lack of descriptors to
 * accept it with, it must not blame the network, and it is for us to give up and name the limit. */
static bool is_short_of_descriptors(struct connection *connection)
{
    uint64_t timeout = context_of(connection)->options.stall_timeout;
    uint64_t now = clock_now();
    parcel_error why;
    if (files_have_room(DESCRIPTORS_TO_ACCEPT))
        return false;
    fail_errno(&why, 0, "it has too few descriptors");
    if (now > connection->short_until)
        connection->short_since = now;
    connection->short_until = now + SECOND;
    if (timeout > 0 && now - connection->short_since >= timeout)
        peer_fail(connection->peer, "this port could not serve it for %s: %.400s",
                  text_of_duration(timeout).text, why.text);
    return true;
}

static void answer_ping(struct connection *connection)
{
    bool asks = connection->frame.value != 0;
    uint64_t polled = asks ? lanes_take_polled(context_of(connection)) : 0;
    if (polled && is_short_of_descriptors(connection))
        polled = 0;
    /* The first question only starts the count. */
    struct frame pong = {.kind = FRAME_PONG, .value = connection->has_asked_lanes ? polled : 0};
    connection_send(connection, pong, NULL);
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
        log_line(&context_of(connection)->log, LOG_LEVEL_WARN, "a guest would not stay: %.400s",
                 text);
    }
    if (connection->frame.value)
        news_of_loss(connection, text);
    else if (connection->peer && peer_lives(connection->peer))
        news_hand_over(connection);
    if (connection->peer)
        peer_fail(connection->peer, "%.400s", text);
    connection_cut(connection);
}

static void hear_leaving(struct connection *connection)
{
    connection->has_heard_leaving = true;
    if (connection->frame.value)
        news_of_loss(connection, NULL);
    if (peer_is_guest(connection->peer))
        peer_leave(connection->peer);
    connection_break(connection, 0);
}

static void hear_pong(struct connection *connection)
{
    peer_add_polling_lanes(connection->peer, connection->frame.value);
    if (connection->useful_at != NEVER && connection->frame.value)
        connection->useful_at = connection->ticks;
}

static void hear_release(struct connection *connection)
{
    if (connection->is_temporary)
        connection_drop_peer(connection);
    connection_cut(connection);
}

/* It is alive, so the silence starts again. */
static void hear_busy(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    if (connection->request) {
        lock_acquire(&liveness->lock);
        fail(&connection->request->last_answer, PARCEL_EAGAIN, "%.400s",
             (const char *)connection->payload);
        lock_release(&liveness->lock);
    } else if (peer_is_guest(connection->peer)) {
        connection_lost(connection, "it broke the handshake's protocol");
        return;
    }
    connection_hang_up(connection);
    connection->state = CONNECTION_RESTING;
}

/* Anyone may end a connection, as a reset could. A guest's key does not make a rank. */
static bool may_say(const struct connection *connection, unsigned kind)
{
    if (!secure_is_trusted(&connection->socket))
        return kind == FRAME_BUSY || kind == FRAME_LEAVING;
    return connection->state != CONNECTION_STRANGER ||
           connection->socket.handshake.setup.kind ==
               (kind == FRAME_JOIN ? KEY_OF_GUESTS : KEY_OF_JOB);
}

void connection_hear(struct connection *connection)
{
    static const struct {
        enum connection_state state;
        enum frame_kind kind;
        void (*act)(struct connection *connection);
    } moves[] = {
        {CONNECTION_STRANGER, FRAME_HELLO, greet_rank},
        {CONNECTION_STRANGER, FRAME_ASKING, greet_rank},
        {CONNECTION_STRANGER, FRAME_JOIN, welcome_guest},
        {CONNECTION_JOINING, FRAME_BUSY, hear_busy},
        {CONNECTION_HOLDING, FRAME_BUSY, hear_busy},
        {CONNECTION_HOLDING, FRAME_LOST, news_take},
        {CONNECTION_HOLDING, FRAME_WATCH, news_take_over},
        {CONNECTION_HOLDING, FRAME_LOOK_UP, lookups_take},
        {CONNECTION_HOLDING, FRAME_RELEASE, hear_release},
        {CONNECTION_JOINING, FRAME_WELCOME, be_welcomed},
        {CONNECTION_WELCOMED, FRAME_READY, hear_ready},
        {CONNECTION_WELCOMED, FRAME_TRYING, begin_trial},
        {CONNECTION_TRYING, FRAME_READY, hear_ready},
        {CONNECTION_TRYING, FRAME_LEAVING, hear_leaving},
        {CONNECTION_CONFIRMING, FRAME_READY, hear_ready},
        {CONNECTION_HOLDING, FRAME_PING, answer_ping},
        {CONNECTION_HOLDING, FRAME_PONG, hear_pong},
        {CONNECTION_HOLDING, FRAME_LEAVING, hear_leaving},
    };
    if (connection->frame.kind == FRAME_PARTED) {
        hear_parting(connection);
        return;
    }
    if (connection->frame.version != WIRE_VERSION) {
        parcel_error why;
        wire_refuse_version(connection->frame.version, &why);
        refuse(connection, why.text);
        return;
    }
    for (size_t i = 0; may_say(connection, connection->frame.kind) && i < count_of(moves); i++)
        if (moves[i].state == connection->state && moves[i].kind == connection->frame.kind) {
            moves[i].act(connection);
            return;
        }
    if (!(connection->frame.kind & FRAME_OPTIONAL) || connection->state != CONNECTION_HOLDING ||
        !secure_is_trusted(&connection->socket))
        connection_lost(connection, "it broke the handshake's protocol");
}
