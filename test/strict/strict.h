/* "strict": a libfabric provider for tests, layered on tcp, that asks for all that efa, cxi and opx
 * ask for between them. It ends the process at the first breach.
 *
 * It wants local descriptors, regions bound to the endpoint, FI_CONTEXT2, offsets for addresses,
 * 32-bit keys, one iov, tiny messages and one thread in a domain at a time. It has no wait objects,
 * its addresses are opaque, and it reports completions in any order.
 *
 * With STRICT_PERSONA set, it takes a real provider's name and rules instead (personas.c).
 * STRICT_ADDRESS is the IP address to use, and with STRICT_CANNOT_PIN no endpoint can be enabled.
 * With STRICT_HOLDS_PAGES, a short region keeps the pages that it was made with (pages.c).
 * A receive may never hold the words of STRICT_SECRET, if the persona exposes those.
 */
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct persona {
    const char *name;
    const char *nics[5];
    uint64_t mode;
    size_t key_size, inject_size, iov_limit, message_size, transmits, receives;
    size_t eager_size; /* a longer send could outlive its peer */
    size_t read_size;  /* a longer read would hold its caller up */
    uint32_t since;    /* the release of libfabric */
    int mr_mode;
    bool needs_event_queue, may_be_asked_to_wait, removes_addresses;
    bool has_key_cache, maps_all_writable, has_slow_mode, splits_gathers, has_name_server;
    bool exposes_receives; /* any peer may read them, whatever rights were asked for */
};

extern const struct persona *persona;
void strict_choose_persona(void);

/* An operation in flight. Its user's context is the provider's to scribble on meanwhile. */
struct operation {
    struct list in_domain;
    void *context;
    const struct region *region;
    bool is_receive;
    struct fi_cq_msg_entry completion;
    unsigned char injected[]; /* if it has no context */
};

struct region {
    struct fid_mr mr;
    struct fid_mr *inner;
    struct domain *domain;
    struct list in_domain;
    const unsigned char *base;
    size_t size;
    uint64_t access;
    bool is_bound, is_enabled;
    int pages[2];        /* a pipe that holds them, */
    unsigned char *view; /* and what they had when last looked at; or NULL */
};

/* A domain has at most one of each of the other objects, which is all that a lane makes. */
struct domain {
    struct fid_domain domain;
    struct fid_av av;
    struct fid_cq cq;
    struct fid_ep ep;
    struct fid_domain *inner_domain;
    struct fid_av *inner_av;
    struct fid_cq *inner_cq;
    struct fid_ep *inner_ep;
    struct fi_info *inner_info;
    struct list regions, in_flight, completed;
    size_t transmits, receives, completed_count, queue_size;
    bool is_enabled, caches_keys, optimises_keys, matches_keys, has_event_queue, lost_a_busy_region;
    atomic_bool is_entered;
    pthread_mutex_t mutex;
    uint64_t random;
};

_Noreturn void strict_breach(const char *rule);
#define strict_require(holds, rule) ((holds) ? (void)0 : strict_breach(rule))

/* These bracket every call on a domain's objects. */
struct domain *strict_enter(struct domain *domain);
long strict_leave(struct domain *domain, long result);

static inline fi_addr_t strict_disguise(fi_addr_t inner)
{
    return inner * 1000003 + 77;
}

static inline fi_addr_t strict_reveal(fi_addr_t address)
{
    strict_require(address % 1000003 == 77, "an address must come from fi_av_insert");
    return address / 1000003;
}

/* domain.c takes over `inner_info`. */
int strict_domain_open(struct fid_fabric *inner_fabric, struct fi_info *inner_info,
                       struct fid_domain **opened);
/* pages.c. A look comes before anything is sent. */
void strict_hold_pages(struct region *region);
void strict_look_at_pages(struct domain *domain);
void strict_check_target(const struct region *region, unsigned char *target, size_t size);
void strict_free_pages(struct region *region);
/* transfer.c */
extern struct fi_ops_msg strict_message_methods;
extern struct fi_ops_rma strict_rma_methods;
extern struct fi_ops_cq strict_queue_methods;
