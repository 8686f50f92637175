/* Starts threads, and names the limits that can refuse one. */
#include "base/thread.h"

#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

static bool read_count(const char *directory, const char *name, uint64_t *count)
{
    char path[PATH_MAX + 32];
    char text[32];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    bool is_read = file && fgets(text, sizeof text, file) && text_parse_count(text, count);
    if (file)
        fclose(file);
    return is_read;
}

/* The directory of the cgroup that counts this process's threads, in version 1 or else 2. */
static void find_cgroup(char directory[PATH_MAX])
{
    char line[PATH_MAX - 32];
    FILE *file = fopen("/proc/self/cgroup", "re");
    snprintf(directory, PATH_MAX, "/sys/fs/cgroup");
    while (file && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        const char *controller = strstr(line, ":pids:");
        if (controller) {
            snprintf(directory, PATH_MAX, "/sys/fs/cgroup/pids%s", controller + strlen(":pids:"));
            break;
        }
        if (text_after(line, "0::"))
            snprintf(directory, PATH_MAX, "/sys/fs/cgroup%s", line + strlen("0::"));
    }
    if (file)
        fclose(file);
}

/* Every ancestor's limit applies too, so this names the one with the least room. */
static void append_cgroup_limit(parcel_error *error)
{
    char directory[PATH_MAX];
    uint64_t least_room = UINT64_MAX;
    uint64_t tightest = 0;
    find_cgroup(directory);
    for (char *end = strchr(directory, '\0'); end; end = strrchr(directory, '/')) {
        uint64_t most = 0;
        uint64_t used = 0;
        *end = '\0';
        if (read_count(directory, "pids.max", &most) &&
            read_count(directory, "pids.current", &used) &&
            most - min_u64(used, most) < least_room) {
            least_room = most - min_u64(used, most);
            tightest = most;
        }
    }
    if (least_room != UINT64_MAX)
        error_append(error, "; the cgroup's limit on tasks is %" PRIu64 " (raise its pids.max)",
                     tightest);
}

int fail_to_spawn(parcel_error *error, const char *doing)
{
    struct rlimit limit;
    fail_errno(error, PARCEL_ESYSTEM, doing);
    if (errno != EAGAIN)
        return PARCEL_ESYSTEM;
    append_cgroup_limit(error);
    if (getrlimit(RLIMIT_NPROC, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        error_append(error,
                     "; the limit on this user's processes and threads is %" PRIu64
                     " (raise it with ulimit -u)",
                     (uint64_t)limit.rlim_cur);
    return PARCEL_ESYSTEM;
}

/* glibc says EAGAIN too when it cannot map the stack, whose size is the limit on the stack. */
static int fail_to_start(parcel_error *error, int cause)
{
    struct rlimit stack;
    errno = cause;
    fail_to_spawn(error, "cannot start a thread");
    if (cause != EAGAIN)
        return PARCEL_ESYSTEM;
    error_append_limit(error, ENOMEM);
    if (getrlimit(RLIMIT_STACK, &stack) == 0 && stack.rlim_cur != RLIM_INFINITY)
        error_append(error, "; each thread's stack takes %s (ulimit -s)",
                     text_of_size(stack.rlim_cur).text);
    return PARCEL_ESYSTEM;
}

/* A new thread inherits its creator's signal mask, so the mask is set around its creation. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg,
                 parcel_error *error)
{
    /* A fault in a handler must still reach the application's crash reporter. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS};
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (size_t i = 0; i < count_of(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int result = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != 0)
        return fail_to_start(error, result);
    pthread_setname_np(*thread, name);
    return 0;
}
