/* parcel-bench's tests of many threads and ranks, on MPI. */
#pragma once

#include "settings.h"

void many_run(const struct settings *given);
void one_sided_run(const struct settings *settings);
