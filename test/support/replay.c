/* Prints a simulator's failure. */
#include "support/replay.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail_with_replay(uint64_t seed, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "replay with TEST_SEED=%" PRIu64 " TEST_SCHEDULES=1: ", seed);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(1);
}
