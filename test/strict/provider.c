/* What the strict provider offers, and to whom. libfabric finds it through FI_PROVIDER_PATH. */
#include "strict.h"

#include <rdma/providers/fi_prov.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRED_MR_MODE (FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_ALLOCATED)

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
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup(fi_version() == FI_VERSION(1, 17) ? "net" : "tcp");
    fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &found);
    fi_freeinfo(hints);
    strict_require(found, "there is no tcp provider to stand on");
    fi_freeinfo(found->next);
    found->next = NULL;
    return found;
}

static int strict_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                          const struct fi_info *hints, struct fi_info **offered)
{
    (void)version, (void)node, (void)service, (void)flags;
    const char *asked = hints && hints->fabric_attr ? hints->fabric_attr->prov_name : NULL;
    if (!asked || strcmp(asked, "strict") != 0 || hints->ep_attr->type != FI_EP_RDM ||
        !(hints->mode & FI_CONTEXT2) ||
        (hints->domain_attr->mr_mode & REQUIRED_MR_MODE) != REQUIRED_MR_MODE ||
        hints->tx_attr->msg_order || hints->rx_attr->msg_order)
        return -FI_ENODATA;
    struct fi_info *info = *offered = find_inner();
    free(info->fabric_attr->prov_name);
    info->fabric_attr->prov_name = NULL; /* libfabric fills it in */
    info->mode = info->tx_attr->mode = info->rx_attr->mode = FI_CONTEXT2;
    info->domain_attr->mr_mode = REQUIRED_MR_MODE;
    info->domain_attr->mr_key_size = sizeof(uint32_t);
    info->domain_attr->threading = FI_THREAD_DOMAIN;
    info->domain_attr->av_type = FI_AV_UNSPEC;
    info->ep_attr->max_msg_size = STRICT_MESSAGE;
    info->tx_attr->inject_size = STRICT_INJECT;
    info->tx_attr->size = STRICT_TRANSMITS;
    info->rx_attr->size = STRICT_RECEIVES;
    info->tx_attr->iov_limit = info->tx_attr->rma_iov_limit = info->rx_attr->iov_limit = 1;
    info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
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
    (void)info, (void)context;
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
    static struct fi_provider provider = {.version = FI_VERSION(1, 0),
                                          .fi_version = FI_VERSION(1, 17),
                                          .name = "strict",
                                          .getinfo = strict_getinfo,
                                          .fabric = strict_fabric};
    return &provider;
}
