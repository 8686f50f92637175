/* The job's store, for the application. */
#include "base/clock.h"
#include "base/error.h"
#include "port/port.h"

static int check_may_wait(void *port, parcel_error *error)
{
    return port_check_may_block(port, error);
}

static void keep_moving(void *arg)
{
    enum { MOST_PASSES = 64 };
    struct waiting *waiting = &((parcel_port *)arg)->waiting;
    for (int pass = 0; pass < MOST_PASSES && waiting_pass(waiting, waiting_all_lanes(waiting));)
        pass++;
}

int parcel_store_of(parcel_port *port, parcel_store **store, int timeout_ms, parcel_error *error)
{
    int status = store ? port_check_may_block(port, error)
                       : fail(error, PARCEL_EINVAL, "there is no place for the handle");
    if (status < 0 || !store)
        return status;
    lock_acquire(&port->store_lock);
    if (!port->store &&
        (status = job_open_store(&port->job, deadline_after(timeout_ms), &port->store, error)) == 0)
        port->store->hook = (struct progress_hook){check_may_wait, keep_moving, port};
    *store = port->store;
    lock_release(&port->store_lock);
    return status;
}
