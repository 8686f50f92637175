/* Polls in slices, so that an abort is noticed. */
#include "base/await.h"

#include "base/error.h"

#include <poll.h>

int wait_status(struct wait_limit limit)
{
    if (wait_is_aborted(limit))
        return PARCEL_EABORTED;
    return clock_now() >= limit.deadline ? PARCEL_ETIMEDOUT : 0;
}

int await_descriptor(int descriptor, short events, struct wait_limit limit)
{
    struct pollfd watched = {descriptor, events, 0};
    int status = 0;
    while (status == 0 && poll(&watched, 1, milliseconds_until(wait_next_check(limit))) <= 0)
        status = wait_status(limit);
    return status;
}

int fail_aborted(parcel_error *error)
{
    return fail(error, PARCEL_EABORTED, "the port was aborted while it was starting");
}
