/* Keeps each peer in the address vector once, for as long as anything uses it. Providers disagree
 * on what inserting an address twice means, and a peer that reconnects comes with the same one. */
#include "ofi/addresses.h"

#include "base/error.h"
#include "rails/rails.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct address {
    /* Providers read a whole address of their own format, or up to a NUL, whatever
     * the peer sent. */
    _Alignas(16) unsigned char name[OFI_MAX_NAME + 1];
    fi_addr_t number;
    unsigned users;
};

static int by_name(const void *a, const void *b)
{
    return memcmp(((const struct address *)a)->name, ((const struct address *)b)->name,
                  OFI_MAX_NAME);
}

static int by_number(const void *a, const void *b)
{
    fi_addr_t left = ((const struct address *)a)->number;
    fi_addr_t right = ((const struct address *)b)->number;
    return (left > right) - (left < right);
}

static void discard(struct ofi_link *ofi, struct address *address)
{
    tdelete(address, &ofi->addresses_by_name, by_name);
    tdelete(address, &ofi->addresses_by_number, by_number);
    if (address->number != FI_ADDR_NOTAVAIL && !ofi->profile->cannot_forget_peers)
        fi_av_remove(ofi->av, &address->number, 1, 0);
    free(address);
}

static int insert(struct ofi_link *ofi, struct address *address)
{
    int result = fi_av_insert(ofi->av, address->name, 1, &address->number, 0, NULL);
    if (result != 1) {
        address->number = FI_ADDR_NOTAVAIL;
        return ofi_fail(ofi, "fi_av_insert", result < 0 ? result : -FI_EADDRNOTAVAIL);
    }
    bool is_listed = tsearch(address, &ofi->addresses_by_name, by_name) &&
                     tsearch(address, &ofi->addresses_by_number, by_number);
    return is_listed ? 0 : fail_plainly(&ofi->link.trouble, PARCEL_ENOMEM);
}

int ofi_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct address *wanted = calloc(1, sizeof *wanted);
    if (!wanted)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    struct link_peer home = rails_home_of(peer);
    memcpy(wanted->name, home.name, min_u64(home.name_size, OFI_MAX_NAME));
    struct address **known = tfind(wanted, &ofi->addresses_by_name, by_name);
    int status = known ? 0 : insert(ofi, wanted);
    if (status < 0) {
        discard(ofi, wanted);
        return status;
    }
    struct address *entry = known ? *known : wanted;
    if (known)
        free(wanted);
    entry->users++;

    *address = entry->number;
    return 0;
}

void ofi_forget(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct address **known =
        tfind(&(struct address){.number = address}, &ofi->addresses_by_number, by_number);
    if (known && --(*known)->users == 0 && !ofi->profile->cannot_forget_peers)
        discard(ofi, *known);
}

static void leave_alone(void *address)
{
    (void)address;
}

void ofi_free_addresses(struct ofi_link *ofi)
{
    tdestroy(ofi->addresses_by_number, leave_alone);
    tdestroy(ofi->addresses_by_name, free);
}
