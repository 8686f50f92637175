/* What the launchers' methods share: gathered bytes as text, and calls with a time-out. */
#include "job/boot/bootstrap.h"

#include "base/error.h"
#include "base/thread.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

void bootstrap_write_text(const struct gather_request *request, char text[BOOTSTRAP_TEXT_SIZE])
{
    for (size_t i = 0; i < request->size; i++)
        snprintf(text + 2 * i, 3, "%02x", ((const unsigned char *)request->mine)[i]);
}

int bootstrap_read_text(const struct gather_request *request, size_t rank, const char *text,
                        parcel_error *error)
{
    if (!text || strspn(text, "0123456789abcdef") != 2 * request->size)
        return fail(error, PARCEL_EJOB, "the launcher (PMI) garbled what rank %zu had said", rank);
    for (size_t i = 0; i < request->size; i++)
        ((unsigned char *)request->all)[rank * request->size + i] =
            (unsigned char)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return 0;
}

static struct {
    int (*step)(void);
    int result, done;
} call;

static void *run_step(void *arg)
{
    call.result = call.step();
    eventfd_write(call.done, 1);
    return arg;
}

int bootstrap_call(const struct bootstrap *bootstrap, int (*step)(void), const char *name,
                   parcel_error *error)
{
    pthread_t thread;
    call.step = step;
    if ((call.done = eventfd(0, EFD_CLOEXEC)) < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot wait for the launcher");
    int status = thread_start(&thread, "parcel-launcher", run_step, NULL, error);
    if (status == 0 && (status = await_descriptor(call.done, POLLIN, bootstrap->limit)) < 0) {
        pthread_detach(thread);
        return status == PARCEL_EABORTED
                   ? fail_aborted(error)
                   : fail(error, PARCEL_ETIMEDOUT,
                          "timed out in %s: have all ranks started a port?", name);
    }
    if (status == 0)
        pthread_join(thread, NULL);
    close(call.done);
    if (status < 0 || call.result == 0)
        return status;
    return bootstrap->explain ? fail(error, PARCEL_EJOB, "%s failed under this launcher: %s", name,
                                     bootstrap->explain(call.result))
                              : fail(error, PARCEL_EJOB, "%s returned %d", name, call.result);
}
