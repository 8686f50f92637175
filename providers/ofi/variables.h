/* Environment variables that last for one set-up of libfabric, since some things can be asked of it
 * in no other way. One thread at a time may use these. */
#pragma once

#include <stdbool.h>

void variables_begin(void);
/* Adds "NAME=value", which must never be freed, unless the user has set NAME. Returns whether. */
bool variables_suggest(const char *assignment);

void variables_end(void);
