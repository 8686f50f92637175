/* Starts the ranks, and ends the job at a failure, a signal or the time-out. */
#include "supervisor.h"

#include "attach.h"
#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "descendants.h"
#include "job/boot/environment.h"
#include "job/boot/job_info.h"
#include "ofi/shm_files.h"
#include "placement.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define USUAL_GRACE (2 * SECOND)               /* between SIGTERM and SIGKILL */
#define TIME_BETWEEN_LOOKS (200 * MILLISECOND) /* at whether the launcher is stopped */

static const struct signal_message terminate = {SIGTERM, false};

struct job {
    const struct launch *launch;
    const struct inheritance *inheritance;
    struct relay *relay;
    struct job_info info;
    pid_t *pids; /* 0 once reaped */
    unsigned living;
    int status;
    struct bytes notices;
    bool is_ending, is_over, is_suspended;
    uint64_t alarm; /* the time-out; or once it is ending, the end of the grace */
};

/* ---- In each rank's process ---- */

static void set_number(const char *name, unsigned value)
{
    char text[16];
    snprintf(text, sizeof text, "%u", value);
    setenv(name, text, 1);
}

static _Noreturn void become_rank(const struct job *job, unsigned rank, pid_t supervisor)
{
    const struct launch *launch = job->launch;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Yama keeps siblings from copying to each other. This admits our descendants, and no others.
     */
    prctl(PR_SET_PTRACER, supervisor);
    if (getppid() != supervisor) /* it died before that took effect */
        _exit(STATUS_CANNOT_LAUNCH);
    if (job->inheritance->group)
        setpgid(0, job->inheritance->group);
    if (rank > 0)
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (job->relay)
        relay_attach_rank(job->relay, rank);
    if (launch_has_happened())
        unsetenv(OUTERMOST_VARIABLE);
    else
        setenv(OUTERMOST_VARIABLE, "1", 1);
    set_number("PARCEL_RANK", rank);
    set_number("PARCEL_SIZE", launch->ranks);
    setenv("PARCEL_STORE", job->info.store, 1);
    setenv("PARCEL_KEY", job->info.key, 1);
    if (launch->cores_per_rank > 0 && !placement_bind(rank, launch->ranks, launch->cores_per_rank))
        fprintf(stderr, "%s: rank %u could not be bound, and runs on any core\n", launch->name,
                rank);
    setrlimit(RLIMIT_NOFILE, &job->inheritance->files);
    sigprocmask(SIG_SETMASK, &job->inheritance->mask, NULL);
    execvp(launch->program, launch->argv);
    int cause = errno;
    fprintf(stderr, "%s: cannot run %s: %s\n", launch->name, launch->program, strerror(cause));
    _exit(cause == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}

/* ---- In the supervisor ---- */

/* It waits until standard error has room, so that a slow reader cannot hold up the job's end. */
PRINTF_LIKE(2, 3) static void notify(struct job *job, const char *format, ...)
{
    char text[sizeof(parcel_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const char *parts[] = {job->launch->name, ": ", text, "\n"};
    for (size_t i = 0; i < count_of(parts); i++)
        bytes_append(&job->notices, parts[i], strlen(parts[i]));
}

static void print_notices(struct job *job)
{
    ssize_t put = write(STDERR_FILENO, job->notices.data, min_u64(job->notices.size, PIPE_BUF));
    bytes_consume(&job->notices, put > 0 ? (size_t)put : job->notices.size);
}

static void signal_ranks(const struct job *job, int signal, pid_t spared)
{
    for (unsigned rank = 0; rank < job->launch->ranks; rank++)
        if (job->pids[rank] > 0 && (spared == 0 || getpgid(job->pids[rank]) != spared))
            kill(job->pids[rank], signal);
}

static void end_job(struct job *job, int status, struct signal_message message)
{
    /* The cause stands above whatever the ranks say of their end, unless stderr is full. */
    while (job->notices.size > 0 && poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, 0) == 1)
        print_notices(job);
    pid_t spared = message.is_from_terminal ? job->inheritance->group : 0;

    if (descendants_are_listed())
        descendants_signal(message.signal, spared);
    else
        signal_ranks(job, message.signal, spared);
    if (job->status == 0)
        job->status = status;
    if (!job->is_ending)
        job->alarm = clock_now() + (job->launch->grace ? job->launch->grace : USUAL_GRACE);
    job->is_ending = true;
}

static void rank_ended(struct job *job, unsigned rank, int how)
{
    job->pids[rank] = 0;
    job->living--;
    if (how == 0 || job->is_ending)
        return;
    if (WIFSIGNALED(how))
        notify(job, "rank %u was killed by signal %d (%s)", rank, WTERMSIG(how),
               strsignal(WTERMSIG(how)));
    else
        notify(job, "rank %u exited with status %d", rank, WEXITSTATUS(how));
    int status = WIFSIGNALED(how) ? STATUS_SIGNALLED + WTERMSIG(how) : WEXITSTATUS(how);
    if (!job->launch->keeps_going)
        end_job(job, status, terminate);
    else if (job->status == 0)
        job->status = status;
}

/* `first` is 0, or the child whose end was signalled: it died before those that
 * may have followed. */
static void reap(struct job *job, pid_t first)
{
    int how;
    pid_t pid = first > 0 ? waitpid(first, &how, WNOHANG) : 0;
    for (pid = pid > 0 ? pid : waitpid(-1, &how, WNOHANG); pid > 0;
         pid = waitpid(-1, &how, WNOHANG))
        for (unsigned rank = 0; rank < job->launch->ranks; rank++)
            if (job->pids[rank] == pid)
                rank_ended(job, rank, how);
    job->is_over |= pid < 0;
    if (!job->is_over && job->living == 0 && !job->is_ending)
        end_job(job, 0, terminate); /* what the ranks have left running */
}

static void forward_signal(struct job *job, struct signal_message message)
{
    if (message.signal == SIGUSR1 || message.signal == SIGUSR2)
        signal_ranks(job, message.signal, 0);
    else
        end_job(job, STATUS_SIGNALLED + message.signal, message);
}

static void take_events(struct job *job, int signal_pipe, int signals)
{
    struct signal_message message;
    struct signalfd_siginfo info;
    ssize_t got;
    while ((got = read(signal_pipe, &message, sizeof message)) == sizeof message)
        forward_signal(job, message);
    job->is_over |= got == 0;
    while (read(signals, &info, sizeof info) == sizeof info) {
        if (info.ssi_signo == SIGCHLD)
            reap(job, (pid_t)info.ssi_pid);
        else
            forward_signal(job, (struct signal_message){(int)info.ssi_signo, false});
    }
    if (clock_now() < job->alarm)
        return;
    job->is_over |= job->is_ending;
    if (!job->is_ending) {
        notify(job, "the job has run for its --timeout of %s",
               text_of_duration(job->launch->timeout).text);
        if (job->launch->reports)
            attach_report_job(job->pids, job->launch->ranks, &job->notices);
        end_job(job, STATUS_TIMED_OUT, terminate);
    }
}

/* No signal says that a parent has stopped, and SIGSTOP cannot be caught and passed on. */
static void stop_and_continue_with_launcher(struct job *job)
{
    bool is_stopped = descendants_are_listed() && process_state(getppid()) == 'T';
    if (is_stopped != job->is_suspended)
        descendants_signal(is_stopped ? SIGSTOP : SIGCONT, job->inheritance->group);
    job->is_suspended = is_stopped;
}

static void start_ranks(struct job *job)
{
    pid_t supervisor = getpid();
    for (; job->living < job->launch->ranks; job->living++) {
        pid_t pid = fork();
        if (pid == 0)
            become_rank(job, job->living, supervisor);
        if (pid < 0) {
            parcel_error error;
            fail_to_spawn(&error, "fork");
            notify(job, "cannot start rank %u: %s", job->living, error.text);
            end_job(job, STATUS_CANNOT_LAUNCH, terminate);
            return;
        }
        job->pids[job->living] = pid;
    }
}

/* It leaves the launcher's process group, so that killing that group leaves it to clear up. */
static void leave_process_group(struct relay *relay)
{
    sigset_t harmless;
    sigemptyset(&harmless);
    sigaddset(&harmless, SIGTTOU);
    sigaddset(&harmless, SIGPIPE);
    sigprocmask(SIG_BLOCK, &harmless, NULL);
    setpgid(0, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "parcel-warden");
    if (relay)
        relay_attach_supervisor(relay);
}

static int open_store(const struct job_info *info, struct store_server **store, parcel_error *error)
{
    struct server_request request = {.address = info->store};
    int status = credentials_create(&(struct credentials_request){.key = info->key},
                                    &request.credentials, error);
    if (status == 0)
        status = store_server_open(&request, store, error);
    credentials_drop(request.credentials);
    return status;
}

int supervise(const struct launch *launch, const struct inheritance *inheritance,
              struct relay *relay, int signal_pipe)
{
    struct job job = {launch, inheritance, relay, .pids = calloc(launch->ranks, sizeof(pid_t)),
                      .alarm = launch->timeout ? clock_now() + launch->timeout : NEVER};
    parcel_error error = {.text = "the system refused memory or a descriptor"};
    struct store_server *store = NULL;
    leave_process_group(relay);
    int signals = signalfd(-1, &inheritance->watched, SFD_CLOEXEC | SFD_NONBLOCK);
    if (!job.pids || signals < 0 || job_info_invent(&job.info, &error) < 0 ||
        open_store(&job.info, &store, &error) < 0) {
        fprintf(stderr, "%s: %s\n", launch->name, error.text);
        free(job.pids);
        return STATUS_CANNOT_LAUNCH;
    }
    start_ranks(&job);
    struct pollfd watched[] = {{signals, POLLIN, 0},
                               {signal_pipe, POLLIN, 0},
                               {store_server_descriptor(store), POLLIN, 0},
                               {-1, POLLOUT, 0}};
    while (!job.is_over) {
        watched[3].fd = job.notices.size > 0 ? STDERR_FILENO : -1;
        poll(watched, count_of(watched),
             milliseconds_until(min_u64(job.alarm, clock_now() + TIME_BETWEEN_LOOKS)));
        if (watched[3].revents)
            print_notices(&job);
        store_server_serve(store);
        stop_and_continue_with_launcher(&job);
        take_events(&job, signal_pipe, signals);
    }
    descendants_kill();
    shm_files_sweep();
    while (job.notices.size > 0)
        print_notices(&job);
    store_server_close(store, 0);
    free(job.pids);
    return job.status;
}
