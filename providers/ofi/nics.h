/* Which of a provider's NICs a process should use. docs/providers.md gives the rules. */
#pragma once

#include "ofi/ofi.h"

#include <rdma/fabric.h>

enum { MAX_NICS = 32 };

/* Adds an entry of fi_getinfo's to a list that keeps the best one for each NIC, unless the
 * interface option leaves it out. Returns the list's new length. */
size_t nics_consider(const struct fi_info *nics[MAX_NICS], size_t count, const struct fi_info *info,
                     const struct ofi_request *request);
/* Fails with EFABRIC if the interface option names one that is not there. */
int nics_check_names(const struct fi_info *const *nics, size_t count,
                     const struct ofi_request *request, parcel_error *error);
/* Keeps the best and its equals, in an order that other hosts share. Returns how many. */
size_t nics_keep_best(const struct fi_info **nics, size_t count, const struct ofi_request *request);

bool nic_is_loopback(const struct fi_info *info);
/* AF_UNSPEC if it is not an IP address. */
union net_address nic_address(const struct fi_info *info);
