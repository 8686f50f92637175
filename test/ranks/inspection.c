/* Joining before the start, the counters as JSON, the trace, and how much stack the calls need. */
#include "rank.h"

#include <stdlib.h>
#include <ucontext.h>

enum { COUNT = 1, ANSWER };

SCENARIO(rank_is_known_before_the_options_are_final)
{
    create("");
    CHECK_EQUAL(parcel_ranks(port), 0);
    OK(parcel_join(port, PATIENCE_MS, &error));
    OK(parcel_join(port, 0, &error));
    CHECK_EQUAL(parcel_rank(port), setting("PARCEL_RANK", 99));
    CHECK_EQUAL(parcel_ranks(port), setting("PARCEL_SIZE", 99));
    FAILS(parcel_set_job(port, 0, 1, NULL, NULL, &error), PARCEL_ESTATE, NULL);
    FAILS(parcel_send(port, 0, COUNT, NULL, 0), PARCEL_ESTATE, NULL);
    OK(parcel_set(port, "lanes", parcel_rank(port) == 0 ? "3" : "2", &error));
    start();
    CHECK_EQUAL(size_option("lanes"), rank == 0 ? 3 : 2);
    barrier();
}

static void answer(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_reply(p, &(parcel_message){0}, &error));
}

static atomic_ulong handled, completed;
static unsigned char bytes[MIB];

static void start_answering(void)
{
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    OK(parcel_on(port, ANSWER, answer, NULL));
    start();
}

static void send_each_kind(void)
{
    parcel_peer next = (rank + 1) % ranks;
    parcel_chunk chunk = parcel_chunk_of(bytes, sizeof bytes);
    for (uint64_t i = 0; i < setting("TEST_PARCELS", 100); i++)
        OK(parcel_send_wait(port, next, COUNT, &i, sizeof i, PATIENCE_MS, &error));
    OK(parcel_send_wait(port, next, COUNT, bytes, 100, PATIENCE_MS, &error));
    post((parcel_message){next, COUNT, 1, .chunks = &chunk, .chunk_count = 1,
                          .completion = count_success(&completed)});
    OK(parcel_call_wait(port, &(parcel_message){next, ANSWER, .body = bytes, .body_size = 1000},
                        NULL, PATIENCE_MS, &error));
}

SCENARIO(known_traffic_is_reported)
{
    start_answering();
    send_each_kind();
    drain();
    if (rank == 0)
        OK(parcel_report(port, "json", stdout));
}

/* ---- Stacks ---- */

enum { STACK_SIZE = 256 * 1024, PAINT = 0xa5 };

/* The most that `work` has used, with its own frames and those of the test's callbacks. */
static size_t stack_used_by(void (*work)(void))
{
    static _Alignas(64) unsigned char stack[STACK_SIZE];
    ucontext_t home;
    ucontext_t task;
    size_t untouched = 0;
    memset(stack, PAINT, sizeof stack);
    CHECK(getcontext(&task) == 0);
    task.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    task.uc_link = &home;
    makecontext(&task, work, 0);
    CHECK(swapcontext(&home, &task) == 0);
    while (stack[untouched] == PAINT)
        untouched++;
    return sizeof stack - untouched;
}

static void send_without_waiting(void)
{
    parcel_chunk chunks[] = {parcel_chunk_of(bytes, 20000), parcel_chunk_of(bytes, sizeof bytes)};
    for (size_t size = 8; size <= sizeof bytes; size *= 4)
        OK(parcel_post(port,
                       &(parcel_message){1 - rank, COUNT, .flags = PARCEL_NOW, .body = bytes,
                                         .body_size = size},
                       0, &error));
    OK(parcel_post(port,
                   &(parcel_message){1 - rank, COUNT, 1, .chunks = chunks, .chunk_count = 2,
                                     .completion = count_success(&completed)},
                   0, &error));
    FAILS(parcel_post(port, &(parcel_message){.to = 99}, 0, &error), PARCEL_EINVAL, NULL);
    parcel_push(port);
}

static void send_and_wait(void)
{
    send_each_kind();
    drain();
}

SCENARIO(calls_keep_to_their_stack)
{
    if (getenv("ASAN_OPTIONS") || getenv("TSAN_OPTIONS"))
        skip("a sanitizer's frames are larger");
    start_answering();
    size_t first = stack_used_by(send_without_waiting);
    size_t waiting = stack_used_by(send_and_wait);
    size_t later = stack_used_by(send_without_waiting);
    if (getenv("TEST_VERBOSE"))
        printf("first sends %zu, later sends %zu, waits %zu\n", first, later, waiting);
    CHECK_AT_MOST(max_u64(max_u64(first, later), waiting),
                  (counter("peers_fabric") ? 20 : 8) * KIB);
}

SCENARIO(close_with_a_locked_trace)
{
    create("");
    start();
    FAILS(parcel_close(port, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "to unlock");
    port = NULL;
}
