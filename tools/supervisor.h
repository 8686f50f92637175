/* The launcher's second process: the ranks' parent, and their store's server. */
#pragma once

#include "launch.h"
#include "relay.h"

#include <signal.h>
#include <sys/resource.h>

/* How the launcher was started, and so how the ranks should be. */
struct inheritance {
    sigset_t mask;
    sigset_t watched; /* blocked in both of its processes */
    struct rlimit files;
    pid_t group; /* that they must be in to use the terminal; 0 if there is none */
};

/* A signal that the first process has had. */
struct signal_message {
    int signal;
    int is_from_terminal; /* so the group has had it too */
};

/* Returns the job's status once it has no descendants left. If `signal_pipe` closes, it kills them.
 */
int supervise(const struct launch *launch, const struct inheritance *inheritance,
              struct relay *relay, int signal_pipe);
