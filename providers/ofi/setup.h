/* The way from a request to a link: a provider is chosen, then its NICs, and each is opened. */
#pragma once

#include "ofi/library.h"
#include "ofi/ofi.h"
#include "ofi/profile.h"

/* ---- nics.c: which of a provider's NICs to use. docs/providers.md gives the rules. ---- */

/* Adds an entry of fi_getinfo's to a list that keeps the best one for each NIC, unless the
 * interface option leaves it out. Returns the list's new length. */
size_t nics_consider(const struct fi_info *nics[OFI_MAX_NICS], size_t count,
                     const struct fi_info *info, const struct ofi_request *request);
/* Fails with EFABRIC if the interface option names one that is not there. */
int nics_check_names(const struct fi_info *const *nics, size_t count,
                     const struct ofi_request *request, parcel_error *error);
/* Keeps the best and its equals, in an order that other hosts share. Returns how many. */
size_t nics_keep_best(const struct fi_info **nics, size_t count, const struct ofi_request *request);

/* AF_UNSPEC if it is not an IP address. */
union net_address nic_address(const struct fi_info *info);

/* ---- choose.c ---- */

/* Everything of `provider`'s (or anyone's, for NULL) that meets our needs; NULL if nothing does. */
struct fi_info *ofi_query(const char *provider, enum fi_ep_type type);
/* The same for every provider, by the endpoints that it is chosen by. */
struct fi_info *ofi_query_all(void);
/* With FI_PROV_ATTR_ONLY and no hints, it lists the installed providers, usable or not. */
struct fi_info *ofi_getinfo(uint64_t flags, const struct fi_info *hints);
/* Whether any entry has the same core provider, which is the part of a name before any ";". */
bool ofi_has_core_provider(const struct fi_info *list, const char *name);

/* The NICs of one provider that are equally good for this process. */
struct ofi_choice {
    struct fi_info *list; /* which they are in; the caller frees it, even after a failure */
    const struct fi_info *nics[OFI_MAX_NICS];
    size_t count;
};

int ofi_choose(const struct ofi_request *request, struct ofi_choice *choice, parcel_error *error);

/* The profile's figures, within the provider's limits and the request's. */
struct link_traits ofi_traits(const struct fi_info *info, const struct ofi_request *request);
void ofi_describe(const struct fi_info *const *nics, size_t count,
                  struct ofi_description *description);

/* ---- uverbs.c ---- */

/* Ask once libfabric has listed the devices. */
bool uverbs_is_doorbell_refused(const char *device);

/* ---- endpoint.c ---- */

int ofi_open_link(const struct fi_info *info, const struct ofi_request *request, struct link **link,
                  parcel_error *error);
