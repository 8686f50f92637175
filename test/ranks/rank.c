/* Runs the scenario named on the command line, and gives scenarios their checks. */
#include "rank.h"

#include "base/clock.h"
#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <unistd.h>

parcel_port *port;
parcel_peer rank;
size_t ranks;
_Thread_local parcel_error error;

static struct scenario *scenarios;

void scenario_add(struct scenario *scenario)
{
    scenario->next = scenarios;
    scenarios = scenario;
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: rank %" PRIu64 ", TEST_SEED=%" PRIu64 ": %s\n", file, line, rank,
            test_seed(), text);
    _exit(1);
}

void skip(const char *why)
{
    fprintf(stderr, "%s\n", why);
    _exit(STATUS_SKIPPED);
}

void check_status(const char *file, int line, const char *call, int status, int wanted,
                  const char *words)
{
    bool explained = status < 0 && error.code == status;
    if (wanted == 0 ? status < 0 : status != wanted)
        fail_at(file, line, "%s gave %d, not %d: %s", call, status, wanted,
                explained ? error.text : parcel_strerror(status));
    if (words && !(explained && strstr(error.text, words)))
        fail_at(file, line, "%s said \"%s\", without \"%s\"", call, error.text, words);
    if (words)
        error.code = 0;
}

void check_order(const char *file, int line, const char *claim, uint64_t low, uint64_t high,
                 bool must_be_equal)
{
    if (must_be_equal ? low != high : low > high)
        fail_at(file, line, "%s, but they are %" PRIu64 " and %" PRIu64, claim, low, high);
}

void create(const char *settings)
{
    char name[64];
    char value[64];
    port = parcel_create();
    CHECK(port);
    for (int used = 0; sscanf(settings, "%63[^=]=%63[^,]%n", name, value, &used) == 2;
         settings += used + (settings[used] == ','))
        OK(parcel_set(port, name, value, &error));
}

void start(void)
{
    OK(parcel_start(port, PATIENCE_MS, &error));
    if (!getenv("PARCEL_RANK")) { /* another launcher's job */
        rank = parcel_rank(port);
        ranks = parcel_ranks(port);
    }
    CHECK_EQUAL(parcel_rank(port), rank);
    CHECK_EQUAL(parcel_ranks(port), ranks);
}

void finish(void)
{
    OK(parcel_close(port, PATIENCE_MS, &error));
    port = NULL;
}

void barrier(void)
{
    OK(parcel_barrier(port, PATIENCE_MS, &error));
}

void drain(void)
{
    OK(parcel_drain(port, PATIENCE_MS, &error));
}

uint64_t counter(const char *name)
{
    uint64_t value = 0;
    OK(parcel_counter(port, name, &value));
    return value;
}

uint64_t size_option(const char *name)
{
    char text[64];
    uint64_t size = 0;
    OK(parcel_get(port, name, text, sizeof text));
    CHECK(text_parse_size(text, &size));
    return size;
}

struct goal {
    atomic_ulong *count;
    uint64_t wanted;
};

static bool is_reached(void *arg)
{
    const struct goal *goal = arg;
    return *goal->count >= goal->wanted;
}

void await_count(atomic_ulong *count, uint64_t wanted)
{
    if (parcel_wait(port, is_reached, &(struct goal){count, wanted}, PATIENCE_MS, &error) < 0)
        fail_at(__FILE__, __LINE__, "a count stopped at %lu of %" PRIu64, *count, wanted);
}

uint64_t packets(void)
{
    return counter("packets_injected") + counter("packets_sent") + counter("packets_gathered");
}

void count_parcel(parcel *p, void *count)
{
    (void)p;
    ++*(atomic_ulong *)count;
}

static void on_success(const parcel_error *failure, void *count)
{
    if (failure)
        fail_at(__FILE__, __LINE__, "an operation failed: %s", failure->text);
    ++*(atomic_ulong *)count;
}

parcel_completion count_success(atomic_ulong *count)
{
    return (parcel_completion){.done = on_success, .arg = count};
}

void post(parcel_message message)
{
    OK(parcel_post(port, &message, PATIENCE_MS, &error));
}

void compute_for(uint64_t milliseconds)
{
    struct timespec left = timespec_of(milliseconds * MILLISECOND);
    while (nanosleep(&left, &left) != 0)
        continue;
}

uint64_t entries_in(const char *path, const char *part)
{
    DIR *directory = opendir(path);
    uint64_t count = 0;
    CHECK(directory);
    for (const struct dirent *entry; (entry = readdir(directory)) != NULL;)
        count += strstr(entry->d_name, part) != NULL;
    closedir(directory);
    return count;
}

uint64_t status_bytes(const char *field)
{
    char line[256];
    uint64_t kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kibibytes = strtoull(line + strlen(field), NULL, 10);
    fclose(status);
    CHECK(kibibytes > 0);
    return kibibytes * KIB;
}

static void path_of(const char *name, char path[static PATH_MAX])
{
    CHECK(getenv("TEST_DIRECTORY"));
    snprintf(path, PATH_MAX, "%s/%s", getenv("TEST_DIRECTORY"), name);
}

void signal_outside(const char *name)
{
    char path[PATH_MAX];
    path_of(name, path);
    CHECK(close(creat(path, 0600)) == 0);
}

bool was_signalled(const char *name)
{
    char path[PATH_MAX];
    path_of(name, path);
    return access(path, F_OK) == 0;
}

void await_inside(const char *name)
{
    for (uint64_t deadline = deadline_after(PATIENCE_MS); !was_signalled(name);)
        if (parcel_progress(port, 1) < 0 || clock_now() > deadline)
            fail_at(__FILE__, __LINE__, "no rank signalled \"%s\"", name);
}

void let_others_go_first(parcel_peer last)
{
    for (parcel_peer other = 0; other < ranks; other++) {
        char name[32];
        snprintf(name, sizeof name, "%d has gone on", (int)other);
        if (other == rank)
            signal_outside(name);
        else if (rank == last)
            await_inside(name);
    }
}

void await_outside(const char *name)
{
    for (uint64_t deadline = deadline_after(PATIENCE_MS); !was_signalled(name); compute_for(1))
        if (clock_now() > deadline)
            fail_at(__FILE__, __LINE__, "no rank signalled \"%s\"", name);
}

int main(int argc, char **argv)
{
    rank = setting("PARCEL_RANK", 0);
    ranks = setting("PARCEL_SIZE", 1);
    for (const struct scenario *scenario = scenarios; scenario && argc == 2;
         scenario = scenario->next)
        if (strcmp(scenario->name, argv[1]) == 0) {
            scenario->run();
            finish();
            return 0;
        }
    fprintf(stderr, "name one of these scenarios:\n");
    for (const struct scenario *scenario = scenarios; scenario; scenario = scenario->next)
        fprintf(stderr, "  %s\n", scenario->name);
    return 2;
}
