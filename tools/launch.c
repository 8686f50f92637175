/* The launcher's loop: signals and the store's clients, until the last rank has gone. */
#include "launch.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/util.h"
#include "ofi/shm_files.h"
#include "placement.h"
#include "store/server.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE (2 * SECOND) /* between SIGTERM and SIGKILL */

enum {
    STATUS_CANNOT_LAUNCH = 125,
    STATUS_CANNOT_RUN = 126,
    STATUS_NOT_FOUND = 127,
    STATUS_SIGNALLED = 128
};

struct job {
    const struct launch *launch;
    char store[40], key[40];
    sigset_t original_mask;
    pid_t *pids; /* 0 once reaped */
    unsigned living;
    int status;
    bool is_ending;
    uint64_t kill_at;
};

static void set_number(const char *name, unsigned value)
{
    char text[16];
    snprintf(text, sizeof text, "%u", value);
    setenv(name, text, 1);
}

static _Noreturn void become_rank(const struct job *job, unsigned rank, pid_t launcher)
{
    const struct launch *launch = job->launch;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) /* it died before that took effect */
        _exit(STATUS_CANNOT_LAUNCH);
    sigprocmask(SIG_SETMASK, &job->original_mask, NULL);
    set_number("PARCEL_RANK", rank);
    set_number("PARCEL_SIZE", launch->ranks);
    setenv("PARCEL_STORE", job->store, 1);
    setenv("PARCEL_KEY", job->key, 1);
    if (launch->cores_per_rank > 0 && !placement_bind(rank, launch->ranks, launch->cores_per_rank))
        fprintf(stderr, "%s: rank %u could not be bound, and runs on any core\n", launch->name,
                rank);
    execvp(launch->program, launch->argv);
    int cause = errno;
    fprintf(stderr, "%s: cannot run %s: %s\n", launch->name, launch->program, strerror(cause));
    _exit(cause == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

static void signal_ranks(const struct job *job, int signal)
{
    for (unsigned rank = 0; rank < job->launch->ranks; rank++)
        if (job->pids[rank] > 0)
            kill(job->pids[rank], signal);
}

static void end_job(struct job *job, int status, int signal)
{
    signal_ranks(job, signal);
    if (job->status == 0)
        job->status = status;
    if (!job->is_ending)
        job->kill_at = clock_now() + GRACE;
    job->is_ending = true;
}

static void rank_ended(struct job *job, unsigned rank, int how)
{
    job->pids[rank] = 0;
    job->living--;
    if (how == 0 || job->is_ending)
        return;
    if (WIFSIGNALED(how))
        fprintf(stderr, "%s: rank %u was killed by signal %d (%s)\n", job->launch->name, rank,
                WTERMSIG(how), strsignal(WTERMSIG(how)));
    else
        fprintf(stderr, "%s: rank %u exited with status %d\n", job->launch->name, rank,
                WEXITSTATUS(how));
    int status = WIFSIGNALED(how) ? STATUS_SIGNALLED + WTERMSIG(how) : WEXITSTATUS(how);
    if (!job->launch->keeps_going)
        end_job(job, status, SIGTERM);
    else if (job->status == 0)
        job->status = status;
}

static void take_signals(struct job *job, int signals)
{
    struct signalfd_siginfo info;
    while (read(signals, &info, sizeof info) == sizeof info)
        if (info.ssi_signo != SIGCHLD)
            end_job(job, STATUS_SIGNALLED + (int)info.ssi_signo, (int)info.ssi_signo);
    int how;
    for (pid_t pid; (pid = waitpid(-1, &how, WNOHANG)) > 0;)
        for (unsigned rank = 0; rank < job->launch->ranks; rank++)
            if (job->pids[rank] == pid)
                rank_ended(job, rank, how);
}

static void start_ranks(struct job *job)
{
    pid_t launcher = getpid();
    fflush(NULL);
    for (; job->living < job->launch->ranks; job->living++) {
        pid_t pid = fork();
        if (pid == 0)
            become_rank(job, job->living, launcher);
        if (pid < 0) {
            fprintf(stderr, "%s: cannot start rank %u: %s\n", job->launch->name, job->living,
                    strerror(errno));
            end_job(job, STATUS_CANNOT_LAUNCH, SIGTERM);
            return;
        }
        job->pids[job->living] = pid;
    }
}

static void supervise(struct job *job, struct store_server *store, int signals)
{
    struct pollfd watched[] = {{signals, POLLIN, 0}, {store_server_descriptor(store), POLLIN, 0}};
    while (job->living > 0) {
        struct timespec timeout = timespec_of(time_until(job->kill_at, clock_now()));
        if (ppoll(watched, count_of(watched), job->kill_at == NEVER ? NULL : &timeout, NULL) == 0) {
            signal_ranks(job, SIGKILL);
            job->kill_at = NEVER;
        }
        store_server_serve(store);
        take_signals(job, signals);
    }
}

static int watch_signals(sigset_t *original_mask)
{
    static const int wanted[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < count_of(wanted); i++)
        sigaddset(&set, wanted[i]);
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, no rank could be waited for */
    sigprocmask(SIG_BLOCK, &set, original_mask);
    return signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

static bool name_job(struct job *job)
{
    struct random random = {0};
    uint64_t words[3];
    for (size_t i = 0; i < count_of(words); i++)
        if (!random_take(&random, &words[i]))
            return false;
    snprintf(job->store, sizeof job->store, "@parcel-%016" PRIx64, words[0]);
    snprintf(job->key, sizeof job->key, "%016" PRIx64 "%016" PRIx64, words[1], words[2]);
    return true;
}

int launch_job(const struct launch *launch)
{
    struct job job = {
        .launch = launch, .pids = calloc(launch->ranks, sizeof(pid_t)), .kill_at = NEVER};
    parcel_error error = {.text = "the system refused memory, a descriptor or a random number"};
    int signals = watch_signals(&job.original_mask);
    struct store_server *store = job.pids && signals >= 0 && name_job(&job)
                                     ? store_server_open(job.store, job.key, &error)
                                     : NULL;
    if (store) {
        start_ranks(&job);
        supervise(&job, store, signals);
        store_server_close(store);
        shm_files_sweep();
    } else {
        fprintf(stderr, "%s: %s\n", launch->name, error.text);
        job.status = STATUS_CANNOT_LAUNCH;
    }
    if (signals >= 0)
        close(signals);
    free(job.pids);
    return job.status;
}
