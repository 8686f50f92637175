/* The PMI wire protocol, version 1, as MPICH's mpiexec and `srun --mpi=pmi2` serve it: one line of
 * name=value words each way, on an inherited socket. */
#include "base/error.h"
#include "base/fork.h"
#include "job/boot/bootstrap.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { LINE_SIZE = 2048 };

static struct {
    int socket;
    char space[257]; /* the name of the job's keys */
    char line[LINE_SIZE];
} pmi;

/* What follows " name=" in the last answer, or NULL. */
static const char *field(const char *name)
{
    const char *at = strstr(pmi.line, name);
    return at ? at + strlen(name) : NULL;
}

static int read_answer(const struct bootstrap *bootstrap, parcel_error *error)
{
    for (size_t size = 0; size == 0 || pmi.line[size - 1] != '\n';) {
        ssize_t got = recv(pmi.socket, pmi.line + size, LINE_SIZE - 1 - size, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
            return fail(error, PARCEL_EJOB, "the launcher has closed its PMI socket");
        int status = got < 0 ? await_descriptor(pmi.socket, POLLIN, bootstrap->limit) : 0;
        if (status == PARCEL_EABORTED)
            return fail_aborted(error);
        if (status < 0)
            return fail(
                error, PARCEL_ETIMEDOUT,
                "timed out waiting for the launcher (PMI): have all %zu ranks started a port?",
                bootstrap->ranks);
        size += got > 0 ? (size_t)got : 0;
        pmi.line[size] = '\0';
    }
    pmi.line[strcspn(pmi.line, "\n")] = '\0';
    return 0;
}

PRINTF_LIKE(4, 5)
static int ask(const struct bootstrap *bootstrap, const char *expected, parcel_error *error,
               const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(pmi.line, sizeof pmi.line, format, arguments);
    va_end(arguments);
    if (send(pmi.socket, pmi.line, (size_t)size, MSG_NOSIGNAL) != size)
        return fail_errno(error, PARCEL_EJOB, "cannot talk to the launcher on PMI_FD");
    int status = read_answer(bootstrap, error);
    const char *result = field(" rc=");
    if (status < 0 ||
        (strncmp(pmi.line, expected, strlen(expected)) == 0 && (!result || *result == '0')))
        return status;
    /* Cut short of any value, which could hold the job's key. */
    const char *value = strstr(pmi.line, "value=");
    return fail(error, PARCEL_EJOB, "the launcher (PMI) answered \"%.*s\" instead of %s",
                value ? (int)(value - pmi.line) : 200, pmi.line, expected);
}

static int gather(const struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    char digits[BOOTSTRAP_TEXT_SIZE];
    int status = 0;
    bootstrap_write_text(request, digits);
    if (bootstrap->rank < request->senders)
        status = ask(bootstrap, "cmd=put_result", error,
                     "cmd=put kvsname=%s key=parcel-%s-%" PRIu64 " value=%s\n", pmi.space,
                     request->topic, bootstrap->rank, digits);
    if (status == 0)
        status = ask(bootstrap, "cmd=barrier_out", error, "cmd=barrier_in\n");
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++) {
        status = ask(bootstrap, "cmd=get_result", error, "cmd=get kvsname=%s key=parcel-%s-%zu\n",
                     pmi.space, request->topic, rank);
        if (status == 0)
            status = bootstrap_read_text(request, rank, field(" value="), error);
    }
    return status;
}

/* The socket stays open, so that the number in PMI_FD never comes to mean something else. */
static void close_pmi(const struct bootstrap *bootstrap, bool has_succeeded)
{
    if (has_succeeded)
        ask(bootstrap, "cmd=finalize_ack", NULL, "cmd=finalize\n");
    keep_on_fork(pmi.socket);
}

int bootstrap_open_pmi(const struct environment *environment, struct bootstrap *bootstrap,
                       parcel_error *error)
{
    if (dlsym(RTLD_DEFAULT, "PMPI_Init"))
        return fail(error, PARCEL_EJOB,
                    "this program has MPI, which needs the launcher's one PMI socket: give "
                    "parcel_set_job a callback that calls MPI_Allgather");
    *bootstrap = (struct bootstrap){environment->rank, environment->ranks, bootstrap->limit, gather,
                                    .close = close_pmi};
    pmi.socket = environment->pmi_socket;
    /* The launcher learns of a death from this socket, and allows one conversation on it. */
    struct stat file;
    if (fstat(pmi.socket, &file) == 0 && S_ISSOCK(file.st_mode))
        fcntl(close_on_fork(pmi.socket), F_SETFD, FD_CLOEXEC);
    int status =
        ask(bootstrap, "cmd=response_to_init", error, "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (status == 0)
        status = ask(bootstrap, "cmd=my_kvsname", error, "cmd=get_my_kvsname\n");
    const char *name = field(" kvsname=");
    if (status < 0)
        close_pmi(bootstrap, false);
    else if (name)
        snprintf(pmi.space, sizeof pmi.space, "%.*s", (int)strcspn(name, " "), name);
    return status;
}
