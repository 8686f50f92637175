/* Errors that carry their own sentence. */
#pragma once

#include "base/util.h"

#include <parcel/parcel.h>

/* Each takes a NULL `error`, and returns `code` so that a caller can `return fail(...)`. */
int fail(parcel_error *error, int code, const char *format, ...) PRINTF_LIKE(3, 4);
int fail_peer(parcel_error *error, int code, parcel_peer peer, const char *format, ...)
    PRINTF_LIKE(4, 5);
/* For codes whose static description says it all. */
int fail_plainly(parcel_error *error, int code);
/* "<doing>: <errno's text>" */
int fail_errno(parcel_error *error, int code, const char *doing);

/* Lengthens the sentence. */
void error_append(parcel_error *error, const char *format, ...) PRINTF_LIKE(2, 3);
