/* Passes on the ranks' output in whole lines, each labelled with its rank. */
#pragma once

#include <parcel/parcel.h>
#include <stdbool.h>

struct relay;

/* Makes the pipes. NULL on failure, with errno set. */
struct relay *relay_create(unsigned ranks);
/* After a fork, these put pipes in place of the process's output. */
void relay_attach_supervisor(struct relay *relay);
void relay_attach_rank(const struct relay *relay, unsigned rank);
/* Copies on a thread of its own, so that a slow reader holds up no signal. */
int relay_start(struct relay *relay, parcel_error *error);
/* Waits until every writer has gone, and frees it. Returns 0, or the errno of a write that failed.
 * NULL is ignored. */
int relay_finish(struct relay *relay);
