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

struct receive {
    struct fi_context2 context;
    struct link_packet packet;
};

struct endpoint {
    struct link link;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_eq *eq; /* or NULL */
    unsigned empty_polls;
    bool is_broken; /* every post now fails, with the reason that is in `trouble` */
    const struct ofi_profile *profile;

    struct receive *receives;
    size_t receive_count, receives_wanted;
    size_t receives_posted; /* or put off */
    struct list spares;     /* the last used first */
    struct list unposted;   /* receives that the provider has put off */
    unsigned char *buffers;
    size_t buffers_size;
    struct link_pin buffers_pin;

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
};

static inline struct endpoint *endpoint_of(struct link *link)
{
    return container_of(link, struct endpoint, link);
}

/* Writes the link's `trouble` for a libfabric call's negative result, and returns our code. */
int endpoint_fail(struct endpoint *endpoint, const char *call, long result);
/* Keeps one more receive posted from now on, if there are any to spare. */
void endpoint_expect_peer(struct endpoint *endpoint);

int endpoint_resolve(struct link *link, const void *name, size_t size, uint64_t *address);
void endpoint_forget(struct link *link, uint64_t address);
void endpoint_free_addresses(struct endpoint *endpoint);

int endpoint_pin(struct link *link, void *base, size_t size, unsigned access, struct link_pin *pin);
int endpoint_register(struct endpoint *endpoint, void *base, size_t size, uint64_t fi_access,
                      struct link_pin *pin);
void endpoint_unpin(struct link *link, struct link_pin *pin);
void endpoint_unpin_all(struct endpoint *endpoint);

int endpoint_inject(struct link *link, uint64_t to, const void *data, size_t size);
int endpoint_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                  struct link_op *op);
int endpoint_read(struct link *link, uint64_t from, const struct link_piece *into, uint64_t address,
                  uint64_t key, struct link_op *op);
int endpoint_poll(struct link *link, struct link_event *events, int most);
void endpoint_recycle(struct link *link, struct link_packet *packet);
void endpoint_post_spares(struct endpoint *endpoint);
bool endpoint_arm(struct link *link);
/* Returns libfabric's result. */
long endpoint_post_receive(struct endpoint *endpoint, struct receive *receive);
