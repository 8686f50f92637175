/* A new thread inherits its creator's signal mask, so the mask is set around its creation. */
#include "base/thread.h"

#include "base/error.h"

#include <errno.h>
#include <signal.h>

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg,
                 parcel_error *error)
{
    /* A fault in a handler must still reach the application's crash reporter. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS};
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (size_t i = 0; i < count_of(faults); i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int result = pthread_create(thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result != 0) {
        errno = result;
        return fail_errno(error, PARCEL_ESYSTEM, "cannot start a thread");
    }
    pthread_setname_np(*thread, name);
    return 0;
}
