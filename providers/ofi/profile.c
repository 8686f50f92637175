/* The providers' profiles. docs/providers.md gives the reasons for the figures. */
#include "ofi/profile.h"

#include <string.h>

/* A read costs three trips through the kernel's network stack, so packets are large. Replies to
 * reads share one socket, which keeps them in order.  */
#define NATIVE_TCP_TRAITS                                                                          \
    .inject_size = 128, .packet_size = 128 * KIB, .batch_size = 128 * KIB,                         \
    .packet_cost = 16 * KIB, .gather_size = 8 * KIB, .small_chunk = 8 * KIB, .read_size = 2 * MIB, \
    .first_read_size = 256 * KIB, .reads_in_order = true, .read_segments = OFI_MAX_SEGMENTS

/* One for each peer in mid-packet. Those that are never needed cost only address space. */
enum { NATIVE_TCP_RECEIVES = 1024 };

/* Above 16 KiB rxm switches to protocols of its own, whose sends outlive a broken connection. */
#define RXM_TRAITS                                                                                 \
    .inject_size = 256, .packet_size = 16 * KIB, .batch_size = 16 * KIB, .packet_cost = 16 * KIB,  \
    .gather_size = 2 * KIB, .small_chunk = 2 * KIB, .read_size = MIB, .transmits = SIZE_MAX

static const struct ofi_profile profiles[] = {
    {.provider = "tcp",
     .traits = {NATIVE_TCP_TRAITS},
     .receive_buffers = NATIVE_TCP_RECEIVES,
     .is_connected = true},
    /* The same provider under its name in 1.17. */
    {.provider = "net",
     .public_name = "tcp",
     .traits = {NATIVE_TCP_TRAITS},
     .receive_buffers = NATIVE_TCP_RECEIVES,
     .is_connected = true,
     .cannot_close_in_mid_read = true,
     .waiting = OFI_WAITS_BY_WAITSET},
    {.provider = "tcp;ofi_rxm",
     .traits = {RXM_TRAITS},
     .receive_buffers = 64,
     .is_wrecked_by_a_failed_enable = true},
    {.provider = "verbs;ofi_rxm",
     .traits = {RXM_TRAITS},
     .receive_buffers = 64,
     .is_wrecked_by_a_failed_enable = true,
     .asks_for_shared_receives = true},
    /* An unanswered send above 4 KiB holds up those to other peers. A read is a copy made with a
     * lock held, so it is kept short. */
    {.provider = "shm",
     .traits = {.inject_size = OFI_MAX_INJECT,
                .packet_size = 4 * KIB,
                .batch_size = 4 * KIB,
                .packet_cost = 32 * KIB,
                .gather_size = KIB,
                .small_chunk = KIB,
                .can_wedge = true,
                .read_size = 4 * MIB},
     .receive_buffers = 256,
     .max_peers = 256,
     .waiting = OFI_CANNOT_WAIT,
     .cannot_forget_peers = true,
     .uses_shared_memory_files = true,
     .reads_fail_anonymously = true},
    {.traits = {.inject_size = 256,
                .packet_size = 8 * KIB,
                .batch_size = 8 * KIB,
                .packet_cost = 16 * KIB,
                .gather_size = 2 * KIB,
                .small_chunk = 2 * KIB,
                .read_size = MIB,
                .transmits = SIZE_MAX,
                .loses_first_packets = true},
     .receive_buffers = 128,
     .cannot_forget_peers = true,
     .has_fixed_packets = true,
     .is_wrecked_by_a_failed_enable = true, /* it may be under rxm */
     .wants_event_queue = true},
};

const struct ofi_profile *ofi_profile_for(const char *provider)
{
    const struct ofi_profile *profile = profiles;
    while (profile->provider && strcmp(profile->provider, provider) != 0)
        profile++;
    return profile;
}

const char *const *ofi_candidates_for(const char *name)
{
    static const char *const automatic[] = {"cxi",         "efa", "verbs;ofi_rxm", "tcp", "net",
                                            "tcp;ofi_rxm", NULL};
    static const char *const tcp[] = {"tcp", "net", "tcp;ofi_rxm", NULL};
    static const char *const verbs[] = {"verbs;ofi_rxm", NULL};
    if (strcmp(name, "auto") == 0)
        return automatic;
    if (strcmp(name, "tcp") == 0)
        return tcp;
    return strcmp(name, "verbs") == 0 ? verbs : NULL;
}

const char *ofi_why_only_on_request(const char *provider)
{
    if (strcmp(provider, "shm") == 0)
        return "only on request: it cannot sleep, and a killed peer can wedge it";
    if (strcmp(provider, "opx") == 0)
        return "only on request: a late read from a lost peer can crash it";
    return "only on request: it is neither RDMA hardware nor tcp";
}

const char *ofi_why_unusable(const char *provider)
{
    return strcmp(provider, "ucx") == 0
               ? "its memory keys are longer than 8 bytes (FI_MR_RAW); verbs drives the same "
                 "devices"
               : "it has no device here that offers reliable datagrams and remote reads";
}
