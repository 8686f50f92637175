/* Things that happen in the middle of a copy on the local link. The reader's target starts with a
 * page that it may not write, so its copy stops there while the scenario acts. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FETCHED, MARKER = 0xee };

static unsigned char *target;
static size_t size;
static void (*in_mid_copy)(void);
static atomic_ulong outcomes;
static int last_outcome;

static void pause_copy(int number)
{
    (void)number;
    // NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c): the fault is in a memcpy of our choosing
    in_mid_copy();
    CHECK(mprotect(target, size, PROT_READ | PROT_WRITE) == 0);
    // NOLINTEND(bugprone-signal-handler,cert-sig30-c)
}

static void note_outcome(const parcel_error *failure, void *arg)
{
    (void)arg;
    last_outcome = failure ? failure->code : 0;
    outcomes++;
}

static void fetch_with_a_pause(parcel *p, void *arg)
{
    (void)arg;
    memset(target, 0, size);
    CHECK(mprotect(target, (size_t)getpagesize(), PROT_NONE) == 0);
    OK(parcel_fetch(p, &(parcel_chunk){.data = target, .size = size}, 1,
                    &(parcel_completion){.done = note_outcome}, NULL));
}

/* Returns the sender's chunk, which is pool memory, so that the reader copies it itself. */
static unsigned char *start_pair(size_t chunk_size, void (*act)(void))
{
    size = chunk_size;
    in_mid_copy = act;
    target = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(target != MAP_FAILED && signal(SIGSEGV, pause_copy) != SIG_ERR);
    create("provider=local");
    OK(parcel_on_body(port, FETCHED, fetch_with_a_pause, NULL));
    start();
    barrier();
    unsigned char *chunk = parcel_alloc(port, size);
    CHECK(chunk);
    return memset(chunk, MARKER, size);
}

static void lend(void *chunk)
{
    post((parcel_message){.to = 1,
                          .action = FETCHED,
                          .chunks = &(parcel_chunk){.data = chunk, .size = size},
                          .chunk_count = 1,
                          .completion.done = note_outcome});
}

static void let_sender_reuse_it(void)
{
    signal_outside("copying");
    await_outside("reused");
}

/* The copy itself succeeds, so only the validity word can tell the reader that it is worthless. */
SCENARIO(buffer_taken_back_in_mid_copy_is_never_accepted)
{
    unsigned char *chunk = start_pair(128 * KIB, let_sender_reuse_it);
    if (rank == 0) {
        lend(chunk);
        await_inside("copying");
        parcel_abort(port, "it wants its buffer back");
        FAILS(parcel_progress(port, 0), PARCEL_EABORTED, NULL);
        CHECK(outcomes == 1 && last_outcome == PARCEL_EABORTED);
        memset(chunk, 0, size);
        signal_outside("reused");
        await_outside("ended");
    } else {
        await_count(&outcomes, 1);
        signal_outside("ended");
        CHECK(last_outcome == PARCEL_EPEER);
    }
    CHECK(parcel_close(port, PATIENCE_MS, NULL) < 0);
    port = NULL;
}

/* A sender ignores a request that it sees late, so this must not wait for ever. */
static void await_senders_half(void)
{
    const volatile unsigned char *last = &target[size - 1];
    for (uint64_t end = deadline_after(BRIEF_MS); *last != MARKER && clock_now() < end;)
        compute_for(1);
}

SCENARIO(sender_copies_part_of_a_large_chunk)
{
    skip_unless_ranks_may_cross();
    unsigned char *chunk = start_pair(MIB, await_senders_half);
    for (uint64_t round = 1; round <= 20; round++) {
        if (rank == 0)
            lend(chunk);
        await_count(&outcomes, round);
        CHECK(last_outcome == 0 && (rank == 0 || memcmp(target, chunk, size) == 0));
    }
    CHECK(rank == 0 || counter("bytes_read_shared") >= MIB / 8);
}

/* ---- A sender that stops in the middle of a pipeline ---- */

/* It has so many reads that the reader tries the pipeline for some. */
#define PIPED_SIZE (66 * MIB)

static atomic_ulong come;

static void check_piped(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(parcel_chunks(p)->data, PIPED_SIZE, come));
    come++;
}

static void lend_piped(void *chunk)
{
    pattern_fill(chunk, PIPED_SIZE, come);
    post((parcel_message){1, 0, 0, PARCEL_NOW,
                          .chunks = &(parcel_chunk){.data = chunk, .size = PIPED_SIZE},
                          .chunk_count = 1, .completion = count_success(&come)});
}

static const char *name_of_turn(parcel_peer whose, unsigned turn)
{
    static char name[32];
    snprintf(name, sizeof name, "turn %u of %d", turn, (int)whose);
    return name;
}

static void serve_in_turns(void)
{
    for (unsigned turn = 0;; turn++) {
        signal_outside(name_of_turn(1, turn));
        await_outside(name_of_turn(0, turn));
        if (was_signalled("arrived"))
            return;
        OK(parcel_progress(port, 0));
    }
}

/* Once some bytes have come through the pipeline, the sender gets no turn until all have come. */
static void read_in_turns(void)
{
    for (unsigned turn = 0; come == 0; turn++) {
        CHECK_AT_MOST(turn, 1000);
        await_outside(name_of_turn(1, turn));
        OK(parcel_progress(port, 0));
        if (counter("bytes_read_relayed") > 0)
            await_count(&come, 1);
        if (come > 0)
            signal_outside("arrived");
        signal_outside(name_of_turn(0, turn));
    }
}

/* The ranks make one pass each in turn, so no clock decides how far the pipeline gets. One pass
 * fills it, and that is less than a read. */
SCENARIO(pipeline_is_taken_back_from_a_sender_that_computes)
{
    skip_unless_ranks_may_cross();
    void *chunk = malloc(PIPED_SIZE);
    CHECK(chunk);
    create("provider=local,read_size=1M");
    OK(parcel_on(port, 0, check_piped, NULL));
    start();
    drain();
    if (rank == 0) {
        await_outside("drained");
        lend_piped(chunk);
        serve_in_turns();
        await_count(&come, 1);
        lend_piped(chunk); /* the answers that came too late must not end up in this one */
    } else {
        signal_outside("drained");
        read_in_turns();
        uint64_t relayed = counter("bytes_read_relayed");
        CHECK(relayed > 0 && relayed < MIB);
        CHECK_EQUAL(counter("bytes_read_crossed"), PIPED_SIZE - relayed);
    }
    drain();
    CHECK_EQUAL(come, 2);
    free(chunk);
}
