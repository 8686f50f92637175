/* Polling threads. Each serves its share of the lanes, and sleeps when they are idle. */
#include "base/error.h"
#include "base/thread.h"
#include "port/port.h"

#include <stdlib.h>

struct poller {
    struct idleness idleness;
    struct wait wait;
    struct waiting *waiting;
    pthread_t thread;
};

static bool must_stop(void *pollers)
{
    return atomic_load(&((struct pollers *)pollers)->must_stop);
}

static void *poll_until_stopped(void *arg)
{
    struct poller *poller = arg;
    waiting_run(poller->waiting, &poller->wait);
    return NULL;
}

int pollers_start(parcel_port *port, parcel_error *error)
{
    struct pollers *pollers = &port->pollers;
    const struct context *context = &port->context;
    unsigned wanted = (unsigned)context->options.pollers;
    if (wanted == 0)
        return 0;
    pollers->threads = aligned_alloc(CACHE_LINE, wanted * sizeof *pollers->threads);
    if (!pollers->threads)
        return fail_plainly(error, PARCEL_ENOMEM);
    for (; pollers->count < wanted; pollers->count++) {
        unsigned index = pollers->count;
        struct poller *poller = &pollers->threads[index];
        struct lane_set lanes = {index % context->lane_count, wanted, &poller->idleness, false};
        *poller = (struct poller){.wait = {lanes, must_stop, pollers, {0}, PARCEL_FOREVER},
                                  .waiting = &port->waiting};
        int status =
            thread_start(&poller->thread, "parcel-poll", poll_until_stopped, poller, error);
        if (status < 0)
            return status;
        int core = context->options.bind_pollers
                       ? topology_bind_poller(&port->topology, poller->thread, index)
                       : -1;
        if (core >= 0)
            log_line(&context->log, LOG_LEVEL_INFO, "polling thread %u is bound to core %d", index,
                     core);
    }
    return 0;
}

void pollers_stop(parcel_port *port)
{
    struct pollers *pollers = &port->pollers;
    atomic_store(&pollers->must_stop, true);
    sleepers_ring(&port->waiting.sleepers, RING_ALL);
    while (pollers->count > 0)
        pthread_join(pollers->threads[--pollers->count].thread, NULL);
    free(pollers->threads);
}
