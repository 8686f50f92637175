/* The link's own puts and gets, and what transfers cost on a NIC. Rank 0 has the window. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <parcel/rma.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum { RKEY, CHUNK, PAGES = 256 };
#define PAGE (4 * KIB)
#define WINDOW (4 * MIB)
#define LONG_PUT (2 * MIB)

static parcel_rkey rkey;
static atomic_ulong rkeys_come, done, arrived;
static parcel_window *window;
static parcel_remote *remote;
static unsigned char *memory, *mine;
static int outcome;

static void take_rkey(parcel *p, void *arg)
{
    (void)arg;
    memcpy(&rkey, parcel_body(p), sizeof rkey);
    rkeys_come++;
}

static void note_outcome(const parcel_error *failure, void *arg)
{
    (void)arg;
    outcome = failure ? failure->code : 0;
    done++;
}

static void share_window(uint32_t channel)
{
    uint64_t before = rkeys_come;
    barrier();
    if (rank == 0) {
        parcel_window_spec spec = {memory, WINDOW, .access = PARCEL_RMA_READ | PARCEL_RMA_WRITE};
        OK(parcel_window_expose(port, &spec, &window, &error));
        rkey = parcel_window_rkey(window);
        post((parcel_message){1, RKEY, .body = &rkey, .body_size = sizeof rkey});
    } else {
        await_count(&rkeys_come, before + 1);
        OK(parcel_remote_open(port, 0, channel, &rkey, &remote, &error));
    }
    drain();
}

static void begin(const char *settings, uint32_t channel)
{
    if ((!is_provider("tcp") && !is_provider("verbs")) || getenv("PARCEL_ENCRYPT"))
        skip("only tcp and verbs put and get by themselves, and only without encryption");
    create_service(settings);
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    memory = calloc(1, WINDOW);
    mine = calloc(1, WINDOW);
    share_window(channel);
}

static void start_put(size_t size, uint64_t seed)
{
    pattern_fill(mine, size, seed);
    OK(parcel_rma_put_pages(
        remote,
        &(parcel_transfer){&(parcel_page){mine, size, 0}, 1, .completion.done = note_outcome}, 0,
        &error));
}

static int put(size_t size, uint64_t seed)
{
    uint64_t before = done;
    start_put(size, seed);
    await_count(&done, before + 1);
    return outcome;
}

/* Into the second MiB of `mine`. */
static int get(void)
{
    uint64_t before = done;
    memset(mine + MIB, 0, MIB);
    OK(parcel_rma_get_pages(
        remote,
        &(parcel_transfer){&(parcel_page){mine + MIB, MIB, 0}, 1, .completion.done = note_outcome},
        0, &error));
    await_count(&done, before + 1);
    return outcome;
}

/* On tcp only gets use a key, and the first ones go as parcels. */
static void acquire_key(void)
{
    uint64_t before = counter("writes");
    for (int count = 0; count < 10 && counter("writes") == before; count++) {
        OK(put(MIB, 1));
        if (is_provider("tcp"))
            OK(get());
    }
    CHECK((counter("writes") > before) == is_provider("verbs"));
}

/* The NIC's first put needs no progress either. Another lane has keys of its own. */
SCENARIO(put_and_get_complete_while_their_target_sleeps)
{
    begin("lanes=2,peer_timeout=off", 1);
    if (rank == 1 && is_provider("tcp")) {
        acquire_key();
        OK(put(MIB, 2));
    }
    let_others_go_first(0);
    if (rank == 0) {
        signal_outside("asleep");
        await_outside("done");
        CHECK(pattern_holds(memory, MIB, 2));
        return;
    }
    await_outside("asleep");
    if (is_provider("verbs"))
        OK(put(MIB, 2));
    OK(get());
    CHECK(pattern_holds(mine + MIB, MIB, 2));
    signal_outside("done");
}

/* Rank 1 has the key, and has heard nothing when it puts again. */
static void put_after(void (*end_access)(void))
{
    if (rank == 1) {
        acquire_key();
        signal_outside("stopped");
        await_outside("ended");
        CHECK(is_provider("verbs") || get() == PARCEL_ENOENT);
        put(MIB, 2);
        signal_outside("resumed");
        return;
    }
    await_inside("stopped");
    end_access();
    memset(memory, 0, WINDOW);
    signal_outside("ended");
    compute_for(BRIEF_MS);
    await_inside("resumed");
    CHECK(memory[0] == 0 && memcmp(memory, memory + 1, WINDOW - 1) == 0);
}

static void revoke_window(void)
{
    OK(parcel_window_revoke(window, PATIENCE_MS, &error));
}

SCENARIO(put_after_a_revocation_misses_and_harms_nobody)
{
    begin("peer_timeout=off", 0);
    put_after(revoke_window);
    CHECK(rank == 0 || outcome == PARCEL_ENOENT);
    share_window(0);
    if (rank == 1)
        acquire_key();
    drain();
    CHECK(rank == 1 || pattern_holds(memory, MIB, 1));
}

static void evict(void)
{
    OK(parcel_evict(port, 1, "its lease is over", &error));
}

/* Its put is under way, and would need only the NIC or the pusher to go on. */
SCENARIO(puts_stop_at_an_eviction)
{
    if (!is_provider("verbs"))
        skip("only on verbs do puts land while their target computes");
    begin("peer_timeout=off", 0);
    if (rank == 1) {
        acquire_key();
        signal_outside("putting");
        for (uint64_t seed = 2; parcel_peer_state(port, 0, NULL) == 0; seed++) {
            pattern_fill(mine, LONG_PUT, seed);
            if (parcel_rma_put(remote, 0, mine, LONG_PUT, PATIENCE_MS, NULL) == 0)
                (void)!parcel_remote_flush(remote, PATIENCE_MS, NULL);
        }
        signal_outside("refused");
    } else {
        await_inside("putting");
        uint64_t first = *(volatile uint64_t *)memory;
        for (uint64_t end = deadline_after(PATIENCE_MS); *(volatile uint64_t *)memory == first;)
            CHECK(clock_now() < end);
        evict();
        memset(memory, 0, WINDOW);
        await_outside("refused");
        CHECK(memory[0] == 0 && memcmp(memory, memory + 1, WINDOW - 1) == 0);
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
}

static void await_stop(pid_t pid)
{
    char path[64];
    char state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    for (uint64_t end = deadline_after(PATIENCE_MS); state != 'T'; compute_for(1)) {
        FILE *file = fopen(path, "re");
        CHECK(file && fscanf(file, "%*s %*s %c", &state) == 1 && clock_now() < end);
        fclose(file);
    }
}

/* Rank 1 is stopped in the middle of a put, with all its threads. */
static void stop_in_mid_put(void (*end_access)(void))
{
    begin("peer_timeout=off", 0);
    publish_pid();
    if (rank == 1) {
        acquire_key();
        signal_outside("native");
        await_outside("watching");
        uint64_t before = done;
        start_put(LONG_PUT, 2);
        CHECK(raise(SIGSTOP) == 0);
        await_count(&done, before + 1);
        signal_outside("resumed");
        return;
    }
    await_inside("native");
    signal_outside("watching");
    await_stop(pid_of_rank(1));
    end_access();
    memset(memory, 0, WINDOW);
    CHECK(kill(pid_of_rank(1), SIGCONT) == 0);
    await_inside("resumed");
    CHECK(memory[0] == 0 && memcmp(memory, memory + 1, WINDOW - 1) == 0);
}

SCENARIO(stopped_peers_put_misses_a_revoked_window)
{
    stop_in_mid_put(revoke_window);
}

SCENARIO(stopped_peers_put_misses_after_its_eviction)
{
    stop_in_mid_put(evict);
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
}

/* The revocation cuts the connection that the other window's operations are on. */
SCENARIO(revocation_harms_no_other_window)
{
    begin("peer_timeout=off", 0);
    parcel_window *first = window;
    if (rank == 1)
        acquire_key();
    share_window(0);
    if (rank == 0) {
        await_inside("putting");
        OK(parcel_window_free(first, PATIENCE_MS, &error));
        signal_outside("revoked");
    } else {
        acquire_key();
        signal_outside("putting");
        while (!was_signalled("revoked")) {
            OK(put(MIB, 2));
            OK(get());
            CHECK(pattern_holds(mine + MIB, MIB, 2));
        }
        acquire_key();
        OK(put(MIB, 3));
    }
    drain();
    CHECK(rank == 1 || pattern_holds(memory, MIB, 3));
}

SCENARIO(large_put_wakes_whoever_waits_for_its_word)
{
    begin("peer_timeout=off,pollers=1", 0);
    if (rank == 1) {
        acquire_key();
        signal_outside("native");
        await_outside("cleared");
        compute_for(10 * (uint64_t)BRIEF_MS);
        OK(put(MIB, 2));
        await_outside("woken");
        return;
    }
    await_inside("native");
    memset(memory, 0, 8);
    signal_outside("cleared");
    uint64_t too_late = deadline_after(PATIENCE_MS);
    OK(parcel_window_wait(window, 0, 1, 1, PATIENCE_MS, &error));
    CHECK(clock_now() < too_late);
    signal_outside("woken");
}

SCENARIO(notification_follows_while_its_origin_computes)
{
    begin("peer_timeout=off", 0);
    if (rank == 0) {
        OK(parcel_window_wait(window, MIB, 1, 1, PATIENCE_MS, &error));
        CHECK(pattern_holds(memory, MIB, 2));
        signal_outside("notified");
        return;
    }
    pattern_fill(mine, MIB, 2);
    OK(parcel_rma_put_pages(remote,
                            &(parcel_transfer){&(parcel_page){mine, MIB, 0}, 1, PARCEL_RMA_COUNT,
                                               MIB, .completion.done = note_outcome},
                            0, &error));
    await_outside("notified");
    await_count(&done, 1);
    CHECK(outcome == 0 && (counter("writes") > 0) == is_provider("verbs"));
}

/* ---- The table of docs/performance.md ---- */

#define COUNTERS "/sys/class/infiniband/rxe0/ports/1/hw_counters/"
/* Each end may probe a stream that waits, four times a second. A probe and its answer are acked. */
#define TIME_PER_PROBE_PACKET (SECOND / 4 / 8)
enum { WARM_UP = 8, TURNS = 31 };
static size_t chunk_size;

static long kernel_tick(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_nsec;
}

/* Both ranks' packets, since they share the device. The kernel counts anew once in a tick. */
static uint64_t packets_on_the_wire(void)
{
    for (long tick = kernel_tick(); kernel_tick() == tick;)
        continue;
    char text[32] = "";
    FILE *file = fopen(COUNTERS "sent_pkts", "re");
    CHECK(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtoull(text, NULL, 10);
}

static void take_chunk(parcel *p, void *arg)
{
    (void)arg;
    if (parcel_chunk_count(p) == 0)
        arrived++;
    else
        OK(parcel_fetch(p, &(parcel_chunk){memory, .size = chunk_size}, 1,
                        &(parcel_completion){count_success(&arrived).done, .arg = &arrived},
                        &error));
}

/* There and back. */
static void swap_parcels(void)
{
    static uint64_t turn;
    parcel_chunk chunk = parcel_chunk_of(mine, chunk_size);
    parcel_message message = {1 - rank, CHUNK, .body = mine, .body_size = chunk_size};
    if (chunk_size > 8)
        message = (parcel_message){1 - rank, CHUNK, .chunks = &chunk, .chunk_count = 1,
                                   .completion.done = note_outcome};
    await_count(&arrived, turn + rank);
    post(message);
    await_count(&arrived, ++turn);
}

/* Every other page, at both ends. */
static void move_pages(int (*move)(parcel_remote *, const parcel_transfer *, int, parcel_error *))
{
    parcel_page pages[PAGES];
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = (parcel_page){mine + 2 * i * PAGE, PAGE, 2 * i * PAGE};
    OK(move(remote, &(parcel_transfer){pages, PAGES, .completion.done = note_outcome}, 0, &error));
    OK(parcel_remote_flush(remote, PATIENCE_MS, &error));
    CHECK(outcome == 0);
}

static void put_pages(void)
{
    if (rank == 1)
        move_pages(parcel_rma_put_pages);
}

static void get_pages(void)
{
    if (rank == 1)
        move_pages(parcel_rma_get_pages);
}

struct row {
    const char *name;
    void (*turn)(void);
    size_t size;
    unsigned transfers;              /* in a turn */
    uint64_t reads, writes, packets; /* for each */
};

static int compare_counts(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void check_row(const struct row *row)
{
    static const char *const names[] = {"registrations", "bytes_staged", "validity_round_trips",
                                        "reads", "writes"};
    uint64_t wanted[] = {0, 0, 0, TURNS * row->reads, TURNS * row->writes};
    uint64_t before[count_of(names)];
    chunk_size = row->size;
    barrier();
    for (int turn = 0; turn < WARM_UP; turn++)
        row->turn();
    drain();
    for (size_t i = 0; i < count_of(names); i++)
        before[i] = counter(names[i]);
    barrier();
    uint64_t packets[TURNS];
    uint64_t began = clock_now();
    uint64_t total = packets_on_the_wire();
    for (int turn = 0; turn < TURNS; turn++) {
        row->turn();
        total += packets[turn] = packets_on_the_wire() - total;
    }
    uint64_t probes = (clock_now() - began) / TURNS / TIME_PER_PROBE_PACKET;
    barrier();
    if (rank == 0 && row->transfers == 1)
        return;
    for (size_t i = 0; i < count_of(names); i++)
        CHECK_EQUAL(counter(names[i]) - before[i], wanted[i]);
    qsort(packets, TURNS, sizeof *packets, compare_counts);
    uint64_t median = packets[TURNS / 2];
    if (rank == 1 && row->transfers == 2)
        return; /* its turns end with a transfer under way */
    printf("%s: %.1f packets\n", row->name, (double)median / row->transfers);
    CHECK(median > 0);
    CHECK_AT_MOST(median, row->packets * row->transfers + probes);
}

SCENARIO(transfers_cost_what_the_table_says)
{
    static const struct row rows[] = {{"8 B", swap_parcels, 8, 2, 0, 0, 2},
                                      {"64 KiB", swap_parcels, 64 * KIB, 2, 1, 0, 69},
                                      {"4 MiB", swap_parcels, 4 * MIB, 2, 1, 0, 4101},
                                      {"put", put_pages, 0, 1, 1, PAGES, 1282},
                                      {"get", get_pages, 0, 1, PAGES, 0, 1280}};
    FILE *lifespan = fopen(COUNTERS "lifespan", "we"); /* or the kernel would show old counts */
    CHECK(lifespan && fputs("0", lifespan) >= 0 && fclose(lifespan) == 0);
    begin("interface=rxe0,peer_timeout=off", 0);
    OK(parcel_on_body(port, CHUNK, take_chunk, NULL));
    for (size_t i = 0; i < count_of(rows); i++)
        check_row(&rows[i]);
}
