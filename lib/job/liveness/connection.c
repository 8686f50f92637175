/* Makes connections, sends on them, and cuts them. */
#include "base/error.h"
#include "base/files.h"
#include "job/liveness/state.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define MOST_UNSENT (4 * MIB)

void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what)
{
    epoll_ctl(liveness->epoll, operation, socket, &(struct epoll_event){events, {.ptr = what}});
}

struct connection *connection_create(struct liveness *liveness, enum connection_state state)
{
    struct connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    *connection = (struct connection){
        .liveness = liveness, .state = state, .socket.descriptor = -1, .useful_at = NEVER};
    list_append(&liveness->all, &connection->node);
    list_init(&connection->in_strangers);
    if (state == CONNECTION_STRANGER) {
        list_append(&liveness->strangers, &connection->in_strangers);
        liveness->stranger_count++;
    }
    return connection;
}

void connection_leave_strangers(struct connection *connection)
{
    if (!list_linked(&connection->in_strangers))
        return;
    list_remove(&connection->in_strangers);
    connection->liveness->stranger_count--;
}

bool connection_may_be_of_rank(const struct connection *connection)
{
    const struct handshake *handshake = &connection->socket.handshake;
    return handshake->setup.kind == KEY_OF_JOB &&
           (handshake->state == HANDSHAKE_AWAITS_PROOF || handshake->state == HANDSHAKE_DONE);
}

bool connection_adopt(struct connection *connection, int socket, uint32_t events)
{
    static const struct frame preamble = {FRAME_MAGIC, WIRE_VERSION, .kind = FRAME_HANDSHAKE};
    struct liveness *liveness = connection->liveness;
    struct join_request *request = connection->request;
    bool is_for_guests = request || liveness->takes_guests;
    connection->avoids_fabric = request && request->avoids_fabric;
    connection->is_beyond_loopback =
        is_for_guests && net_is_beyond_loopback(request ? &request->address : &liveness->address);
    for (size_t i = 0; i < count_of(connection->guest_links); i++)
        connection->guest_links[i] = liveness->setup->guest_links[i];
    struct credentials *guests = connection->is_beyond_loopback
                                     ? liveness->setup->beyond_loopback
                                     : liveness->setup->credentials[KEY_OF_GUESTS];
    struct handshake_setup setup = {
        .preamble = &preamble,
        .preamble_size = sizeof preamble,
        .credentials = {[KEY_OF_JOB] = liveness->setup->credentials[KEY_OF_JOB],
                        [KEY_OF_GUESTS] = is_for_guests ? guests : NULL},
        .is_client = connection->state != CONNECTION_STRANGER,
        .kind = request ? KEY_OF_GUESTS : KEY_OF_JOB,
        .host = request ? request->host : NULL,
        .checks_user[KEY_OF_GUESTS] = true};
    /* Certificates may have been renewed since the last connection. */
    parcel_error why;
    if (guests->method == SECURITY_CERTIFICATES && tls_context_refresh(guests->tls, &why) < 0)
        log_line(&liveness->context->log, LOG_LEVEL_WARN, "keeps its old certificates, since %s",
                 why.text);
    connection->silent_ticks = 0;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    liveness_poll_socket(liveness, EPOLL_CTL_ADD, socket, events, connection);
    return secure_begin(&connection->socket, socket, &setup);
}

void connection_flush(struct connection *connection)
{
    /* A send would use up the error of a dial that has failed. */
    if (connection->socket.descriptor >= 0 && connection->state != CONNECTION_DIALLING)
        secure_send(&connection->socket, &connection->unsent);
}

void connection_send(struct connection *connection, struct frame frame, const void *payload)
{
    frame.magic = FRAME_MAGIC;
    frame.version = WIRE_VERSION;
    if (connection->socket.descriptor < 0 || connection->unsent.size > MOST_UNSENT ||
        !bytes_reserve(&connection->unsent, sizeof frame + frame.payload_size))
        return;
    bytes_append(&connection->unsent, &frame, sizeof frame);
    bytes_append(&connection->unsent, payload, frame.payload_size);
    connection->liveness->frames_sent++;
    connection_flush(connection);
}

void connection_send_text(struct connection *connection, struct frame frame, const char *text)
{
    frame.payload_size = (uint32_t)strlen(text);
    connection_send(connection, frame, text);
}

struct rank_state *connection_rank(const struct connection *connection)
{
    const struct peer *peer = connection->peer;
    return peer && !peer_is_guest(peer) ? &connection->liveness->ranks[peer->id] : NULL;
}

void connection_hold_rank(struct connection *connection, struct peer *rank, bool is_temporary)
{
    connection->peer = rank;
    connection->is_temporary = is_temporary;
    connection_rank(connection)->connections += !is_temporary;
}

void connection_drop_peer(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    struct rank_state *rank = connection_rank(connection);
    if (rank) {
        rank->connections -= !connection->is_temporary;
        rank->knows_its_loss |= !peer_lives(connection->peer);
    }
    if (rank && connection->useful_at != NEVER) {
        rank->is_being_asked = false;
        liveness->temporary_count--;
    }
    if (!rank) {
        liveness->guest_count--;
        if (connection_keyring(connection))
            keyring_remove_guest(connection_keyring(connection), (uint32_t)connection->peer->id);
        peer_drop(connection->peer);
    }
    connection->peer = NULL;
}

void connection_hang_up(struct connection *connection)
{
    int socket = connection->socket.descriptor;
    if (socket < 0)
        return;
    /* Closing with unread bytes resets the connection, which could lose our last words. */
    char unread[4 * KIB];
    for (size_t left = MIB; left > 0; left -= sizeof unread)
        if (recv(socket, unread, sizeof unread, MSG_DONTWAIT) < (ssize_t)sizeof unread)
            break;
    liveness_poll_socket(connection->liveness, EPOLL_CTL_DEL, socket, 0, NULL);
    hang_up(socket);
    secure_end(&connection->socket);
    connection->socket.descriptor = -1;
    bytes_clear(&connection->unsent);
    bytes_clear(&connection->unread);
}

/* A request that has not been answered tries again on the next tick. */
void connection_cut(struct connection *connection)
{
    bool lingers = secure_is_in_handshake(&connection->socket) && connection->unsent.size > 0 &&
                   connection->state >= CONNECTION_HOLDING && connection->state < CONNECTION_BROKEN;
    connection_leave_strangers(connection);
    if (!lingers)
        connection_hang_up(connection);
    if (connection->peer) {
        peer_fail(connection->peer, "the handshake was broken off");
        connection_drop_peer(connection);
    }
    *connection = (struct connection){.node = connection->node,
                                      .in_strangers = connection->in_strangers,
                                      .liveness = connection->liveness,
                                      .socket = connection->socket,
                                      .unsent = connection->unsent,
                                      .unread = connection->unread,
                                      .silent_ticks = lingers ? connection->silent_ticks : 0,
                                      .useful_at = NEVER,
                                      .request = connection->request,
                                      .state = lingers               ? CONNECTION_LINGERING
                                               : connection->request ? CONNECTION_RESTING
                                                                     : CONNECTION_CUT};
}

void connection_report_request(struct connection *connection, const parcel_error *result)
{
    struct liveness *liveness = connection->liveness;
    struct join_request *request = connection->request;
    connection->request = NULL;
    lock_acquire(&liveness->lock);
    bool is_abandoned = request->is_abandoned;
    request->result = *result;
    request->peer = connection->peer ? connection->peer->id : PARCEL_NO_PEER;
    request->is_over = true;
    lock_release(&liveness->lock);
    if (is_abandoned) {
        free(request);
        if (connection->peer)
            peer_leave(connection->peer);
    }
    liveness->context->host->wake(liveness->context->host);
}

void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason)
{
    char buffer[128];
    const struct liveness *liveness = connection->liveness;
    if (cause == 0 || cause == ECONNRESET || cause == ECONNREFUSED || cause == EPIPE)
        fail(reason, 0, "its process has ended");
    else if (connection->peer && !peer_is_guest(connection->peer))
        fail(reason, 0, "it cannot be reached at %s from %s: %s",
             net_print(&liveness->ranks[connection->peer->id].address).text,
             net_print(&liveness->address).text, strerror_r(cause, buffer, sizeof buffer));
    else
        fail(reason, 0, "it cannot be reached: %s", strerror_r(cause, buffer, sizeof buffer));
}
