/* What the tools that use a store share: its address and key, and waiting to be stopped. */
#pragma once

#include <signal.h>

/* NULL if it is unset or blank. */
const char *variable_unless_blank(const char *name);
/* `given` if it is not NULL, or else PARCEL_STORE. */
const char *store_address_or_exit(const char *given);
/* From the file if it is not NULL, or else PARCEL_KEY or PARCEL_KEY_FILE: never from argv, which
 * others can read. */
const char *access_key_or_exit(const char *file);

/* For a server: blocks SIGINT and SIGTERM, before any thread starts; and prints a line, and waits
 * for one of them. */
sigset_t block_endings(void);
void announce_and_await(const char *line, const sigset_t *endings);
