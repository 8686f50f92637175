/* The tethers' thread: its loop, the clock, and what other threads ask of it. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "base/thread.h"
#include "engine/lane.h"
#include "tether/tether.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define TICK (125 * MILLISECOND)
#define HANDSHAKE_TIME (30 * SECOND) /* for a stranger to say who it is */
enum { EVENTS_PER_ROUND = 64, PINGS_PER_TIMEOUT = 8, TICKS_TO_WEDGE = 4 };
enum { FRAMES_PER_TURN = 16, MOST_LAST_FRAMES = 4096 }; /* so that no flood holds the thread */

static struct tether *tether_at(struct list *node)
{
    return container_of(node, struct tether, node);
}

/* ---- The clock ---- */

/* Ticks are counted, not timed, so that a pause in this process blames nobody. */
static void tick_one(struct tether *tether)
{
    uint64_t timeout = tether->tethers->engine->options.peer_timeout;
    uint64_t silence = ++tether->silent_ticks * TICK;
    if (tether->state == TETHER_RESTING) {
        tether_dial(tether, tether->visit ? &tether->visit->address
                                          : &tether->tethers->rank_addresses[tether->peer->id]);
    } else if (!tether->peer || tether->visit) {
        if (silence > HANDSHAKE_TIME)
            tether_lost(tether, "it did not finish the handshake");
    } else if (timeout > 0 && silence >= max_u64(timeout, 3 * TICK)) {
        parcel_error reason;
        if (tether->state == TETHER_DIALLING)
            tether_explain_failure(tether, ETIMEDOUT, &reason);
        else
            fail(&reason, 0, "it has been silent for %s (peer_timeout)",
                 text_of_duration(timeout).text);
        tether_lost(tether, reason.text);
    } else if (tether->state == TETHER_HOLDING) {
        bool is_doubted =
            tether->ticks++ % 2 == 0 && atomic_exchange(&tether->peer->is_doubted, false);
        if (is_doubted ||
            (timeout > 0 &&
             tether->silent_ticks % max_u64(timeout / PINGS_PER_TIMEOUT / TICK, 1) == 0))
            tether_send(tether, (struct frame){.kind = FRAME_PING, .value = is_doubted}, NULL);
    }
}

/* A thread that spins inside a link will never announce the loss that caused it, so we do. */
static void announce_if_wedged(struct tethers *tethers)
{
    struct engine *engine = tethers->engine;
    bool is_held = false;
    uint64_t mark = 0;
    for (struct lane *lane = engine->lanes; lane < engine->lanes + engine->lane_count; lane++) {
        is_held |=
            atomic_load(&lane->chores) & CHORE_REVIEW_PEERS && biased_lock_seems_held(&lane->lock);
        mark += lane_progress_mark(lane);
    }
    tethers->wedged_ticks = is_held && mark == tethers->wedge_mark ? tethers->wedged_ticks + 1 : 0;
    tethers->wedge_mark = mark;
    inside_callback = true;
    while (tethers->wedged_ticks >= TICKS_TO_WEDGE && peers_announce_one(engine))
        continue;
}

static bool may_be_wedged(struct tethers *tethers)
{
    return tethers->can_wedge && peers_have_news(&tethers->engine->peers);
}

static void tick(struct tethers *tethers)
{
    list_each (node, &tethers->all)
        if (tether_at(node)->state < TETHER_BROKEN)
            tick_one(tether_at(node));
    if (may_be_wedged(tethers))
        announce_if_wedged(tethers);
    if (tethers->listener >= 0)
        tethers_poll_socket(tethers, EPOLL_CTL_MOD, tethers->listener, EPOLLIN, &tethers->listener);
    tethers->is_listener_paused = false;
}

/* ---- The loop ---- */

static void accept_strangers(struct tethers *tethers)
{
    for (int count = 0; count < SOMAXCONN; count++) {
        int stranger = accept4(tethers->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        struct tether *tether = stranger >= 0 ? tether_create(tethers, TETHER_STRANGER) : NULL;
        if (tether) {
            tether_adopt(tether, stranger, EPOLLIN);
            continue;
        }
        if (stranger >= 0 || errno != EAGAIN) { /* out of descriptors or memory: wait for a tick */
            tethers_poll_socket(tethers, EPOLL_CTL_MOD, tethers->listener, 0, &tethers->listener);
            tethers->is_listener_paused = true;
        }
        if (stranger >= 0)
            close(stranger);
        return;
    }
}

/* Two ranks that dial each other at once hold two tethers, and the other may have more to say: that
 * the rank left before this one broke, or that it gave us up before it left. */
static void hear_last_words(struct tethers *tethers, struct peer *rank)
{
    bool has_left = false;
    accept_strangers(tethers);
    list_each (node, &tethers->all) {
        struct tether *tether = tether_at(node);
        if (tether->state == TETHER_STRANGER ||
            (tether->state == TETHER_HOLDING && tether->peer == rank))
            tether_read(tether, MOST_LAST_FRAMES);
        has_left |= tether->peer == rank && tether->has_heard_leaving;
    }
    if (has_left)
        peer_leave(tethers->engine, rank);
}

static void mourn(struct tethers *tethers)
{
    tethers->has_broken = false;
    list_each (node, &tethers->all) {
        struct tether *tether = tether_at(node);
        if (tether->state == TETHER_BROKEN) {
            hear_last_words(tethers, tether->peer);
            tether_give_up(tether, tether->cause);
        }
    }
}

static void call_rank(struct tethers *tethers, uint32_t rank)
{
    struct peer *peer = peers_hold_slot(tethers->engine, rank);
    struct tether *tether = tether_create(tethers, TETHER_DIALLING);
    if (!tether) {
        peer_fail(tethers->engine, peer, "this port had no memory to watch it with");
        peer_drop(tethers->engine, peer);
        return;
    }
    tether->peer = peer;
    tether_dial(tether, &tethers->rank_addresses[rank]);
}

/* Returns false when the thread must stop. */
static bool take_requests(struct tethers *tethers)
{
    eventfd_t rings;
    struct list visits;
    eventfd_read(tethers->bell, &rings);
    lock_acquire(&tethers->lock);
    size_t rank_count = tethers->new_rank_count;
    bool must_stop = tethers->must_stop;
    list_move(&visits, &tethers->new_visits);
    lock_release(&tethers->lock);
    while (tethers->ranks_called < rank_count)
        call_rank(tethers, tethers->new_ranks[tethers->ranks_called++]);
    while (!list_empty(&visits)) {
        struct visit *visit = container_of(list_pop(&visits), struct visit, node);
        struct tether *tether = tether_create(tethers, TETHER_RESTING);
        if (!tether) {
            tether_report_visit(&(struct tether){.tethers = tethers, .visit = visit},
                                &(parcel_error){PARCEL_ENOMEM, PARCEL_NO_PEER, "out of memory"});
            continue;
        }
        tether->visit = visit;
        tether_dial(tether, &visit->address);
    }
    list_each (node, &tethers->all)
        if (tether_at(node)->state != TETHER_DIALLING)
            tether_review(tether_at(node));
    return !must_stop;
}

static void free_the_cut(struct tethers *tethers)
{
    list_each (node, &tethers->all) {
        struct tether *tether = tether_at(node);
        if (tether->visit && tether->visit->is_abandoned) {
            tether_report_visit(tether, &(parcel_error){0});
            tether_review(tether);
            tether_cut(tether);
        }
        if (tether->state == TETHER_CUT) {
            list_remove(node);
            free(tether);
        }
    }
}

static void take_event(struct tethers *tethers, void *source)
{
    struct tether *tether = source;
    if (source == &tethers->listener)
        accept_strangers(tethers);
    else if (source == &tethers->bell || tether->socket < 0 || tether->state == TETHER_BROKEN)
        return;
    else if (tether->state == TETHER_DIALLING)
        tether_finish_dialling(tether);
    else
        tether_read(tether, FRAMES_PER_TURN);
}

static void *serve(void *arg)
{
    struct tethers *tethers = arg;
    uint64_t next_tick = clock_now() + TICK;
    for (bool goes_on = true; goes_on;) {
        struct epoll_event events[EVENTS_PER_ROUND];
        bool needs_ticks =
            !list_empty(&tethers->all) || tethers->is_listener_paused || may_be_wedged(tethers);
        int count = epoll_wait(tethers->epoll, events, EVENTS_PER_ROUND,
                               needs_ticks ? milliseconds_until(next_tick) : -1);
        bool was_rung = false;
        for (int i = 0; i < count; i++) {
            was_rung |= events[i].data.ptr == &tethers->bell;
            take_event(tethers, events[i].data.ptr);
        }
        if (was_rung)
            goes_on = take_requests(tethers);
        bool is_tick = clock_now() >= next_tick;
        if (is_tick) {
            next_tick = max_u64(next_tick + TICK, clock_now() + TICK / 2);
            tick(tethers);
        }
        while (tethers->has_broken)
            mourn(tethers);
        if (is_tick || was_rung)
            free_the_cut(tethers);
    }
    return NULL;
}

/* ---- For other threads ---- */

void tethers_init(struct tethers *tethers, struct engine *engine)
{
    *tethers = (struct tethers){.engine = engine, .listener = -1, .epoll = -1, .bell = -1};
    list_init(&tethers->new_visits);
    list_init(&tethers->all);
}

int tethers_expect_ranks(struct tethers *tethers, size_t ranks, parcel_error *error)
{
    tethers->rank_addresses = calloc(ranks, sizeof *tethers->rank_addresses);
    tethers->new_ranks = calloc(ranks, sizeof *tethers->new_ranks);
    return tethers->rank_addresses && tethers->new_ranks ? 0 : fail_plainly(error, PARCEL_ENOMEM);
}

int tethers_listen(struct tethers *tethers, const union net_address *address, parcel_error *error)
{
    char doing[128];
    snprintf(doing, sizeof doing, "cannot listen at %s", net_print(address).text);
    tethers->address = *address;
    tethers->listener = net_listen(&tethers->address.any, net_size(address));
    return tethers->listener < 0 ? fail_errno(error, PARCEL_ESYSTEM, doing) : 0;
}

static int start_thread(struct tethers *tethers, parcel_error *error)
{
    if (tethers->epoll < 0)
        tethers->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (tethers->bell < 0)
        tethers->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (tethers->epoll < 0 || tethers->bell < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make descriptors to watch peers with");
    tethers_poll_socket(tethers, EPOLL_CTL_ADD, tethers->bell, EPOLLIN, &tethers->bell);
    if (tethers->listener >= 0)
        tethers_poll_socket(tethers, EPOLL_CTL_ADD, tethers->listener, EPOLLIN, &tethers->listener);
    return thread_start(&tethers->thread, "parcel-watch", serve, tethers, error);
}

int tethers_start(struct tethers *tethers, parcel_error *error)
{
    lock_acquire(&tethers->lock);
    int status = tethers->is_running ? 0 : start_thread(tethers, error);
    tethers->is_running = status == 0;
    lock_release(&tethers->lock);
    return status;
}

static void ring_and_release(struct tethers *tethers)
{
    if (tethers->is_running)
        eventfd_write(tethers->bell, 1);
    lock_release(&tethers->lock);
}

void tethers_review(struct tethers *tethers)
{
    lock_acquire(&tethers->lock);
    ring_and_release(tethers);
}

/* Each rank comes once at most, so the list cannot overflow. */
void tethers_watch_rank(struct tethers *tethers, uint32_t rank)
{
    lock_acquire(&tethers->lock);
    tethers->new_ranks[tethers->new_rank_count++] = rank;
    ring_and_release(tethers);
}

struct visit *tethers_begin_visit(struct tethers *tethers, const union net_address *address)
{
    struct visit *visit = calloc(1, sizeof *visit);
    if (!visit)
        return NULL;
    visit->address = *address;
    lock_acquire(&tethers->lock);
    list_append(&tethers->new_visits, &visit->node);
    ring_and_release(tethers);
    return visit;
}

int tethers_collect_visit(struct tethers *tethers, struct visit *visit, parcel_peer *peer,
                          parcel_error *error)
{
    char buffer[128];
    lock_acquire(&tethers->lock);
    if (!visit->is_over) {
        int cause = visit->last_errno;
        fail(error, PARCEL_ETIMEDOUT, "timed out connecting to %s: %s",
             net_print(&visit->address).text,
             cause ? strerror_r(cause, buffer, sizeof buffer) : "no port has answered there");
        visit->is_abandoned = true;
        ring_and_release(tethers);
        return PARCEL_ETIMEDOUT;
    }
    lock_release(&tethers->lock);
    int status = visit->result.code;
    if (status == 0)
        *peer = visit->peer;
    else if (error)
        *error = visit->result;
    free(visit);
    return status;
}

void tethers_close(struct tethers *tethers, bool leaves_cleanly)
{
    lock_acquire(&tethers->lock);
    bool was_running = tethers->is_running;
    tethers->must_stop = true;
    ring_and_release(tethers);
    if (was_running)
        pthread_join(tethers->thread, NULL);
    tethers->is_running = false;
    /* A rank that has only just dialled us would otherwise take our going for a death. */
    if (was_running && tethers->listener >= 0)
        accept_strangers(tethers);
    peers_end_all(tethers->engine, PARCEL_ECLOSED);
    list_each (node, &tethers->all) {
        struct tether *tether = tether_at(node);
        if (tether->state == TETHER_DIALLING && !tether->visit)
            tether_connected(tether); /* if it has not connected yet, nothing is sent */
        if (engine_is_aborted(tethers->engine))
            tether_part(tether, "it aborted: %s", tethers->engine->abort_reason.text);
        else if (leaves_cleanly || (tether->peer && peer_is_guest(tether->peer)))
            tether_send(tether, (struct frame){.kind = FRAME_LEAVING}, NULL);
        else
            tether_part(tether, "it closed its port with work unfinished");
        tether_cut(tether);
        free(tether->visit);
        free(tether);
    }
    hang_up(tethers->listener);
    close_if_open(tethers->epoll);
    close_if_open(tethers->bell);
    free(tethers->rank_addresses);
    free(tethers->new_ranks);
}
