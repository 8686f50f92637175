/* Preloaded, it keeps a thread away after some of its calls, as a busy host would. The pusher then
 * acts between any two of them, which shows up a test that counts on its not doing so. */
#include <dlfcn.h>
#include <errno.h>
#include <parcel/parcel.h>
#include <unistd.h>

enum { PAUSE_US = 2500, ALWAYS_PAUSED = 32, PAUSES_PER_DOUBLING = 4 };

/* Ever more seldom, so that a long test still ends. */
static int pause_after(int status, unsigned *calls)
{
    int cause = errno;
    unsigned count = ++*calls;
    if (count < ALWAYS_PAUSED ||
        count % ((1U << (31 - __builtin_clz(count))) / PAUSES_PER_DOUBLING) == 0)
        usleep(PAUSE_US);
    errno = cause;
    return status;
}

#define CALL_AND_PAUSE(function, ...)                                                              \
    static _Thread_local unsigned calls;                                                           \
    static _Thread_local __typeof__(function) *real;                                               \
    if (!real)                                                                                     \
        *(void **)&real = dlsym(RTLD_NEXT, #function);                                             \
    return pause_after(real(__VA_ARGS__), &calls)

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    CALL_AND_PAUSE(parcel_send, port, to, action, body, size);
}

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    CALL_AND_PAUSE(parcel_post, port, message, timeout_ms, error);
}

int parcel_reply(parcel *request, const parcel_message *reply, parcel_error *error)
{
    CALL_AND_PAUSE(parcel_reply, request, reply, error);
}

int parcel_progress(parcel_port *port, int timeout_ms)
{
    CALL_AND_PAUSE(parcel_progress, port, timeout_ms);
}

int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    CALL_AND_PAUSE(parcel_wait, port, until, arg, timeout_ms, error);
}

int parcel_barrier(parcel_port *port, int timeout_ms, parcel_error *error)
{
    CALL_AND_PAUSE(parcel_barrier, port, timeout_ms, error);
}

int parcel_drain(parcel_port *port, int timeout_ms, parcel_error *error)
{
    CALL_AND_PAUSE(parcel_drain, port, timeout_ms, error);
}
