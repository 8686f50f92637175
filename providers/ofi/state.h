/* One libfabric link, with a domain and a completion queue of its own. It reaches its peers through
 * one RDM endpoint and an address vector (addresses.c), or through a connection each
 * (connections.c). endpoint.c opens and closes it, memory.c registers, receives.c keeps buffers
 * posted, and data_path.c moves data. */
#pragma once

#include "base/net.h"
#include "base/random.h"
#include "link.h"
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
    void *connections;        /* a tree of <search.h> */
    struct list callers;
    size_t dialling;

    struct list reads; /* in flight, where the provider's errors do not say which one failed */
    bool has_failed_reads;
    void *addresses_by_name, *addresses_by_number; /* trees too */
    size_t peer_count;
    struct list regions;
    struct random random; /* for keys */

    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_wait *waitset;
    void (*freeinfo)(struct fi_info *info);
    const char *(*strerror)(int code);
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

/* Writes the link's `trouble` for a libfabric call's negative result, and returns our code. */
int ofi_fail(struct ofi_link *ofi, const char *call, long result);
/* The same, for an endpoint that can no longer be trusted. Its next posts fail their peers. */
void ofi_break(struct ofi_link *ofi, const char *call, long result);
