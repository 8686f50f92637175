/* Objects by the hundred thousand. bench/objects.c times them, and these count what they hold. */
#include "service.h"

#include <parcel/collective.h>
#include <parcel/rma.h>
#include <unistd.h>

enum { HELD };

struct usage {
    uint64_t descriptors, mappings, resident;
};

static size_t how_many(void)
{
    return is_slow_machine() ? 5000 : 100000;
}

static struct usage usage_now(void)
{
    struct usage usage = {entries_in("/proc/self/fd", ""), 0, status_bytes("VmRSS:")};
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    for (int letter; (letter = getc(maps)) != EOF;)
        usage.mappings += letter == '\n';
    fclose(maps);
    return usage;
}

/* A sanitizer has mappings and memory of its own. */
static void check_growth(struct usage before, uint64_t bytes)
{
    struct usage after = usage_now();
    CHECK_AT_MOST(after.descriptors, before.descriptors + 16);
    if (is_slow_machine())
        return;
    CHECK_AT_MOST(after.mappings, before.mappings + 100);
    CHECK_AT_MOST(after.resident, before.resident + bytes);
}

static parcel_team *open_job(const char *settings)
{
    parcel_team *job = NULL;
    create_service(settings);
    start();
    OK(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
    return job;
}

/* In the end every remote has a refusal waiting for it. */
SCENARIO(windows_and_remotes_take_no_descriptor_or_mapping_each)
{
    size_t count = how_many();
    parcel_team *job = open_job("peer_timeout=off");
    parcel_window **windows = calloc(count, sizeof(parcel_window *));
    parcel_remote **remotes = calloc(count, sizeof(parcel_remote *));
    parcel_rkey *rkeys = calloc(count, sizeof *rkeys);
    struct usage before = usage_now();
    for (size_t i = 0; i < count && rank == 0; i++) {
        parcel_window_spec spec = {.size = 64,
                                   .access = PARCEL_RMA_WRITE | (i % 2 ? PARCEL_RMA_SHARED : 0)};
        OK(parcel_window_expose(port, &spec, &windows[i], &error));
        rkeys[i] = parcel_window_rkey(windows[i]);
    }
    OK(parcel_broadcast(job, rkeys, count * sizeof *rkeys, 0, NULL, PATIENCE_MS, &error));
    for (size_t i = 0; i < count && rank == 1; i++) {
        OK(parcel_remote_open(port, 0, 0, &rkeys[i], &remotes[i], &error));
        OK(parcel_rma_put(remotes[i], 0, &i, sizeof i, PATIENCE_MS, &error));
    }
    drain();
    for (size_t i = 0; i < count && rank == 0; i++) {
        CHECK_EQUAL(*(size_t *)parcel_window_memory(windows[i]), i);
        OK(parcel_window_revoke(windows[i], PATIENCE_MS, &error));
    }
    check_growth(before, count * (uint64_t)sysconf(_SC_PAGESIZE));
    barrier();
    for (size_t i = 0; i < count && rank == 1; i += 2)
        OK(parcel_rma_put(remotes[i], 0, &i, sizeof i, PATIENCE_MS, &error));
    drain();
    for (size_t i = 0; i < count && rank == 1; i += 2000)
        FAILS(parcel_remote_flush(remotes[i], PATIENCE_MS, &error), PARCEL_ENOENT, "revoked");
    barrier();
    free(windows);
    free(remotes);
    free(rkeys);
}

SCENARIO(freed_shared_windows_give_all_their_memory_back)
{
    parcel_window_spec spec = {.size = 64, .access = PARCEL_RMA_WRITE | PARCEL_RMA_SHARED};
    parcel_window *windows[2];
    open_job("");
    struct usage before = usage_now();
    for (size_t i = 0; i < how_many(); i++) {
        OK(parcel_window_expose(port, &spec, &windows[i % 1000 != 0], &error));
        memset(parcel_window_memory(windows[i % 1000 != 0]), 1, spec.size);
        if (i % 1000 != 0)
            OK(parcel_window_free(windows[1], PATIENCE_MS, &error));
    }
    check_growth(before, 4 * MIB + how_many() / 500 * (uint64_t)sysconf(_SC_PAGESIZE));
}

SCENARIO(idle_teams_keep_no_scratch_memory_each)
{
    enum { TEAMS = 200 };
    static unsigned char array[2 * MIB];
    parcel_team *job = open_job("peer_timeout=off");
    struct usage before = usage_now();
    for (uint64_t tag = 0; tag < TEAMS; tag++) {
        parcel_team *team = NULL;
        OK(parcel_team_create(job, (parcel_peer[]){0, 1}, 2, tag, &team, &error));
        OK(parcel_allreduce(team, array, array, sizeof array,
                            &(parcel_reduction){PARCEL_UINT8, .op = PARCEL_SUM}, NULL, PATIENCE_MS,
                            &error));
    }
    check_growth(before, TEAMS * MIB / 4);
}

static atomic_ulong withdrawn;

static void count_withdrawn(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure && failure->code == PARCEL_ECANCELED);
    withdrawn++;
}

/* Rank 1 keeps them unfetched until its credit is used up, and the rest never leave. */
static void hold(parcel *p, void *kept)
{
    parcel **handles = kept;
    handles[*(const size_t *)parcel_body(p)] = parcel_keep(p);
}

SCENARIO(any_number_of_sends_can_be_withdrawn_one_by_one)
{
    static unsigned char chunk[MIB];
    size_t count = how_many() / 2;
    size_t *numbers = calloc(count, sizeof *numbers);
    parcel **kept = calloc(count, sizeof(parcel *));
    parcel_region *region = NULL;
    open_job("peer_timeout=off,backlog=1G,send_budget=4G");
    OK(parcel_on_body(port, HELD, hold, kept));
    OK(parcel_register(port, chunk, MIB, 0, &region, &error));
    barrier();
    for (size_t i = 0; i < count && rank == 0; i++) {
        numbers[i] = i;
        post((parcel_message){1, HELD, 0, 0, &numbers[i], sizeof i,
                              &(parcel_chunk){chunk, .size = MIB}, 1,
                              .completion = {.done = count_withdrawn, .arg = &numbers[i]}});
    }
    for (size_t i = 0; i < count && rank == 0; i++)
        CHECK(parcel_withdraw(port, i % 2 ? 1 : PARCEL_ALL_PEERS, &numbers[i], PARCEL_FOREVER) ==
              1);
    await_count(&withdrawn, rank == 0 ? count : 0);
    barrier();
    OK(parcel_on_body(port, HELD, NULL, NULL));
    for (size_t i = 0; i < count; i++)
        parcel_release(kept[i]);
    free(numbers);
    free(kept);
}
