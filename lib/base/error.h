/* Errors that carry their own sentence. */
#pragma once

#include "base/util.h"

#include <parcel/parcel.h>

/* Each takes a NULL `error`, and returns `code` so that a caller can `return fail(...)`. */
int fail_peer(parcel_error *error, int code, parcel_peer peer, const char *format, ...)
    PRINTF_LIKE(4, 5);
#define fail(error, code, ...) fail_peer(error, code, PARCEL_NO_PEER, __VA_ARGS__)
/* For codes whose static description says it all. */
int fail_plainly(parcel_error *error, int code);
/* "<doing>: <errno's text>", and then the limit that was met, if any. It keeps errno. */
int fail_errno(parcel_error *error, int code, const char *doing);

/* Names the limit that gives EMFILE, ENFILE, EFBIG or ENOMEM, its value, and how to raise it. */
void error_append_limit(parcel_error *error, int cause);
/* Lengthens the sentence. */
void error_append(parcel_error *error, const char *format, ...) PRINTF_LIKE(2, 3);
