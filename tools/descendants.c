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

/* Its state's letter and its parent; or zeroes if it has gone. */
static pid_t read_facts(pid_t pid, char *state)
{
    char path[40];
    char facts[160];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    const char *name_end = file_read_text(path, facts, sizeof facts) ? strrchr(facts, ')') : NULL;
    bool is_there = name_end && strlen(name_end) > 4;
    *state = (char)(is_there ? name_end[2] : 0);
    return is_there ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

char process_state(pid_t pid)
{
    char state = 0;
    read_facts(pid, &state);
    return state;
}

static bool is_descendant(pid_t pid, pid_t self)
{
    for (int depth = 0; pid > 1 && depth < DEEPEST; depth++)
        if ((pid = read_facts(pid, &(char){0})) == self)
            return true;
    return false;
}

void descendants_visit(pid_t ancestor, void (*visit)(pid_t pid, void *arg), void *arg)
{
    DIR *processes = descendants_are_listed() ? opendir("/proc") : NULL;
    for (const struct dirent *entry; processes && (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_descendant(pid, ancestor))
            visit(pid, arg);
    }
    if (processes)
        closedir(processes);
}

struct signalling {
    int signal;
    pid_t spared;
    size_t count;
};

static void signal_one(pid_t pid, void *arg)
{
    struct signalling *signalling = arg;
    signalling->count += getpgid(pid) != signalling->spared && kill(pid, signalling->signal) == 0;
}

/* Returns how many took the signal. */
static size_t signal_all(int signal, pid_t spared)
{
    struct signalling signalling = {signal, spared, 0};
    descendants_visit(getpid(), signal_one, &signalling);
    return signalling.count;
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
