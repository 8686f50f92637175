/* mixed: what the two links of one port cost each other.
 *
 * Rank 0 has a peer on each. So that two cores are enough, both are in rank 1's process, which
 * holds a second port on tcp and polls the two in turn. */
#include "bench.h"

#include "base/clock.h"

#include <string.h>

enum { BALL, ADDRESS, NEXT };

/* A ping-pong with one peer, as rank 0 sees it. */
struct rally {
    struct bench *bench;
    parcel_peer peer;
    uint64_t left, last;
    uint32_t *samples;
};

static struct rally rallies[2]; /* near, and far */
static char address[64];
static bool far_is_wanted, must_stop;

static void hit(parcel_port *port, parcel_peer to)
{
    if (parcel_send(port, to, BALL, &(uint64_t){0}, sizeof(uint64_t)) < 0)
        bench_fail(rallies->bench, "a send was refused");
}

static void return_ball(parcel *p, void *port)
{
    hit(port, parcel_source(p));
}

static void count_ball(parcel *p, void *arg)
{
    struct rally *rally = &rallies[parcel_source(p) != 1];
    if (rally->samples)
        *rally->samples++ = results_lap(&rally->last);
    if (--rally->left > 0)
        hit(arg, rally->peer);
}

static void take_address(parcel *p, void *arg)
{
    (void)arg;
    snprintf(address, sizeof address, "%s", (const char *)parcel_body(p));
}

static void take_order(parcel *p, void *arg)
{
    (void)p, (void)arg;
    must_stop = far_is_wanted;
    far_is_wanted = true;
}

static void note_guest(const parcel_event *event, void *arg)
{
    (void)arg;
    if (event->kind == PARCEL_EVENT_PEER_JOINED)
        rallies[1].peer = event->peer;
}

static bool is_over(void *rally)
{
    return ((struct rally *)rally)->left == 0;
}

static bool has_guest(void *arg)
{
    (void)arg;
    return rallies[1].peer != 0;
}

static bool has_address(void *arg)
{
    (void)arg;
    return address[0];
}

static bool is_far_wanted(void *arg)
{
    (void)arg;
    return far_is_wanted;
}

static uint64_t run_round(void *arg, uint64_t iterations)
{
    struct rally *rally = arg;
    uint64_t start = rally->last = clock_now();
    rally->left = iterations;
    hit(rally->bench->port, rally->peer);
    bench_await(rally->bench, is_over, rally, "the ball");
    return clock_now() - start;
}

static void measure(struct rally *rally, const char *name)
{
    static uint32_t samples[MAX_SAMPLES];
    const struct settings *settings = &rally->bench->settings;
    struct result result = bench_result(rally->bench);
    uint64_t iterations = settings_warm_up(settings, run_round, rally);
    result.provider = name;
    result.nanoseconds = run_round(rally, iterations);
    results_count(&result, 2 * iterations, sizeof(uint64_t));
    result.samples_ns = rally->samples = samples;
    result.sample_count = min_u64(iterations, MAX_SAMPLES);
    run_round(rally, result.sample_count);
    rally->samples = NULL;
    results_print(settings, &result, true);
}

static void lead(struct bench *bench)
{
    bench_check(bench, parcel_get(bench->port, "address", address, sizeof address), NULL);
    bench_check(bench, parcel_send(bench->port, 1, ADDRESS, address, sizeof address), NULL);
    bench_await(bench, has_guest, NULL, "the far peer");
    measure(&rallies[0], "local beside tcp");
    bench_check(bench, parcel_send(bench->port, 1, NEXT, NULL, 0), NULL);
    rallies[0].left = UINT64_MAX;
    hit(bench->port, 1);
    measure(&rallies[1], "tcp under local load");
    rallies[0].left = 1;
    bench_await(bench, is_over, &rallies[0], "the load to end");
    bench_check(bench, parcel_send(bench->port, 1, NEXT, NULL, 0), NULL);
}

static void follow(struct bench *bench)
{
    enum { NEAR_POLLS_PER_FAR = 16 };
    parcel_error error = {.text = "out of memory"};
    parcel_peer leader;
    parcel_port *far = parcel_create();
    bench_await(bench, has_address, NULL, "rank 0's address");
    if (!far || parcel_set(far, "provider", "tcp", &error) < 0 ||
        parcel_set_job(far, 0, 1, NULL, NULL, &error) < 0 ||
        parcel_on(far, BALL, return_ball, far) < 0 || parcel_start(far, PATIENCE_MS, &error) < 0 ||
        parcel_connect(far, address, 0, &leader, PATIENCE_MS, &error) < 0)
        bench_fail(bench, "%s", error.text);
    bench_await(bench, is_far_wanted, NULL, "rank 0");
    for (unsigned turn = 0; !must_stop; turn++)
        bench_check(bench, parcel_progress(turn % NEAR_POLLS_PER_FAR ? bench->port : far, 0), NULL);
    bench_check(bench, parcel_close(far, PATIENCE_MS, &error), &error);
}

void mixed_run(struct bench *bench)
{
    parcel_error error;
    rallies[0] = (struct rally){bench, .peer = 1};
    rallies[1] = (struct rally){bench, .peer = 0};
    bench_check(bench, parcel_set(bench->port, "listen", "127.0.0.1:0", &error), &error);
    bench_check(bench, parcel_watch(bench->port, note_guest, NULL), NULL);
    bench_check(bench, parcel_on(bench->port, ADDRESS, take_address, NULL), NULL);
    bench_check(bench, parcel_on(bench->port, NEXT, take_order, NULL), NULL);
    bench_start_pair(bench);
    if (bench->has_pollers || strcmp(bench->provider, "local+tcp") != 0)
        bench_fail(bench, "mixed needs no polling threads and provider auto to choose tcp, not %s",
                   bench->provider);
    bench_check(
        bench,
        parcel_on(bench->port, BALL, bench->rank == 0 ? count_ball : return_ball, bench->port),
        NULL);
    bench_check(bench, parcel_barrier(bench->port, PATIENCE_MS, &error), &error);
    (bench->rank == 0 ? lead : follow)(bench);
}
