/* Opens and closes a libfabric link on one NIC, and says why a call on it has failed. */
#include "base/error.h"
#include "base/text.h"
#include "ofi/connections.h"
#include "ofi/setup.h"
#include "ofi/shm_files.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { LEAST_SENDS = 1024, MOST_SENDS = 16384 };

/* FI_OPT_CXI_SET_PROV_KEY_CACHE, whose header is installed only with that provider. */
enum { CXI_SET_PROV_KEY_CACHE = -(0xccc << 16) + 7 };

int ofi_check(struct ofi_link *ofi, const char *call, long result)
{
    if (result >= 0)
        return 0;
    parcel_error *trouble = &ofi->link.trouble;
    bool lacks_memory = result == -FI_ENOMEM;
    fail(trouble, lacks_memory ? PARCEL_ENOMEM : PARCEL_EFABRIC, "%s failed on provider %s: %s",
         call, ofi->info->fabric_attr->prov_name, ofi_library.strerror((int)-result));
    struct rlimit locked;
    if ((lacks_memory || result == -FI_EPERM) && ofi->link.traits.mrs_lock_pages &&
        getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY)
        error_append(trouble, "; the limit on locked memory (ulimit -l) is %s",
                     text_of_size(locked.rlim_cur).text);
    else
        error_append_limit(trouble, (int)-result);
    return trouble->code;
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

static int open_domain(struct ofi_link *ofi)
{
    /* This should change nothing, but without it opx 1.17 completes no read. */
    ofi->info->tx_attr->op_flags |= FI_COMPLETION;
    bool opened =
        ofi_check(ofi, "fi_fabric",
                  ofi_library.fabric(ofi->info->fabric_attr, &ofi->fabric, NULL)) == 0 &&
        ofi_check(ofi, "fi_domain", fi_domain(ofi->fabric, ofi->info, &ofi->domain, NULL)) == 0;
    /* It fails only where the provider does not choose keys, and so has no such cache. */
    if (opened && ofi->profile->has_writable_key_cache)
        fi_control(&ofi->domain->fid, CXI_SET_PROV_KEY_CACHE, &(bool){false});
    return opened ? open_queue(ofi) : ofi->link.trouble.code;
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
static const struct link_methods connected_methods = {
    .resolve = cm_resolve, .forget = cm_forget, .abandon = cm_abandon, DATA_METHODS};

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
    list_init(&ofi->callers);

    int status = open_domain(ofi);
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
    *link = &ofi->link;
    return 0;
}
