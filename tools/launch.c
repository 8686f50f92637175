/* The launcher is two processes, so that either can clear up after the other is killed. This one
 * stays in front: it passes signals to the supervisor, and relays labelled output. */
#include "launch.h"

#include "base/files.h"
#include "base/thread.h"
#include "descendants.h"
#include "job/boot/environment.h"
#include "ofi/shm_files.h"
#include "supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

bool launch_has_happened(void)
{
    struct environment environment;
    return environment_read(&environment, false, (struct port_range){0}, NULL) < 0 ||
           environment.marker;
}

static void block_signals(struct inheritance *inheritance)
{
    static const int wanted[] = {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    sigemptyset(&inheritance->watched);
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++) {
        struct sigaction now;
        /* One that was ignored, as under nohup, stays ignored. */
        if (wanted[i] == SIGCHLD ||
            (sigaction(wanted[i], NULL, &now) == 0 && now.sa_handler != SIG_IGN))
            sigaddset(&inheritance->watched, wanted[i]);
    }
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, no rank could be waited for */
    sigprocmask(SIG_BLOCK, &inheritance->watched, &inheritance->mask);
}

static int await_supervisor(pid_t supervisor, int signal_pipe, const sigset_t *watched,
                            bool *was_interrupted)
{
    int how = 0;
    for (pid_t ended; (ended = waitpid(-1, &how, WNOHANG)) != supervisor;) {
        siginfo_t info;
        if (ended > 0 || sigwaitinfo(watched, &info) < 0 || info.si_signo == SIGCHLD)
            continue;
        *was_interrupted |= info.si_signo == SIGINT;
        struct signal_message message = {info.si_signo,
                                         info.si_code == SI_KERNEL && info.si_signo != SIGHUP};
        if (write(signal_pipe, &message, sizeof message) < 0)
            kill(supervisor, info.si_signo);
    }
    return how;
}

int launch_job(const struct launch *launch)
{
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct inheritance inheritance = {.group = terminal >= 0 ? getpgrp() : 0};
    bool was_interrupted = false;
    parcel_error error;
    close_if_open(terminal);
    int signal_pipe[2] = {-1, -1};
    getrlimit(RLIMIT_NOFILE, &inheritance.files);
    setrlimit(RLIMIT_NOFILE,
              &(struct rlimit){inheritance.files.rlim_max, inheritance.files.rlim_max});
    block_signals(&inheritance);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);
    struct relay *relay = launch->labels ? relay_create(launch->ranks) : NULL;
    pid_t supervisor =
        (relay || !launch->labels) && pipe2(signal_pipe, O_CLOEXEC | O_NONBLOCK) == 0 ? fork() : -1;
    if (supervisor < 0) {
        fail_to_spawn(&error, "cannot start the job");
        fprintf(stderr, "%s: %s\n", launch->name, error.text);
        relay_finish(relay);
        return STATUS_CANNOT_LAUNCH;
    }
    if (supervisor == 0) {
        close(signal_pipe[1]);
        _exit(supervise(launch, &inheritance, relay, signal_pipe[0]));
    }
    if (relay && relay_start(relay, &error) < 0) {
        fprintf(stderr, "%s: %s\n", launch->name, error.text);
        kill(supervisor, SIGKILL);
    }
    int how = await_supervisor(supervisor, signal_pipe[1], &inheritance.watched, &was_interrupted);
    if (WIFSIGNALED(how)) {
        descendants_kill();
        shm_files_sweep();
    }
    close(signal_pipe[0]);
    close(signal_pipe[1]);
    sigprocmask(SIG_SETMASK, &inheritance.mask, NULL);
    int cause = relay_finish(relay);
    if (was_interrupted)
        raise(SIGINT); /* a shell ends its loop only for a child that has died of it */
    if (cause != 0) {
        fprintf(stderr, "%s: some output was lost: %s\n", launch->name, strerror(cause));
        if (how == 0)
            return STATUS_CANNOT_LAUNCH;
    }
    return WIFSIGNALED(how) ? STATUS_SIGNALLED + WTERMSIG(how) : WEXITSTATUS(how);
}
