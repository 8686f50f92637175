/* Binds a rank to cores. */
#pragma once

#include <stdbool.h>

/* Gives this process up to `most_cores` neighbouring cores, out of those that it may use now. If
 * there are more ranks than cores, they take turns round the cores. */
bool placement_bind(unsigned rank, unsigned ranks, unsigned most_cores);
