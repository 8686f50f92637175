/* Keeps each peer in the address vector once, for as long as anything uses it. Providers disagree
 * on what inserting an address twice means, and a peer that reconnects comes with the same one. */
#include "base/error.h"
#include "base/hash.h"
#include "ofi/state.h"
#include "rails/rails.h"

#include <stdlib.h>
#include <string.h>

struct address {
    struct hash_node by_name, by_number; /* the second's key is its fi_addr_t */
    /* Providers read a whole address of their own format, or up to a NUL, whatever
     * the peer sent. */
    _Alignas(16) unsigned char name[OFI_MAX_NAME + 1];
    unsigned users;
};

int ofi_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct address wanted = {.users = 1};
    struct link_peer home = rails_home_of(peer);
    memcpy(wanted.name, home.name, min_u64(home.name_size, OFI_MAX_NAME));
    uint64_t hash = hash_bytes(wanted.name, OFI_MAX_NAME);
    for (struct hash_node *node = hash_table_find(&ofi->addresses_by_name, hash); node;
         node = hash_table_find_next(node)) {
        struct address *known = container_of(node, struct address, by_name);
        if (memcmp(known->name, wanted.name, OFI_MAX_NAME) == 0) {
            known->users++;
            *address = known->by_number.key;
            return 0;
        }
    }
    struct address *entry = malloc(sizeof *entry);
    if (!entry)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    *entry = wanted;
    int result = fi_av_insert(ofi->av, entry->name, 1, address, 0, NULL);
    if (result != 1) {
        free(entry);
        return ofi_check(ofi, "fi_av_insert", result < 0 ? result : -FI_EADDRNOTAVAIL);
    }
    hash_table_add(&ofi->addresses_by_name, &entry->by_name, hash);
    hash_table_add(&ofi->addresses_by_number, &entry->by_number, *address);
    return 0;
}

void ofi_forget(struct link *link, uint64_t address)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct hash_node *node = hash_table_find(&ofi->addresses_by_number, address);
    struct address *entry = node ? container_of(node, struct address, by_number) : NULL;
    if (!entry || --entry->users > 0 || ofi->profile->cannot_forget_peers)
        return;
    hash_table_remove(&ofi->addresses_by_name, &entry->by_name);
    hash_table_remove(&ofi->addresses_by_number, &entry->by_number);
    fi_av_remove(ofi->av, &address, 1, 0);
    free(entry);
}

static void free_address(struct hash_node *by_name)
{
    free(container_of(by_name, struct address, by_name));
}

void ofi_free_addresses(struct ofi_link *ofi)
{
    hash_table_clear(&ofi->addresses_by_number, NULL);
    hash_table_clear(&ofi->addresses_by_name, free_address);
}
