/* Opens and closes a libfabric link on one NIC, and says why a call on it has failed. */
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "ofi/connections.h"
#include "ofi/setup.h"
#include "ofi/shm_files.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>

enum { LEAST_SENDS = 1024, MOST_SENDS = 16384 };

/* Every post to a queue pair takes a place in the completion queue, even an inject. */
enum { SENDS_PER_QUEUE_PAIR = 128, FEWEST_QUEUE_PAIRS = 128, LARGEST_QUEUE = 1 << 20 };

/* FI_OPT_CXI_SET_*, whose header is installed only with that provider. */
enum {
    CXI_SET_MR_MATCH_EVENTS = -(0xccc << 16) + 3,
    CXI_SET_OPTIMIZED_MRS = -(0xccc << 16) + 5,
    CXI_SET_PROV_KEY_CACHE = -(0xccc << 16) + 7
};

int ofi_explain(const struct ofi_link *ofi, const char *call, long result, parcel_error *error)
{
    bool lacks_memory = result == -FI_ENOMEM;
    int status =
        fail(error, lacks_memory ? PARCEL_ENOMEM : PARCEL_EFABRIC, "%s failed on provider %s: %s",
             call, ofi->info->fabric_attr->prov_name, ofi_library.strerror((int)-result));
    struct rlimit locked;
    if (error && (lacks_memory || result == -FI_EPERM) && ofi->link.traits.mrs_lock_pages &&
        getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY)
        error_append(error, "; the limit on locked memory (ulimit -l) is %s",
                     text_of_size(locked.rlim_cur).text);
    else if (error)
        error_append_limit(error, (int)-result);
    return status;
}

int ofi_check(struct ofi_link *ofi, const char *call, long result)
{
    return result >= 0 ? 0 : ofi_explain(ofi, call, result, &ofi->link.trouble);
}

void ofi_break(struct ofi_link *ofi, const char *call, long result)
{
    ofi_check(ofi, call, result);
    ofi->is_broken = true;
}

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0)

static void ofi_close(struct link *link)
{
    struct ofi_link *ofi = ofi_link_of(link);
    /* Regions bound to the endpoint must go before it. Others wait until no operation
     * can use them. */
    if (ofi->info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        ofi_deregister_all(ofi);
    cm_shut(ofi);
    if (ofi->profile->waiting == OFI_WAITS_FOR_BOTH_QUEUES)
        close_if_open(link->descriptor);
    CLOSE(ofi->ep);
    ofi_deregister_all(ofi);
    CLOSE(ofi->eq);
    CLOSE(ofi->cq);
    CLOSE(ofi->waitset);
    CLOSE(ofi->av);
    CLOSE(ofi->domain);
    CLOSE(ofi->fabric);
    receives_close(ofi);
    ofi_free_addresses(ofi);
    ofi_library.freeinfo(ofi->info);

    free(ofi);
}

static int watch_both_queues(struct ofi_link *ofi)
{
    struct fid *queues[] = {&ofi->cq->fid, &ofi->eq->fid};
    bool is_watching = (ofi->link.descriptor = epoll_create1(EPOLL_CLOEXEC)) >= 0;
    for (size_t i = 0; is_watching && i < count_of(queues); i++) {
        int descriptor = -1;
        if (ofi_check(ofi, "fi_control", fi_control(queues[i], FI_GETWAIT, &descriptor)) < 0)
            return ofi->link.trouble.code;
        is_watching = epoll_ctl(ofi->link.descriptor, EPOLL_CTL_ADD, descriptor,
                                &(struct epoll_event){.events = EPOLLIN}) == 0;
    }
    return is_watching ? 0 : fail_errno(&ofi->link.trouble, PARCEL_ESYSTEM, "cannot watch the NIC");
}

/* Wait sets are deprecated in 2.x, but only a provider of 1.17 needs one. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/* The event queue's descriptor covers the listener and every connection. */
static int open_connection_queue(struct ofi_link *ofi)
{
    struct fi_eq_attr attr = {.wait_obj = FI_WAIT_FD};
    if (ofi->profile->waiting == OFI_WAITS_BY_WAITSET) {
        struct fi_wait_attr wait = {.wait_obj = FI_WAIT_FD};
        if (ofi_check(ofi, "fi_wait_open", fi_wait_open(ofi->fabric, &wait, &ofi->waitset)) < 0)
            return ofi->link.trouble.code;
        attr = (struct fi_eq_attr){.wait_obj = FI_WAIT_SET, .wait_set = ofi->waitset};
    }
    if (ofi_check(ofi, "fi_eq_open", fi_eq_open(ofi->fabric, &attr, &ofi->eq, NULL)) < 0)
        return ofi->link.trouble.code;
    if (ofi->profile->waiting == OFI_WAITS_FOR_BOTH_QUEUES)
        return watch_both_queues(ofi);
    struct fid *owner = ofi->waitset ? &ofi->waitset->fid : &ofi->eq->fid;
    ofi->link.needs_naps = fi_control(owner, FI_GETWAIT, &ofi->link.descriptor) != 0;
    return 0;
}
#pragma GCC diagnostic pop

/* Nothing tells whether a provider has wait descriptors, short of asking for one. */
static int open_queue(struct ofi_link *ofi)
{
    struct fi_cq_attr attr = {
        .size = min_u64(ofi->receive_count, LEAST_SENDS) +
                max_u64(min_u64(ofi->info->tx_attr->size, MOST_SENDS), LEAST_SENDS),
        .format = FI_CQ_FORMAT_MSG,
        .wait_obj = FI_WAIT_FD};
    if (ofi->profile->waiting != OFI_CANNOT_WAIT && !ofi->profile->is_connected &&
        fi_cq_open(ofi->domain, &attr, &ofi->cq, NULL) == 0) {
        ofi->link.needs_naps = fi_control(&ofi->cq->fid, FI_GETWAIT, &ofi->link.descriptor) != 0;
        return 0;
    }
    attr.wait_obj = FI_WAIT_NONE;
    ofi->cq = NULL;
    ofi->link.needs_naps = true;
    return ofi_check(ofi, "fi_cq_open", fi_cq_open(ofi->domain, &attr, &ofi->cq, NULL));
}

/* Room for every queue pair to be full, or as much as the device allows. libfabric does not say how
 * much that is. */
static int open_queue_for_pairs(struct ofi_link *ofi, size_t peers)
{
    struct fi_cq_attr attr = {
        .size =
            min_u64(2 * max_u64(peers, FEWEST_QUEUE_PAIRS) * SENDS_PER_QUEUE_PAIR, LARGEST_QUEUE) -
            1,
        .format = FI_CQ_FORMAT_MSG,
        .wait_obj = FI_WAIT_FD};
    int result;
    while ((result = fi_cq_open(ofi->domain, &attr, &ofi->cq, NULL)) == -FI_EINVAL &&
           attr.size > 8 * (size_t)LEAST_SENDS)
        attr.size /= 2;
    ofi->cq = result == 0 ? ofi->cq : NULL;
    ofi->most_injects = ofi->injects_left = ofi->link.traits.transmits = attr.size / 4;
    return ofi_check(ofi, "fi_cq_open", result);
}

/* The default name is made of the pid, which two containers may share. */
static int name_shared_memory_file(struct ofi_link *ofi)
{
    char name[96];
    uint64_t unique;
    if (random_take(&ofi->random, &unique, &ofi->link.trouble) < 0)
        return PARCEL_ESYSTEM;
    shm_files_sweep();
    shm_files_name(name, sizeof name, unique);
    return ofi_check(ofi, "fi_setname", fi_setname(&ofi->ep->fid, name, strlen(name) + 1));
}

/* Providers that take none refuse one of these calls, and need none. */
static void offer_event_queue(struct ofi_link *ofi)
{
    struct fi_eq_attr attr = {.wait_obj = FI_WAIT_NONE};
    struct fid_eq *eq = NULL;
    if (fi_eq_open(ofi->fabric, &attr, &eq, NULL) != 0)
        return;
    if (fi_ep_bind(ofi->ep, &eq->fid, 0) == 0)
        ofi->eq = eq;
    else
        fi_close(&eq->fid);
}

/* A cached key would let peers write, and outlive its region. An optimised one takes long to make,
 * and a stale one can match the next region. Match events let a close see a read that is under way.
 * These fail only where the provider does not choose keys, and so has none of those. */
static void set_cxi_options(struct ofi_link *ofi)
{
    fi_control(&ofi->domain->fid, CXI_SET_PROV_KEY_CACHE, &(bool){false});
    fi_control(&ofi->domain->fid, CXI_SET_OPTIMIZED_MRS, &(bool){false});
    fi_control(&ofi->domain->fid, CXI_SET_MR_MATCH_EVENTS, &(bool){true});
}

static int open_domain(struct ofi_link *ofi, size_t peers)
{
    /* This should change nothing, but without it opx 1.17 completes no read. */
    ofi->info->tx_attr->op_flags |= FI_COMPLETION;
    if (ofi_has_queue_pairs(ofi->profile))
        ofi->info->tx_attr->size = min_u64(ofi->info->tx_attr->size, SENDS_PER_QUEUE_PAIR);
    bool opened =
        ofi_check(ofi, "fi_fabric",
                  ofi_library.fabric(ofi->info->fabric_attr, &ofi->fabric, NULL)) == 0 &&
        ofi_check(ofi, "fi_domain", fi_domain(ofi->fabric, ofi->info, &ofi->domain, NULL)) == 0;
    if (!opened)
        return ofi->link.trouble.code;
    if (ofi->profile->has_cxi_options)
        set_cxi_options(ofi);
    return ofi_has_queue_pairs(ofi->profile) ? open_queue_for_pairs(ofi, peers) : open_queue(ofi);
}

/* A wrecked endpoint is abandoned, and what it holds then refuses to close. */
static int enable(struct ofi_link *ofi)
{
    int result = fi_enable(ofi->ep);
    if (result == -FI_ENOMEM && ofi->profile->is_wrecked_by_a_failed_enable)
        ofi->ep = NULL;
    return ofi_check(ofi, "fi_enable", result);
}

static int open_rdm_endpoint(struct ofi_link *ofi, size_t peers)
{
    struct fi_av_attr av_attr = {.type = ofi->info->domain_attr->av_type, .count = peers};
    if (ofi_check(ofi, "fi_av_open", fi_av_open(ofi->domain, &av_attr, &ofi->av, NULL)) < 0 ||
        ofi_check(ofi, "fi_endpoint", fi_endpoint(ofi->domain, ofi->info, &ofi->ep, NULL)) < 0)
        return ofi->link.trouble.code;
    if (ofi->profile->wants_event_queue)
        offer_event_queue(ofi);
    ofi->link.name_size = OFI_MAX_NAME;
    bool enabled = (!ofi->profile->uses_shared_memory_files || name_shared_memory_file(ofi) == 0) &&
                   ofi_check(ofi, "fi_ep_bind", fi_ep_bind(ofi->ep, &ofi->av->fid, 0)) == 0 &&
                   ofi_check(ofi, "fi_ep_bind",
                             fi_ep_bind(ofi->ep, &ofi->cq->fid, FI_TRANSMIT | FI_RECV)) == 0 &&
                   enable(ofi) == 0 &&
                   ofi_check(ofi, "fi_getname",
                             fi_getname(&ofi->ep->fid, ofi->link.name, &ofi->link.name_size)) == 0;
    return enabled ? 0 : ofi->link.trouble.code;
}

#define DATA_METHODS                                                                               \
    .reserve = ofi_reserve, .commit = ofi_commit, .send = ofi_send, .read = ofi_read,              \
    .poll = ofi_poll, .recycle = ofi_recycle, .register_memory = ofi_register,                     \
    .deregister_memory = ofi_deregister, .arm = ofi_arm, .close = ofi_close

static const struct link_methods rdm_methods = {
    .resolve = ofi_resolve, .forget = ofi_forget, DATA_METHODS};
static const struct link_methods connected_methods = {.resolve = cm_resolve,
                                                      .forget = cm_forget,
                                                      .abandon = cm_abandon,
                                                      .one_sided = ofi_one_sided,
                                                      .begin_epoch = cm_begin_epoch,
                                                      DATA_METHODS};

int ofi_open_link(const struct fi_info *info, const struct ofi_request *request, struct link **link,
                  parcel_error *error)
{
    struct ofi_link *ofi = calloc(1, sizeof *ofi);
    if (!ofi || (ofi->info = ofi_library.dupinfo(info)) == NULL) {
        free(ofi);
        return fail_plainly(error, PARCEL_ENOMEM);
    }

    ofi->link.traits = ofi_traits(info, request);
    ofi->link.descriptor = -1;
    ofi->profile = ofi_profile_for(info->fabric_attr->prov_name);
    ofi->link.methods = ofi->profile->is_connected ? &connected_methods : &rdm_methods;
    ofi->polls_until_events = 1;
    ofi->receive_count = min_u64(ofi->profile->receive_buffers, info->rx_attr->size);
    list_init(&ofi->unposted);
    list_init(&ofi->spares);
    list_init(&ofi->reads);
    list_init(&ofi->regions);
    list_init(&ofi->all_connections);
    list_init(&ofi->callers);
    list_init(&ofi->closing);
    ofi->most_injects = ofi->injects_left = SIZE_MAX;

    int status = open_domain(ofi, request->peers);
    if (status == 0 && !ofi->profile->is_connected)
        status = open_rdm_endpoint(ofi, request->peers);
    else if (status == 0 && (status = open_connection_queue(ofi)) == 0)
        status = cm_open(ofi, request->ports);
    if (status == 0)
        status = receives_open(ofi);
    if (status < 0) {
        fail(error, status, "%s (on %s)", ofi->link.trouble.text, info->domain_attr->name);
        ofi_close(&ofi->link);
        return status;
    }
    ofi->link.traits.mrs_are_writable = ofi_caches_mrs(ofi);
    *link = &ofi->link;
    return 0;
}
