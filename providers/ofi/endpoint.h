/* One libfabric link: an RDM endpoint with a domain, completion queue and address vector of its
 * own. endpoint.c opens and closes it, addresses.c and memory.c fill its tables, and transfer.c
 * moves data through it. */
#pragma once

#include "base/random.h"
#include "link.h"
#include "ofi/profile.h"

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

/* Spares are posted once the engine holds more than this many of the receives wanted. */
enum { RECEIVES_OF_SLACK = 2 };

struct receive_buffer {
    struct fi_context2 context;
    struct link_packet packet;
};

struct ofi_link {
    struct link link;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_eq *eq; /* or NULL */
    unsigned empty_polls;
    bool is_broken; /* every post now fails, with the reason that is in `trouble` */
    const struct ofi_profile *profile;

    struct receive_buffer *receives;
    size_t receive_count, receives_wanted;
    size_t receives_posted; /* or put off */
    struct list spares;     /* the last used first */
    struct list unposted;   /* receives that the provider has put off */
    unsigned char *buffers;
    size_t buffers_size;
    struct link_mr buffers_mr;

    struct list reads; /* in flight, where the provider's errors do not say which one failed */
    bool has_failed_reads;
    void *addresses_by_name, *addresses_by_number; /* trees of <search.h> */
    size_t resolves;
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

/* Writes the link's `trouble` for a libfabric call's negative result, and returns our code. */
int ofi_fail(struct ofi_link *endpoint, const char *call, long result);
/* Keeps one more receive posted from now on, if there are any to spare. */
void ofi_expect_peer(struct ofi_link *endpoint);

int ofi_resolve(struct link *link, const void *name, size_t size, uint64_t *address);
void ofi_forget(struct link *link, uint64_t address);
void ofi_free_addresses(struct ofi_link *endpoint);

int ofi_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr);
int ofi_register_for(struct ofi_link *endpoint, void *base, size_t size, uint64_t fi_access,
                     struct link_mr *mr);
void ofi_deregister(struct link *link, struct link_mr *mr);
void ofi_deregister_all(struct ofi_link *endpoint);

int ofi_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet);
int ofi_commit(struct link *link, uint64_t to, size_t size);
int ofi_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
             struct link_op *op);
int ofi_read(struct link *link, uint64_t from, const struct link_rma *rma, struct link_op *op);
int ofi_poll(struct link *link, struct link_event *events, int most);
void ofi_recycle(struct link *link, struct link_packet *packet);
void ofi_post_spares(struct ofi_link *endpoint);
bool ofi_arm(struct link *link);
/* Returns libfabric's result. */
long ofi_post_receive(struct ofi_link *endpoint, struct receive_buffer *receive);
