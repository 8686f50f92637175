/* One liveness connection's life, and the frames that it sends. It runs on the liveness thread. */
#pragma once

#include "job/liveness/state.h"

/* As epoll_ctl, on the thread's set. */
void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what);
/* NULL if memory is short. */
struct connection *connection_create(struct liveness *liveness, enum connection_state state);
/* Harmless for one that is not among them. */
void connection_leave_strangers(struct connection *connection);
/* A stranger that has got so far cannot be told to come back, and would take a hang-up for our
 * death. */
bool connection_may_be_of_rank(const struct connection *connection);
/* One that is a STRANGER is the handshake's server. False if memory is short. */
bool connection_adopt(struct connection *connection, int socket, uint32_t events);
/* What the socket will not take waits for a flush. A peer that has read nothing for megabytes gets
 * no more, since it is silent anyway. */
void connection_send(struct connection *connection, struct frame frame, const void *payload);
void connection_send_text(struct connection *connection, struct frame frame, const char *text);
void connection_flush(struct connection *connection);

/* The first takes over the caller's hold. The last is NULL unless the peer is a rank. */
void connection_hold_rank(struct connection *connection, struct peer *rank, bool is_temporary);
void connection_drop_peer(struct connection *connection);
struct rank_state *connection_rank(const struct connection *connection);

/* The first closes the socket alone. The second also fails a peer that is still held, and
 * lingers if it has words that wait for the handshake. */
void connection_hang_up(struct connection *connection);
void connection_cut(struct connection *connection);
void connection_report_request(struct connection *connection, const parcel_error *result);
/* `cause` is an errno, or 0 for a hang-up. */
void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason);
