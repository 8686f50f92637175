/* How a simulator fails: with the command that replays the schedule. */
#pragma once

#include "base/util.h"

/* It needs a `world` with the schedule's seed. */
#define REQUIRE(claim, ...) ((claim) ? (void)0 : fail_with_replay(world.seed, __VA_ARGS__))

_Noreturn void fail_with_replay(uint64_t seed, const char *format, ...) PRINTF_LIKE(2, 3);
