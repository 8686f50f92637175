/* Holds keys, and keeps them out of core dumps. */
#include "job/security/credentials.h"

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* A core that is piped to a program ignores the limit, but not the filter. */
static void forbid_core_dumps(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_CORE, &limit) == 0)
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, limit.rlim_max});
    int filter = open("/proc/self/coredump_filter", O_WRONLY | O_CLOEXEC);
    if (filter >= 0 && write(filter, "0", 1) < 0)
        errno = 0; /* the limit is then all that there is */
    close_if_open(filter);
}

static int fill(struct credentials *credentials, const struct credentials_request *request,
                parcel_error *error)
{
    credentials->holds = 1;
    credentials->job = request->job;
    credentials->method = !request->encrypts      ? SECURITY_PROOF
                          : request->certificates ? SECURITY_CERTIFICATES
                                                  : SECURITY_TLS_KEY;
    if (request->key_file && key_file_read(request->key_file, credentials->key, error) < 0)
        return PARCEL_EINVAL;
    if (!request->key_file && !text_trim(request->key, credentials->key, sizeof credentials->key))
        return fail(error, PARCEL_EINVAL, "an access key may have %d characters", MAX_ACCESS_KEY);
    if (!request->encrypts)
        return 0;
    forbid_core_dumps();
    return tls_context_create(request->certificates, &credentials->tls, error);
}

int credentials_create(const struct credentials_request *request, struct credentials **credentials,
                       parcel_error *error)
{
    struct credentials *made =
        mmap(NULL, sizeof *made, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *credentials = NULL;
    if (made == MAP_FAILED)
        return fail_plainly(error, PARCEL_ENOMEM);
    madvise(made, sizeof *made, MADV_DONTDUMP);
    int status = fill(made, request, error);
    if (status < 0)
        credentials_drop(made);
    else
        *credentials = made;
    return status;
}

struct credentials *credentials_beyond_loopback(struct credentials *credentials, bool wants_tls)
{
    struct credentials *made = NULL;
    if (credentials->tls)
        return credentials_hold(credentials);
    credentials_create(&(struct credentials_request){.key = credentials->key}, &made, NULL);
    if (!made)
        return NULL;
    if (tls_context_create(NULL, &made->tls, NULL) == 0)
        made->method = wants_tls ? SECURITY_TLS_BY_DEFAULT : SECURITY_TLS_IF_ASKED;
    else if (wants_tls)
        made->method = SECURITY_LACKS_OPENSSL;
    return made;
}

struct credentials *credentials_hold(struct credentials *credentials)
{
    credentials->holds++;
    return credentials;
}

void credentials_drop(struct credentials *credentials)
{
    if (!credentials || --credentials->holds > 0)
        return;
    tls_context_free(credentials->tls);
    explicit_bzero(credentials, sizeof *credentials);
    munmap(credentials, sizeof *credentials);
}
