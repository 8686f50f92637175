/* Parses flags' values, and reports what is wrong with them. */
#include "command_line.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

PRINTF_LIKE(1, 0) static void complain(const char *format, va_list arguments)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    text_make_printable(text);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, text);
}

void tool_warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
}

void tool_fail(int status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(format, arguments);
    va_end(arguments);
    exit(status);
}

void flag_refuse(const char *flag, const char *value, const char *takes)
{
    tool_fail(STATUS_USAGE, "%s cannot be \"%.200s\": it takes %s", flag, value, takes);
}

uint64_t flag_count(const char *flag, const char *text, uint64_t least, uint64_t most)
{
    char takes[80];
    uint64_t count;
    if (text_parse_count(text, &count) && count >= least && count <= most)
        return count;
    snprintf(takes, sizeof takes, "a whole number from %" PRIu64 " to %" PRIu64, least, most);
    flag_refuse(flag, text, takes);
}

size_t flag_choice(const char *flag, const char *text, const char *const *choices)
{
    char trimmed[32];
    parcel_error takes = {0};
    for (size_t i = 0; choices[i]; i++) {
        if (text_trim(text, trimmed, sizeof trimmed) && text_is_word(trimmed, choices[i]))
            return i;
        error_append(&takes, "%s%s", i == 0 ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
    }
    flag_refuse(flag, text, takes.text);
}

void flag_refuse_key(void)
{
    tool_fail(STATUS_USAGE, "others can read a command line: use PARCEL_KEY or --key-file");
}

uint64_t flag_duration(const char *flag, const char *text)
{
    char with_unit[64];
    uint64_t nanoseconds;
    snprintf(with_unit, sizeof with_unit, "%s s", text);
    if ((!text_parse_duration(with_unit, &nanoseconds) &&
         !text_parse_duration(text, &nanoseconds)) ||
        nanoseconds > 24 * 86400 * SECOND)
        flag_refuse(flag, text, "a time of up to 24 days, such as 30, 500ms or 10min");
    return nanoseconds;
}

void usage_exit(const char *usage, bool was_asked_for)
{
    fputs(usage, was_asked_for ? stdout : stderr);
    exit(was_asked_for ? 0 : STATUS_USAGE);
}
