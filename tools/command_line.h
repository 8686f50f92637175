/* What the tools' command lines have in common. */
#pragma once

#include "base/util.h"

#include <parcel/store.h>

enum { STATUS_USAGE = 2 };

/* Each of these exits, with a message, at a value that will not do. */
_Noreturn void flag_refuse(const char *flag, const char *value, const char *takes);
uint64_t flag_count(const char *flag, const char *text, uint64_t least, uint64_t most);
/* The index of `text` in a list that ends with NULL. */
size_t flag_choice(const char *flag, const char *text, const char *const *choices);
/* For --key, which would otherwise pass for --key-file. */
_Noreturn void flag_refuse_key(void);
/* In nanoseconds. A bare number is seconds. */
uint64_t flag_duration(const char *flag, const char *text);
/* For --help, and for a flag that getopt has complained of. */
_Noreturn void usage_exit(const char *usage, bool was_asked_for);
_Noreturn void tool_fail(int status, const char *format, ...) PRINTF_LIKE(2, 3);
void tool_warn(const char *format, ...) PRINTF_LIKE(1, 2);
