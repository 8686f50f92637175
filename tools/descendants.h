/* Signals all that a process has started, however many shells and sessions deep. It must be a
 * subreaper, so that orphans stay its descendants. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* False if /proc is missing, or is that of another PID namespace. The next two then do nothing. */
bool descendants_are_listed(void);
/* Those in the process group `spared`, if it is not 0, are left out. */
void descendants_signal(int signal, pid_t spared);
/* Returns once they have all gone. */
void descendants_kill(void);
void descendants_visit(pid_t ancestor, void (*visit)(pid_t pid, void *arg), void *arg);
/* As ps shows it; 0 for a process that has gone. */
char process_state(pid_t pid);
