/* Handlers, keeping, and the two phases of a receive. */
#include "rank.h"

#include "pattern.h"

#include <pthread.h>

enum { KEEP, COUNT, LATER };

static atomic_ulong handled, completed, kept_count;
static parcel *kept[8];

static void keep_parcel(parcel *p, void *arg)
{
    (void)arg;
    kept[kept_count] = parcel_keep(p);
    CHECK(kept[kept_count]);
    kept_count++;
}

static struct cargo *lend(parcel_action action, struct shape shape)
{
    struct cargo *cargo = cargo_create(shape);
    parcel_message message = cargo_message(cargo);
    cargo_fill(cargo);
    message.to = 1;
    message.action = action;
    message.completion = count_success(&completed);
    post(message);
    return cargo;
}

static const struct shape two_large_chunks = {
    .seed = 7, .body_size = 40, .chunk_count = 2, .chunk_size = MIB};

static void *fetch_second_chunk(void *arg)
{
    struct cargo *into = arg;
    parcel_completion completion = count_success(&completed);
    into->chunks[0].data = NULL;
    into->chunks[1].size--;
    FAILS(parcel_fetch(kept[0], into->chunks, parcel_chunk_count(kept[0]), &completion, NULL),
          PARCEL_EINVAL, NULL);
    into->chunks[1].size++;
    FAILS(parcel_fetch(kept[0], into->chunks, 1, &completion, &error), PARCEL_EINVAL, "1 places");
    OK(parcel_fetch(kept[0], into->chunks, parcel_chunk_count(kept[0]), &completion, NULL));
    FAILS(parcel_fetch(kept[0], into->chunks, parcel_chunk_count(kept[0]), &completion, NULL),
          PARCEL_ESTATE, NULL);
    parcel_release(kept[0]);
    return NULL;
}

SCENARIO(deferred_fetch_holds_up_nothing)
{
    create("");
    OK(parcel_on_body(port, KEEP, keep_parcel, NULL));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    struct cargo *cargo = rank == 0 ? lend(KEEP, two_large_chunks) : cargo_create(two_large_chunks);
    if (rank == 0) {
        OK(parcel_send(port, 1, COUNT, NULL, 0));
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        CHECK_EQUAL(completed, 0);
    }
    barrier();
    if (rank == 1) {
        pthread_t thread;
        CHECK(handled == 1 && shape_matches(two_large_chunks, kept[0]) &&
              counter("bytes_read") == 0);
        CHECK(pthread_create(&thread, NULL, fetch_second_chunk, cargo) == 0);
        await_count(&completed, 1);
        pthread_join(thread, NULL);
        CHECK(shape_matches_chunks(two_large_chunks, cargo->chunks) &&
              counter("bytes_read") == MIB);
    }
    await_count(&completed, 1);
    cargo_destroy(cargo);
}

SCENARIO(unfetched_chunks_are_declined)
{
    create("");
    OK(parcel_on_body(port, COUNT, count_parcel, &handled));
    start();
    if (rank == 0) {
        struct cargo *cargo = lend(COUNT, two_large_chunks);
        await_count(&completed, 1);
        cargo_destroy(cargo);
    }
    drain();
    CHECK(handled == rank && counter("bytes_read") == 0);
}

static const struct shape keepsakes[] = {
    {.seed = 1},
    {.seed = 2, .body_size = 100},
    {.seed = 3, .body_size = 9, .chunk_count = 3, .chunk_size = 50},
    {.seed = 4, .body_size = MIB, .chunk_count = 2, .chunk_size = MIB},
    {.seed = 5, .chunk_count = 9000, .chunk_size = 9},
};

/* Afterwards enough traffic follows to reuse every buffer that the kept parcels came in. */
static void keep_one_of_each(void)
{
    static unsigned char filler[3000];
    create("");
    OK(parcel_on(port, KEEP, keep_parcel, NULL));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    for (size_t i = 0; rank == 0 && i < count_of(keepsakes); i++) {
        struct cargo *cargo = lend(KEEP, keepsakes[i]);
        await_count(&completed, i + 1);
        cargo_destroy(cargo);
    }
    for (int i = 0; rank == 0 && i < 600; i++)
        post((parcel_message){.to = 1,
                              .action = COUNT,
                              .flags = PARCEL_NOW,
                              .body = filler,
                              .body_size = sizeof filler});
    OK(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error));
    barrier();
    CHECK_EQUAL(kept_count, rank == 1 ? count_of(keepsakes) : 0);
    CHECK_EQUAL(counter("parcels_kept"), kept_count);
}

static void check_and_release_kept(void)
{
    for (size_t i = 0; i < kept_count; i++) {
        CHECK(shape_matches(keepsakes[i], kept[i]) && parcel_source(kept[i]) == 0);
        parcel_release(kept[i]);
    }
}

SCENARIO(kept_parcels_hold_up_a_drain)
{
    keep_one_of_each();
    FAILS(parcel_drain(port, BRIEF_MS, &error), PARCEL_ETIMEDOUT,
          rank == 1 ? "5 kept parcels" : "waiting for rank 1");
    CHECK(rank == 0 || counter("held_bytes") > 3 * MIB);
    barrier();
    check_and_release_kept();
    drain();
    CHECK_EQUAL(counter("held_bytes") + counter("parcels_kept"), 0);
}

SCENARIO(detached_parcels_outlive_the_port)
{
    keep_one_of_each();
    for (size_t i = 0; i < kept_count; i++)
        parcel_detach(kept[i]);
    CHECK_EQUAL(counter("held_bytes"), 0);
    finish();
    check_and_release_kept();
}

static void add_later_action(parcel *p, void *arg)
{
    (void)p;
    OK(parcel_on(port, LATER, count_parcel, arg));
    FAILS(parcel_on(port, LATER, count_parcel, arg), PARCEL_EEXIST, NULL);
    OK(parcel_on(port, COUNT, NULL, NULL));
}

/* The parcels behind the first have arrived, and wait, before its handler adds their action. */
SCENARIO(handler_can_change_the_actions)
{
    static unsigned char bytes[4 * MIB];
    create("backlog=64M");
    OK(parcel_on(port, COUNT, add_later_action, &handled));
    start();
    if (rank == 0) {
        OK(parcel_send(port, 1, COUNT, bytes, sizeof bytes));
        OK(parcel_send(port, 1, LATER, bytes, 8));
        OK(parcel_send(port, 1, LATER, bytes, MIB));
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        OK(parcel_send(port, 1, COUNT, NULL, 0));
        FAILS(parcel_flush(port, 1, PATIENCE_MS, &error), PARCEL_ENOACTION, NULL);
    }
    drain();
    CHECK_EQUAL(handled, 2 * rank);
    CHECK(parcel_action_named("a.library") >> 31 &&
          parcel_action_named("a.library") != parcel_action_named("another"));
}

static void try_to_block(parcel *p, void *count)
{
    parcel_message message = {.to = rank, .action = COUNT};
    FAILS(parcel_post(port, &message, 1, &error), PARCEL_ESTATE, "from a callback");
    FAILS(parcel_flush(port, 0, 1, &error), PARCEL_ESTATE, "from a callback");
    FAILS(parcel_barrier(port, 1, &error), PARCEL_ESTATE, "from a callback");
    FAILS(parcel_drain(port, 1, &error), PARCEL_ESTATE, "from a callback");
    FAILS(parcel_close(port, 1, &error), PARCEL_ESTATE, "from a callback");
    FAILS(parcel_progress(port, 0), PARCEL_ESTATE, NULL);
    FAILS(parcel_wait(port, NULL, NULL, 1, &error), PARCEL_ESTATE, NULL);
    OK(parcel_post(port, &message, 0, &error));
    CHECK_EQUAL(handled, 0);
    count_parcel(p, count);
}

SCENARIO(callbacks_cannot_block_and_sends_run_none)
{
    static atomic_ulong copied;
    create("");
    OK(parcel_on(port, LATER, try_to_block, &kept_count));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    OK(parcel_post(
        port,
        &(parcel_message){.to = rank, .action = LATER, .completion = count_success(&completed)}, 0,
        &error));
    parcel_push(port);
    OK(parcel_on(port, LATER + 100, count_parcel, &copied));
    OK(parcel_send(port, rank, LATER + 100, NULL, 0));
    CHECK_EQUAL(kept_count + completed + copied, 0);
    drain();
    CHECK(kept_count == 1 && completed == 1 && handled == 1);
}

static atomic_ulong overlaps_refused;

/* Its two chunks are the halves of `arg`, if this port has lent them. */
static void fetch_amiss(parcel *p, void *arg)
{
    static unsigned char places[2 * MIB];
    parcel_completion completion = count_success(&overlaps_refused);
    parcel_chunk into[] = {parcel_chunk_of(places + MIB - 1, MIB), parcel_chunk_of(places, MIB)};
    FAILS(parcel_fetch(p, into, 2, &completion, &error), PARCEL_EINVAL, "overlaps");
    FAILS(parcel_fetch_range(p, 0, into, 2, &completion, &error), PARCEL_EINVAL, "overlaps");
    into[0].data = (unsigned char *)arg + 64;
    if (parcel_source(p) == rank)
        FAILS(parcel_fetch_range(p, 0, into, 1, &completion, &error), PARCEL_EINVAL, "has lent");
    into[0].data = parcel_source(p) == rank ? arg : places + MIB;
    OK(parcel_fetch(p, into, 2, &completion, &error));
}

static void keep_one(parcel *p, void *where)
{
    *(parcel **)where = parcel_keep(p);
    kept_count++;
}

static void count_cancelled(const parcel_error *failure, void *count)
{
    CHECK(failure && failure->code == PARCEL_ECANCELED);
    ++*(atomic_ulong *)count;
}

SCENARIO(a_withdrawn_chunk_overlaps_nothing)
{
    static unsigned char lent[2 * MIB];
    static atomic_ulong ended;
    parcel *p = NULL;
    parcel_chunk chunk = parcel_chunk_of(lent, MIB);
    parcel_chunk place = parcel_chunk_of(lent + 64, MIB);
    parcel_completion completion = {.done = count_cancelled, .arg = &ended};
    create("");
    OK(parcel_on_body(port, 0, keep_one, &p));
    start();
    post((parcel_message){rank, .chunks = &chunk, .chunk_count = 1, .completion = completion});
    await_count(&kept_count, 1);
    CHECK(parcel_withdraw(port, rank, &ended, PARCEL_FOREVER) == 1);
    await_count(&ended, 1);
    FAILS(parcel_fetch(p, &place, 1, &completion, &error), PARCEL_ECANCELED, "withdrawn");
    FAILS(parcel_fetch_range(p, 0, &place, 1, &completion, &error), PARCEL_ECANCELED, "withdrawn");
    parcel_release(p);
}

SCENARIO(places_of_a_fetch_may_not_overlap)
{
    static unsigned char lent[2 * MIB];
    static atomic_ulong sent;
    parcel_chunk chunks[] = {parcel_chunk_of(lent, MIB), parcel_chunk_of(lent + MIB, MIB)};
    create("");
    OK(parcel_on_body(port, 0, fetch_amiss, lent));
    start();
    for (parcel_peer to = 0; to < ranks && rank == 0; to++) {
        post((parcel_message){to, .chunks = chunks, .chunk_count = 2,
                              .completion = count_success(&sent)});
        await_count(&sent, to + 1);
    }
    await_count(&overlaps_refused, 1);
}
