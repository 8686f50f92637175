/* Registers memory, in whichever way the provider's mr_mode asks for. */
#include "base/error.h"
#include "ofi/state.h"

#include <stdlib.h>

enum { KEY_ATTEMPTS = 8 };

struct region {
    struct list in_endpoint;
    struct fid_mr *mr;
};

/* As wide as the provider allows, less bit 31, which rxm keeps for itself. */
static bool choose_key(struct ofi_link *ofi, uint64_t *key)
{
    const struct fi_domain_attr *domain = ofi->info->domain_attr;
    *key = 0;
    if (domain->mr_mode & FI_MR_PROV_KEY)
        return true;
    if (random_take(&ofi->random, key, &ofi->link.trouble) < 0)
        return false;
    if (domain->mr_key_size < sizeof *key)
        *key &= (UINT64_C(1) << 8 * domain->mr_key_size) - 1;
    *key &= ~(UINT64_C(1) << 31);
    return true;
}

static void close_region(struct region *region)
{
    list_remove(&region->in_endpoint);
    fi_close(&region->mr->fid);
    free(region);
}

int ofi_register_for(struct ofi_link *ofi, void *base, size_t size, uint64_t fi_access,
                     struct link_mr *mr)
{
    int mode = ofi->info->domain_attr->mr_mode;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_plainly(&ofi->link.trouble, PARCEL_ENOMEM);
    int result = -FI_ENOKEY;
    uint64_t key;
    for (int attempt = 0; attempt < KEY_ATTEMPTS && result == -FI_ENOKEY && choose_key(ofi, &key);
         attempt++)
        result = fi_mr_reg(ofi->domain, base, size, fi_access, 0, key, 0, &region->mr, NULL);
    if (result < 0) {
        free(region);
        return ofi_check(ofi, "fi_mr_reg", result);
    }
    list_append(&ofi->regions, &region->in_endpoint);
    if (mode & FI_MR_ENDPOINT && ((result = fi_mr_bind(region->mr, &ofi->ep->fid, 0)) < 0 ||
                                  (result = fi_mr_enable(region->mr)) < 0)) {
        close_region(region);
        return ofi_check(ofi, "binding a region to its endpoint", result);
    }
    *mr = (struct link_mr){region, fi_mr_desc(region->mr), fi_mr_key(region->mr),
                           mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)base, 0};
    return 0;
}

/* Peers are never given the right to write. */
int ofi_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr)
{
    uint64_t fi_access = (access & LINK_SOURCE ? FI_SEND : 0) |
                         (access & LINK_FOR_PEERS ? FI_REMOTE_READ : 0) |
                         (access & LINK_TARGET ? FI_READ : 0);
    return ofi_register_for(ofi_link_of(link), base, size, fi_access, mr);
}

void ofi_deregister(struct link *link, struct link_mr *mr)
{
    (void)link;
    close_region(mr->handle);
}

void ofi_deregister_all(struct ofi_link *ofi)
{
    list_each (struct region, region, &ofi->regions, in_endpoint)
        close_region(region);
}
