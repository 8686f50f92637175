/* One-sided operations. Most scenarios run on the program's memory, on allocated and on shared. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <parcel/rma.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

enum { RKEY, MOST_RANKS = 4 };
#define LARGE (64 * MIB)
#define ALL_ACCESS (PARCEL_RMA_READ | PARCEL_RMA_WRITE | PARCEL_RMA_ATOMIC)

static parcel_rkey rkeys[MOST_RANKS];
static atomic_ulong rkeys_come, done, notified;
static parcel_window *window;
static unsigned char *memory;
static parcel_remote *remote;
static enum { OWN, ALLOCATED, SHARED } kind;
static parcel_error last_failure;

static void take_rkey(parcel *p, void *arg)
{
    (void)arg;
    memcpy(&rkeys[parcel_source(p)], parcel_body(p), sizeof *rkeys);
    rkeys_come++;
}

/* The tag is the size of a put at offset 8, and the seed of its bytes. */
static void check_put(parcel_window *where, parcel_peer origin, uint64_t tag, void *arg)
{
    CHECK(where == window && origin == 1 && arg == &notified &&
          pattern_holds(memory + 8, tag, tag));
    notified++;
}

/* Every rank exposes a window, and opens that of rank 0. */
static void open_windows(size_t size, uint64_t access)
{
    uint64_t expected = rkeys_come + ranks;
    barrier();
    OK(parcel_window_expose(port,
                            &(parcel_window_spec){kind == OWN ? calloc(1, size + 1) : NULL, size,
                                                  access | (kind == SHARED ? PARCEL_RMA_SHARED : 0),
                                                  check_put, .arg = &notified},
                            &window, &error));
    memory = parcel_window_memory(window);
    parcel_rkey rkey = parcel_window_rkey(window);
    for (parcel_peer to = 0; to < ranks; to++)
        post((parcel_message){to, RKEY, .body = &rkey, .body_size = sizeof rkey});
    await_count(&rkeys_come, expected);
    OK(parcel_remote_open(port, 0, 0, rkeys, &remote, &error));
    CHECK_EQUAL(parcel_remote_size(remote), size);
}

static void close_windows(void)
{
    parcel_remote_close(remote);
    drain();
    OK(parcel_window_free(window, PATIENCE_MS, &error));
    if (kind == OWN)
        free(memory);
}

static void on_every_kind(void (*run)(void))
{
    create_service("peer_timeout=off");
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    for (kind = OWN; kind <= SHARED; kind++) {
        done = notified = 0;
        run();
        close_windows();
    }
}

static int flush(void)
{
    return parcel_remote_flush(remote, PATIENCE_MS, &error);
}

static void move_every_size(void)
{
    static const size_t sizes[] = {0, 1, 8, 2048, 2049, 9000, 70000, MIB + 3};
    open_windows(ranks * 2 * MIB, ALL_ACCESS);
    unsigned char *mine = malloc(2 * MIB);
    for (size_t i = 0; i < count_of(sizes); i++) {
        size_t offset = rank * 2 * MIB + i;
        pattern_fill(mine, sizes[i], rank + i);
        OK(parcel_rma_put(remote, offset, mine, sizes[i], PATIENCE_MS, &error));
        memset(mine, 0, sizes[i]);
        OK(flush());
        barrier();
        for (size_t origin = 0; origin < ranks && rank == 0; origin++)
            CHECK(pattern_holds(memory + origin * 2 * MIB + i, sizes[i], origin + i));
        OK(parcel_rma_get(remote, offset, mine, sizes[i], PATIENCE_MS, &error));
        OK(flush());
        CHECK(pattern_holds(mine, sizes[i], rank + i));
        barrier();
    }
    free(mine);
}

SCENARIO(puts_and_gets_of_every_size_land)
{
    on_every_kind(move_every_size);
}

static void move_pages(void)
{
    enum { PAGES = 300 };
    parcel_page pages[PAGES];
    open_windows(PAGES * 4 * KIB, ALL_ACCESS);
    unsigned char *mine = malloc(PAGES * 4 * KIB);
    for (size_t page = 4; page <= 4 * KIB && rank == 1; page *= 32) {
        for (size_t i = 0; i < PAGES; i++)
            pages[i] = (parcel_page){mine + i * page, page, i * 7 % PAGES * page};
        parcel_transfer transfer = {pages, PAGES, .completion = count_success(&done)};
        uint64_t before = done;
        pattern_fill(mine, PAGES * page, page);
        OK(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error));
        CHECK_EQUAL(done, before);
        await_count(&done, before + 1);
        memset(mine, 0, PAGES * page);
        OK(parcel_rma_get_pages(remote, &transfer, PATIENCE_MS, &error));
        OK(flush());
        CHECK_EQUAL(done, before + 2);
        CHECK(pattern_holds(mine, PAGES * page, page));
        OK(parcel_rma_get(remote, 7 * page, mine, page, PATIENCE_MS, &error));
        OK(flush());
        CHECK(memcmp(mine, mine + page, page) == 0);
    }
    barrier();
    free(mine);
}

SCENARIO(pages_go_where_their_list_says)
{
    on_every_kind(move_pages);
}

static void notify_in_both_ways(void)
{
    static const size_t sizes[] = {8, 30000, MIB};
    open_windows(2 * MIB, PARCEL_RMA_WRITE);
    unsigned char *mine = malloc(MIB);
    for (size_t i = 0; i < 2 * count_of(sizes); i++) {
        size_t size = sizes[i / 2];
        if (rank == 1) {
            /* So that the target falls asleep, with nothing unacknowledged to wake up for. */
            FAILS(parcel_wait(port, NULL, NULL, i == 0 ? 10 * BRIEF_MS : 1, &error),
                  PARCEL_ETIMEDOUT, NULL);
            pattern_fill(mine, size, size);
            OK(parcel_rma_put_pages(remote,
                                    &(parcel_transfer){&(parcel_page){mine, size, 8}, 1,
                                                       i % 2 ? PARCEL_RMA_NOTIFY : PARCEL_RMA_COUNT,
                                                       .tag = size},
                                    PATIENCE_MS, &error));
            OK(flush());
        } else if (i % 2) {
            await_count(&notified, i / 2 + 1);
        } else {
            uint64_t too_late = deadline_after(PATIENCE_MS); /* its time-out would wake it too */
            OK(parcel_window_wait(window, 0, i / 2 + 1, 1, PATIENCE_MS, &error));
            CHECK(clock_now() < too_late);
            CHECK(pattern_holds(memory + 8, size, size));
            memset(memory + 8, 0, size);
        }
        /* Not a barrier, whose message would wake the target too. */
        char name[32];
        snprintf(name, sizeof name, "%d-%zu", (int)kind, i);
        (rank == 0 ? signal_outside : await_outside)(name);
        barrier();
    }
    FAILS(parcel_window_wait(window, 0, 9, PARCEL_NO_PEER, 1, &error), PARCEL_ETIMEDOUT, "of 9");
    free(mine);
}

SCENARIO(notification_comes_after_the_last_byte)
{
    on_every_kind(notify_in_both_ways);
}

static uint64_t apply(parcel_atomic_op op, size_t offset, uint64_t operand, uint64_t expected)
{
    uint64_t old = UINT64_MAX;
    OK(parcel_rma_atomic(remote, &(parcel_atomic){op, offset, operand, expected, .result = &old},
                         PATIENCE_MS, &error));
    OK(flush());
    return old;
}

/* Word 0 is a count, 1 is a lock, 2 is what the lock guards, and 3 sums the counts that were seen.
 */
static void contend(void)
{
    const uint64_t turns = is_slow_machine() ? 10 : 200;
    open_windows(32, ALL_ACCESS);
    for (uint64_t turn = 0; turn < turns; turn++) {
        uint64_t guarded = 0;
        apply(PARCEL_FETCH_ADD, 24, apply(PARCEL_FETCH_ADD, 0, 1, 0), 0);
        while (apply(PARCEL_COMPARE_SWAP, 8, rank + 1, 0) != 0)
            sched_yield();
        OK(parcel_rma_get(remote, 16, &guarded, sizeof guarded, PATIENCE_MS, &error));
        OK(flush());
        OK(parcel_rma_put(remote, 16, &(uint64_t){guarded + 1}, sizeof guarded, PATIENCE_MS,
                          &error));
        OK(flush());
        CHECK_EQUAL(apply(PARCEL_SWAP, 8, 0, 0), rank + 1);
    }
    barrier();
    uint64_t total = turns * ranks;
    CHECK(apply(PARCEL_FETCH_ADD, 16, 0, 0) == total &&
          apply(PARCEL_FETCH_ADD, 24, 0, 0) == total * (total - 1) / 2);
}

SCENARIO(atomics_exclude_each_other_on_every_link)
{
    on_every_kind(contend);
}

static void note_failure(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure);
    last_failure = *failure;
    done++;
}

static int put_and_flush(size_t offset, size_t size)
{
    static const unsigned char ones[8192] = {1, 1, 1, 1};
    int status = parcel_rma_put(remote, offset, ones, size, PATIENCE_MS, &error);
    return status < 0 ? status : flush();
}

/* Any one word of the rkey may be wrong. What it grants never grows. */
static void forge_each_word(void)
{
    for (size_t word = 0; word < count_of(rkeys->opaque); word++) {
        parcel_rkey forged = rkeys[0];
        forged.opaque[word] = forged.opaque[word] << 8 | 7;
        parcel_remote_close(remote);
        OK(parcel_remote_open(port, 0, 0, &forged, &remote, &error));
        for (size_t size = 4; size <= 8192; size *= 2048) {
            int status = put_and_flush(0, size);
            CHECK(status == PARCEL_EREFUSED || status == PARCEL_ENOENT);
        }
        int status = parcel_rma_get(remote, 8190, &forged, 8, PATIENCE_MS, &error);
        CHECK(status < 0 || flush() < 0);
    }
}

static void misuse(void)
{
    uint64_t word = 0;
    open_windows(8192, PARCEL_RMA_READ);
    FAILS(parcel_rma_get(remote, 8190, &word, 8, 0, &error), PARCEL_EINVAL, "within the window");
    FAILS(parcel_rma_get(remote, SIZE_MAX, &word, 8, 0, &error), PARCEL_EINVAL,
          "within the window");
    FAILS(put_and_flush(0, 4), PARCEL_EREFUSED, "for writing");
    FAILS(parcel_rma_atomic(remote, &(parcel_atomic){.op = PARCEL_SWAP}, 0, &error),
          PARCEL_EREFUSED, "for atomics");
    forge_each_word();
    barrier();
    CHECK(memory[0] == 0 && peers_lost == 0);
    close_windows();

    open_windows(8192, ALL_ACCESS);
    int status =
        parcel_rma_atomic(remote, &(parcel_atomic){PARCEL_SWAP, .offset = 4}, PATIENCE_MS, &error);
    FAILS(status < 0 ? status : flush(), PARCEL_EINVAL, "aligned");
    parcel_remote *elsewhere = NULL;
    OK(parcel_remote_open(port, 1, 0, rkeys, &elsewhere, &error));
    OK(parcel_rma_get_pages(
        elsewhere,
        &(parcel_transfer){&(parcel_page){&word, 8, 0}, 1, .completion.done = note_failure},
        PATIENCE_MS, &error));
    parcel_remote_close(elsewhere);
    await_count(&done, 1);
    CHECK(last_failure.code == PARCEL_ENOENT && last_failure.peer == 1);
    OK(put_and_flush(0, 4));
    barrier();
    OK(parcel_window_revoke(window, PATIENCE_MS, &error));
    barrier();
    FAILS(put_and_flush(100, 4), PARCEL_ENOENT, "revoked");
    parcel_remote_close(remote); /* a new remote's first small put is no call */
    OK(parcel_remote_open(port, 0, 0, rkeys, &remote, &error));
    FAILS(put_and_flush(100, 4), PARCEL_ENOENT, "revoked");
    FAILS(put_and_flush(0, 8192), PARCEL_ENOENT, "revoked");
    OK(flush());
    parcel_remote *twins[2];
    int statuses[2];
    for (int i = 0; i < 2; i++) {
        OK(parcel_remote_open(port, 0, 0, rkeys, &twins[i], &error));
        statuses[i] = parcel_rma_put(twins[i], 100, &word, 1, PATIENCE_MS, &error);
    }
    for (int i = 0; i < 2; i++)
        FAILS(statuses[i] < 0 ? statuses[i] : parcel_remote_flush(twins[i], PATIENCE_MS, &error),
              PARCEL_ENOENT, NULL);
    barrier();
    CHECK(memory[0] == (rank == 0) && memory[100] == 0);
}

SCENARIO(bad_offsets_rights_and_rkeys_harm_nobody)
{
    on_every_kind(misuse);
}

/* The origin believes its rkey about the size, so only the target can refuse these. */
static void overrun_by_a_later_page(void)
{
    static unsigned char bytes[8 * KIB];
    open_windows(8192, ALL_ACCESS);
    parcel_rkey forged = rkeys[0];
    for (size_t word = 0; word < count_of(forged.opaque); word++)
        forged.opaque[word] = forged.opaque[word] == 8192 ? MIB : forged.opaque[word];
    parcel_remote_close(remote);
    OK(parcel_remote_open(port, 0, 0, &forged, &remote, &error));
    memset(bytes, 1, sizeof bytes);
    for (size_t size = 1; size <= 4 * KIB; size *= 4 * KIB) {
        parcel_page pages[] = {{bytes, size, 0}, {bytes + size, size, 8193 - size}, {bytes, 0, 0}};
        for (size_t count = 2; count <= 3; count++) {
            parcel_transfer transfer = {pages, .page_count = count};
            OK(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error));
            FAILS(flush(), PARCEL_EINVAL, "within the window");
            OK(parcel_rma_get_pages(remote, &transfer, PATIENCE_MS, &error));
            FAILS(flush(), PARCEL_EINVAL, "within the window");
        }
    }
    barrier();
    CHECK(!memchr(memory, 1, 8192) && bytes[0] == 1);
}

SCENARIO(the_target_checks_every_page)
{
    on_every_kind(overrun_by_a_later_page);
}

static void overlap_pages(void)
{
    static unsigned char bytes[64];
    parcel_page pages[20];
    parcel_transfer transfer = {pages, .page_count = count_of(pages)};
    open_windows(16 * MIB, ALL_ACCESS);
    for (size_t i = 0; i < count_of(pages); i++)
        pages[i] = (parcel_page){bytes, 2, 2 * (i * 7 % count_of(pages))};
    OK(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error));
    FAILS(parcel_rma_get_pages(remote, &transfer, PATIENCE_MS, &error), PARCEL_EINVAL, "overlaps");
    pages[0].offset = 21;
    FAILS(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error), PARCEL_EINVAL, "overlaps");
    OK(flush());
    for (size_t size = 4 * KIB; size < 16 * MIB; size *= 48) { /* the window is this port's own */
        transfer = (parcel_transfer){pages, 1, .completion = count_success(&done)};
        pages[0] = (parcel_page){memory, size, 64};
        pattern_fill(memory, size, size);
        FAILS(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error), PARCEL_EINVAL,
              "overlaps");
        FAILS(parcel_rma_get(remote, 64, memory, size, PATIENCE_MS, &error), PARCEL_EINVAL,
              "overlaps");
        OK(parcel_rma_put(remote, 64, memory, size, PATIENCE_MS, &error));
        OK(flush());
        pages[0].data = memory + 64;
        OK(parcel_rma_put_pages(remote, &transfer, PATIENCE_MS, &error));
        OK(flush());
        CHECK(pattern_holds(memory + 64, size, size));
    }
}

SCENARIO(pages_that_overlap_are_copied_or_refused)
{
    on_every_kind(overlap_pages);
}

static void evict_and_clear(parcel_window *where, parcel_peer origin, uint64_t tag, void *arg)
{
    (void)tag, (void)arg;
    OK(parcel_evict(port, origin, "its lease is over", &error));
    memset(parcel_window_memory(where), 0, 8);
}

/* The puts behind the one that leads to the eviction are in the same packet. */
SCENARIO(an_eviction_stops_a_batch_of_puts)
{
    create_service("peer_timeout=off");
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    OK(parcel_window_expose(port,
                            &(parcel_window_spec){NULL, 8, ALL_ACCESS, .handler = evict_and_clear},
                            &window, &error));
    parcel_rkey rkey = parcel_window_rkey(window);
    if (rank == 0) {
        post((parcel_message){1, RKEY, .body = &rkey, .body_size = sizeof rkey});
    } else {
        await_count(&rkeys_come, 1);
        OK(parcel_remote_open(port, 0, 0, &rkeys[0], &remote, &error));
        OK(put_and_flush(0, 4));
    }
    for (int i = 0; i < 8 && rank == 1; i++) {
        parcel_transfer put = {&(parcel_page){&rkey, 8, 0}, 1,
                               .flags = i == 3 ? PARCEL_RMA_NOTIFY : 0};
        int status = parcel_rma_put_pages(remote, &put, 0, &error);
        CHECK(status == 0 || (status == PARCEL_EPEER && i > 3));
    }
    await_count(&peers_lost, 1);
    CHECK(rank == 1 || *(uint64_t *)parcel_window_memory(window) == 0);
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
}

static void use_an_empty_window(void)
{
    open_windows(0, ALL_ACCESS);
    OK(put_and_flush(0, 0));
    OK(parcel_rma_get(remote, 0, NULL, 0, PATIENCE_MS, &error));
    OK(flush());
    FAILS(put_and_flush(0, 1), PARCEL_EINVAL, "within the window");
}

SCENARIO(windows_and_regions_may_be_empty)
{
    parcel_region *regions[2];
    on_every_kind(use_an_empty_window);
    OK(parcel_register(port, rkeys, sizeof rkeys, 0, &regions[0], &error));
    OK(parcel_register(port, rkeys, 0, 0, &regions[1], &error));
    parcel_deregister(port, regions[1]);
    OK(parcel_register(port, NULL, 0, 0, &regions[1], &error));
}

static void put_a_flag(void)
{
    char name[32];
    snprintf(name, sizeof name, "flag-%d", (int)kind);
    open_windows(64, PARCEL_RMA_WRITE);
    if (rank == 0) {
        uint64_t too_late = deadline_after(PATIENCE_MS); /* its time-out would wake it too */
        OK(parcel_window_wait(window, 16, 1, 1, PATIENCE_MS, &error));
        CHECK(clock_now() < too_late);
        signal_outside(name);
    } else { /* once the target is asleep, with nothing unacknowledged to wake up for */
        FAILS(parcel_wait(port, NULL, NULL, 10 * BRIEF_MS, &error), PARCEL_ETIMEDOUT, NULL);
        OK(put_and_flush(14, 4));
        await_outside(name);
    }
}

SCENARIO(a_plain_put_wakes_whoever_waits_for_its_word)
{
    on_every_kind(put_a_flag);
}

static void put_without_polling(void)
{
    const uint64_t puts = is_slow_machine() ? 40000 : 1000000;
    open_windows(8, PARCEL_RMA_WRITE);
    parcel_transfer put = {&(parcel_page){rkeys, 8, 0}, 1, .completion = count_success(&done)};
    for (uint64_t i = 0; i < puts && rank == 1; i++) {
        OK(parcel_rma_put_pages(remote, &put, PATIENCE_MS, &error));
        CHECK_AT_MOST(i + 1 - done, kind == SHARED && is_provider("local") ? 10000 : 200000);
    }
    await_count(&done, rank == 1 ? puts : 0);
}

SCENARIO(completions_of_puts_do_not_pile_up)
{
    on_every_kind(put_without_polling);
}

/* Each of rank 1's puts must pass rank 0's port, which can therefore refuse it. */
SCENARIO(an_evicted_peer_cannot_write_to_an_allocated_window)
{
    kind = ALLOCATED;
    create_service("");
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    open_windows(8192, ALL_ACCESS);
    let_others_go_first(0);
    if (rank == 1) {
        signal_outside("putting");
        while (put_and_flush(0, 4) == 0)
            continue;
        CHECK(error.code == PARCEL_EPEER);
        signal_outside("refused");
    } else {
        await_outside("putting");
        memset(memory, 0, 4);
        compute_for(BRIEF_MS);
        OK(parcel_evict(port, 1, "its lease is over", &error));
        await_inside("refused");
        CHECK(memory[0] == 0);
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
}

static unsigned char *trap;

// NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c): the fault interrupts only a copy
static void stop_in_mid_copy(int signal)
{
    (void)signal;
    signal_outside("stopped");
    await_outside("revoked");
    mprotect(trap, 4 * KIB, PROT_READ);
}
// NOLINTEND(bugprone-signal-handler,cert-sig30-c)

enum { MANY_PUTS = 10000 };

static void open_shared_window_and_put(int puts)
{
    kind = SHARED;
    create_service("provider=local,peer_timeout=off");
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    open_windows(LARGE, ALL_ACCESS);
    for (int i = 0; i < puts && rank == 1; i++)
        OK(parcel_rma_put(remote, 0, &i, sizeof i, 0, &error));
}

/* Rank 1's stores halt at a page that it cannot read, and go on once the window has been revoked.
 */
static void revoke_in_mid_store(int earlier_puts)
{
    open_shared_window_and_put(earlier_puts);
    unsigned char *bytes =
        mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rank == 1) {
        trap = (unsigned char *)memset(bytes, 1, MIB) + MIB / 2;
        CHECK(mprotect(trap, 4 * KIB, PROT_NONE) == 0 &&
              signal(SIGSEGV, stop_in_mid_copy) != SIG_ERR);
        FAILS(parcel_rma_put(remote, 0, bytes, MIB, 0, &error), PARCEL_ENOENT, "revoked");
    } else {
        await_outside("stopped"); /* so its stores need no progress here */
        memset(memory + MIB, 2, LARGE - MIB);
        uint64_t resident = status_bytes("VmHWM:");
        FAILS(parcel_window_revoke(window, 0, &error), PARCEL_ETIMEDOUT, "middle of a write");
        OK(parcel_window_revoke(window, PATIENCE_MS, &error));
        CHECK(memory[LARGE - 1] == 2 &&
              (is_slow_machine() || status_bytes("VmHWM:") < resident + LARGE / 2));
        CHECK(memchr(memcpy(bytes, memory, MIB), 1, MIB) && memory[MIB / 2] == 0);
        signal_outside("revoked");
    }
    barrier();
    CHECK(rank == 1 || memcmp(bytes, memory, MIB) == 0);
    close_windows();
}

SCENARIO(stores_of_a_stopped_peer_miss_a_revoked_window)
{
    revoke_in_mid_store(0);
}

SCENARIO(stores_of_a_busy_remote_miss_a_revoked_window)
{
    revoke_in_mid_store(MANY_PUTS);
}

/* Moving it would take longer than no time at all. */
SCENARIO(window_stays_in_place_once_its_busy_remote_is_closed)
{
    open_shared_window_and_put(MANY_PUTS);
    parcel_remote_close(remote);
    remote = NULL;
    barrier();
    memset(memory, 2, LARGE);
    OK(parcel_window_revoke(window, 0, &error));
    close_windows();
}

/* Rank 1 is computing, in the middle of a put that rank 0 can only read with its help. */
SCENARIO(revocation_names_the_peer_that_holds_it_up)
{
    create_service("provider=local,cross_memory=off,auto_push=off");
    OK(parcel_on(port, RKEY, take_rkey, NULL));
    start();
    open_windows(MIB, ALL_ACCESS);
    unsigned char *bytes = memset(malloc(MIB), 1, MIB);
    drain();
    if (rank == 1) {
        OK(parcel_rma_put_pages(remote,
                                &(parcel_transfer){&(parcel_page){bytes, MIB, 0}, 1, PARCEL_NOW,
                                                   .completion.done = note_failure},
                                0, &error));
        post((parcel_message){0, QUIT, .flags = PARCEL_NOW});
        await_outside("revoked");
        await_count(&done, 1);
        CHECK(last_failure.code == PARCEL_EPEER);
        FAILS(put_and_flush(0, 4), PARCEL_EPEER, "too slow");
        signal_outside("resumed");
    } else {
        FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTOPPED, NULL);
        FAILS(parcel_window_revoke(window, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "peer 1");
        OK(parcel_evict(port, error.peer, "it is too slow", &error));
        OK(parcel_window_revoke(window, PATIENCE_MS, &error));
        signal_outside("revoked");
        await_outside("resumed");
        CHECK(!memchr(memory, 1, MIB));
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    free(bytes);
    free(memory);
}
