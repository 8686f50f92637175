/* Back-pressure and bounded memory. */
#include "rank.h"

#include "base/clock.h"
#include "pattern.h"

#include <parcel/collective.h>
#include <parcel/rma.h>
#include <pthread.h>
#include <unistd.h>

enum { HOARD, COUNT, REQUEST, REPLY, MOST_RANKS = 16 };

static atomic_ulong handled, rooms;

/* ---- A receiver that keeps what it gets ---- */

static parcel **hoard;
static size_t hoard_size;
static bool is_hoarding = true;
static uint64_t next_from[MOST_RANKS];

static void add_to_hoard(parcel *p)
{
    if ((hoard_size & (hoard_size - 1)) == 0)
        hoard = realloc(hoard, max_u64(2 * hoard_size, 1) * sizeof(parcel *));
    CHECK(hoard && (hoard[hoard_size++] = parcel_keep(p)));
}

static void on_hoard(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(parcel_body(p), parcel_body_size(p), next_from[parcel_source(p)]++));
    if (is_hoarding)
        add_to_hoard(p);
    handled++;
}

static void release_hoard(void)
{
    is_hoarding = false;
    while (hoard_size > 0)
        parcel_release(hoard[--hoard_size]);
    free(hoard);
}

static void signal_as(const char *what, parcel_peer who)
{
    char name[64];
    snprintf(name, sizeof name, "%s %d", what, (int)who);
    signal_outside(name);
}

static bool all_senders_signalled(const char *what)
{
    char name[64];
    for (parcel_peer sender = 1; sender < ranks; sender++) {
        snprintf(name, sizeof name, "%s %d", what, (int)sender);
        if (!was_signalled(name))
            return false;
    }
    return true;
}

/* A sender counts as stopped when even a wait brings no room. */
static void offer(size_t size, uint64_t count)
{
    unsigned char *body = malloc(size);
    parcel_message message = {.to = 0, .action = HOARD, .body = body, .body_size = size};
    bool was_stopped = false;
    CHECK(body);
    for (uint64_t i = 0; i < count; i++) {
        pattern_fill(body, size, i);
        int status = parcel_post(port, &message, was_stopped ? PATIENCE_MS : 3 * BRIEF_MS, &error);
        if (status == PARCEL_ETIMEDOUT && !was_stopped) {
            FAILS(status, PARCEL_ETIMEDOUT, "waiting for room in the backlog to peer 0");
            was_stopped = true;
            signal_as("stopped", rank);
            post(message);
        } else {
            OK(status);
        }
    }
    CHECK(was_stopped && counter("stalls_backlog") > 0);
    free(body);
}

static void overwhelm_receiver(size_t size, uint64_t count, uint64_t seconds)
{
    const uint64_t budget = 64 * MIB;
    create("receive_budget=64M,send_budget=64M");
    OK(parcel_on(port, HOARD, on_hoard, NULL));
    OK(parcel_on(port, COUNT, count_parcel, &rooms));
    start();
    OK(parcel_send(port, 0, COUNT, NULL, 0));
    drain();
    uint64_t baseline = status_bytes("VmRSS:");
    if (rank == 0) {
        uint64_t end = clock_now() + quick_or_thorough(0, seconds) * SECOND;
        while (!all_senders_signalled("stopped") || clock_now() < end) {
            OK(parcel_progress(port, 10));
            CHECK_AT_MOST(counter("held_bytes"), budget);
        }
        release_hoard();
    } else {
        offer(size, count);
    }
    drain();
    CHECK_EQUAL(handled, rank == 0 ? (ranks - 1) * count : 0);
    /* The kernel counts the pages of a local sender's pool that were read here as ours too. */
    uint64_t borrowed =
        counter("bytes_read_mapped") >= size ? counter("peers_local") * 2 * size : 0;
    if (!is_slow_machine())
        CHECK_AT_MOST(status_bytes("VmHWM:") - baseline, budget + borrowed);
}

SCENARIO(hoarded_small_parcels_stay_within_budget)
{
    overwhelm_receiver(KIB, quick_or_thorough(20000, 200000), 5);
}

SCENARIO(hoarded_large_parcels_stay_within_budget)
{
    overwhelm_receiver(4 * MIB, quick_or_thorough(12, 200), 10);
}

/* A lease of this size would run out after half a second. */
SCENARIO(kept_oversize_body_holds_the_lease)
{
    static unsigned char body[2 * MIB];
    create("receive_budget=1M");
    OK(parcel_on(port, HOARD, on_hoard, NULL));
    start();
    if (rank == 0) {
        await_count(&handled, 1);
        for (uint64_t end = clock_now() + 3 * SECOND / 2; clock_now() < end;)
            OK(parcel_progress(port, 10));
        CHECK_EQUAL(handled, 1);
        release_hoard();
        await_count(&handled, 2);
    } else {
        pattern_fill(body, sizeof body, 0);
        post((parcel_message){0, HOARD, .body = body, .body_size = sizeof body});
    }
    drain();
}

static void count_room(const parcel_event *event, void *arg)
{
    (void)arg;
    if (is_news_of_closing(event))
        return;
    CHECK(event->kind == PARCEL_EVENT_ROOM && event->peer == 0 && !event->error);
    rooms += event->channel == 0;
}

SCENARIO(full_channel_stalls_only_itself)
{
    static unsigned char bytes[MIB];
    uint64_t sent = 0;
    create("backlog=64K,receive_budget=8M");
    OK(parcel_on(port, HOARD, on_hoard, NULL));
    OK(parcel_on(port, COUNT, count_parcel, &rooms));
    start();
    if (rank == 0) {
        await_count(&rooms, 2);
        barrier();
        CHECK(hoard_size > 0);
        release_hoard();
        return;
    }
    OK(parcel_watch(port, count_room, NULL));
    for (int status = 0; status == 0; sent += status == 0) {
        pattern_fill(bytes, 500, sent);
        status = parcel_post(port, &(parcel_message){.body = bytes, .body_size = 500}, 3 * BRIEF_MS,
                             &error);
        CHECK((status == 0 && sent < 100000) || status == PARCEL_ETIMEDOUT);
    }
    while (parcel_send(port, 0, HOARD, bytes, 500) == 0)
        pattern_fill(bytes, 500, ++sent);
    uint64_t rooms_before = rooms;
    post((parcel_message){.action = COUNT, .channel = 1});
    post((parcel_message){.action = COUNT, .channel = 1, .body = bytes, .body_size = sizeof bytes});
    barrier();
    await_count(&rooms, rooms_before + 1);
    OK(parcel_send(port, 0, HOARD, bytes, 500));
}

/* ---- Handlers that send, with almost no memory ---- */

static atomic_ulong replies;

/* A request whose answers found no room, and how many of them have gone. */
static struct debt {
    parcel_peer to;
    parcel_action action;
} * debts;
static size_t debt_count;

static void pay_debts(const parcel_event *event, void *arg)
{
    static const unsigned char bytes[200];
    size_t unpaid = 0;
    (void)event, (void)arg;
    for (size_t i = 0; i < debt_count; i++) {
        int status = parcel_send(port, debts[i].to, debts[i].action, bytes, sizeof bytes);
        CHECK(status == 0 || status == PARCEL_EAGAIN);
        if (status < 0)
            debts[unpaid++] = debts[i];
    }
    debt_count = unpaid;
}

static void on_request(parcel *p, void *arg)
{
    bool is_paid_up = debt_count == 0;
    debts[debt_count++] = (struct debt){parcel_source(p), REPLY};
    debts[debt_count++] = (struct debt){(parcel_source(p) + 1) % ranks, COUNT};
    if (is_paid_up)
        pay_debts(NULL, arg);
}

SCENARIO(smallest_pools_do_not_deadlock)
{
    char settings[160];
    uint64_t per_pair = quick_or_thorough(is_slow_machine() ? 20 : 100, 1000);
    debts = calloc(2 * per_pair * ranks, sizeof *debts);
    CHECK(debts);
    create("receive_budget=64K");
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EINVAL, "receive_budget is 64 KiB, but");
    finish();
    snprintf(settings, sizeof settings,
             "channels=1,receive_budget=%zuK,send_budget=64K,backlog=4K,pool_max=64K", 24 * ranks);
    create(settings);
    OK(parcel_on(port, REQUEST, on_request, NULL));
    OK(parcel_on(port, REPLY, count_parcel, &replies));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    OK(parcel_watch(port, pay_debts, NULL));
    start();
    for (uint64_t i = 0; i < per_pair * ranks; i++)
        post((parcel_message){
            .to = (rank + i) % ranks, .action = REQUEST, .body = settings, .body_size = 100});
    drain();
    CHECK(replies == per_pair * ranks && handled == per_pair * ranks && debt_count == 0);
    free(debts);
}

/* Rank 2 does nothing until the others have finished with each other. */
SCENARIO(absent_rank_does_not_block_other_pairs)
{
    static unsigned char bytes[20000];
    create("send_budget=256K,pool_max=64K");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    barrier();
    if (rank == 2) {
        await_outside("done 0");
        await_outside("done 1");
        return;
    }
    for (size_t size = 8; size < sizeof bytes; size *= 7)
        while (parcel_send(port, 2, COUNT, bytes, size) == 0)
            continue;
    for (size_t i = 0; i < 1000; i++)
        post((parcel_message){.to = 1 - rank, .action = COUNT, .body = bytes, .body_size = i * 20});
    OK(parcel_flush(port, 1 - rank, PATIENCE_MS, &error));
    await_count(&handled, 1000);
    signal_as("done", rank);
}

static void flood_absent_rank(parcel *p, void *count)
{
    static unsigned char bytes[1000];
    while (parcel_send(port, 1, COUNT, bytes, sizeof bytes) == 0)
        continue;
    count_parcel(p, count);
}

SCENARIO(overdraft_leaves_room_for_other_sends)
{
    static unsigned char bytes[1000];
    create("send_budget=1M,backlog=64K");
    OK(parcel_on(port, REQUEST, flood_absent_rank, &replies));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    if (rank == 1) {
        await_outside("done");
        return;
    }
    OK(parcel_send(port, 0, REQUEST, NULL, 0));
    await_count(&replies, 1);
    CHECK(counter("backlog_bytes") > 200 * KIB);
    for (int i = 0; i < 20; i++)
        OK(parcel_post(port,
                       &(parcel_message){.action = COUNT,
                                         .channel = 1,
                                         .body = bytes,
                                         .body_size = sizeof bytes,
                                         .completion = count_success(&replies)},
                       0, &error));
    await_count(&replies, 21);
    signal_outside("done");
}

/* ---- Calls ---- */

static void reply_at_length(parcel *p, void *count)
{
    static unsigned char bytes[256 * KIB];
    OK(parcel_reply(p, &(parcel_message){.body = bytes, .body_size = sizeof bytes}, &error));
    count_parcel(p, count);
}

static void count_reply(parcel *reply, const parcel_error *failure, void *count)
{
    CHECK(!failure);
    count_parcel(reply, count);
}

static bool holds_up_calls(void *arg)
{
    char text[8192] = "";
    FILE *memory = fmemopen(text, sizeof text - 1, "w");
    (void)arg;
    CHECK(memory);
    OK(parcel_report(port, "state", memory));
    fclose(memory);
    return strstr(text, "[holds up calls]") != NULL;
}

static void await_held_up_calls(void)
{
    for (uint64_t end = deadline_after(PATIENCE_MS); !holds_up_calls(NULL);)
        CHECK(parcel_progress(port, 1) >= 0 && clock_now() < end);
}

/* Rank 1 calls and then computes. Rank 2 is served meanwhile, and in the end so is rank 1. */
SCENARIO(untaken_replies_hold_up_only_their_caller)
{
    enum { CALLS = 200 };
    parcel_message request = {.to = 0, .action = REQUEST};
    create("send_budget=4M");
    OK(parcel_on(port, REQUEST, reply_at_length, &handled));
    start();
    barrier();
    for (int i = 0; i < CALLS && rank == 1; i++)
        OK(parcel_call(port, &request, PARCEL_FOREVER, count_reply, &replies, NULL, 0, &error));
    if (rank == 0) {
        await_held_up_calls();
        signal_outside("held up");
        await_inside("served");
        CHECK_AT_MOST(counter("backlog_bytes"), 4 * MIB);
        signal_outside("checked");
    } else if (rank == 2) {
        await_outside("held up");
        OK(parcel_call_wait(port, &request, NULL, PATIENCE_MS, &error));
        signal_outside("served");
    }
    await_outside("checked");
    drain();
    CHECK(handled == (rank == 0 ? CALLS + 1 : 0) && replies == (rank == 1 ? CALLS : 0));
}

/* Each get is small enough to be answered with a copy. */
SCENARIO(untaken_one_sided_replies_are_bounded)
{
    enum { GETS = 3000, SIZE = 2000 };
    static unsigned char memory[SIZE];
    static unsigned char targets[GETS][SIZE];
    parcel_window *window = NULL;
    parcel_team *team = NULL;
    parcel_remote *remote = NULL;
    create("send_budget=4M,cross_memory=off");
    start();
    pattern_fill(memory, SIZE, rank);
    OK(parcel_team_of_job(port, &team, PATIENCE_MS, &error));
    OK(parcel_window_expose(port, &(parcel_window_spec){memory, SIZE, .access = PARCEL_RMA_READ},
                            &window, &error));
    parcel_rkey rkey = parcel_window_rkey(window);
    OK(parcel_broadcast(team, &rkey, sizeof rkey, 0, NULL, PATIENCE_MS, &error));
    if (rank == 0) {
        await_held_up_calls();
        CHECK_AT_MOST(counter("backlog_bytes"), 2 * MIB);
        signal_outside("checked");
    } else {
        OK(parcel_remote_open(port, 0, 0, &rkey, &remote, &error));
        for (int i = 0; i < GETS; i++)
            OK(parcel_rma_get_pages(
                remote,
                &(parcel_transfer){&(parcel_page){.data = targets[i], .size = SIZE}, 1,
                                   .completion = count_success(&replies)},
                0, &error));
        await_outside("checked");
        await_count(&replies, GETS);
        CHECK(pattern_holds(targets[GETS - 1], SIZE, 0));
        parcel_remote_close(remote);
    }
    barrier();
    OK(parcel_window_free(window, PATIENCE_MS, &error));
}

static void call_down(unsigned depth, parcel *request);

static void pass_reply_up(parcel *reply, const parcel_error *failure, void *request)
{
    CHECK(reply && !failure);
    if (request)
        OK(parcel_reply(request, &(parcel_message){0}, &error));
    parcel_release(request);
    replies += !request;
}

static void descend(parcel *p, void *arg)
{
    unsigned depth = *(const unsigned *)parcel_body(p);
    (void)arg;
    if (depth > 0)
        call_down(depth - 1, parcel_keep(p));
    else
        OK(parcel_reply(p, &(parcel_message){0}, &error));
}

static void call_down(unsigned depth, parcel *request)
{
    parcel_message message = {1 - rank, REQUEST, .body = &depth, .body_size = sizeof depth};
    OK(parcel_call(port, &message, PARCEL_FOREVER, pass_reply_up, request, NULL,
                   request ? 0 : PATIENCE_MS, &error));
}

/* The requests that are kept come to more than the largest window, and far less than the budget. */
SCENARIO(kept_requests_leave_room_for_nested_calls)
{
    enum { CHAINS = 6000, DEPTH = 4 };
    create("");
    OK(parcel_on(port, REQUEST, descend, NULL));
    start();
    for (int i = 0; i < CHAINS; i++)
        call_down(DEPTH, NULL);
    await_count(&replies, CHAINS);
    drain();
    CHECK_EQUAL(counter("held_bytes"), 0);
}

/* ---- Many threads ---- */

enum { THREADS = 8 };

static uint64_t parcels_per_thread;
static uint64_t next_on[2][THREADS];
static atomic_int handlers_on[2][THREADS];

static struct shape shape_for(parcel_peer from, uint32_t channel, uint64_t index)
{
    uint64_t state = pattern_mix(pattern_mix(test_seed() + from, channel), index);
    size_t size = pattern_size(&state, index % 16 == 0 ? 20 : 9);
    return (struct shape){
        .seed = state, .body_size = 8, .chunk_count = index % 2, .chunk_size = size};
}

static void on_threads_parcel(parcel *p, void *arg)
{
    parcel_peer from = parcel_source(p);
    uint32_t channel = parcel_channel(p);
    (void)arg;
    CHECK(handlers_on[from][channel]++ == 0);
    CHECK(shape_matches(shape_for(from, channel, next_on[from][channel]++), p));
    handlers_on[from][channel]--;
    handled++;
}

static void *send_and_poll(void *channel)
{
    for (uint64_t index = 0; index < parcels_per_thread; index++) {
        struct cargo *cargo = cargo_create(shape_for(rank, *(uint32_t *)channel, index));
        parcel_message message = cargo_message(cargo);
        cargo_fill(cargo);
        message.to = 1 - rank;
        message.channel = *(uint32_t *)channel;
        post(message);
        cargo_destroy(cargo);
        if (index % 8 == 0)
            OK(parcel_progress(port, 0));
    }
    OK(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error));
    return NULL;
}

SCENARIO(threads_all_send_and_poll)
{
    static const struct {
        const char *settings[2];
        uint32_t threads;
    } rounds[] = {{{"", ""}, 1},
                  {{"", ""}, 2},
                  {{"", "pollers=1"}, THREADS},
                  {{"lanes=4,pollers=2", "lanes=3"}, THREADS}};
    parcels_per_thread = quick_or_thorough(is_slow_machine() ? 200 : 1500, 20000);
    for (size_t round = 0; round < count_of(rounds); round++) {
        pthread_t threads[THREADS];
        uint32_t channels[THREADS];
        memset(next_on, 0, sizeof next_on);
        handled = 0;
        create(rounds[round].settings[rank]);
        OK(parcel_on(port, 0, on_threads_parcel, NULL));
        start();
        for (uint32_t i = 0; i < rounds[round].threads; i++) {
            channels[i] = i;
            CHECK(pthread_create(&threads[i], NULL, send_and_poll, &channels[i]) == 0);
        }
        for (uint32_t i = 0; i < rounds[round].threads; i++)
            pthread_join(threads[i], NULL);
        finish();
        CHECK_EQUAL(handled, rounds[round].threads * parcels_per_thread);
    }
}
