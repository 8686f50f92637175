/* Runs the built programs for a test, under a watchdog. */
#pragma once

#include "base/util.h"
#include "support/setting.h"

#include <criterion/criterion.h>

struct outcome {
    int status;
    char output[32768]; /* both streams */
};

/* Runs a shell command, with $SOURCE and $BUILD set to those directories, the tools on the PATH,
 * and $TEST_DIRECTORY empty. The result lasts until the next call. */
const struct outcome *run(const char *format, ...) PRINTF_LIKE(1, 2);
/* The same under test/hosts, with some variables set; or skips the test if that cannot be. */
const struct outcome *run_on_hosts(const char *variables, unsigned hosts, const char *command);
/* `words` must be in its output. */
void expect(const struct outcome *outcome, int status, const char *words);
void skip_if_asked(const struct outcome *outcome);
/* Runs one of ranks/ on the provider that PARCEL_PROVIDER names. */
void run_scenario(const char *name, unsigned ranks);

#define SCENARIO_TEST(suite, name, ranks)                                                          \
    Test(suite, name)                                                                              \
    {                                                                                              \
        run_scenario(#name, ranks);                                                                \
    }
