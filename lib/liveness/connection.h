/* One liveness connection's life, and the frames that it sends. It runs on the liveness thread. */
#pragma once

#include "liveness/state.h"

/* As epoll_ctl, on the thread's set. */
void liveness_poll_socket(const struct liveness *liveness, int operation, int socket,
                          uint32_t events, void *what);
/* NULL if memory is short. */
struct connection *connection_create(struct liveness *liveness, enum connection_state state);
void connection_adopt(struct connection *connection, int socket, uint32_t events);
/* Frames are small and rare, so one that does not fit in the socket is dropped: the
 * peer is silent. */
void connection_send(struct connection *connection, struct frame frame, const void *payload);
void connection_cut(struct connection *connection);
void connection_report_request(struct connection *connection, const parcel_error *result);
/* `cause` is an errno, or 0 for a hang-up. */
void connection_explain_failure(const struct connection *connection, int cause,
                                parcel_error *reason);
