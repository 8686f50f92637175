/* The public sending functions, and waiting for room on top of them. */
#include "base/error.h"
#include "core/core.h"
#include "port/port.h"

#include <inttypes.h>

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    if (unlikely(!port_is_running(port)))
        return PARCEL_ESTATE;
    return send_body(&port->context, to, action, body, size);
}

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
    if (likely(is_answered(attempt)) ||
        (timeout_ms != 0 && waiting_until(&port->waiting, is_answered, attempt, timeout_ms)))
        return attempt->status;
    return fail_peer(attempt->error, timeout_ms == 0 ? PARCEL_EAGAIN : PARCEL_ETIMEDOUT,
                     message->to, "%s the backlog to peer %" PRIu64 " on channel %" PRIu32,
                     timeout_ms == 0 ? "there is no room in" : "timed out waiting for room in",
                     message->to, message->channel);
}

static int post(struct attempt *attempt)
{
    return send_message(&attempt->port->context, attempt->message, attempt->error);
}

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    bool may_post = port_is_running(port) && (timeout_ms == 0 || !inside_callback);
    int status = likely(may_post) ? send_message(&port->context, message, error) : PARCEL_EAGAIN;
    if (likely(status != PARCEL_EAGAIN))
        return status;
    return port_send_when_there_is_room(&(struct attempt){post, port, message, error, 0},
                                        timeout_ms);
}

int parcel_send_wait(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                     size_t size, int timeout_ms, parcel_error *error)
{
    if (likely(!inside_callback && parcel_send(port, to, action, body, size) == 0))
        return 0;
    return parcel_post(port, &(parcel_message){to, action, .body = body, .body_size = size},
                       timeout_ms, error);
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
