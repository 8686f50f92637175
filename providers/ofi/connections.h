/* Connected (FI_EP_MSG) endpoints, which the tcp provider is used through.
 *
 * Its RDM endpoints keep a silent peer's connection for ever, with every buffer that was on its
 * way. Here each peer has an endpoint that can be closed. All share one receive context. */
#pragma once

#include "ofi/state.h"

/* What a dialler sends with its request. */
struct connection_request {
    unsigned char greeting[LINK_HEADROOM];
    uint64_t token;
    union net_address name;
};

/* A link's address is a pointer to one. */
struct ofi_connection {
    struct fid_ep *ready; /* `ep`, once data may be posted to it */
    struct fid_ep *ep;    /* NULL until dialled or accepted */
    struct fid_ep *loop;  /* the accepted end, if the link has dialled itself */
    struct hash_node by_token;
    struct connection_request ours;
    union net_address name;
    unsigned users; /* two if the port is its own guest */
    unsigned failed_dials;
    uint64_t dial_at;
    bool is_abandoned;
    bool has_read; /* over this endpoint */
};

static inline struct ofi_connection *cm_connection(uint64_t address)
{
    return (struct ofi_connection *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from resolve
}

/* Opens the listener and the shared receive context. A failure's reason is in `trouble`. */
int cm_open(struct ofi_link *ofi, struct port_range ports);
void cm_shut(struct ofi_link *ofi);

int cm_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
void cm_abandon(struct link *link, uint64_t address);
void cm_forget(struct link *link, uint64_t address);
/* For a post to a connection that is not ready. Fails with EAGAIN, or with a shortage. */
int cm_connect(struct ofi_link *ofi, struct ofi_connection *connection);

/* Reads the event queue. Returns a dialler's greeting, or NULL once the queue is empty. */
struct link_packet *cm_poll(struct ofi_link *ofi);
void cm_recycle_greeting(struct ofi_link *ofi, struct link_packet *greeting);
