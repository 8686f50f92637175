/* One libfabric link, with a domain and a completion queue of its own. It reaches its peers through
 * one RDM endpoint and an address vector (addresses.c), or through a connection each
 * (connections.h). endpoint.c opens and closes it. */
#pragma once

#include "base/hash_table.h"
#include "base/lock.h"
#include "base/net.h"
#include "base/random.h"
#include "link.h"
#include "ofi/library.h"
#include "ofi/profile.h"

#include <errno.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

struct receive_buffer {
    struct fi_context2 context;
    struct link_packet packet;
};

struct ofi_link {
    struct link link;
    struct fid_ep *ep; /* the RDM endpoint, or the connections' shared receive context */
    struct fid_cq *cq;
    struct fid_eq *eq; /* or NULL */
    unsigned polls_until_events;
    uint64_t events_read_at; /* roughly */
    bool is_broken;          /* every post now fails, with the reason that is in `trouble` */
    const struct ofi_profile *profile;

    size_t receive_count, receives_wanted;
    size_t receives_posted; /* or put off */
    struct list spares;     /* the last used first */
    struct list unposted;   /* receives that the provider has put off */
    struct receive_buffer *receives;
    size_t receives_used; /* the rest have never been touched */
    unsigned char *buffers;
    struct link_mr buffers_mr;

    struct fid_pep *listener; /* NULL on an RDM endpoint */
    int listening_socket;     /* behind it, or -1 */
    struct hash_table connections;
    struct list all_connections, callers;
    size_t dialling;
    struct list closing; /* queue pairs that may still have completions */
    size_t injects_left; /* until the completion queue has been found empty */

    struct list reads; /* in flight, where the provider's errors do not say which one failed */
    bool has_failed_reads;
    struct hash_table addresses_by_name, addresses_by_number;
    struct lock regions_lock; /* and for `random` */
    struct list regions;
    struct random random; /* for keys */

    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_wait *waitset;
    size_t most_injects;
    _Alignas(16) unsigned char inject_buffer[OFI_MAX_INJECT];
};

static inline struct ofi_link *ofi_link_of(struct link *link)
{
    return container_of(link, struct ofi_link, link);
}

/* Before 2.2, tcp takes errno for the reason why a handshake's socket has ended, although recv sets
 * none. On a stale EAGAIN it polls that socket for ever, or in 1.17 never closes it. */
static inline void ofi_explain_hang_ups_in_advance(void)
{
    errno = ECONNRESET;
}

/* ---- endpoint.c ---- */

/* Returns our code for a libfabric call's result, and writes `trouble` if that is negative. */
int ofi_check(struct ofi_link *ofi, const char *call, long result);
int ofi_explain(const struct ofi_link *ofi, const char *call, long result, parcel_error *error);
/* The same, for an endpoint that can no longer be trusted. Its next posts fail their peers. */
void ofi_break(struct ofi_link *ofi, const char *call, long result);

/* ---- addresses.c ---- */

int ofi_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
void ofi_forget(struct link *link, uint64_t address);
void ofi_free_addresses(struct ofi_link *ofi);

/* ---- memory.c ---- */

int ofi_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                 parcel_error *error);
int ofi_register_for(struct ofi_link *ofi, void *base, size_t size, uint64_t fi_access,
                     struct link_mr *mr, parcel_error *error);
void ofi_deregister(struct link *link, struct link_mr *mr);
void ofi_deregister_all(struct ofi_link *ofi);
/* Whether libfabric's own cache is on. */
bool ofi_caches_mrs(struct ofi_link *ofi);

/* ---- receives.c: the buffers that a link keeps posted for packets ---- */

/* A failure's reason is in `trouble`. receives_close must follow either way. */
int receives_open(struct ofi_link *ofi);
void receives_close(struct ofi_link *ofi);
/* Keeps enough posted for that many peers to be in mid-packet at once. */
void ofi_expect_peers(struct ofi_link *ofi, size_t count);

/* The provider has filled so many, which the core now has. */
void receives_count_filled(struct ofi_link *ofi, size_t count);
void receives_recycle(struct ofi_link *ofi, struct receive_buffer *receive);
/* For one that failed, and for those that the provider has put off. */
void receives_post_again(struct ofi_link *ofi, struct receive_buffer *receive);
void receives_post_those_put_off(struct ofi_link *ofi);

/* Told by its address, since the flags of an error entry cannot be relied on. NULL if it is none.
 */
static inline struct receive_buffer *as_receive(const struct ofi_link *ofi, void *context)
{
    return (uintptr_t)context - (uintptr_t)ofi->receives <
                   ofi->receive_count * sizeof(struct receive_buffer)
               ? context
               : NULL;
}

/* ---- data_path.c ---- */

int ofi_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int ofi_commit(struct link *link, uint64_t to, size_t size);
int ofi_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
             struct link_op *op);
int ofi_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
             struct link_op *op);
int ofi_one_sided(struct link *link, uint64_t to, const struct link_rma *segments, size_t count,
                  struct link_op *op);
int ofi_poll(struct link *link, struct link_event *events, int most);
void ofi_recycle(struct link *link, struct link_packet *packet);
bool ofi_arm(struct link *link);
