/* Describes the lanes' state, for someone who is looking into a stuck job. */
#pragma once

#include "lane/context.h"

/* It takes the locks itself. */
void dump_lanes(struct context *context, FILE *out);
