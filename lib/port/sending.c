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

int port_wait_for_room(struct attempt *attempt, int timeout_ms)
{
    const parcel_message *message = attempt->message;
    if (timeout_ms != 0 && waiting_until(&attempt->port->waiting, is_answered, attempt, timeout_ms))
        return attempt->status;
    return fail_peer(attempt->error, timeout_ms == 0 ? PARCEL_EAGAIN : PARCEL_ETIMEDOUT,
                     message->to, "%s the backlog to peer %" PRIu64 " on channel %" PRIu32,
                     timeout_ms == 0 ? "there is no room in" : "timed out waiting for room in",
                     message->to, message->channel);
}

static inline int try_to_post(struct attempt *attempt)
{
    return send_message(&attempt->port->context, attempt->message, attempt->error);
}

OUT_OF_LINE static int post(parcel_port *port, const parcel_message *message, int timeout_ms,
                            parcel_error *error)
{
    return port_send_when_there_is_room(&(struct attempt){try_to_post, port, message, error, 0},
                                        timeout_ms);
}

/* ---- Bare bodies. The rest of the way is out of line, so that a batched one needs no stack ----
 */

static IN_LINE struct stream *enter(parcel_port *port, parcel_peer to, uint32_t channel,
                                    parcel_action action, const void *body, int timeout_ms)
{
    return likely(port_is_running(port) && body && (timeout_ms == 0 || !inside_callback))
               ? send_enter(&port->context, to, channel, action)
               : NULL;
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
    return likely(send_body(stream, action, body, size))
               ? 0
               : post_body(port, to, action, body, size, timeout_ms, error);
}

int parcel_send_wait(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                     size_t size, int timeout_ms, parcel_error *error)
{
    struct stream *stream = enter(port, to, 0, action, body, timeout_ms);
    if (unlikely(!stream))
        return post_body(port, to, action, body, size, timeout_ms, error);
    return send_into_batch(stream, action, body, size)
               ? 0
               : send_or_post(stream, to, action, body, size, timeout_ms, error);
}

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    struct stream *stream = enter(port, to, 0, action, body, 0);
    if (unlikely(!stream))
        return post_body(port, to, action, body, size, 0, NULL);
    return send_into_batch(stream, action, body, size)
               ? 0
               : send_or_post(stream, to, action, body, size, 0, NULL);
}

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    struct stream *stream =
        message_is_bare(message, UINT64_MAX)
            ? enter(port, message->to, message->channel, message->action, message->body, timeout_ms)
            : NULL;
    if (stream && (send_into_batch(stream, message->action, message->body, message->body_size) ||
                   send_body(stream, message->action, message->body, message->body_size)))
        return 0;
    return post(port, message, timeout_ms, error);
}

/* ---- The rest ---- */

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
