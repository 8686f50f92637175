/* Makes a port's one-sided part for its first window or remote, and frees it with the port. */
#include "base/error.h"
#include "layers/rma/state.h"

#include <stdlib.h>

/* Every completion has run by then, so only the user holds anything. */
static void destroy(parcel_port *port)
{
    struct rma *rma = port->rma;
    list_each (parcel_window, window, &rma->windows, in_rma) {
        keys_take_back(window, 0);
        rma_destroy_window(window);
    }
    list_each (parcel_remote, remote, &rma->remotes, in_rma)
        origin_drop(remote);
    port->context.key_service = NULL;
    refusals_close(rma);
    segments_close(rma);
    hash_table_clear(&rma->mappings, NULL);
    hash_table_clear(&rma->holders, NULL);
    for (unsigned index = 0; index < port->context.lane_count; index++)
        hash_table_clear(&rma->lanes[index].asking, NULL);
    ids_destroy(&rma->exposed);
    free(rma);
}

static void on_event(const parcel_event *event, void *rma)
{
    if (event->kind == PARCEL_EVENT_PEER_LOST || event->kind == PARCEL_EVENT_PEER_LEFT)
        refusals_forget(rma, event->peer);
}

static int create(parcel_port *port)
{
    struct rma *rma = calloc(1, sizeof *rma + port->context.lane_count * sizeof *rma->lanes);
    if (!rma)
        return PARCEL_ENOMEM;
    *rma = (struct rma){.port = port, .action = parcel_action_named(RMA_ACTION_NAME)};
    list_init(&rma->windows);
    list_init(&rma->remotes);
    for (unsigned index = 0; index < port->context.lane_count; index++) {
        list_init(&rma->lanes[index].key_requests);
        list_init(&rma->lanes[index].to_hand_over);
    }
    int status = parcel_watch(port, on_event, rma);
    if (status == 0 && (status = parcel_on_body(port, rma->action, target_serve, rma)) < 0)
        parcel_unwatch(port, on_event, rma);
    if (status < 0) {
        free(rma);
        return status;
    }
    port->rma = rma;
    port->free_rma = destroy;
    port->context.key_service = &keys_service;
    return 0;
}

int rma_open(parcel_port *port, parcel_error *error)
{
    int status = port_check_running(port, error);
    if (status < 0)
        return status;
    lock_acquire(&port->lock);
    status = port->rma ? 0 : create(port);
    lock_release(&port->lock);
    return status < 0 ? fail_plainly(error, status) : 0;
}
