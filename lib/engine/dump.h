/* Describes an engine's state, for someone who is looking into a stuck job. */
#pragma once

#include <stdio.h>

struct engine;

/* These take the locks themselves. `provider` names the fabric. */
void dump_peers(struct engine *engine, const char *provider, FILE *out);
void dump_lanes(struct engine *engine, FILE *out);
