/* Signals all that a process has started, however many shells and sessions deep. It must be a
 * subreaper, so that orphans stay its descendants. */
#pragma once

void descendants_signal(int signal);
/* Returns once they have all gone. */
void descendants_kill(void);
