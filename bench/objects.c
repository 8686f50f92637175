/* What each kind of object costs when there are few, and when there are many. Run it on two ranks:
 *
 *     parcel-run -n 2 parcel-bench-objects 1000 100000
 *
 * Rank 0 makes, uses and ends that many at once, and prints the cost of one. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "base/util.h"

#include <dirent.h>
#include <malloc.h>
#include <parcel/collective.h>
#include <parcel/rma.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_MS = 600000, HOLD = 0, REGION_SIZE = 64 };

static parcel_port *port;
static parcel_team *job;
static parcel_error error;
static size_t count, held, ended;
static void **objects, **others;
static parcel_rkey *rkeys;
static unsigned char *memory;
static uint64_t sharing;

static void check(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "parcel-bench-objects: %s: %s\n", parcel_strerror(status), error.text);
    exit(1);
}

/* ---- What the process holds ---- */

struct usage {
    double bytes;
    long descriptors, mappings;
};

static struct usage usage_now(void)
{
    char pages[128];
    struct usage usage = {0};
    malloc_trim(0);
    file_read_text("/proc/self/statm", pages, sizeof pages);
    usage.bytes = strtod(pages + strcspn(pages, " "), NULL) * (double)sysconf(_SC_PAGESIZE);
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "re");
    check(descriptors && maps ? 0 : PARCEL_ESYSTEM);
    while (readdir(descriptors))
        usage.descriptors++;
    for (int letter; (letter = getc(maps)) != EOF;)
        usage.mappings += letter == '\n';
    closedir(descriptors);
    fclose(maps);
    return usage;
}

/* ---- The kinds ---- */

static void expose(size_t i, void **windows)
{
    parcel_window *window = NULL;
    check(parcel_window_expose(
        port, &(parcel_window_spec){.size = 64, .access = PARCEL_RMA_WRITE | sharing}, &window,
        &error));
    rkeys[i] = parcel_window_rkey(window);
    windows[i] = window;
}

static void make_window(size_t i)
{
    expose(i, objects);
}

static void revoke_window(size_t i)
{
    check(parcel_window_revoke(objects[i], PATIENCE_MS, &error));
}

static void free_window(size_t i)
{
    check(parcel_window_free(objects[i], PATIENCE_MS, &error));
}

static void offer_windows(void)
{
    for (size_t i = 0; i < count && parcel_rank(port) == 1; i++)
        expose(i, others);
    check(parcel_broadcast(job, rkeys, count * sizeof *rkeys, 1, NULL, PATIENCE_MS, &error));
}

static void open_remote(size_t i)
{
    parcel_remote *remote = NULL;
    check(parcel_remote_open(port, 1, 0, &rkeys[i], &remote, &error));
    objects[i] = remote;
}

static void put_and_flush(size_t i)
{
    check(parcel_rma_put(objects[i], 0, &i, sizeof i, PATIENCE_MS, &error));
    check(parcel_remote_flush(objects[i], PATIENCE_MS, &error));
}

static void close_remote(size_t i)
{
    parcel_remote_close(objects[i]);
}

static void make_team(size_t i)
{
    parcel_team *team = NULL;
    check(parcel_team_create(job, (parcel_peer[]){0, 1}, 2, i, &team, &error));
    objects[i] = team;
}

static void pass_barrier(size_t i)
{
    check(parcel_team_barrier(objects[i], NULL, PATIENCE_MS, &error));
}

static void free_team(size_t i)
{
    check(parcel_team_free(objects[i]));
}

static unsigned char *region_memory(size_t i)
{
    return memory + (count - 1 - i) * REGION_SIZE;
}

static void make_region(size_t i)
{
    parcel_region *region = NULL;
    check(parcel_register(port, region_memory(i), REGION_SIZE, 0, &region, &error));
    objects[i] = region;
}

static void free_region(size_t i)
{
    parcel_deregister(port, objects[i]);
}

static void hold(parcel *p, void *arg)
{
    (void)arg;
    check((others[held++] = parcel_keep(p)) != NULL ? 0 : PARCEL_ENOMEM);
}

static void count_outcome(const parcel_error *failure, void *arg)
{
    (void)failure, (void)arg;
    ended++;
}

static void count_reply(parcel *reply, const parcel_error *failure, void *arg)
{
    (void)reply;
    count_outcome(failure, arg);
}

static bool all_have_ended(void *arg)
{
    (void)arg;
    return ended == count;
}

static void await_outcomes_after_last(size_t i)
{
    if (i + 1 == count)
        check(parcel_wait(port, all_have_ended, NULL, PATIENCE_MS, &error));
}

static void lend(size_t i)
{
    parcel_chunk chunk = parcel_chunk_of(memory, MIB);
    check(parcel_post(port,
                      &(parcel_message){1, HOLD, .chunks = &chunk, .chunk_count = 1,
                                        .completion = {.done = count_outcome, .arg = &objects[i]}},
                      PATIENCE_MS, &error));
}

static void withdraw(size_t i)
{
    check(parcel_withdraw(port, 1, &objects[i], PARCEL_FOREVER));
    await_outcomes_after_last(i);
}

static void call(size_t i)
{
    check(parcel_call(port, &(parcel_message){.to = 1, .action = HOLD}, PATIENCE_MS, count_reply,
                      NULL, rkeys[i].opaque, PATIENCE_MS, &error));
}

static void cancel(size_t i)
{
    check(parcel_cancel(port, rkeys[i].opaque[0]));
    await_outcomes_after_last(i);
}

static void start_barrier(size_t i)
{
    check(parcel_team_barrier(job, &(parcel_completion){.done = count_outcome, .arg = &objects[i]},
                              0, &error));
}

static const struct kind {
    const char *name;
    void (*steps[3])(size_t i); /* make, use and end */
    uint64_t sharing;
    bool needs_windows, is_collective;
} kinds[] = {
    {"window", .steps = {make_window, revoke_window, free_window}},
    {"shared window", {make_window, revoke_window, free_window}, .sharing = PARCEL_RMA_SHARED},
    {"remote", {open_remote, put_and_flush, close_remote}, .needs_windows = true},
    {"shared remote",
     {open_remote, put_and_flush, close_remote},
     PARCEL_RMA_SHARED,
     .needs_windows = true},
    {"team", {make_team, pass_barrier, free_team}, .is_collective = true},
    {"region", .steps = {make_region, NULL, free_region}},
    {"lent send", .steps = {lend, NULL, withdraw}},
    {"call", .steps = {call, NULL, cancel}},
    {"collective", {start_barrier, NULL, await_outcomes_after_last}, .is_collective = true},
};

/* ---- Measuring ---- */

static void clear_up(const struct kind *kind)
{
    check(parcel_barrier(port, PATIENCE_MS, &error));
    check(parcel_on_body(port, HOLD, NULL, NULL));
    while (held > 0)
        parcel_release(others[--held]);
    for (size_t i = 0; i < count && kind->needs_windows && parcel_rank(port) == 1; i++)
        check(parcel_window_free(others[i], PATIENCE_MS, &error));
    check(parcel_drain(port, PATIENCE_MS, &error));
}

static void measure(const struct kind *kind)
{
    double microseconds[3] = {0};
    ended = 0;
    sharing = kind->sharing;
    check(parcel_on_body(port, HOLD, hold, NULL));
    if (kind->needs_windows)
        offer_windows();
    struct usage before = usage_now();
    struct usage most = before;
    check(parcel_barrier(port, PATIENCE_MS, &error));
    for (size_t step = 0; step < 3 && (parcel_rank(port) == 0 || kind->is_collective); step++) {
        uint64_t began = clock_now();
        for (size_t i = 0; i < count && kind->steps[step]; i++)
            kind->steps[step](i);
        microseconds[step] = (double)(clock_now() - began) / MICROSECOND / (double)count;
        most = step == 0 ? usage_now() : most;
    }
    clear_up(kind);
    if (parcel_rank(port) == 0)
        printf("%-14s %8zu %8.2f %8.2f %8.2f %8.0f %11ld %8ld\n", kind->name, count,
               microseconds[0], microseconds[1], microseconds[2],
               (most.bytes - before.bytes) / (double)count, most.descriptors - before.descriptors,
               most.mappings - before.mappings);
}

static void *take_touched(size_t size)
{
    void *block = malloc(size + 1);
    check(block ? 0 : PARCEL_ENOMEM);
    return memset(block, 1, size);
}

int main(int argc, char **argv)
{
    port = parcel_create();
    check(port ? parcel_set(port, "min_ranks", "2", &error) : PARCEL_ENOMEM);
    check(parcel_set(port, "backlog", "4G", &error));
    check(parcel_set(port, "send_budget", "16G", &error));
    check(parcel_start(port, PATIENCE_MS, &error));
    check(parcel_team_of_job(port, &job, PATIENCE_MS, &error));
    if (parcel_rank(port) == 0)
        printf("%-14s %8s %8s %8s %8s %8s %11s %8s\n", "kind", "count", "make us", "use us",
               "end us", "bytes", "descriptors", "mappings");
    for (int i = 1; i < argc; i++) {
        uint64_t wanted = 0;
        check(text_parse_count(argv[i], &wanted) && wanted > 0 && wanted <= 1 << 22
                  ? 0
                  : fail(&error, PARCEL_EINVAL, "each argument must be a count, up to 4194304"));
        count = wanted;
        objects = take_touched(count * sizeof *objects);
        others = take_touched(count * sizeof *others);
        rkeys = take_touched(count * sizeof *rkeys);
        memory = take_touched(max_u64(count * REGION_SIZE, MIB));
        for (const struct kind *kind = kinds; kind < kinds + count_of(kinds); kind++)
            measure(kind);
        free(objects);
        free(others);
        free(rkeys);
        free(memory);
    }
    check(parcel_close(port, PATIENCE_MS, &error));
    return 0;
}
