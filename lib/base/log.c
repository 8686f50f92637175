/* Writes log lines, each in one piece so that ranks sharing a terminal do not mix them. */
#include "base/log.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void log_line(const struct log *log, enum log_level level, const char *format, ...)
{
    static const char *const labels[] = {"", "warn", "info", "debug"};
    if (level > log->level)
        return;
    char text[640];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_make_printable(text);
    fprintf(stderr, "parcel[%" PRIu64 "] %s: %s\n", log->rank, labels[level], text);
}
