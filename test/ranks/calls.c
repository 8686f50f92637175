/* Calls between the ranks of a job. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <pthread.h>
#include <signal.h>

enum { MIRROR, IGNORE, REFUSE, HOLD, UNKNOWN, COUNT };

static atomic_ulong ended, handled;

static void mirror(parcel *p, void *arg)
{
    parcel_message reply = {.body = parcel_body(p),
                            .body_size = parcel_body_size(p),
                            .chunks = parcel_chunks(p),
                            .chunk_count = parcel_chunk_count(p)};
    (void)arg;
    CHECK(parcel_wants_reply(p));
    OK(parcel_reply(p, &reply, &error));
    CHECK(!parcel_wants_reply(p));
    FAILS(parcel_reply(p, &reply, &error), PARCEL_ESTATE, "has been answered");
}

static void check_mirror(parcel_peer to, struct shape shape, bool fetches)
{
    static atomic_ulong fetched;
    struct cargo *cargo = cargo_create(shape);
    parcel_message request = cargo_message(cargo);
    parcel *reply = NULL;
    cargo_fill(cargo);
    request.to = to;
    request.channel = (uint32_t)(shape.seed % 2);
    request.flags = fetches ? PARCEL_FETCH_REPLY : 0;
    OK(parcel_call_wait(port, &request, &reply, PATIENCE_MS, &error));
    CHECK(shape_matches(shape, reply) && parcel_source(reply) == to);
    if (fetches) {
        uint64_t wanted = fetched + 1;
        memset(cargo->body, 0, cargo->total);
        OK(parcel_fetch(reply, cargo->chunks, parcel_chunk_count(reply),
                        (parcel_completion[]){count_success(&fetched)}, NULL));
        await_count(&fetched, wanted);
        CHECK(shape_matches_chunks(shape, cargo->chunks));
    }
    parcel_release(reply);
    cargo_destroy(cargo);
}

SCENARIO(calls_around_every_threshold)
{
    create("read_size=192K,lanes=2");
    OK(parcel_on(port, MIRROR, mirror, NULL));
    start();
    const size_t thresholds[] = {
        128, 256, KIB, 8 * KIB, size_option("packet_size"), size_option("read_size")};
    for (parcel_peer to = 0; rank == 0 && to < ranks; to++) {
        for (size_t i = 0; i < count_of(thresholds); i++)
            for (size_t size = thresholds[i] - min_u64(thresholds[i], 224);
                 size <= thresholds[i] + 64; size += is_slow_machine() ? 29 : 1) {
                check_mirror(to, (struct shape){.seed = size, .body_size = size}, false);
                check_mirror(
                    to,
                    (struct shape){
                        .seed = size / 2, .body_size = 8, .chunk_count = 1, .chunk_size = size},
                    size % 2);
            }
        check_mirror(to, (struct shape){1, 0, 5, 100000, true}, true);
        check_mirror(to, (struct shape){2, 9, 10000, 40, true}, false);
        check_mirror(to, (struct shape){3, 9, 10000, 40, true}, true);
    }
}

static void refuse(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_reply_error(p, "the disk\nis full"));
}

static parcel *held[128];
static atomic_ulong held_count;

static void hold(parcel *p, void *arg)
{
    (void)arg;
    CHECK((held[held_count] = parcel_keep(p)));
    held_count++;
}

static void *answer_later(void *arg)
{
    static unsigned char bytes[MIB];
    await_count(&held_count, 1);
    OK(parcel_reply(held[0], &(parcel_message){.body = "late", .body_size = 5}, &error));
    parcel_release(held[0]);
    await_count(&held_count, 2);
    parcel_release(held[1]);
    await_count(&held_count, 3);
    await_count(&handled, 2);
    OK(parcel_reply(held[2],
                    &(parcel_message){.body = bytes,
                                      .body_size = sizeof bytes,
                                      .completion = count_success(&ended)},
                    &error));
    parcel_release(held[2]);
    await_count(&ended, 1); /* a late reply frees what its sender held */
    return arg;
}

static int call(parcel_action action, int deadline_ms, parcel **reply)
{
    return parcel_call_wait(port, &(parcel_message){.to = 1, .action = action}, reply, deadline_ms,
                            &error);
}

SCENARIO(every_way_that_a_call_can_end)
{
    pthread_t thread;
    parcel *reply = NULL;
    create("");
    OK(parcel_on(port, IGNORE, count_parcel, &handled));
    OK(parcel_on(port, REFUSE, refuse, NULL));
    OK(parcel_on(port, HOLD, hold, NULL));
    start();
    if (rank == 1) {
        CHECK(pthread_create(&thread, NULL, answer_later, NULL) == 0 &&
              pthread_join(thread, NULL) == 0);
        drain();
        return;
    }
    FAILS(call(UNKNOWN, PATIENCE_MS, &reply), PARCEL_ENOACTION,
          "peer 1 has no handler for action 4");
    FAILS(call(IGNORE, PATIENCE_MS, &reply), PARCEL_ENOREPLY, "action 1 of peer 1");
    FAILS(call(REFUSE, PATIENCE_MS, &reply), PARCEL_EREMOTE, "peer 1 answered: the disk?is full");
    OK(call(HOLD, PATIENCE_MS, &reply));
    CHECK(strcmp(parcel_body(reply), "late") == 0 && !parcel_wants_reply(reply));
    parcel_release(reply);
    FAILS(call(HOLD, PATIENCE_MS, &reply), PARCEL_ENOREPLY, "no reply");
    FAILS(call(HOLD, BRIEF_MS, &reply), PARCEL_ETIMEDOUT, "timed out waiting for its reply");
    OK(parcel_send(port, 1, IGNORE, NULL, 0));
    OK(parcel_flush(port, 1, PATIENCE_MS, &error));
    FAILS(parcel_cancel(port, 12345), PARCEL_ESTATE, NULL);
    drain();
    CHECK(counter("late_replies") == 1 && counter("bytes_read") == 0);
}

/* ---- Deadlines and cancels that race with replies ---- */

enum { DEPTH = 64, MOST_DELAYED = 65536 };

static struct attempt {
    _Atomic parcel_call_id id;
    atomic_int outcomes;
} * attempts;
static atomic_ulong made, replied, cancelled;
static uint64_t call_count;

static struct delayed {
    parcel *request;
    uint64_t due;
} delayed[MOST_DELAYED];
static size_t delayed_count;

static void delay(parcel *p, void *arg)
{
    (void)arg;
    CHECK(delayed_count < MOST_DELAYED);
    delayed[delayed_count++] = (struct delayed){
        parcel_keep(p), clock_now() + pattern_mix(test_seed(), handled++) % (4 * MILLISECOND)};
}

static void answer_those_due(void)
{
    uint64_t now = clock_now();
    for (size_t i = delayed_count; i-- > 0;)
        if (delayed[i].due <= now) {
            mirror(delayed[i].request, NULL);
            parcel_release(delayed[i].request);
            delayed[i] = delayed[--delayed_count];
        }
}

static void on_outcome(parcel *reply, const parcel_error *failure, void *arg)
{
    struct attempt *attempt = arg;
    CHECK(attempt->outcomes++ == 0);
    CHECK(failure ? failure->code == PARCEL_ETIMEDOUT || failure->code == PARCEL_ECANCELED
                  : *(const uint64_t *)parcel_body(reply) == (uint64_t)(attempt - attempts));
    replied += !failure;
    cancelled -= failure && failure->code == PARCEL_ECANCELED;
    ended++;
}

static void *cancel_a_third(void *arg)
{
    for (uint64_t index = 0; index < call_count; index += 3) {
        await_count(&made, index + 1);
        cancelled += parcel_cancel(port, attempts[index].id) == 0;
    }
    return arg;
}

SCENARIO(deadlines_and_cancels_give_one_outcome_each)
{
    pthread_t thread;
    call_count = quick_or_thorough(is_slow_machine() ? 1000 : 10000, 50000);
    create("");
    OK(parcel_on(port, HOLD, delay, NULL));
    start();
    while (rank == 1 && (handled < call_count || delayed_count > 0)) {
        OK(parcel_progress(port, 1));
        answer_those_due();
    }
    CHECK((attempts = calloc(call_count, sizeof *attempts)));
    CHECK(rank == 1 || pthread_create(&thread, NULL, cancel_a_third, NULL) == 0);
    for (uint64_t index = 0; rank == 0 && index < call_count; index++) {
        parcel_call_id id = 0;
        await_count(&ended, index < DEPTH ? 0 : index - DEPTH + 1);
        OK(parcel_call(
            port,
            &(parcel_message){.to = 1, .action = HOLD, .body = &index, .body_size = sizeof index},
            2, on_outcome, &attempts[index], &id, 0, &error));
        attempts[index].id = id;
        made++;
        parcel_wake(port);
    }
    CHECK(rank == 1 || pthread_join(thread, NULL) == 0);
    drain();
    if (rank == 0)
        CHECK(ended == call_count && cancelled == 0 && replied < call_count &&
              counter("late_replies") == call_count - replied);
    free(attempts);
}

/* ---- Endings ---- */

static void expect_code(parcel *reply, const parcel_error *failure, void *code)
{
    CHECK(!reply && failure->code == *(const int *)code);
    ended++;
}

static void make_held_calls(const int *code, int deadline_ms)
{
    for (int i = 0; i < 100; i++)
        OK(parcel_call(port, &(parcel_message){.to = 1, .action = HOLD}, deadline_ms, expect_code,
                       without_const(code), NULL, 0, &error));
    OK(parcel_flush(port, 1, PATIENCE_MS, &error));
}

static void release_held(void)
{
    while (held_count > 0)
        parcel_release(held[--held_count]);
}

SCENARIO(close_ends_unanswered_calls)
{
    static const int code = PARCEL_ECLOSED;
    create_service("");
    OK(parcel_on(port, HOLD, hold, NULL));
    start();
    if (rank == 0) {
        make_held_calls(&code, PATIENCE_MS);
        FAILS(parcel_close(port, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "100 kept parcels");
        CHECK_EQUAL(ended, 100);
    } else {
        await_count(&peers_lost, 1);
        FAILS(parcel_reply(held[0], &(parcel_message){0}, &error), PARCEL_EPEER,
              "closed its port with work unfinished");
        FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, "peer 0 is lost");
        release_held();
    }
    port = NULL;
}

static void *wait_in_barrier(void *arg)
{
    FAILS(parcel_barrier(port, PATIENCE_MS, &error), PARCEL_EABORTED, "the mesh is tangled");
    FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_EABORTED, NULL);
    return arg;
}

SCENARIO(abort_fails_everything_and_tells_the_peers)
{
    static const int code = PARCEL_EABORTED;
    pthread_t thread;
    create_service("");
    OK(parcel_on(port, HOLD, hold, NULL));
    start();
    if (rank == 0) {
        make_held_calls(&code, PATIENCE_MS);
        CHECK(pthread_create(&thread, NULL, wait_in_barrier, NULL) == 0);
        parcel_abort(port, "the mesh is tangled");
        pthread_join(thread, NULL);
        FAILS(parcel_send(port, 0, HOLD, NULL, 0), PARCEL_EABORTED, NULL);
        await_outside("told");
        FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EABORTED, "the mesh is tangled");
        CHECK_EQUAL(ended, 100);
    } else {
        await_count(&peers_lost, 1);
        signal_outside("told");
        FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER,
              "it aborted: the mesh is tangled");
        release_held();
    }
    port = NULL;
}

/* The extra parcel may be refused, but the reply never is. */
static void mirror_and_send(parcel *p, void *count)
{
    mirror(p, NULL);
    *(atomic_ulong *)count += parcel_send(port, (parcel_source(p) + 1) % ranks, COUNT,
                                          parcel_body(p), parcel_body_size(p)) == 0;
}

static void count_reply(parcel *reply, const parcel_error *failure, void *count)
{
    CHECK(!failure);
    count_parcel(reply, count);
}

SCENARIO(calls_on_the_smallest_pools_survive_a_pause)
{
    char settings[160] = "";
    uint64_t total = ranks * quick_or_thorough(is_slow_machine() ? 20 : 100, 1000);
    skip_on_shm();
    publish_pid();
    snprintf(
        settings, sizeof settings,
        "channels=1,receive_budget=%zuK,send_budget=64K,backlog=4K,pool_max=64K,peer_timeout=%dms",
        24 * ranks, 4 * (int)timeout_ms());
    create_service(settings);
    OK(parcel_on(port, MIRROR, mirror_and_send, &made));
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    for (uint64_t i = 0; i < total; i++) {
        parcel_message request = {.to = (rank + i) % ranks, .body = settings, .body_size = 100};
        OK(parcel_call(port, &request, PATIENCE_MS, count_reply, &ended, NULL, PATIENCE_MS,
                       &error));
    }
    drain();
    CHECK_EQUAL(ended, total);
    if (rank == 0) {
        uint64_t resumes_at = clock_now() + timeout_ms() / 2 * MILLISECOND;
        CHECK(kill(pid_of_rank(ranks - 1), SIGSTOP) == 0);
        OK(parcel_call(port, &(parcel_message){.to = ranks - 1}, PATIENCE_MS, count_reply, &ended,
                       NULL, 0, &error));
        check_mirror(1, (struct shape){.body_size = 100}, false);
        compute_for((uint64_t)milliseconds_until(resumes_at));
        CHECK(kill(pid_of_rank(ranks - 1), SIGCONT) == 0);
    }
    drain();
    CHECK(peers_lost == 0 && ended == total + (rank == 0));
}
