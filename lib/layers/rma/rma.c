/* Makes a port's one-sided part, and frees it with the port. */
#include "layers/rma/rma.h"

#include "base/error.h"
#include "layers/rma/memory.h"
#include "layers/rma/origin.h"
#include "layers/rma/refusals.h"
#include "layers/rma/segments.h"
#include "layers/rma/target.h"

#include <stdlib.h>

void rma_destroy_window(parcel_window *window)
{
    lock_acquire(&window->rma->lock);
    list_remove(&window->in_rma);
    window_free_memory(window);
    lock_release(&window->rma->lock);
    free(window);
}

/* Every completion has run by then, so only the user holds anything. */
static void destroy(struct rma *rma)
{
    list_each (node, &rma->windows)
        rma_destroy_window(container_of(node, parcel_window, in_rma));
    list_each (node, &rma->remotes)
        origin_drop(container_of(node, parcel_remote, in_rma));
    refusals_close(rma);
    segments_close(rma);
    hash_table_clear(&rma->mappings, NULL);
    ids_destroy(&rma->exposed);
    free(rma);
}

static void on_event(const parcel_event *event, void *rma)
{
    if (event->kind == PARCEL_EVENT_PEER_LOST || event->kind == PARCEL_EVENT_PEER_LEFT)
        refusals_forget(rma, event->peer);
}

static void on_close(parcel_port *port)
{
    destroy(port->rma);
}

static int create(parcel_port *port)
{
    struct rma *rma = malloc(sizeof *rma);
    if (!rma)
        return PARCEL_ENOMEM;
    *rma = (struct rma){.port = port, .action = parcel_action_named(RMA_ACTION_NAME)};
    list_init(&rma->windows);
    list_init(&rma->remotes);
    int status = parcel_watch(port, on_event, rma);
    if (status == 0 && (status = parcel_on_body(port, rma->action, target_serve, rma)) < 0)
        parcel_unwatch(port, on_event, rma);
    if (status < 0) {
        free(rma);
        return status;
    }
    port->rma = rma;
    port->free_rma = on_close;
    return 0;
}

struct rma *rma_of(parcel_port *port, int *status, parcel_error *error)
{
    if ((*status = port_check_running(port, error)) < 0)
        return NULL;
    lock_acquire(&port->lock);
    if (!port->rma && (*status = create(port)) < 0)
        fail_plainly(error, *status);
    struct rma *rma = port->rma;
    lock_release(&port->lock);
    return rma;
}
