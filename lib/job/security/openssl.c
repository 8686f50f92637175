/* Loads the release of OpenSSL whose headers this was built with. */
#include "job/security/openssl.h"

#include "base/error.h"
#include "base/library.h"

#include <dlfcn.h>
#include <pthread.h>

#if OPENSSL_VERSION_NUMBER >= 0x30000000
#define LIBSSL "libssl.so." OPENSSL_MSTR(OPENSSL_SHLIB_VERSION)
#else
#define LIBSSL "libssl.so." SHLIB_VERSION_NUMBER
#endif

struct openssl openssl;
static parcel_error failure;

static void load(void)
{
#define OPENSSL_ROW(name) {&openssl.name, #name},
    static const struct library_function functions[] = {OPENSSL_FUNCTIONS(OPENSSL_ROW)};
    /* A port's threads may still be using it while the process exits. */
    uint64_t options = OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_LOAD_SSL_STRINGS;
    if (!library_load_functions(LIBSSL, OPENSSL_DIRECTORY, functions, count_of(functions)))
        fail(&failure, PARCEL_ESYSTEM, "encrypt=on needs OpenSSL's " LIBSSL ": %s", dlerror());
    else if (!openssl.OPENSSL_init_ssl(options, NULL))
        fail(&failure, PARCEL_ESYSTEM, "OpenSSL does not start: %s", openssl_take_error());
}

int openssl_load(parcel_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return failure.code == 0 ? 0 : fail(error, failure.code, "%s", failure.text);
}

const char *openssl_take_error(void)
{
    const char *reason = openssl.ERR_reason_error_string(openssl.ERR_peek_error());
    openssl.ERR_clear_error();
    return reason ? reason : "OpenSSL gives no reason";
}
