/* Loads libfabric, OpenSSL and libpmix, which the library does only when it needs them. */
#pragma once

/* Takes the copy that the process has already, or else looks as the dynamic linker would for the
 * program itself: in its run path and LD_LIBRARY_PATH. Then it tries `directory`, where the build
 * found one, and last the system's. It is never unloaded. NULL on failure, as for dlopen. */
void *library_load(const char *name, const char *directory);
