/* Connected (FI_EP_MSG) endpoints, which tcp and verbs are used through.
 *
 * Their RDM endpoints keep a silent peer's connection for ever, with every buffer that was on its
 * way, and let it go on reading and writing. Here each peer has an endpoint that can be closed. All
 * share one receive context. */
#pragma once

#include "ofi/state.h"

/* What a dialler sends with its request. */
struct connection_request {
    unsigned char greeting[LINK_HEADROOM];
    uint64_t token;
    union net_address name;
    uint16_t epoch; /* cut short; or 0, if the connection is for packets */
};

/* InfiniBand carries 55 bytes of one, so its padding stays behind. */
enum { CONNECTION_REQUEST_SIZE = offsetof(struct connection_request, epoch) + sizeof(uint16_t) };

/* Puts and gets have a connection each way, which their origin dials. A bad key ends a connection,
 * and only closing it stops a write that has begun, so they share none with packets. */
struct one_sided {
    struct fid_ep *outgoing, *incoming; /* or NULL */
    enum { ONE_SIDED_IDLE, ONE_SIDED_DIALLING, ONE_SIDED_READY, ONE_SIDED_ENDING } state;
    uint32_t outgoing_epoch;
    uint16_t incoming_epoch;
    uint64_t give_up_at;
    bool has_read;
};

/* A link's address is a pointer to one. */
struct ofi_connection {
    struct fid_ep *ready; /* `ep`, once data may be posted to it */
    struct fid_ep *ep;    /* NULL until dialled or accepted */
    struct fid_ep *loop;  /* the accepted end, if the link has dialled itself */
    struct hash_node by_token;
    struct list in_link;
    struct connection_request ours;
    union net_address name;
    unsigned users; /* two if the port is its own guest */
    unsigned failed_dials;
    uint64_t dial_at;
    bool is_abandoned;
    bool has_read; /* over this endpoint */
    struct one_sided one_sided;
};

static inline struct ofi_connection *cm_connection(uint64_t address)
{
    return (struct ofi_connection *)(uintptr_t)address; // NOLINT(*-int-to-ptr): from resolve
}

/* ---- connections.c ---- */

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

/* The completion queue has been found empty. */
void cm_finish_closing(struct ofi_link *ofi, uint64_t now);

/* The first two return libfabric's result, and leave *ep NULL if they fail. */
int cm_dial(struct ofi_link *ofi, struct ofi_connection *connection, uint16_t epoch,
            struct fid_ep **ep);
/* It takes over `info`, and turns the caller away if it fails. */
int cm_accept(struct ofi_link *ofi, struct ofi_connection *connection, struct fi_info *info,
              struct fid_ep **ep);
void cm_turn_away(struct ofi_link *ofi, struct fi_info *info);
void cm_close(struct ofi_link *ofi, struct fid_ep **ep);
/* For an endpoint that may be in mid-read. False if it stays open until it reports FI_SHUTDOWN. */
bool cm_may_close_now(const struct ofi_link *ofi, struct fid_ep *ep, bool has_read);

/* ---- one_sided.c ---- */

/* Returns 0 once `outgoing` is ready for the keys of an epoch, which is dialled only once. Fails
 * with EAGAIN or EFABRIC. */
int cm_reach(struct ofi_link *ofi, struct ofi_connection *connection, uint32_t epoch);
void cm_begin_epoch(struct link *link, uint64_t address, uint32_t epoch);
void cm_take_failed_op(struct ofi_link *ofi, const struct link_op *op);
void one_sided_answer(struct ofi_link *ofi, struct ofi_connection *connection, uint16_t epoch,
                      struct fi_info *info);
/* An endpoint has connected, or else ended. False if it is not one of these. */
bool one_sided_take_event(struct ofi_link *ofi, struct one_sided *way, const struct fid *ep,
                          bool has_connected);
void one_sided_abandon(struct ofi_link *ofi, struct one_sided *way);
