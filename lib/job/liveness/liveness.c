/* The liveness thread: its loop, the clock, and what other threads ask of it. */
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "job/liveness/state.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define TIME_TO_FINISH_HANDSHAKES SECOND /* at the start, and at the close */
#define LONGEST_DEBUGGING (3600 * SECOND)
#define HANDSHAKE_TIME (30 * SECOND) /* for a stranger to say who it is */
enum { EVENTS_PER_ROUND = 64, PINGS_PER_TIMEOUT = 8, TICKS_TO_WEDGE = 4 };
enum { READS_PER_TURN = 2, MOST_LAST_READS = 256 }; /* so that no flood holds the thread */

/* ---- The clock ---- */

/* Its kernel has taken all that we sent. Whether the rank is stopped, or only has no descriptor for
 * us, is for its neighbours to say. */
static bool waits_to_be_accepted(const struct connection *connection)
{
    int unacknowledged = 0;
    return connection->may_be_unaccepted && connection->state == CONNECTION_HOLDING &&
           ioctl(connection->socket.descriptor, SIOCOUTQ, &unacknowledged) == 0 &&
           unacknowledged == 0 && connection->peer->id != overlay_successor(connection->liveness);
}

/* A rank in a debugger may be halfway through the handshake, where it cannot be told to come back.
 */
static uint64_t patience_with(const struct connection *connection)
{
    uint64_t timeout = connection->liveness->context->options.peer_timeout;
    bool may_be_rank =
        connection->state == CONNECTION_STRANGER && connection_may_be_of_rank(connection);
    return may_be_rank ? max_u64(timeout ? timeout : LONGEST_DEBUGGING, HANDSHAKE_TIME)
                       : HANDSHAKE_TIME;
}

/* A stranger may be a rank in a debugger, which must dial again and not take us for dead. */
static void give_up_waiting(struct connection *connection)
{
    if (connection->state == CONNECTION_STRANGER)
        connection_send_text(connection, (struct frame){.kind = FRAME_BUSY},
                             "it waited too long for a greeting");
    if (!connection->peer)
        connection_hang_up(connection);
    connection_lost(connection, "it did not finish the handshake");
}

/* Ticks are counted, not timed, so that a pause in this process blames nobody. */
static void tick_one(struct connection *connection)
{
    uint64_t timeout = connection->liveness->context->options.peer_timeout;
    uint64_t silence = ++connection->silent_ticks * TICK;
    connection_flush(connection);
    if (connection->state == CONNECTION_RESTING) {
        connection_dial(connection);
    } else if (!connection->peer || connection->request) {
        if (silence > patience_with(connection))
            give_up_waiting(connection);
    } else if (timeout > 0 && silence >= max_u64(timeout, 3 * TICK) &&
               !waits_to_be_accepted(connection)) {
        parcel_error reason;
        if (connection->state == CONNECTION_DIALLING)
            connection_explain_failure(connection, ETIMEDOUT, &reason);
        else
            fail(&reason, 0, "it has been silent for %s (peer_timeout)",
                 text_of_duration(timeout).text);
        connection_lost(connection, reason.text);
    } else if (connection->state == CONNECTION_HOLDING) {
        bool is_doubted = connection->ticks++ % 2 == 0 && peer_take_question(connection->peer);
        if (is_doubted ||
            (timeout > 0 &&
             connection->silent_ticks % max_u64(timeout / PINGS_PER_TIMEOUT / TICK, 1) == 0))
            connection_send(connection, (struct frame){.kind = FRAME_PING, .value = is_doubted},
                            NULL);
    }
}

/* A thread that spins inside a link will never announce the loss that caused it, so we do. */
static void announce_if_wedged(struct liveness *liveness)
{
    struct context *context = liveness->context;
    bool is_held = false;
    uint64_t mark = 0;
    for (struct lane *lane = context->lanes; lane < context->lanes + context->lane_count; lane++) {
        is_held |= lane_deferred(lane) & WORK_REVIEW_PEERS && biased_lock_seems_held(&lane->lock);
        mark += lane_progress(lane);
    }
    liveness->wedged_ticks =
        is_held && mark == liveness->wedge_mark ? liveness->wedged_ticks + 1 : 0;
    liveness->wedge_mark = mark;
    inside_callback = true;
    while (liveness->wedged_ticks >= TICKS_TO_WEDGE &&
           peers_announce_one(context->peers, &context->watchers))
        continue;
}

static bool may_be_wedged(struct liveness *liveness)
{
    return liveness->setup->can_wedge && peers_have_news(liveness->context->peers);
}

static void tick(struct liveness *liveness)
{
    list_each (struct connection, connection, &liveness->all, node)
        if (connection->state < CONNECTION_BROKEN)
            tick_one(connection);
    overlay_tick(liveness);
    lookups_tick(liveness);
    if (may_be_wedged(liveness))
        announce_if_wedged(liveness);
    if (liveness->listener >= 0)
        liveness_poll_socket(liveness, EPOLL_CTL_MOD, liveness->listener, EPOLLIN,
                             &liveness->listener);
    liveness->is_listener_paused = false;
}

/* ---- The loop ---- */

/* Two ranks that dial each other at once hold two liveness connections, and the other may have more
 * to say: that the rank left before this one broke, or that it gave us up before it left. */
static void hear_last_words(struct liveness *liveness, struct peer *rank)
{
    bool has_left = false;
    liveness_accept_strangers(liveness);
    list_each (struct connection, connection, &liveness->all, node) {
        if (connection->state == CONNECTION_STRANGER ||
            (connection->state == CONNECTION_HOLDING && connection->peer == rank))
            connection_read(connection, MOST_LAST_READS);
        has_left |= connection->peer == rank && connection->has_heard_leaving;
    }
    if (has_left)
        peer_leave(rank);
}

static void handle_disconnects(struct liveness *liveness)
{
    while (liveness->has_broken) {
        liveness->has_broken = false;
        list_each (struct connection, connection, &liveness->all, node) {
            if (connection->state == CONNECTION_BROKEN) {
                hear_last_words(liveness, connection->peer);
                connection_give_up(connection, connection->cause);
            }
        }
    }
}

/* Returns false when the thread must stop. */
static bool take_requests(struct liveness *liveness)
{
    eventfd_t rings;
    struct list requests;
    eventfd_read(liveness->bell, &rings);
    lock_acquire(&liveness->lock);
    bool must_stop = liveness->must_stop;
    list_move(&requests, &liveness->new_requests);
    lock_release(&liveness->lock);

    while (!list_empty(&requests)) {
        struct join_request *request = container_of(list_pop(&requests), struct join_request, node);
        struct connection *connection = connection_create(liveness, CONNECTION_RESTING);
        if (!connection) {
            connection_report_request(
                &(struct connection){.liveness = liveness, .request = request},
                &(parcel_error){PARCEL_ENOMEM, PARCEL_NO_PEER, "out of memory"});
            continue;
        }
        connection->request = request;
        connection_dial(connection);
    }
    list_each (struct connection, other, &liveness->all, node) {
        if (other->state != CONNECTION_DIALLING)
            connection_review(other);
        connection_review_trial(other);
    }
    overlay_review(liveness);
    lookups_review(liveness);
    return !must_stop;
}

static void free_the_cut(struct liveness *liveness)
{
    list_each (struct connection, connection, &liveness->all, node) {
        if (connection->request && connection->request->is_abandoned) {
            connection_report_request(connection, &(parcel_error){0});
            connection_review(connection);
            connection_cut(connection);
        }
        if (connection->state == CONNECTION_CUT) {
            list_remove(&connection->node);
            free(connection);
        }
    }
}

static void accept_others(struct liveness *liveness)
{
    /* First, since it publishes its `arg`. */
    void (*accept_all)(void *arg) = liveness->accept_others;
    accept_all(liveness->others_arg);
}

static void take_event(struct liveness *liveness, void *source)
{
    struct connection *connection = source;
    if (source == &liveness->listener)
        liveness_accept_strangers(liveness);
    else if (source == &liveness->others_arg)
        accept_others(liveness);
    else if (source == &liveness->bell || connection->socket.descriptor < 0 ||
             connection->state == CONNECTION_BROKEN)
        return;
    else if (connection->state == CONNECTION_DIALLING)
        connection_finish_dialling(connection);
    else
        connection_read(connection, READS_PER_TURN);
}

/* Returns whether the bell has rung. */
static bool take_events(struct liveness *liveness, int timeout_ms)
{
    struct epoll_event events[EVENTS_PER_ROUND];
    int count = epoll_wait(liveness->epoll, events, EVENTS_PER_ROUND, timeout_ms);
    bool was_rung = false;
    for (int i = 0; i < count; i++) {
        was_rung |= events[i].data.ptr == &liveness->bell;
        take_event(liveness, events[i].data.ptr);
    }
    return was_rung;
}

/* Last words can be said only after a handshake. A peer that is silent is not waited for. */
static bool has_handshakes_to_finish(struct liveness *liveness)
{
    list_each (const struct connection, connection, &liveness->all, node)
        if (secure_is_in_handshake(&connection->socket) && !connection->request &&
            connection->silent_ticks * TICK < TIME_TO_FINISH_HANDSHAKES)
            return true;
    return false;
}

static void *serve(void *arg)
{
    struct liveness *liveness = arg;
    uint64_t next_tick = clock_now() + TICK;
    handle_disconnects(liveness);
    for (uint64_t stop_at = NEVER;
         stop_at == NEVER || (clock_now() < stop_at && has_handshakes_to_finish(liveness));) {
        bool needs_ticks = !list_empty(&liveness->all) || liveness->lookups.pending_count > 0 ||
                           liveness->is_listener_paused || may_be_wedged(liveness);
        bool was_rung = take_events(liveness, needs_ticks ? milliseconds_until(next_tick) : -1);
        if (was_rung && !take_requests(liveness))
            stop_at = min_u64(stop_at, clock_now() + TIME_TO_FINISH_HANDSHAKES);
        bool is_tick = clock_now() >= next_tick;
        if (is_tick) {
            next_tick = max_u64(next_tick + TICK, clock_now() + TICK / 2);
            tick(liveness);
        }
        handle_disconnects(liveness);
        if (is_tick || was_rung)
            free_the_cut(liveness);
    }
    return NULL;
}

/* ---- For other threads ---- */

struct liveness *liveness_create(struct context *context, struct liveness_setup *setup)
{
    struct liveness *liveness = malloc(sizeof *liveness);
    if (!liveness)
        return NULL;
    *liveness = (struct liveness){
        .context = context, .setup = setup, .listener = -1, .epoll = -1, .bell = -1, .spare = -1};
    list_init(&liveness->wanted);
    list_init(&liveness->lookups.wanted);
    list_init(&liveness->lookups.pending);
    list_init(&liveness->inherited);
    list_init(&liveness->new_requests);
    list_init(&liveness->all);
    list_init(&liveness->strangers);
    return liveness;
}

int liveness_expect_ranks(struct liveness *liveness, size_t ranks, parcel_error *error)
{
    if ((liveness->ranks = calloc(ranks, sizeof *liveness->ranks)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    for (size_t rank = 0; rank < ranks; rank++) {
        list_init(&liveness->ranks[rank].in_wanted);
        list_init(&liveness->ranks[rank].in_inherited);
    }
    return 0;
}

void liveness_set_rank(struct liveness *liveness, parcel_peer rank,
                       const union net_address *address)
{
    liveness->ranks[rank].address = *address;
}

const union net_address *liveness_address(const struct liveness *liveness)
{
    return liveness->listener >= 0 ? &liveness->address : NULL;
}

int liveness_listen(struct liveness *liveness, const union net_address *address, bool takes_guests,
                    parcel_error *error)
{
    struct port_range ports = liveness->context->options.port_range;
    char doing[128];
    snprintf(doing, sizeof doing, "cannot listen at %s", net_print(address).text);
    liveness->address = *address;
    liveness->takes_guests = takes_guests;
    liveness->listener = net_listen_within(&liveness->address.any, net_size(address), ports);
    return liveness->listener < 0
               ? net_fail_to_listen(error, PARCEL_ESYSTEM, doing, &address->any, ports)
               : 0;
}

static int open_descriptors(struct liveness *liveness, parcel_error *error)
{
    if (liveness->epoll >= 0 && liveness->bell >= 0)
        return 0;
    if (liveness->epoll < 0)
        liveness->epoll = close_on_fork(epoll_create1(EPOLL_CLOEXEC));
    if (liveness->bell < 0)
        liveness->bell = close_on_fork(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (liveness->epoll < 0 || liveness->bell < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make descriptors to watch peers with");
    liveness_poll_socket(liveness, EPOLL_CTL_ADD, liveness->bell, EPOLLIN, &liveness->bell);
    if (liveness->listener >= 0) {
        liveness_poll_socket(liveness, EPOLL_CTL_ADD, liveness->listener, EPOLLIN,
                             &liveness->listener);
        liveness_take_spare(liveness);
    }
    return 0;
}

int liveness_dial_neighbours(struct liveness *liveness, parcel_error *error)
{
    int status = open_descriptors(liveness, error);
    if (status == 0)
        overlay_open(liveness);
    return status;
}

static bool has_unfinished_greetings(struct liveness *liveness)
{
    list_each (const struct connection, connection, &liveness->all, node)
        if (connection->state == CONNECTION_STRANGER ||
            (connection->state < CONNECTION_BROKEN && secure_is_in_handshake(&connection->socket)))
            return true;
    return false;
}

void liveness_greet_neighbours(struct liveness *liveness, uint64_t deadline)
{
    deadline = min_u64(deadline, clock_now() + TIME_TO_FINISH_HANDSHAKES);
    liveness_accept_strangers(liveness);
    while (!liveness->has_broken && has_unfinished_greetings(liveness) && clock_now() < deadline)
        take_events(liveness, milliseconds_until(deadline));
}

static void ring_and_release(struct liveness *liveness)
{
    if (liveness->is_running)
        eventfd_write(liveness->bell, 1);
    lock_release(&liveness->lock);
}

int liveness_start(struct liveness *liveness, parcel_error *error)
{
    int status = 0;
    lock_acquire(&liveness->start_lock);
    if (!liveness->is_running && (status = open_descriptors(liveness, error)) == 0) {
        if (liveness->listener >= 0)
            liveness_accept_strangers(liveness);
        status = thread_start(&liveness->thread, "parcel-watch", serve, liveness, error);
    }
    lock_acquire(&liveness->lock);
    liveness->is_running = status == 0;
    ring_and_release(liveness);
    lock_release(&liveness->start_lock);
    return status;
}

void liveness_serve_listener(struct liveness *liveness, int listener, void (*accept_all)(void *arg),
                             void *arg)
{
    liveness->others_arg = arg;
    liveness->accept_others = accept_all;
    liveness_poll_socket(liveness, EPOLL_CTL_ADD, listener, EPOLLIN | EPOLLET,
                         &liveness->others_arg);
}

void liveness_review(struct liveness *liveness)
{
    lock_acquire(&liveness->lock);
    ring_and_release(liveness);
}

void liveness_watch_rank(struct liveness *liveness, const struct peer *rank, bool is_doubted)
{
    bool must_look_up = !is_doubted && !peer_has_address(rank);
    bool must_dial = is_doubted ? overlay_is_large(liveness) && !liveness->is_closing
                                : !overlay_is_large(liveness);
    if (!must_look_up && !must_dial)
        return;
    lock_acquire(&liveness->lock);
    if (must_look_up)
        list_append(&liveness->lookups.wanted, &liveness->ranks[rank->id].in_lookups);
    if (must_dial)
        list_append_once(&liveness->wanted, &liveness->ranks[rank->id].in_wanted);
    ring_and_release(liveness);
}

void liveness_begin_closing(struct liveness *liveness)
{
    liveness->is_closing = true;
}

struct join_request *liveness_begin_request(struct liveness *liveness,
                                            const union net_address *address, const char *text)
{
    struct join_request *request = calloc(1, sizeof *request);
    if (!request)
        return NULL;
    request->address = *address;
    net_split(text, request->host, &(uint16_t){0});
    request->host[strcspn(request->host, "%")] = '\0';
    lock_acquire(&liveness->lock);
    list_append(&liveness->new_requests, &request->node);
    ring_and_release(liveness);
    return request;
}

bool liveness_request_is_over(const struct join_request *request)
{
    return request->is_over;
}

parcel_peer liveness_guest_on_trial(const struct join_request *request)
{
    return request->on_trial;
}

void liveness_end_trial(struct liveness *liveness, struct join_request *request, bool fabric_works)
{
    lock_acquire(&liveness->lock);
    request->fabric_works = fabric_works;
    request->avoids_fabric = !fabric_works;
    ring_and_release(liveness);
}

int liveness_collect_request(struct liveness *liveness, struct join_request *request,
                             parcel_peer *peer, parcel_error *error)
{
    char buffer[128];
    lock_acquire(&liveness->lock);
    if (!request->is_over) {
        int cause = request->last_errno;
        fail(error, PARCEL_ETIMEDOUT, "timed out connecting to %s: %s",
             net_print(&request->address).text,
             request->last_answer.code ? request->last_answer.text
             : cause                   ? strerror_r(cause, buffer, sizeof buffer)
                                       : "no port has answered there");
        error_append_limit(error, cause);
        request->is_abandoned = true;
        ring_and_release(liveness);
        return PARCEL_ETIMEDOUT;
    }
    lock_release(&liveness->lock);
    int status = request->result.code;
    if (status == 0)
        *peer = request->peer;
    else if (error)
        *error = request->result;
    free(request);
    return status;
}

void liveness_close(struct liveness *liveness, bool leaves_cleanly)
{
    lock_acquire(&liveness->lock);
    bool was_running = liveness->is_running;
    liveness->must_stop = true;
    ring_and_release(liveness);
    if (was_running)
        pthread_join(liveness->thread, NULL);
    liveness->is_running = false;
    /* A rank that has only just dialled us would otherwise take our going for a death. */
    if (was_running && liveness->listener >= 0)
        liveness_accept_strangers(liveness);
    peers_close(liveness->context->peers);
    list_each (struct connection, connection, &liveness->all, node) {
        if (peers_are_aborted(liveness->context->peers))
            connection_part(connection, true, "it aborted: %s",
                            peers_abort_reason(liveness->context->peers));
        else if (leaves_cleanly || (connection->peer && peer_is_guest(connection->peer)))
            connection_send(
                connection,
                (struct frame){.kind = FRAME_LEAVING, .value = liveness->setup->is_leaving_early},
                NULL);
        else
            connection_part(connection, true, "it closed its port with work unfinished");
        connection_hang_up(connection);
        connection_cut(connection);
        free(connection->request);
        free(connection);
    }
    hang_up(liveness->listener);
    close_if_open(liveness->epoll);
    close_if_open(liveness->bell);
    close_if_open(liveness->spare);
    bytes_clear(&liveness->setup->lookup.record);
    free(liveness->ranks);
    free(liveness);
}
