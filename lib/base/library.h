/* Loads libfabric, OpenSSL and libpmix, which the library does only when it needs them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct library_function {
    void *pointer;    /* to a pointer to a function */
    const char *name; /* or name@version */
};

/* Takes the copy that the process has already, or else looks as the dynamic linker would for the
 * program itself: in its run path and LD_LIBRARY_PATH. Then it tries `directory`, where the build
 * found one, and last the system's. It is never unloaded. After a failure, dlerror() says why. */
bool library_load_functions(const char *name, const char *directory,
                            const struct library_function *wanted, size_t count);
