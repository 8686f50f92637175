/* Tries at the start whether a port's NICs lead to other hosts. A NIC can be up, and have an
 * address, on a network that carries nothing. The trial has links of its own, and leaves no trace.
 */
#pragma once

#include "job/boot/job.h"
#include "ofi/ofi.h"

/* All zeroes for a rank that takes no part. */
struct nic_trial {
    struct link *links[OFI_MAX_NICS];
    struct words names[OFI_MAX_NICS];
    size_t count;
};

/* These come before and after job_agree_on_fallback. The second reports the NICs that fail. */
int nic_trial_open(struct nic_trial *trial, struct job *job, const struct ofi_request *request,
                   const struct ofi_description *fabric, parcel_error *error);
int nic_trial_run(struct nic_trial *trial, struct job *job, const struct ofi_description *fabric,
                  uint64_t stall_timeout, parcel_error *error);
