/* Finds descendants by the parent that /proc gives for each process. */
#include "descendants.h"

#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

enum { DEEPEST = 1000 };

bool descendants_are_listed(void)
{
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

/* 0 if it has gone. */
static pid_t parent_of(pid_t pid)
{
    char path[40];
    char facts[160];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const char *name_end = file_read_text(path, facts, sizeof facts) ? strrchr(facts, ')') : NULL;
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static bool is_descendant(pid_t pid, pid_t self)
{
    for (int depth = 0; pid > 1 && depth < DEEPEST; depth++)
        if ((pid = parent_of(pid)) == self)
            return true;
    return false;
}

/* Returns how many took the signal. */
static size_t signal_all(int signal, pid_t spared)
{
    pid_t self = getpid();
    size_t count = 0;
    DIR *processes = descendants_are_listed() ? opendir("/proc") : NULL;
    for (const struct dirent *entry; processes && (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        count += is_descendant(pid, self) && getpgid(pid) != spared && kill(pid, signal) == 0;
    }
    if (processes)
        closedir(processes);
    return count;
}

void descendants_signal(int signal, pid_t spared)
{
    signal_all(signal, spared);
}

/* One may start another just before it is killed, so it looks again until there are none. */
void descendants_kill(void)
{
    for (pid_t ended; (ended = waitpid(-1, NULL, WNOHANG)) >= 0;)
        if (ended == 0 && (signal_all(SIGKILL, 0) == 0 || (wait(NULL) < 0 && errno == ECHILD)))
            return;
}
