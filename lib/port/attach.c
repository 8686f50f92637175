/* Answers parcel-info --attach. The liveness thread accepts, and since it may take no lane's lock,
 * another thread writes each report. */
#include "base/attach.h"

#include "base/files.h"
#include "base/net.h"
#include "base/socket_user.h"
#include "base/thread.h"
#include "port/port.h"

#include <stdlib.h>
#include <string.h>

static void send_all(int socket, const char *text, size_t size)
{
    for (ssize_t sent = 0; size > 0 && (sent = send(socket, text, size, MSG_NOSIGNAL)) > 0;
         text += sent)
        size -= (size_t)sent;
}

static void *answer(void *arg)
{
    parcel_port *port = arg;
    int socket = port->attachment.caller;
    char topic[ATTACH_TOPIC_SIZE] = "";
    char *text = NULL;
    size_t size = 0;
    struct timeval patience = {.tv_sec = 2};
    fcntl(socket, F_SETFL, 0);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    FILE *out = recv(socket, topic, sizeof topic - 1, 0) > 0 ? open_memstream(&text, &size) : NULL;
    if (out) {
        if (port_report(port, topic, true, out) < 0)
            fprintf(out, "there is no topic \"%s\"\n", topic);
        fclose(out);
    }
    send_all(socket, text, size);
    free(text);
    port->attachment.is_answering = false; /* before the tool can ask again */
    hang_up(socket);
    return NULL;
}

static void join_answerer(struct attachment *attachment)
{
    if (attachment->has_thread)
        pthread_join(attachment->thread, NULL);
    attachment->has_thread = false;
}

/* Returns why not, or NULL. */
static const char *start_answering(parcel_port *port, int caller)
{
    struct attachment *attachment = &port->attachment;
    if (!socket_peer_is_our_user(caller))
        return "it belongs to another user\n";
    if (attachment->is_answering || attachment->is_closed)
        return "it is closing, or is still writing an earlier report\n";
    join_answerer(attachment);
    attachment->caller = caller;
    attachment->is_answering = true;
    attachment->has_thread =
        thread_start(&attachment->thread, "parcel-report", answer, port, NULL) == 0;
    if (attachment->has_thread)
        return NULL;
    attachment->is_answering = false;
    return "it cannot start a thread to report with\n";
}

static void accept_callers(void *arg)
{
    parcel_port *port = arg;
    for (int caller; (caller = accept_closed_on_fork(port->attachment.listener)) >= 0;) {
        lock_acquire(&port->attachment.lock);
        const char *refusal = start_answering(port, caller);
        lock_release(&port->attachment.lock);
        if (refusal) {
            send_all(caller, refusal, strlen(refusal));
            hang_up(caller);
        }
    }
}

/* A port works without it, so a shortage is no error. */
void port_allow_attaching(parcel_port *port)
{
    struct attachment *attachment = &port->attachment;
    lock_acquire(&attachment->lock);
    for (int index = 0; index < ATTACH_MOST_PORTS && attachment->listener < 0; index++) {
        struct sockaddr_un address;
        socklen_t size = attach_address(&address, getpid(), index);
        attachment->listener = net_listen((struct sockaddr *)&address, size);
        if (attachment->listener >= 0)
            liveness_serve_listener(port->liveness, attachment->listener, accept_callers, port);
    }
    lock_release(&attachment->lock);
}

void port_stop_answering(parcel_port *port)
{
    lock_acquire(&port->attachment.lock);
    port->attachment.is_closed = true;
    lock_release(&port->attachment.lock);
    join_answerer(&port->attachment);
}
