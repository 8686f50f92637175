/* What differs between providers and cannot be learnt from fi_getinfo. */
#pragma once

#include "link.h"

enum { OFI_MAX_INJECT = 1024, OFI_MAX_SEGMENTS = 4, OFI_MAX_NAME = 256 };

enum ofi_waiting {
    OFI_WAITS_BY_TRYWAIT, /* a descriptor armed by fi_trywait, where the provider offers one */
    OFI_WAITS_BY_WAITSET, /* its fi_trywait leaves the descriptor readable; fi_wait clears it */
    OFI_WAITS_FOR_BOTH_QUEUES, /* connections and completions have a descriptor each */
    OFI_CANNOT_WAIT,
};

struct ofi_profile {
    const char *provider;      /* libfabric's name; NULL matches any */
    const char *public_name;   /* ours, if it differs */
    const char *verdict;       /* why auto never chooses it, for those that it does not */
    struct link_traits traits; /* ceilings, which the provider's own limits may lower */
    size_t receive_buffers;
    size_t max_peers; /* or 0 */
    uint32_t since;   /* the first release of libfabric that it describes */
    enum ofi_waiting waiting;
    bool is_hardware;  /* its NICs are ranked by speed, and the best are shared out */
    bool has_one_lane; /* psm3 deadlocks as two connect at once, and crashes as the second closes */
    bool has_shm_inside;  /* with shm's faults, unless it is asked for FI_REMOTE_COMM alone */
    bool has_cxi_options; /* see endpoint.c */
    bool is_connected;    /* it is used through FI_EP_MSG; see connections.h */
    bool cannot_close_in_mid_read; /* see connections.c */
    bool wants_event_queue;        /* efa aborts the process for an error that has nowhere to go */
    /* When it cannot pin its buffers, rxm 2.6 frees part of the endpoint, and closing it would free
     * that again. */
    bool is_wrecked_by_a_failed_enable;
    bool asks_for_shared_receives; /* see library.c */
    bool may_cache_mrs;            /* with every right, if libfabric was set up before we came */
    bool keeps_devices_open;       /* see uverbs.c */
    bool cannot_forget_peers; /* shm unmaps memory that is in use, and efa loses its sequence */
    bool has_fixed_packets;   /* a longer send is a rendezvous, or fails once for each fragment */
    bool has_fixed_reads;     /* a longer read would hold its caller up */
    bool uses_shared_memory_files;
    bool reads_fail_anonymously; /* with an error entry that has no context */
};

/* Its connections are a NIC's queue pairs, and not sockets. */
static inline bool ofi_has_queue_pairs(const struct ofi_profile *profile)
{
    return profile->is_connected && profile->is_hardware;
}

const struct ofi_profile *ofi_profile_for(const char *provider);

/* libfabric's names for one of ours, best first and ended by NULL; or NULL if it is not ours. */
const char *const *ofi_candidates_for(const char *name);
/* For a provider that is installed, and has no answer to our hints. */
const char *ofi_why_unusable(const char *provider);
