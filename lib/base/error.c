/* Writes the sentences of errors. */
#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

static const char *const descriptions[] = {
    [0] = "success",
    [-PARCEL_EAGAIN] = "the backlog is full: make progress, then try again",
    [-PARCEL_ETIMEDOUT] = "timed out",
    [-PARCEL_EINVAL] = "invalid argument",
    [-PARCEL_ESTATE] = "not allowed in the port's present state, or inside a callback",
    [-PARCEL_ENOMEM] = "out of memory",
    [-PARCEL_ETOOBIG] = "the parcel is larger than the receiver's max_parcel option",
    [-PARCEL_EEXIST] = "already registered",
    [-PARCEL_ENOACTION] = "the receiver has no handler for the action",
    [-PARCEL_EPEER] = "the peer is lost, or has left",
    [-PARCEL_EFABRIC] = "the fabric provider is missing or has failed",
    [-PARCEL_EJOB] = "the job's ranks could not be found, or do not match",
    [-PARCEL_ECLOSED] = "the port closed first",
    [-PARCEL_ESTOPPED] = "the port was asked to stop",
    [-PARCEL_ESYSTEM] = "the operating system refused a resource",
    [-PARCEL_EREMOTE] = "the call's handler answered with an error",
    [-PARCEL_ENOREPLY] = "the call's handler gave no answer",
    [-PARCEL_ECANCELED] = "the call was cancelled",
    [-PARCEL_EABORTED] = "the port was aborted",
    [-PARCEL_EREFUSED] = "the other port refused to connect",
    [-PARCEL_ENOENT] = "there is nothing of that name",
    [-PARCEL_EDIFFERS] = "the key holds another value than the one expected",
    [-PARCEL_ESTORE] = "the store is lost",
};

const char *parcel_strerror(int code)
{
    bool known = code <= 0 && code > -(int)count_of(descriptions);
    return known ? descriptions[-code] : "unknown error code";
}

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
