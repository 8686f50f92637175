/* Works on the windows that last for the whole run: transfers, notifications and atomics. */
#include "parts.h"
#include "transfers.h"

#include <inttypes.h>

/* Each worker of the job has a seat: a word after the counter, and a slice. */
enum { SLICE = 256 * 1024 };

static uint64_t own_memory[(SLICES_OFFSET + MOST_RANKS * WORKERS * SLICE) / sizeof(uint64_t)];
static parcel_window *windows[WINDOWS];
static parcel_rkey rkeys[MOST_RANKS][WINDOWS];
static atomic_size_t ranks_heard;

/* What a worker knows of a window. Its remote is left for the port's close to free. */
static struct visit {
    struct view view;
    uint64_t word;      /* what the worker's own word holds */
    uint64_t old_count; /* not on the stack, since a fetch-add may still have it after an abort */
    uint64_t mirror[SLICE / sizeof(uint64_t)];
} visits[WORKERS][MOST_RANKS][WINDOWS];

static size_t seat_of(parcel_peer rank, unsigned worker)
{
    return rank * WORKERS + worker;
}

static size_t slice_offset(size_t seat)
{
    return SLICES_OFFSET + seat * SLICE;
}

static _Atomic uint64_t *counter_of(size_t window)
{
    return (void *)((char *)parcel_window_memory(windows[window]) + COUNTER_OFFSET);
}

static void on_keys(parcel *p, void *arg)
{
    (void)arg;
    memcpy(rkeys[parcel_source(p)], parcel_body(p), sizeof *rkeys);
    ranks_heard++;
}

static void on_put(parcel_window *window, parcel_peer origin, uint64_t tag, void *arg)
{
    (void)arg;
    unsigned worker = (unsigned)(tag % WORKERS);
    struct account *account = &board->of[origin].accounts[worker][me];
    const char *memory = parcel_window_memory(window);
    REQUIRE(account->notices_heard < account->notices_asked, "a notification came unasked");
    REQUIRE(tag == tag_of(memory + slice_offset(seat_of(origin, worker)), SLICE, worker),
            "a notification found the wrong bytes from rank %" PRIu64, origin);
    account->notices_heard++;
    tally(NOTIFICATION);
}

void windows_prepare(void)
{
    must("parcel_on", parcel_on(port, LASTING_KEYS, on_keys, NULL), NULL);
}

void windows_expose(void)
{
    parcel_rkey mine[WINDOWS];
    for (size_t i = 0; i < WINDOWS; i++) {
        windows[i] =
            expose(i == OWN_WINDOW ? own_memory : NULL, slice_offset(ranks * WORKERS), on_put);
        mine[i] = parcel_window_rkey(windows[i]);
    }
    for (parcel_peer to = 0; to < ranks; to++)
        must("sending the keys", parcel_send(port, to, LASTING_KEYS, mine, sizeof mine), NULL);
    AWAIT(ranks_heard == ranks, "the windows' keys");
}

/* NULL if the peer is lost. */
static struct visit *visit_to(unsigned worker, parcel_peer to, size_t window)
{
    struct visit *visit = &visits[worker][to][window];
    if (visit->view.remote && !one_in(16))
        return visit;
    parcel_remote_close(visit->view.remote);
    size_t seat = seat_of(me, worker);
    visit->view = (struct view){
        .peer = to, .offset = slice_offset(seat), .size = SLICE, .mirror = (void *)visit->mirror};
    /* A slice keeps to one channel. Only the origin orders its puts, so on two lanes they would
     * look like a race to the target's ThreadSanitizer. */
    return view_open(&visit->view, (uint32_t)(seat % CHANNELS), &rkeys[to][window]) ? visit : NULL;
}

static void put(struct view *view, unsigned worker, size_t window)
{
    struct place *target = &board->of[view->peer];
    struct account *account = &board->of[me].accounts[worker][view->peer];
    bool counts = one_in(4);
    bool notifies = one_in(4);
    target->adds_tried[window] += counts;
    account->notices_asked += notifies;
    uint64_t flags = (counts ? PARCEL_RMA_COUNT : 0) | (notifies ? PARCEL_RMA_NOTIFY : 0);
    if (put_something(view, flags, worker) == 0)
        target->adds_done[window] += counts;
    /* The handler reads the slice, so the next put must wait for it. */
    AWAIT(account->notices_heard == account->notices_asked || (is_doomed(me) && !is_running()) ||
              parcel_peer_state(port, view->peer, NULL) < 0,
          kind_name(NOTIFICATION));
}

void step_transfer(unsigned worker, parcel_peer to)
{
    size_t window = below(WINDOWS);
    struct visit *visit = visit_to(worker, to, window);
    if (visit && one_in(2))
        put(&visit->view, worker, window);
    else if (visit)
        get_something(&visit->view);
}

static void fetch_add(struct visit *visit, size_t window)
{
    struct place *target = &board->of[visit->view.peer];
    uint64_t least = target->adds_done[window];
    struct loan *loan = loan_create(FETCH_ADD, visit->view.peer, 0);
    parcel_atomic add = {.op = PARCEL_FETCH_ADD,
                         .offset = COUNTER_OFFSET,
                         .operand = 1,
                         .result = &visit->old_count};
    bool has_completion = one_in(2);
    if (has_completion)
        add.completion = loan_completion(loan);
    parcel_error error;
    target->adds_tried[window]++;
    int status = parcel_rma_atomic(visit->view.remote, &add, PATIENCE_MS, &error);
    if (complete(&visit->view, loan, has_completion, status, &error) < 0)
        return;
    REQUIRE(visit->old_count >= least && visit->old_count < target->adds_tried[window],
            "a fetch-add found %" PRIu64 ", after %" PRIu64 " were complete", visit->old_count,
            least);
    target->adds_done[window]++;
}

static void swap(struct visit *visit, unsigned worker)
{
    struct loan *loan = loan_create(SWAP, visit->view.peer, sizeof visit->word);
    memcpy(loan_expect(loan), &visit->word, sizeof visit->word);
    parcel_atomic atomic = {.op = PARCEL_SWAP,
                            .offset = (1 + seat_of(me, worker)) * sizeof visit->word,
                            .operand = below(UINT64_MAX),
                            .result = (void *)loan->bytes};
    if (one_in(2)) {
        atomic.op = PARCEL_COMPARE_SWAP;
        atomic.expected = visit->word + below(2);
    }
    if (atomic.op == PARCEL_SWAP || atomic.expected == visit->word)
        visit->word = atomic.operand;
    bool has_completion = one_in(2);
    if (has_completion)
        atomic.completion = loan_completion(loan);
    parcel_error error;
    int status = parcel_rma_atomic(visit->view.remote, &atomic, PATIENCE_MS, &error);
    complete(&visit->view, loan, has_completion, status, &error);
}

void step_atomics(unsigned worker, parcel_peer to)
{
    size_t window = below(WINDOWS);
    /* The target's own atomics must mix with those of its peers. */
    board->of[me].adds_tried[window]++;
    ++*counter_of(window);
    board->of[me].adds_done[window]++;

    struct visit *visit = visit_to(worker, to, window);
    if (visit && one_in(2))
        fetch_add(visit, window);
    else if (visit)
        swap(visit, worker);
}

/* Only the adds of a lost rank can have been tried and not done. */
void windows_check(void)
{
    for (size_t i = 0; i < WINDOWS; i++) {
        uint64_t done = board->of[me].adds_done[i];
        uint64_t count = *counter_of(i);
        REQUIRE(count >= done && count <= board->of[me].adds_tried[i],
                "a counter is at %" PRIu64 " after %" PRIu64 " adds", count, done);
    }
}
