/* The strict provider's objects, and the order in which they must be made and closed. */
#include "strict.h"

#include "pattern.h"

#include <linux/futex.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

struct domain *strict_enter(struct domain *domain)
{
    strict_require(!atomic_exchange(&domain->is_entered, true),
                   "FI_THREAD_DOMAIN allows one thread at a time");
    pthread_mutex_lock(&domain->mutex);
    return domain;
}

long strict_leave(struct domain *domain, long result)
{
    pthread_mutex_unlock(&domain->mutex);
    domain->is_entered = false;
    return result;
}

/* Any thread may make a control operation at any time. */
static struct domain *begin_control(struct domain *domain)
{
    pthread_mutex_lock(&domain->mutex);
    return domain;
}

static int end_control(struct domain *domain, int result)
{
    pthread_mutex_unlock(&domain->mutex);
    return result;
}

/* ---- Regions ---- */

static struct region *region_of(struct fid *fid)
{
    return container_of(fid, struct region, mr.fid);
}

/* Only closing the endpoint may follow the loss of a region that an operation is using. */
static int region_close(struct fid *fid)
{
    struct region *region = region_of(fid);
    struct domain *domain = begin_control(region->domain);
    list_each (struct operation, operation, &domain->in_flight, in_domain)
        domain->lost_a_busy_region |= operation->region == region;
    list_remove(&region->in_domain);
    int result = fi_close(&region->inner->fid);
    strict_free_pages(region);
    free(region);
    return end_control(domain, result);
}

static int region_bind(struct fid *fid, struct fid *target, uint64_t flags)
{
    struct region *region = region_of(fid);
    strict_require(target == &region->domain->ep.fid && region->domain->is_enabled && flags == 0,
                   "a region binds to its domain's enabled endpoint");
    region->is_bound = true;
    return 0;
}

static int region_control(struct fid *fid, int command, void *arg)
{
    struct region *region = region_of(fid);
    strict_require(command == FI_ENABLE && !arg && region->is_bound,
                   "a region must be bound before it is enabled");
    region->is_enabled = true;
    region->mr.key = fi_mr_key(region->inner);
    return 0;
}

/* The kernel adds 0 to the word atomically, which fails only if it is read-only. */
static bool is_writable(const char *memory)
{
    const char *word = memory - (uintptr_t)memory % sizeof(int);
    return syscall(SYS_futex, &(int){0}, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word,
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0;
}

static uint64_t largest_key(void)
{
    return persona->key_size == 8 ? UINT64_MAX : UINT32_MAX;
}

/* tcp takes offsets, which are addresses in a region that starts at 0. */
static int register_inner(struct domain *domain, const void *base, size_t size, uint64_t access,
                          uint64_t key, struct fid_mr **inner)
{
    if (persona->maps_all_writable && !is_writable(base))
        return -FI_EFAULT;
    if (persona->mr_mode & FI_MR_PROV_KEY)
        key = pattern_below(&domain->random, largest_key());
    return persona->mr_mode & FI_MR_VIRT_ADDR
               ? fi_mr_reg(domain->inner_domain, NULL, (uintptr_t)base + size, access, 0, key, 0,
                           inner, NULL)
               : fi_mr_reg(domain->inner_domain, base, size, access, 0, key, 0, inner, NULL);
}

static int domain_register(struct fid *fid, const void *base, size_t size, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr,
                           void *context)
{
    static struct fi_ops methods = {.size = sizeof methods,
                                    .close = region_close,
                                    .bind = region_bind,
                                    .control = region_control};
    struct domain *domain = begin_control(container_of(fid, struct domain, domain.fid));
    struct region *region = malloc(sizeof *region);
    strict_require(region, "out of memory");
    strict_require(key <= largest_key(), "a key must fit mr_key_size");
    strict_require(!domain->caches_keys, "a cached key lets peers write, and outlives its region");
    strict_require(!domain->optimises_keys && domain->matches_keys == persona->has_key_cache,
                   "a stale key could match a later region, or a close miss a read");
    strict_require(size > 0 && offset == 0 && flags == 0,
                   "a region has a size, and no offset or flags");
    strict_require(!(access & FI_REMOTE_WRITE), "peers could write after a revocation");
    *region = (struct region){{{FI_CLASS_MR, context, &methods}, region, FI_KEY_NOTAVAIL},
                              .domain = domain,
                              .base = base,
                              .size = size,
                              .access = access};
    strict_hold_pages(region);
    int result = register_inner(domain, region->view ? region->view : base, size, access, key,
                                &region->inner);
    if (result < 0) {
        strict_free_pages(region);
        free(region);
        return end_control(domain, result);
    }
    if (!(persona->mr_mode & FI_MR_ENDPOINT)) {
        region->is_enabled = true;
        region->mr.key = fi_mr_key(region->inner);
    }
    list_append(&domain->regions, &region->in_domain);
    *mr = &region->mr;
    return end_control(domain, 0);
}

/* ---- The address vector and the completion queue ---- */

static int av_insert(struct fid_av *av, const void *names, size_t count, fi_addr_t *addresses,
                     uint64_t flags, void *context)
{
    struct domain *domain = strict_enter(container_of(av, struct domain, av));
    strict_require(count == 1 && addresses, "addresses are opaque, so each must be stored");
    int result = fi_av_insert(domain->inner_av, names, 1, addresses, flags, context);
    *addresses = strict_disguise(*addresses);
    return (int)strict_leave(domain, result);
}

// NOLINTNEXTLINE(readability-non-const-parameter): libfabric's signature
static int av_remove(struct fid_av *av, fi_addr_t *addresses, size_t count, uint64_t flags)
{
    (void)av, (void)flags;
    strict_require(persona->removes_addresses && count == 1, "removing an address is not safe");
    strict_reveal(*addresses);
    return 0;
}

static int av_close(struct fid *fid)
{
    struct domain *domain = container_of(fid, struct domain, av.fid);
    strict_require(!domain->inner_ep, "an endpoint must be closed before its address vector");
    return fi_close(&domain->inner_av->fid);
}

static int domain_av(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **av,
                     void *context)
{
    static struct fi_ops base_methods = {.size = sizeof base_methods, .close = av_close};
    static struct fi_ops_av methods = {
        .size = sizeof methods, .insert = av_insert, .remove = av_remove};
    struct domain *domain = container_of(fid, struct domain, domain);
    domain->av = (struct fid_av){{FI_CLASS_AV, context, &base_methods}, &methods};
    *av = &domain->av;
    return fi_av_open(domain->inner_domain,
                      &(struct fi_av_attr){.type = FI_AV_TABLE, .count = attr->count},
                      &domain->inner_av, NULL);
}

static int queue_close(struct fid *fid)
{
    struct domain *domain = container_of(fid, struct domain, cq.fid);
    strict_require(!domain->inner_ep, "an endpoint must be closed before its completion queue");
    return fi_close(&domain->inner_cq->fid);
}

static int domain_queue(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **cq,
                        void *context)
{
    static struct fi_ops base_methods = {.size = sizeof base_methods, .close = queue_close};
    struct domain *domain = container_of(fid, struct domain, domain);
    strict_require(attr->wait_obj == FI_WAIT_NONE || persona->may_be_asked_to_wait,
                   "its wait descriptor cannot be trusted");
    if (attr->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    strict_require(attr->format == FI_CQ_FORMAT_MSG, "only the message format is modelled");
    domain->queue_size = attr->size;
    domain->cq = (struct fid_cq){{FI_CLASS_CQ, context, &base_methods}, &strict_queue_methods};
    *cq = &domain->cq;
    return fi_cq_open(domain->inner_domain, attr, &domain->inner_cq, NULL);
}

/* ---- The endpoint ---- */

static struct domain *owner_of_endpoint(struct fid *fid)
{
    return container_of(fid, struct domain, ep.fid);
}

static int endpoint_close(struct fid *fid)
{
    struct domain *domain = strict_enter(owner_of_endpoint(fid));
    strict_require(list_empty(&domain->regions) || !(persona->mr_mode & FI_MR_ENDPOINT),
                   "regions must be closed before their endpoint");
    int result = fi_close(&domain->inner_ep->fid);
    domain->inner_ep = NULL;
    list_each (struct operation, operation, &domain->in_flight, in_domain)
        free(operation);
    list_each (struct operation, operation, &domain->completed, in_domain)
        free(operation);
    list_init(&domain->in_flight);
    return (int)strict_leave(domain, result);
}

static int endpoint_bind(struct fid *fid, struct fid *target, uint64_t flags)
{
    struct domain *domain = owner_of_endpoint(fid);
    strict_require(!domain->is_enabled, "an endpoint's bindings come before fi_enable");
    if (target->fclass == FI_CLASS_EQ) {
        domain->has_event_queue = true;
        return 0;
    }
    return fi_ep_bind(domain->inner_ep,
                      target == &domain->av.fid ? &domain->inner_av->fid : &domain->inner_cq->fid,
                      flags);
}

static int endpoint_control(struct fid *fid, int command, void *arg)
{
    struct domain *domain = owner_of_endpoint(fid);
    strict_require(command == FI_ENABLE && !arg, "only fi_enable is modelled");
    strict_require(domain->has_event_queue || !persona->needs_event_queue,
                   "errors need an event queue to go to");
    if (getenv("STRICT_CANNOT_PIN"))
        return -FI_ENOMEM;
    domain->is_enabled = true;
    return fi_enable(domain->inner_ep);
}

static int endpoint_name(fid_t fid, void *name, size_t *size)
{
    strict_require(owner_of_endpoint(fid)->is_enabled,
                   "an endpoint has no name until it is enabled");
    return fi_getname(&owner_of_endpoint(fid)->inner_ep->fid, name, size);
}

static int domain_endpoint(struct fid_domain *fid, struct fi_info *info, struct fid_ep **ep,
                           void *context)
{
    static struct fi_ops base_methods = {.size = sizeof base_methods,
                                         .close = endpoint_close,
                                         .bind = endpoint_bind,
                                         .control = endpoint_control};
    static struct fi_ops_cm naming = {.size = sizeof naming, .getname = endpoint_name};
    struct domain *domain = container_of(fid, struct domain, domain);
    strict_require(info->tx_attr->op_flags & FI_COMPLETION,
                   "reads complete only under FI_COMPLETION");
    domain->ep = (struct fid_ep){.fid = {FI_CLASS_EP, context, &base_methods},
                                 .cm = &naming,
                                 .msg = &strict_message_methods,
                                 .rma = &strict_rma_methods};
    *ep = &domain->ep;
    return fi_endpoint(domain->inner_domain, domain->inner_info, &domain->inner_ep, NULL);
}

/* ---- The domain ---- */

static int domain_close(struct fid *fid)
{
    struct domain *domain = container_of(fid, struct domain, domain.fid);
    strict_require(fi_close(&domain->inner_domain->fid) == 0,
                   "a domain's objects must be closed before it");
    fi_freeinfo(domain->inner_info);
    free(domain);
    return 0;
}

static int domain_control(struct fid *fid, int command, void *arg)
{
    enum { MATCH_EVENTS = -214695933, OPTIMIZED_MRS = -214695931, PROV_KEY_CACHE = -214695929 };
    struct domain *domain = container_of(fid, struct domain, domain.fid);
    strict_require(persona->has_key_cache && (command == MATCH_EVENTS || command == OPTIMIZED_MRS ||
                                              command == PROV_KEY_CACHE),
                   "only three of cxi's options are modelled");
    *(command == MATCH_EVENTS    ? &domain->matches_keys
      : command == OPTIMIZED_MRS ? &domain->optimises_keys
                                 : &domain->caches_keys) = *(bool *)arg;
    return 0;
}

int strict_domain_open(struct fid_fabric *inner_fabric, struct fi_info *inner_info,
                       struct fid_domain **opened)
{
    static struct fi_ops base_methods = {
        .size = sizeof base_methods, .close = domain_close, .control = domain_control};
    static struct fi_ops_domain methods = {.size = sizeof methods,
                                           .av_open = domain_av,
                                           .cq_open = domain_queue,
                                           .endpoint = domain_endpoint};
    static struct fi_ops_mr registering = {.size = sizeof registering, .reg = domain_register};
    struct domain *domain = calloc(1, sizeof *domain);
    strict_require(domain, "out of memory");
    domain->domain =
        (struct fid_domain){{FI_CLASS_DOMAIN, NULL, &base_methods}, &methods, &registering};
    domain->inner_info = inner_info;
    domain->caches_keys = domain->optimises_keys = persona->has_key_cache;
    pthread_mutex_init(&domain->mutex, NULL);
    domain->random = (uintptr_t)domain; /* so that each NIC has keys of its own */
    list_init(&domain->regions);
    list_init(&domain->in_flight);
    list_init(&domain->completed);
    *opened = &domain->domain;
    return fi_domain(inner_fabric, inner_info, &domain->inner_domain, NULL);
}
