/* The public sending functions, and waiting for room on top of them. */
#include "base/error.h"
#include "core/core.h"
#include "port/port.h"

#include <inttypes.h>

static bool is_answered(void *arg)
{
    struct attempt *attempt = arg;
    attempt->status = attempt->send(attempt);
    return attempt->status != PARCEL_EAGAIN;
}

int port_send_when_there_is_room(struct attempt *attempt, int timeout_ms)
{
    parcel_port *port = attempt->port;
    const parcel_message *message = attempt->message;
    int status = timeout_ms == 0 ? port_check_running(port, attempt->error)
                                 : port_check_may_block(port, attempt->error);
    if (status < 0)
        return status;
    if (timeout_ms == 0 ? is_answered(attempt)
                        : waiting_until(&port->waiting, is_answered, attempt, timeout_ms))
        return attempt->status;
    return fail_peer(attempt->error, timeout_ms == 0 ? PARCEL_EAGAIN : PARCEL_ETIMEDOUT,
                     message->to, "%s the backlog to peer %" PRIu64 " on channel %" PRIu32,
                     timeout_ms == 0 ? "there is no room in" : "timed out waiting for room in",
                     message->to, message->channel);
}

static int try_to_post(struct attempt *attempt)
{
    return send_message(&attempt->port->context, attempt->message, attempt->error);
}

/* These three are out of line, so that a body which joins a batch needs no stack. */
OUT_OF_LINE static int post(parcel_port *port, const parcel_message *message, int timeout_ms,
                            parcel_error *error)
{
    int status = port_may_send(port, timeout_ms) ? send_message(&port->context, message, error)
                                                 : PARCEL_EAGAIN;
    if (likely(status != PARCEL_EAGAIN))
        return status;
    return port_send_when_there_is_room(&(struct attempt){try_to_post, port, message, error, 0},
                                        timeout_ms);
}

OUT_OF_LINE static int post_body(parcel_port *port, parcel_peer to, parcel_action action,
                                 const void *body, size_t size, int timeout_ms, parcel_error *error)
{
    return post(port, &(parcel_message){to, action, .body = body, .body_size = size}, timeout_ms,
                error);
}

OUT_OF_LINE static int send_or_post(struct stream *stream, parcel_peer to, parcel_action action,
                                    const void *body, size_t size, int timeout_ms,
                                    parcel_error *error)
{
    parcel_port *port = container_of(stream->lane->context, parcel_port, context);
    return likely(send_body(stream, action, body, size) == 0)
               ? 0
               : post_body(port, to, action, body, size, timeout_ms, error);
}

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    struct stream *stream =
        port_may_send(port, 0) && body ? send_enter(&port->context, to, 0, action) : NULL;
    if (unlikely(!stream))
        return post_body(port, to, action, body, size, 0, NULL);
    return send_into_batch(stream, action, body, size) ? 0 : send_body(stream, action, body, size);
}

int parcel_send_wait(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                     size_t size, int timeout_ms, parcel_error *error)
{
    struct stream *stream =
        port_may_send(port, timeout_ms) && body ? send_enter(&port->context, to, 0, action) : NULL;
    if (unlikely(!stream))
        return post_body(port, to, action, body, size, timeout_ms, error);
    return send_into_batch(stream, action, body, size)
               ? 0
               : send_or_post(stream, to, action, body, size, timeout_ms, error);
}

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    struct stream *stream =
        message_is_bare(message, UINT64_MAX) && message->body && port_may_send(port, timeout_ms)
            ? send_enter(&port->context, message->to, message->channel, message->action)
            : NULL;
    if (stream && (send_into_batch(stream, message->action, message->body, message->body_size) ||
                   send_body(stream, message->action, message->body, message->body_size) == 0))
        return 0;
    return post(port, message, timeout_ms, error);
}

void parcel_push(parcel_port *port)
{
    for (unsigned index = 0; port_is_running(port) && index < port->context.lane_count; index++) {
        struct lane *lane = &port->context.lanes[index];
        lane_lock(lane);
        pass_push(lane);
        lane_unlock(lane);
    }
}

int parcel_withdraw(parcel_port *port, parcel_peer peer, const void *arg, int grace_ms)
{
    return port_is_running(port) ? withdraw_sends(&port->context, peer, arg, grace_ms)
                                 : PARCEL_ESTATE;
}

uint32_t parcel_thread_channel(parcel_port *port)
{
    if (!port_has_started(port))
        return 0;
    return (uint32_t)(thread_number() % min_u64(port->context.lane_count,
                                                peers_common_channels(port->context.peers)));
}
