/* Signals all that a process has started, however many shells and sessions deep. It must be a
 * subreaper, so that orphans stay its descendants. */
#pragma once

#include <sys/types.h>

/* Those in the process group `spared`, if it is not 0, are left out. */
void descendants_signal(int signal, pid_t spared);
/* Returns once they have all gone. */
void descendants_kill(void);
