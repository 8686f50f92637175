/* Moves bytes between the clients' sockets and their sessions. */
#include "job/store/server.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/thread.h"
#include "job/security/socket.h"
#include "job/store/address.h"
#include "job/store/database.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { EVENTS_PER_ROUND = 64, PENDING_READ = 512 };
#define TICK (100 * MILLISECOND)
#define TIME_TO_GREET (10 * SECOND)
#define TIME_TO_GREET_WHEN_FULL (200 * MILLISECOND)

struct client {
    struct session session;
    struct list in_server;
    struct secure_socket socket;
    uint32_t events; /* that epoll watches for */
    uint64_t accepted_at;
};

struct store_server {
    struct database database;
    struct credentials *credentials;
    int epoll, listener, timer;
    int spare;           /* given up for a moment, to tell a client that there are no more */
    struct list pending; /* clients that have yet to prove themselves, the oldest first */
    struct list clients;
    size_t others; /* clients that are not of this process */
    bool is_full;  /* of descriptors, so the listener is not watched */
    struct store_address address;
    char text[STORE_ADDRESS_SIZE];
    char file[PATH_MAX]; /* of a UNIX socket, or empty */
    pthread_t thread;
    bool has_thread;
    unsigned fork_generation;
    _Atomic uint64_t closing_deadline; /* 0 until then */
};

static bool watch(const struct store_server *server, int operation, int file, uint32_t events,
                  void *what)
{
    return epoll_ctl(server->epoll, operation, file,
                     &(struct epoll_event){events, {.ptr = what}}) == 0;
}

/* ---- Clients ---- */

static void close_watched(const struct store_server *server, int socket)
{
    watch(server, EPOLL_CTL_DEL, socket, 0, NULL);
    hang_up(socket);
}

static void drop_client(struct store_server *server, struct client *client)
{
    server->others -= client->session.is_trusted && !client->session.is_of_server;
    session_end(&client->session);
    list_remove(&client->in_server);
    close_watched(server, client->socket.descriptor);
    secure_end(&client->socket);
    free(client);
}

static void explain_shortage(parcel_error *why)
{
    fail_errno(why, PARCEL_EAGAIN, "its server has no descriptor or memory for another client");
}

static void receive_from(struct store_server *server, struct client *client)
{
    struct session *session = &client->session;
    parcel_error why;
    parcel_error refusal;
    bool was_trusted = session->is_trusted;
    size_t most = was_trusted ? 256 * KIB : PENDING_READ;
    int status = session_wants_input(session)
                     ? secure_receive(&client->socket, &session->input, most, &why)
                     : 0;
    if (status == PARCEL_ESYSTEM)
        explain_shortage(&refusal);
    if (status == PARCEL_EREFUSED)
        fail(&refusal, status, "it refuses a client that %.300s", why.text);
    if (status == PARCEL_ESYSTEM || status == PARCEL_EREFUSED)
        session_disconnect(session, &refusal);
    session->is_finished |= status < 0 && status != PARCEL_EAGAIN;
    session->is_authenticated = secure_is_trusted(&client->socket);
    session_serve(session);
    if (!was_trusted && session->is_trusted) {
        server->others += !session->is_of_server;
        list_remove(&client->in_server);
        list_append(&server->clients, &client->in_server);
    }
    list_append_once(&server->database.due, &session->in_due);
}

static void answer(struct store_server *server, struct client *client)
{
    struct session *session = &client->session;
    if (!secure_send(&client->socket, &session->output) || session->is_finished) {
        drop_client(server, client);
        return;
    }
    session_serve(session); /* what it had sent while it was not listened to */
    uint32_t events = (session_wants_input(session) ? EPOLLIN : 0U) |
                      (secure_wants_room(&client->socket, &session->output) ? EPOLLOUT : 0U);
    if (events != client->events)
        watch(server, EPOLL_CTL_MOD, client->socket.descriptor, events, client);
    client->events = events;
}

static void tick_after(const struct store_server *server, uint64_t delay)
{
    timerfd_settime(server->timer, 0, &(struct itimerspec){.it_value = timespec_of(delay)}, NULL);
}

static void take_spare(struct store_server *server)
{
    if (server->spare < 0)
        server->spare = close_on_fork(eventfd(0, EFD_CLOEXEC));
}

static void turn_away(int socket, int cause)
{
    struct bytes bytes = {0};
    parcel_error why;
    errno = cause;
    explain_shortage(&why);
    struct store_frame refusal = store_error_frame(STORE_DISCONNECT, 0, &why);
    store_write_frame(&bytes, &refusal);
    send(socket, bytes.data, bytes.size, MSG_NOSIGNAL | MSG_DONTWAIT);
    bytes_clear(&bytes);
    /* Closing with the greeting unread would reset the connection. */
    recv(socket, (char[PENDING_READ]){0}, PENDING_READ, MSG_DONTWAIT);
    hang_up(socket);
}

/* Returns 0, or the errno of accept. */
static int turn_away_next(struct store_server *server, int cause)
{
    close_if_open(server->spare);
    server->spare = -1;
    int socket = accept_closed_on_fork(server->listener);
    int result = socket < 0 ? errno : 0;
    if (socket >= 0)
        turn_away(socket, cause);
    take_spare(server);
    return result;
}

/* Returns 0, or an errno. Clients that have yet to prove themselves may be about to be dropped, so
 * nobody is turned away while there are any. */
static int accept_next(struct store_server *server)
{
    int socket = accept_closed_on_fork(server->listener);
    if (socket < 0 && (errno == EMFILE || errno == ENFILE) && list_empty(&server->pending))
        return turn_away_next(server, errno);
    if (socket < 0)
        return errno;
    struct client *client = malloc(sizeof *client);
    if (!client || !watch(server, EPOLL_CTL_ADD, socket, EPOLLIN, client)) {
        turn_away(socket, errno);
        free(client);
        return ENOMEM;
    }
    *client = (struct client){.events = EPOLLIN, .accepted_at = clock_now()};
    struct handshake_setup setup =
        store_handshake(server->credentials, server->address.any.sa_family, false);
    secure_begin(&client->socket, socket, &setup); /* a server's cannot fail */
    session_begin(&client->session, &server->database);
    net_keep_alive(socket);
    list_append(&server->pending, &client->in_server);
    return 0;
}

static void accept_clients(struct store_server *server)
{
    int cause = 0;
    if (list_empty(&server->pending))
        tick_after(server, TICK);
    take_spare(server);
    for (int count = 0; count < SOMAXCONN && cause == 0; count++)
        cause = accept_next(server);
    if (cause != 0 && cause != EAGAIN && cause != ECONNABORTED)
        server->is_full = watch(server, EPOLL_CTL_MOD, server->listener, 0, &server->listener);
}

/* An honest client that is dropped for being slow comes again. */
static void tick(struct store_server *server)
{
    uint64_t ticks;
    uint64_t now = clock_now();
    uint64_t patience = server->is_full ? TIME_TO_GREET_WHEN_FULL : TIME_TO_GREET;
    if (read(server->timer, &ticks, sizeof ticks) < 0)
        return;
    list_each (struct client, client, &server->pending, in_server) {
        if (now - client->accepted_at < patience)
            break;
        client->session.is_finished = true;
        list_append_once(&server->database.due, &client->session.in_due);
    }
    if (server->is_full && server->listener >= 0)
        watch(server, EPOLL_CTL_MOD, server->listener, EPOLLIN, &server->listener);
    server->is_full = false;
    if (!list_empty(&server->pending))
        tick_after(server, TICK);
}

/* Clients are freed only here, so that no event of a round can name one that has gone. */
static void answer_all(struct store_server *server)
{
    while (!list_empty(&server->database.due))
        answer(server,
               container_of(list_pop(&server->database.due), struct client, session.in_due));
}

static void run_round(struct store_server *server, int timeout_ms)
{
    struct epoll_event events[EVENTS_PER_ROUND];
    int count = epoll_wait(server->epoll, events, EVENTS_PER_ROUND, timeout_ms);
    for (int i = 0; i < count; i++) {
        void *source = events[i].data.ptr;
        if (source == &server->listener)
            accept_clients(server);
        else if (source == &server->timer)
            tick(server);
        else
            receive_from(server, source);
    }
    answer_all(server);
}

void store_server_serve(struct store_server *server)
{
    run_round(server, 0);
}

/* ---- Opening and closing ---- */

static void stop_listening(struct store_server *server)
{
    if (server->listener < 0)
        return;
    if (server->file[0])
        unlink(server->file);
    close_watched(server, server->listener);
    server->listener = -1;
}

static void *serve_until_closed(void *arg)
{
    struct store_server *server = arg;
    while (server->closing_deadline == 0)
        run_round(server, -1);
    stop_listening(server);
    waits_note_closing(&server->database);
    answer_all(server);
    while (server->others > 0 && clock_now() < server->closing_deadline)
        run_round(server, milliseconds_until(server->closing_deadline));
    return NULL;
}

/* A server that was killed leaves its socket's file behind. */
static void remove_stale_file(const struct store_address *address)
{
    struct stat file;
    if (!store_address_is_file(address) || lstat(address->local.sun_path, &file) != 0 ||
        !S_ISSOCK(file.st_mode))
        return;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return;
    if (connect(probe, &address->any, address->size) != 0 && errno == ECONNREFUSED)
        unlink(address->local.sun_path);
    close(probe);
}

static int code_for_listener(int cause)
{
    if (cause == EADDRINUSE)
        return PARCEL_EEXIST;
    bool is_shortage = cause == EMFILE || cause == ENFILE || cause == ENOMEM || cause == ENOBUFS;
    return is_shortage ? PARCEL_ESYSTEM : PARCEL_EREFUSED;
}

static int open_descriptors(struct store_server *server, struct port_range ports,
                            parcel_error *error)
{
    remove_stale_file(&server->address);
    if (store_address_is_file(&server->address))
        file_absolute_path(server->address.local.sun_path, server->file);
    server->listener = net_listen_within(&server->address.any, server->address.size, ports);
    int cause = errno;
    store_address_print(&server->address, server->text);
    if (server->listener < 0) {
        parcel_error doing;
        fail(&doing, 0, "cannot serve a store at %s", server->text);
        errno = cause;
        return net_fail_to_listen(error, code_for_listener(cause), doing.text, &server->address.any,
                                  ports);
    }
    server->epoll = close_on_fork(epoll_create1(EPOLL_CLOEXEC));
    server->timer = close_on_fork(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    take_spare(server);
    if (server->epoll < 0 || server->timer < 0 ||
        !watch(server, EPOLL_CTL_ADD, server->listener, EPOLLIN, &server->listener) ||
        !watch(server, EPOLL_CTL_ADD, server->timer, EPOLLIN, &server->timer))
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make the descriptors for a store");
    return 0;
}

int store_server_open(const struct server_request *request, struct store_server **server,
                      parcel_error *error)
{
    struct store_address where;
    int status = store_address_parse(request->address, &where, error);
    *server = NULL;
    if (status < 0)
        return status;
    struct store_server *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (struct store_server){.credentials = credentials_hold(request->credentials),
                                  .epoll = -1,
                                  .timer = -1,
                                  .spare = -1,
                                  .address = where,
                                  .fork_generation = fork_generation()};
    database_init(&made->database, request->capacity);
    list_init(&made->pending);
    list_init(&made->clients);
    status = open_descriptors(made, request->ports, error);
    if (status == 0 && request->has_thread)
        status = thread_start(&made->thread, "parcel-store", serve_until_closed, made, error);
    made->has_thread = status == 0 && request->has_thread;
    if (status < 0)
        store_server_close(made, 0);
    else
        *server = made;
    return status;
}

const char *store_server_address(const struct store_server *server)
{
    return server->text;
}

int store_server_descriptor(const struct store_server *server)
{
    return server->epoll;
}

size_t store_server_close(struct store_server *server, uint64_t deadline)
{
    if (!server || server->fork_generation != fork_generation())
        return 0;
    if (server->has_thread) {
        server->closing_deadline = max_u64(deadline, 1);
        tick_after(server, 1); /* to wake the thread */
        pthread_join(server->thread, NULL);
    }
    size_t cut_off = server->others;
    stop_listening(server);
    list_each (struct client, client, &server->pending, in_server)
        drop_client(server, client);
    list_each (struct client, client, &server->clients, in_server)
        drop_client(server, client);
    database_destroy(&server->database);
    credentials_drop(server->credentials);
    close_if_open(server->epoll);
    close_if_open(server->timer);
    close_if_open(server->spare);
    free(server);
    return cut_off;
}
