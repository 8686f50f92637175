/* What the environment asks of a test run. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { STATUS_SKIPPED = 77 };

static inline uint64_t setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 10) : fallback;
}

static inline uint64_t test_seed(void)
{
    return setting("TEST_SEED", 1);
}

static inline bool is_provider(const char *name)
{
    const char *provider = getenv("PARCEL_PROVIDER");
    return provider && strcmp(provider, name) == 0;
}

/* TEST_THOROUGH=1 gives the scenarios their full counts and times. */
static inline uint64_t quick_or_thorough(uint64_t quick, uint64_t thorough)
{
    return setting("TEST_THOROUGH", 0) ? thorough : quick;
}

/* TEST_SLOW=1 says that a sanitizer or an emulator distorts time and memory. */
static inline bool is_slow_machine(void)
{
    return setting("TEST_SLOW", 0);
}

/* How long a wait that must succeed may take. A job's watchdog allows twice that, so that a hang
 * ends with the library's own account of it. */
static inline int patience_seconds(void)
{
    return (int)setting("TEST_PATIENCE", quick_or_thorough(is_slow_machine() ? 240 : 90, 900));
}
