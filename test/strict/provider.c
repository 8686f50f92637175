/* What the strict provider offers, and to whom. libfabric finds it through FI_PROVIDER_PATH. */
#include "strict.h"

#include <rdma/providers/fi_prov.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

struct fabric {
    struct fid_fabric fabric;
    struct fid_fabric *inner;
};

void strict_breach(const char *rule)
{
    fprintf(stderr, "strict provider: %s\n", rule);
    abort();
}

/* tcp on loopback, with offsets for addresses and keys of the caller's choosing. */
static struct fi_info *find_inner(void)
{
    struct fi_info *hints = fi_allocinfo();
    struct fi_info *found = NULL;
    const char *address = getenv("STRICT_ADDRESS");
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup(fi_version() == FI_VERSION(1, 17) ? "net" : "tcp");
    fi_getinfo(FI_VERSION(1, 17), address ? address : "127.0.0.1", NULL, FI_SOURCE, hints, &found);
    fi_freeinfo(hints);
    strict_require(found, "there is no tcp provider to stand on");
    fi_freeinfo(found->next);
    found->next = NULL;
    return found;
}

static struct fi_info *describe(const char *nic, const struct fi_info *hints)
{
    struct fi_info *info = find_inner();
    free(info->fabric_attr->prov_name);
    info->fabric_attr->prov_name = NULL; /* libfabric fills it in */
    free(info->domain_attr->name);
    info->domain_attr->name = strdup(nic);
    info->caps = hints->caps;
    info->mode = info->tx_attr->mode = info->rx_attr->mode = persona->mode;
    info->domain_attr->mr_mode = persona->mr_mode;
    info->domain_attr->mr_key_size = persona->key_size;
    info->domain_attr->threading = FI_THREAD_DOMAIN;
    info->domain_attr->av_type = FI_AV_UNSPEC;
    info->ep_attr->max_msg_size = persona->message_size;
    info->tx_attr->inject_size = persona->inject_size;
    info->tx_attr->size = persona->transmits;
    info->rx_attr->size = persona->receives;
    info->tx_attr->iov_limit = info->rx_attr->iov_limit = persona->iov_limit;
    info->tx_attr->rma_iov_limit = 1;
    info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
    return info;
}

static bool is_zero(const char *variable)
{
    const char *value = getenv(variable);
    return value && strcmp(value, "0") == 0;
}

static void check_request(uint32_t version, const struct fi_info *hints)
{
    strict_require(!persona->has_key_cache || !is_zero("FI_MR_CACHE_MAX_COUNT"),
                   "without the MR cache, every packet is pinned");
    strict_require(!persona->has_name_server || is_zero("FI_PSM3_NAME_SERVER"),
                   "its name server would listen on every interface");
    struct utsname system;
    strict_require(uname(&system) == 0 && (strverscmp(system.release, "5.13") >= 0 ||
                                           (getenv("RDMAV_FORK_SAFE") && getenv("CXI_FORK_SAFE"))),
                   "on this kernel, a fork would take pinned pages from the parent");
    if (!persona->has_slow_mode)
        return;
    strict_require(version >= FI_VERSION(1, 18) || fi_version() == FI_VERSION(1, 17),
                   "below API 1.18, reads are emulated");
    strict_require((hints->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM,
                   "without FI_REMOTE_COMM alone, it opens shm");
    strict_require(!getenv("FI_EFA_USE_DEVICE_RDMA"),
                   "that variable aborts a device that cannot read");
}

static int strict_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                          const struct fi_info *hints, struct fi_info **offered)
{
    (void)node, (void)service, (void)flags;
    const char *asked = hints && hints->fabric_attr ? hints->fabric_attr->prov_name : NULL;
    if (!asked || strcmp(asked, persona->name) != 0 || hints->ep_attr->type != FI_EP_RDM ||
        (hints->mode & persona->mode) != persona->mode ||
        (hints->domain_attr->mr_mode & persona->mr_mode) != persona->mr_mode ||
        hints->tx_attr->msg_order || hints->rx_attr->msg_order)
        return -FI_ENODATA;
    check_request(version, hints);
    for (const char *const *nic = persona->nics; *nic; nic++, offered = &(*offered)->next)
        *offered = describe(*nic, hints);
    return 0;
}

static int fabric_close(struct fid *fid)
{
    struct fabric *fabric = container_of(fid, struct fabric, fabric.fid);
    strict_require(fi_close(&fabric->inner->fid) == 0, "a fabric must be closed last");
    free(fabric);
    return 0;
}

static int fabric_domain(struct fid_fabric *fabric, struct fi_info *info,
                         struct fid_domain **domain, void *context)
{
    (void)context;
    strict_require(!strstr(info->domain_attr->name, "-xrc"), "XRC cannot talk to a plain NIC");
    return strict_domain_open(container_of(fabric, struct fabric, fabric)->inner, find_inner(),
                              domain);
}

static int fabric_event_queue(struct fid_fabric *fabric, struct fi_eq_attr *attr,
                              struct fid_eq **eq, void *context)
{
    return fi_eq_open(container_of(fabric, struct fabric, fabric)->inner, attr, eq, context);
}

static int strict_fabric(struct fi_fabric_attr *attr, struct fid_fabric **opened, void *context)
{
    static struct fi_ops base_methods = {.size = sizeof base_methods, .close = fabric_close};
    static struct fi_ops_fabric methods = {
        .size = sizeof methods, .domain = fabric_domain, .eq_open = fabric_event_queue};
    struct fabric *fabric = calloc(1, sizeof *fabric);
    struct fi_info *inner = find_inner();
    (void)attr;
    strict_require(fabric && fi_fabric(inner->fabric_attr, &fabric->inner, NULL) == 0,
                   "tcp must open");
    fi_freeinfo(inner);
    fabric->fabric =
        (struct fid_fabric){.fid = {FI_CLASS_FABRIC, context, &base_methods}, .ops = &methods};
    *opened = &fabric->fabric;
    return 0;
}

struct fi_provider *fi_prov_ini(void);

struct fi_provider *fi_prov_ini(void)
{
    static struct fi_provider provider = {.version = FI_VERSION(9999, 0), /* above the real one's */

                                          .getinfo = strict_getinfo,
                                          .fabric = strict_fabric};
    strict_choose_persona();
    provider.name = persona->name;
    provider.fi_version = fi_version();
    return &provider;
}
