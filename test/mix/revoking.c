/* Offers a brief window to a peer, revokes it while in use, and watches it for late writes. */
#include "parts.h"
#include "transfers.h"

#include <pthread.h>

enum { SLICE = 512 * 1024, WINDOW = SLICES_OFFSET + SLICE };
enum { WATCHED = 4, LONGEST_OFFER_MS = 100, MOST_TRANSFERS = 6 };

struct offer {
    uint64_t number; /* from 1; or 0 once it has been taken up */
    parcel_rkey rkey;
};

static struct {
    pthread_mutex_t lock;
    struct offer from[MOST_RANKS];
} latest = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- The target ---- */

/* Returns whether the peer has begun to use the window. An offer that meets a full backlog is
 * dropped, so that a stopped peer delays no revocation. */
static bool make_offer(parcel_window *window, uint64_t number)
{
    struct offer offer = {number, parcel_window_rkey(window)};
    parcel_peer to = (me + 1 + below(ranks - 1)) % ranks; /* we may not write while we revoke */
    int status = parcel_send(port, to, BRIEF_KEY, &offer, sizeof offer);
    if (!succeeded("an offer", to, EXCUSE(PARCEL_EAGAIN), status, NULL))
        return false;
    parcel_error error;
    status = parcel_window_wait(window, COUNTER_OFFSET, 1 + below(2), to, LONGEST_OFFER_MS, &error);
    return succeeded("a count", to, EXCUSE(PARCEL_ETIMEDOUT), status, &error);
}

static bool revoke_and_mark(parcel_window *window, uint64_t number)
{
    parcel_error error;
    board->of[me].revoking = number;
    if (!succeeded("a revocation", me, 0, parcel_window_revoke(window, PATIENCE_MS, &error),
                   &error))
        return false;
    board->of[me].revoked = number;
    pattern_fill(parcel_window_memory(window), WINDOW, test_seed());
    return true;
}

static void check_and_free(parcel_window *revoked)
{
    parcel_error error;
    REQUIRE(!revoked || pattern_holds(parcel_window_memory(revoked), WINDOW, test_seed()),
            "a write landed in a window after its revocation");
    succeeded("freeing a window", me, 0, parcel_window_free(revoked, PATIENCE_MS, &error), &error);
}

void offer_and_revoke(void)
{
    static uint64_t own[WATCHED][WINDOW / sizeof(uint64_t)];
    parcel_window *revoked[WATCHED] = {0};
    for (uint64_t number = 1; is_running(); number++) {
        size_t slot = number % WATCHED;
        check_and_free(revoked[slot]);
        revoked[slot] = NULL;
        parcel_window *window =
            expose(one_in(2) ? memset(own[slot], 0, WINDOW) : NULL, WINDOW, NULL);
        if (!window)
            break;
        bool is_in_use = make_offer(window, number);
        if (!revoke_and_mark(window, number))
            break;
        if (is_in_use)
            tally(REVOCATION);
        revoked[slot] = window;
        /* What a stopped victim was writing to must still be watched when it resumes. */
        AWAIT(board->stage != STRUCK, "the news of the loss");
    }
    for (size_t slot = 0; slot < WATCHED; slot++)
        check_and_free(revoked[slot]);
}

/* ---- The origin ---- */

static void on_offer(parcel *p, void *arg)
{
    (void)arg;
    pthread_mutex_lock(&latest.lock);
    memcpy(&latest.from[parcel_source(p)], parcel_body(p), sizeof(struct offer));
    pthread_mutex_unlock(&latest.lock);
}

void revoking_prepare(void)
{
    must("parcel_on", parcel_on(port, BRIEF_KEY, on_offer, NULL), NULL);
}

/* Tells the target to revoke, without waiting, so that the next transfer races with that. */
static void knock(const struct view *view)
{
    parcel_atomic add = {.op = PARCEL_FETCH_ADD, .offset = COUNTER_OFFSET, .operand = 1};
    parcel_error error;
    succeeded("a knock", view->peer, view->excuses,
              parcel_rma_atomic(view->remote, &add, PATIENCE_MS, &error), &error);
}

/* Returns whether the window was still there. */
static bool transfer_once(struct view *view, unsigned worker, uint64_t number)
{
    const struct place *target = &board->of[view->peer];
    bool was_revoked = target->revoked >= number;
    knock(view);
    int status = one_in(4) ? get_something(view) : put_something(view, 0, worker);
    REQUIRE(status < 0 || !was_revoked, "a transfer succeeded on a window that had been revoked");
    if (status == PARCEL_ENOENT) {
        REQUIRE(target->revoking >= number || is_cut_off(view->peer),
                "a window was gone before its revocation");
        tally(LATE_TRANSFER);
    }
    return status == 0;
}

void step_race_revocation(unsigned worker, parcel_peer to)
{
    pthread_mutex_lock(&latest.lock);
    struct offer offer = latest.from[to];
    latest.from[to].number = 0;
    pthread_mutex_unlock(&latest.lock);

    struct view view = {.peer = to,
                        .offset = SLICES_OFFSET,
                        .size = SLICE,
                        .excuses = EXCUSE(PARCEL_ENOENT),
                        .is_bulky = true};
    if (offer.number == 0 || !view_open(&view, (uint32_t)below(CHANNELS), &offer.rkey))
        return;
    view.mirror = memset(allocate(SLICE), 0, SLICE);
    for (int left = MOST_TRANSFERS; left > 0 && transfer_once(&view, worker, offer.number); left--)
        continue;
    parcel_remote_close(view.remote);
    free(view.mirror);
}
