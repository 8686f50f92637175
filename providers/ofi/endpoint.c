/* Opens and closes libfabric links. */
#include "ofi/endpoint.h"

#include "base/error.h"
#include "base/text.h"
#include "ofi/choose.h"
#include "ofi/shm_files.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { SMALLEST_PACKET = 256, LEAST_SENDS = 1024, MOST_SENDS = 16384 };

int ofi_fail(struct ofi_link *endpoint, const char *call, long result)
{
    parcel_error *trouble = &endpoint->link.trouble;
    bool lacks_memory = result == -FI_ENOMEM;
    fail(trouble, lacks_memory ? PARCEL_ENOMEM : PARCEL_EFABRIC, "%s failed on provider %s: %s",
         call, endpoint->info->fabric_attr->prov_name, endpoint->strerror((int)-result));
    struct rlimit locked;
    if ((lacks_memory || result == -FI_EPERM) && endpoint->link.traits.mrs_lock_pages &&
        getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY)
        error_append(trouble, "; the limit on locked memory (ulimit -l) is %s",
                     text_of_size(locked.rlim_cur).text);
    return trouble->code;
}

static int check(struct ofi_link *endpoint, const char *call, long result)
{
    return result < 0 ? ofi_fail(endpoint, call, result) : 0;
}

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0)

static void ofi_close(struct link *link)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    /* Regions bound to the endpoint must go before it. Others wait until no operation
     * can use them. */
    if (endpoint->info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        ofi_deregister_all(endpoint);
    CLOSE(endpoint->ep);
    ofi_deregister_all(endpoint);
    CLOSE(endpoint->eq);
    CLOSE(endpoint->cq);
    CLOSE(endpoint->waitset);
    CLOSE(endpoint->av);
    CLOSE(endpoint->domain);
    CLOSE(endpoint->fabric);
    if (endpoint->buffers)
        munmap(endpoint->buffers, endpoint->buffers_size);
    ofi_free_addresses(endpoint);
    endpoint->freeinfo(endpoint->info);
    free(endpoint->receives);
    free(endpoint);
}

/* Wait sets are deprecated in 2.x, but only a provider of 1.17 needs one. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static int open_waitable_queue(struct ofi_link *endpoint, struct fi_cq_attr attr)
{
    attr.wait_obj = FI_WAIT_FD;
    if (endpoint->profile->waiting == OFI_WAITS_BY_WAITSET) {
        int result = fi_wait_open(endpoint->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD},
                                  &endpoint->waitset);
        if (result < 0)
            return result;
        attr.wait_obj = FI_WAIT_SET;
        attr.wait_set = endpoint->waitset;
    }
    return fi_cq_open(endpoint->domain, &attr, &endpoint->cq, NULL);
}
#pragma GCC diagnostic pop

/* Nothing tells whether a provider has wait descriptors, short of asking for one. */
static int open_queue(struct ofi_link *endpoint)
{
    struct fi_cq_attr attr = {
        .size = endpoint->receive_count +
                max_u64(min_u64(endpoint->info->tx_attr->size, MOST_SENDS), LEAST_SENDS),
        .format = FI_CQ_FORMAT_MSG,
        .wait_obj = FI_WAIT_NONE};
    if (endpoint->profile->waiting != OFI_CANNOT_WAIT && open_waitable_queue(endpoint, attr) == 0) {
        struct fid *owner = endpoint->waitset ? &endpoint->waitset->fid : &endpoint->cq->fid;
        endpoint->link.needs_naps = fi_control(owner, FI_GETWAIT, &endpoint->link.descriptor) != 0;
        return 0;
    }
    endpoint->cq = NULL;
    endpoint->link.needs_naps = true;
    return check(endpoint, "fi_cq_open", fi_cq_open(endpoint->domain, &attr, &endpoint->cq, NULL));
}

/* The default name is made of the pid, which two containers may share. */
static int name_shared_memory_file(struct ofi_link *endpoint)
{
    char name[96];
    uint64_t unique;
    if (random_take(&endpoint->random, &unique, &endpoint->link.trouble) < 0)
        return PARCEL_ESYSTEM;
    shm_files_sweep();
    shm_files_name(name, sizeof name, unique);
    return check(endpoint, "fi_setname", fi_setname(&endpoint->ep->fid, name, strlen(name) + 1));
}

/* Providers that take none refuse one of these calls, and need none. */
static void offer_event_queue(struct ofi_link *endpoint)
{
    struct fi_eq_attr attr = {.wait_obj = FI_WAIT_NONE};
    struct fid_eq *eq = NULL;
    if (fi_eq_open(endpoint->fabric, &attr, &eq, NULL) != 0)
        return;
    if (fi_ep_bind(endpoint->ep, &eq->fid, 0) == 0)
        endpoint->eq = eq;
    else
        fi_close(&eq->fid);
}

static int open_endpoint(struct ofi_link *e, const struct ofi_library *library, size_t peers)
{
    struct fi_av_attr av_attr = {.type = e->info->domain_attr->av_type, .count = peers};
    /* This should change nothing, but without it opx 1.17 completes no read. */
    e->info->tx_attr->op_flags |= FI_COMPLETION;
    bool opened =
        check(e, "fi_fabric", library->fabric(e->info->fabric_attr, &e->fabric, NULL)) == 0 &&
        check(e, "fi_domain", fi_domain(e->fabric, e->info, &e->domain, NULL)) == 0 &&
        check(e, "fi_av_open", fi_av_open(e->domain, &av_attr, &e->av, NULL)) == 0 &&
        open_queue(e) == 0 &&
        check(e, "fi_endpoint", fi_endpoint(e->domain, e->info, &e->ep, NULL)) == 0;
    return opened ? 0 : e->link.trouble.code;
}

/* A wrecked endpoint is abandoned, and what it holds then refuses to close. */
static int enable(struct ofi_link *endpoint)
{
    int result = fi_enable(endpoint->ep);
    if (result == -FI_ENOMEM && endpoint->profile->is_wrecked_by_a_failed_enable)
        endpoint->ep = NULL;
    return check(endpoint, "fi_enable", result);
}

static int enable_endpoint(struct ofi_link *e)
{
    if (e->profile->wants_event_queue)
        offer_event_queue(e);
    e->link.name_size = sizeof e->link.name;
    bool enabled =
        (!e->profile->uses_shared_memory_files || name_shared_memory_file(e) == 0) &&
        check(e, "fi_ep_bind", fi_ep_bind(e->ep, &e->av->fid, 0)) == 0 &&
        check(e, "fi_ep_bind", fi_ep_bind(e->ep, &e->cq->fid, FI_TRANSMIT | FI_RECV)) == 0 &&
        enable(e) == 0 &&
        check(e, "fi_getname", fi_getname(&e->ep->fid, e->link.name, &e->link.name_size)) == 0;
    return enabled ? 0 : e->link.trouble.code;
}

/* Posted buffers are filled in turn, so a few stay in the cache where many would not. But a peer
 * that is cut off in mid-packet keeps one for good, even once it has been forgotten. */
static size_t receives_for(const struct ofi_link *endpoint, size_t peers)
{
    return endpoint->profile->waits_for_receives
               ? min_u64(2 * (size_t)RECEIVES_OF_SLACK + peers, endpoint->receive_count)
               : endpoint->receive_count;
}

void ofi_expect_peer(struct ofi_link *endpoint)
{
    endpoint->receives_wanted =
        max_u64(endpoint->receives_wanted, receives_for(endpoint, ++endpoint->resolves));
    ofi_post_spares(endpoint);
}

static int post_receives(struct ofi_link *endpoint, size_t peers)
{
    /* The extra line keeps the buffers' headers out of one set of the processor's cache. */
    size_t stride = round_up(endpoint->link.traits.packet_size, CACHE_LINE) + CACHE_LINE;
    endpoint->buffers_size = endpoint->receive_count * stride;
    void *buffers = mmap(NULL, endpoint->buffers_size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    endpoint->buffers = buffers == MAP_FAILED ? NULL : buffers;
    endpoint->receives = calloc(endpoint->receive_count, sizeof *endpoint->receives);
    if (!endpoint->buffers || !endpoint->receives)
        return fail_plainly(&endpoint->link.trouble, PARCEL_ENOMEM);
    int status = 0;
    if (endpoint->link.traits.needs_local_mr)
        status = ofi_register_for(endpoint, buffers, endpoint->buffers_size, FI_RECV,
                                  &endpoint->buffers_mr);
    endpoint->receives_posted = endpoint->receives_wanted = receives_for(endpoint, peers);
    for (size_t i = 0; status == 0 && i < endpoint->receive_count; i++) {
        struct receive_buffer *receive = &endpoint->receives[i];
        receive->packet.data = endpoint->buffers + i * stride;
        if (i < endpoint->receives_wanted)
            status = check(endpoint, "fi_recv", ofi_post_receive(endpoint, receive));
        else
            list_append(&endpoint->spares, &receive->packet.in_engine);
    }
    return status;
}

static int open_link(const struct ofi_library *library, const struct fi_info *info,
                     const struct ofi_request *request, struct link **link, parcel_error *error)
{
    static const struct link_methods methods = {
        .resolve = ofi_resolve,
        .forget = ofi_forget,
        .reserve = ofi_reserve,
        .commit = ofi_commit,
        .send = ofi_send,
        .read = ofi_read,
        .poll = ofi_poll,
        .recycle = ofi_recycle,
        .register_memory = ofi_register,
        .deregister_memory = ofi_deregister,
        .arm = ofi_arm,
        .close = ofi_close,
    };
    struct ofi_link *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint || (endpoint->info = library->dupinfo(info)) == NULL) {
        free(endpoint);
        return fail_plainly(error, PARCEL_ENOMEM);
    }
    endpoint->link.methods = &methods;
    endpoint->link.traits = ofi_traits(info, request);
    endpoint->link.descriptor = -1;
    endpoint->profile = ofi_profile_for(info->fabric_attr->prov_name);
    endpoint->receive_count = min_u64(endpoint->profile->receive_buffers, info->rx_attr->size);
    endpoint->freeinfo = library->freeinfo;
    endpoint->strerror = library->strerror;
    list_init(&endpoint->unposted);
    list_init(&endpoint->spares);
    list_init(&endpoint->reads);
    list_init(&endpoint->regions);

    int status = open_endpoint(endpoint, library, request->peers);
    if (status == 0)
        status = enable_endpoint(endpoint);
    if (status == 0)
        status = post_receives(endpoint, request->peers);
    if (status < 0) {
        fail(error, status, "%s", endpoint->link.trouble.text);
        ofi_close(&endpoint->link);
        return status;
    }
    *link = &endpoint->link;
    return 0;
}

static int check_limits(const struct fi_info *info, const struct ofi_request *request,
                        parcel_error *error)
{
    const char *provider = info->fabric_attr->prov_name;
    size_t max_peers = ofi_profile_for(provider)->max_peers;
    if (max_peers && request->peers > max_peers)
        return fail(error, PARCEL_EFABRIC,
                    "provider %s reaches %zu peers at most, and the job has %zu ranks", provider,
                    max_peers, request->peers);
    if (info->ep_attr->max_msg_size < SMALLEST_PACKET)
        return fail(error, PARCEL_EFABRIC,
                    "provider %s carries %zu bytes at most, and packets need %d", provider,
                    info->ep_attr->max_msg_size, SMALLEST_PACKET);
    return 0;
}

int ofi_open(const struct ofi_request *request, struct link **links, size_t count,
             struct ofi_description *description, parcel_error *error)
{
    struct ofi_library library;
    struct fi_info *info = NULL;
    int status = ofi_library_enter(&library, request->peers * count, error);
    if (status < 0)
        return status;
    status = ofi_choose(&library, request, &info, error);
    if (status == 0) {
        ofi_describe(&library, info, description);
        status = check_limits(info, request, error);
    }
    size_t opened = 0;
    while (status == 0 && opened < count &&
           (status = open_link(&library, info, request, &links[opened], error)) == 0)
        opened++;
    while (status < 0 && opened > 0)
        ofi_close(links[--opened]);
    library.freeinfo(info);
    ofi_library_leave(&library);
    return status;
}
