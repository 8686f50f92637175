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
    lock_acquire(&ofi->regions_lock);
    int status = random_take(&ofi->random, key, NULL);
    lock_release(&ofi->regions_lock);
    if (domain->mr_key_size < sizeof *key)
        *key &= (UINT64_C(1) << 8 * domain->mr_key_size) - 1;
    *key &= ~(UINT64_C(1) << 31);
    return status == 0;
}

static void close_region(struct ofi_link *ofi, struct region *region)
{
    lock_acquire(&ofi->regions_lock);
    list_remove(&region->in_endpoint);
    lock_release(&ofi->regions_lock);
    fi_close(&region->mr->fid);
    free(region);
}

/* These are control operations, which fi_domain(3) makes thread safe at every threading level. */
int ofi_register_for(struct ofi_link *ofi, void *base, size_t size, uint64_t fi_access,
                     struct link_mr *mr, parcel_error *error)
{
    int mode = ofi->info->domain_attr->mr_mode;
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_plainly(error, PARCEL_ENOMEM);
    int result = -FI_ENOKEY;
    uint64_t key;
    for (int attempt = 0; attempt < KEY_ATTEMPTS && result == -FI_ENOKEY && choose_key(ofi, &key);
         attempt++)
        result = fi_mr_reg(ofi->domain, base, size, fi_access, 0, key, 0, &region->mr, NULL);
    if (result < 0) {
        free(region);
        return ofi_explain(ofi, "fi_mr_reg", result, error);
    }
    lock_acquire(&ofi->regions_lock);
    list_append(&ofi->regions, &region->in_endpoint);
    lock_release(&ofi->regions_lock);
    if (mode & FI_MR_ENDPOINT && ((result = fi_mr_bind(region->mr, &ofi->ep->fid, 0)) < 0 ||
                                  (result = fi_mr_enable(region->mr)) < 0)) {
        close_region(ofi, region);
        return ofi_explain(ofi, "binding a region to its endpoint", result, error);
    }
    *mr = (struct link_mr){region, fi_mr_desc(region->mr), fi_mr_key(region->mr),
                           mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)base, 0};
    return 0;
}

int ofi_register(struct link *link, void *base, size_t size, unsigned access, struct link_mr *mr,
                 parcel_error *error)
{
    uint64_t to_send = link->traits.has_one_sided ? FI_SEND | FI_WRITE : FI_SEND;
    uint64_t fi_access = (access & LINK_SOURCE ? to_send : 0) |
                         (access & LINK_TARGET ? FI_READ : 0) |
                         (access & LINK_FOR_PEERS ? FI_REMOTE_READ : 0) |
                         (access & LINK_FOR_PUTS ? FI_REMOTE_WRITE : 0);
    return ofi_register_for(ofi_link_of(link), base, size, fi_access, mr, error);
}

/* A cache gives the same key twice. */
bool ofi_caches_mrs(struct ofi_link *ofi)
{
    struct link_mr mrs[2] = {0};
    for (size_t i = 0; i < count_of(mrs) && ofi->profile->may_cache_mrs; i++)
        ofi_register_for(ofi, ofi->buffers, 1, FI_REMOTE_READ, &mrs[i], NULL);
    bool is_cached = mrs[0].handle && mrs[1].handle && mrs[0].key == mrs[1].key;
    for (size_t i = 0; i < count_of(mrs); i++)
        if (mrs[i].handle)
            close_region(ofi, mrs[i].handle);
    return is_cached;
}

void ofi_deregister(struct link *link, struct link_mr *mr)
{
    close_region(ofi_link_of(link), mr->handle);
}

void ofi_deregister_all(struct ofi_link *ofi)
{
    list_each (struct region, region, &ofi->regions, in_endpoint)
        close_region(ofi, region);
}
