/* Things that happen in the middle of a copy on the local link. The reader's target starts with a
 * page that it may not write, so its copy stops there while the scenario acts. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FETCHED, RELAYED, MARKER = 0xee };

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
    create("provider=local,spin=1s");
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

/* ---- A sender that stops in the middle of a relay ---- */

static unsigned char relayed[4 * MIB];
static atomic_ulong come;
static pid_t sender;

static void stop_sender(void)
{
    if (come == 0)
        CHECK(kill(sender, SIGSTOP) == 0);
}

static void check_relayed(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(!failure && pattern_holds(target, size, come));
    come++;
}

static void fetch_relayed(parcel *p, void *arg)
{
    (void)arg;
    CHECK(mprotect(target, (size_t)getpagesize(), PROT_NONE) == 0);
    OK(parcel_fetch(p, &(parcel_chunk){.data = target, .size = size}, 1,
                    &(parcel_completion){.done = check_relayed}, NULL));
}

/* The reader's first copy stops the sender, which can have filled only the bounce buffers by then.
 * What it answers too late must not end up in the next chunk. */
SCENARIO(relay_is_taken_back_from_a_sender_that_stops)
{
    skip_unless_ranks_may_cross();
    sender = pid_of_rank(0);
    start_pair(sizeof relayed, stop_sender);
    OK(parcel_on_body(port, RELAYED, fetch_relayed, NULL));
    barrier();
    for (uint64_t round = 0; round < 2; round++) {
        pattern_fill(relayed, size, round);
        if (rank == 0)
            post((parcel_message){1, RELAYED,
                                  .chunks = &(parcel_chunk){.data = relayed, .size = size},
                                  .chunk_count = 1, .completion = count_success(&come)});
        await_count(&come, round + 1);
        CHECK(rank == 0 ||
              (counter("bytes_read_crossed") >= size - MIB && kill(sender, SIGCONT) == 0));
    }
}
