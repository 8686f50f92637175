/* Writes the sentences of errors. */
#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

PRINTF_LIKE(2, 0) static void append(parcel_error *error, const char *format, va_list arguments)
{
    size_t used = strlen(error->text);
    vsnprintf(error->text + used, sizeof error->text - used, format, arguments);
    text_make_printable(error->text + used);
}

static void begin(parcel_error *error, int code, parcel_peer peer)
{
    error->code = code;
    error->peer = peer;
    error->text[0] = '\0';
}

int fail(parcel_error *error, int code, const char *format, ...)
{
    if (!error)
        return code;
    va_list arguments;
    va_start(arguments, format);
    begin(error, code, PARCEL_NO_PEER);
    append(error, format, arguments);
    va_end(arguments);
    return code;
}

int fail_peer(parcel_error *error, int code, parcel_peer peer, const char *format, ...)
{
    if (!error)
        return code;
    va_list arguments;
    va_start(arguments, format);
    begin(error, code, peer);
    append(error, format, arguments);
    va_end(arguments);
    return code;
}

int fail_plainly(parcel_error *error, int code)
{
    return fail(error, code, "%s", parcel_strerror(code));
}

int fail_errno(parcel_error *error, int code, const char *doing)
{
    char buffer[128];
    return fail(error, code, "%s: %s", doing, strerror_r(errno, buffer, sizeof buffer));
}

void error_append(parcel_error *error, const char *format, ...)
{
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
}
