/* parcel-bench: measures and checks libparcel. */
#include "bench.h"

#include "base/text.h"
#include "launch.h"

#include <stdlib.h>

static const char usage[] =
    "usage: parcel-bench TEST [FLAG...]\n"
    "\n"
    "Tests:\n"
    "  pingpong   half a round trip between two ranks: mean, p50 and p99\n"
    "  stream     one way, timed until the last parcel has been handled\n"
    "  call       half the round trip of a call, and the rate of many at a time\n"
    "  flow       as stream, but as items along a route into a queue\n"
    "  updates    random updates of a table that all the ranks share, each sent by itself\n"
    "  threads    every thread streams to the next rank, or to its own, and makes progress\n"
    "  contend    the time in a send, while another thread polls flat out\n"
    "  alltoall   every rank sends to every other, and reports its descriptors and memory\n"
    "  put, get   one operation, completed at its target, and the rate of many to random places\n"
    "  atomic     the same for a fetch-add\n"
    "  allreduce  a sum of doubles over all the ranks\n"
    "  soak       all ranks to all, in mixed shapes, checking every byte, count and order\n"
    "  idle       the share of a core that a port uses with nothing to do but a polling thread\n"
    "  start      only starts, passes a barrier and closes, for you to time\n"
    "  mixed      ping-pong on each link of a port, while the other is in use too\n"
    "\n"
    "Started alone, it starts and pins two ranks. Use parcel-run for a larger soak.\n"
    "\n"
    "  --provider P     auto, local, verbs, tcp, shm, or any libfabric provider\n"
    "  --sizes LIST     such as 8,4K,1M; the default goes from 0 B to 64 MiB\n"
    "  --iters N        round trips or parcels for each size and thread\n"
    "  --seconds S      or else the time for each size, 0.3; or how long to soak or idle, 10\n"
    "  --window N       the most chunks in flight, up to the default of 64\n"
    "  --load SIZE      stream chunks of this size beside the test, on another channel\n"
    "  --payload KIND   body or chunk; by default up to 2 KiB is a copied body\n"
    "  --answer WHERE   handler (the default), or loop: after parcel_progress has returned\n"
    "  --ack-every N    a stream waits for an answer after every N parcels\n"
    "  --pages SIZE     scatter each chunk over pages of this size, at both ends\n"
    "  --ranks N        how many to start, when started alone\n"
    "  --threads N      sending threads, each on a channel of its own\n"
    "  --pollers N      polling threads\n"
    "  --memory KIND    where the buffers come from: heap (the default) or pool\n"
    "  --verify         write and check every byte; the times include that\n"
    "  --seed N         the soak's random seed\n"
    "  --json           print JSON Lines\n"
    "\n"
    "PARCEL_* variables set the library's other options: see parcel-info.\n";

static uint64_t get_count(const struct bench *bench, const char *option)
{
    char text[32];
    uint64_t count = 0;
    if (parcel_get(bench->port, option, text, sizeof text) == 0)
        text_parse_count(text, &count);
    return count;
}

/* Reports a bad flag once, before any rank is started. */
static void apply(struct bench *bench, const char *option, const char *value)
{
    parcel_error error;
    if (value && parcel_set(bench->port, option, value, &error) < 0)
        tool_fail(STATUS_USAGE, "%s", error.text);
}

static void configure(struct bench *bench)
{
    char channels[32];
    uint64_t needed = bench->settings.threads * (bench->settings.test == TEST_SOAK ? 2 : 1) +
                      (bench->settings.load > 0);
    snprintf(channels, sizeof channels, "%u", (unsigned)needed);
    apply(bench, "provider", bench->settings.provider);
    apply(bench, "pollers", bench->settings.test == TEST_IDLE ? "1" : NULL);
    apply(bench, "pollers", bench->settings.pollers);
    apply(bench, "channels", needed > get_count(bench, "channels") ? channels : NULL);
    bench->has_pollers = get_count(bench, "pollers") > 0;
}

int main(int argc, char **argv)
{
    static struct bench bench;
    settings_parse(&bench.settings, argc, argv, usage);
    bench.port = parcel_create();
    if (!bench.port)
        bench_fail(&bench, "out of memory");
    configure(&bench);

    if (!launch_has_happened()) {
        unsigned cores = (unsigned)(bench.settings.threads + get_count(&bench, "pollers") +
                                    (bench.settings.test == TEST_CONTEND));
        parcel_close(bench.port, 0, NULL);
        return launch_job(&(struct launch){"parcel-bench", "/proc/self/exe", argv,
                                           (unsigned)bench.settings.ranks,
                                           .cores_per_rank = cores});
    }
    static void (*const tests[])(struct bench *) = {
        [TEST_PINGPONG] = pair_run,    [TEST_STREAM] = pair_run,
        [TEST_SOAK] = soak_run,        [TEST_IDLE] = idle_run,
        [TEST_CALL] = call_run,        [TEST_START] = bench_start,
        [TEST_MIXED] = mixed_run,      [TEST_FLOW] = flow_run,
        [TEST_UPDATES] = updates_run,  [TEST_THREADS] = threads_run,
        [TEST_CONTEND] = contend_run,  [TEST_ALLTOALL] = alltoall_run,
        [TEST_PUT] = one_sided_run,    [TEST_GET] = one_sided_run,
        [TEST_ATOMIC] = one_sided_run, [TEST_ALLREDUCE] = one_sided_run};
    tests[bench.settings.test](&bench);
    parcel_error error;
    bench_check(&bench, parcel_close(bench.port, PATIENCE_MS, &error), &error);
    return 0;
}
