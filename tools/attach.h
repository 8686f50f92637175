/* Asks live ports for their reports. */
#pragma once

#include "base/bytes.h"

#include <parcel/parcel.h>
#include <sys/types.h>

/* Adds the answer of each port of a process to `text`. Fails with ENOENT if it has none, or with
 * ETIMEDOUT, and a sentence that lacks its subject. */
int attach_ask(pid_t pid, const char *topic, struct bytes *text, parcel_error *error);
/* Adds the likely causes of a job's hang, and then each rank's state. A rank's port may be in a
 * process that the rank has started. A pid of 0 is skipped. */
void attach_report_job(const pid_t *ranks, unsigned count, struct bytes *text);
