/* Writes the sentences of errors. */
#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <sys/resource.h>

PRINTF_LIKE(2, 0) static void append(parcel_error *error, const char *format, va_list arguments)
{
    size_t used = strlen(error->text);
    vsnprintf(error->text + used, sizeof error->text - used, format, arguments);
    text_make_printable(error->text + used);
}

int fail_peer(parcel_error *error, int code, parcel_peer peer, const char *format, ...)
{
    if (!error)
        return code;
    error->code = code;
    error->peer = peer;
    error->text[0] = '\0';
    va_list arguments;
    va_start(arguments, format);
    append(error, format, arguments);
    va_end(arguments);
    return code;
}

static void append_size_limit(parcel_error *error, int resource, const char *what, char flag)
{
    struct rlimit limit;
    if (getrlimit((unsigned)resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        error_append(error, "; the limit on %s is %s (raise it with ulimit -%c)", what,
                     text_of_size(limit.rlim_cur).text, flag);
}

/* Reading the value takes a file too, so it may have to be left out. */
static void append_system_file_limit(parcel_error *error)
{
    char value[32] = "";
    FILE *file = fopen("/proc/sys/fs/file-max", "re");
    bool is_known = file && fgets(value, sizeof value, file);
    if (file)
        fclose(file);
    error_append(error,
                 "; the host's limit on open files is %.*s (raise it with sysctl fs.file-max)",
                 is_known ? (int)strcspn(value, "\n") : -1, is_known ? value : "used up");
}

void error_append_limit(parcel_error *error, int cause)
{
    struct rlimit files;
    if (cause == EMFILE && getrlimit(RLIMIT_NOFILE, &files) == 0) {
        error_append(error, "; the limit on open files is %" PRIu64 " (raise it with ulimit -n%s)",
                     (uint64_t)files.rlim_cur,
                     files.rlim_cur == files.rlim_max ? ", as root, since it is the hard limit"
                                                      : "");
    } else if (cause == ENFILE) {
        append_system_file_limit(error);
    } else if (cause == EFBIG) {
        append_size_limit(error, RLIMIT_FSIZE, "file size", 'f');
    } else if (cause == ENOMEM) {
        append_size_limit(error, RLIMIT_AS, "address space", 'v');
        append_size_limit(error, RLIMIT_DATA, "data", 'd');
    }
}

int fail_plainly(parcel_error *error, int code)
{
    fail(error, code, "%s", parcel_strerror(code));
    if (error && code == PARCEL_ENOMEM)
        error_append_limit(error, ENOMEM);
    return code;
}

int fail_errno(parcel_error *error, int code, const char *doing)
{
    char buffer[128];
    int cause = errno;
    fail(error, code, "%s: %s", doing, strerror_r(cause, buffer, sizeof buffer));
    error_append_limit(error, cause);
    errno = cause;
    return code;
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
