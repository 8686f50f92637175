/* The providers' profiles. docs/providers.md gives the reasons for the figures. */
#include "ofi/profile.h"

#include "ofi/library.h"

#include <string.h>

/* A read costs three trips through the kernel's network stack, so packets are large. Replies to
 * reads share one socket, which keeps them in order.  */
#define NATIVE_TCP_TRAITS                                                                          \
    .inject_size = 128, .packet_size = 256 * KIB + 512, .batch_size = 256 * KIB,                   \
    .packet_cost = 16 * KIB, .gather_size = 4 * KIB, .small_chunk = 8 * KIB, .read_size = MIB / 2, \
    .first_read_size = 256 * KIB, .reads_in_order = true, .read_segments = OFI_MAX_SEGMENTS,       \
    .shortest_segment = 32 * KIB, .finishes_begun_reads = true, .has_one_sided = true

/* One for each peer in mid-packet. Those that are never needed cost only address space. */
enum { NATIVE_TCP_RECEIVES = 1024 };

/* Above 16 KiB rxm switches to protocols of its own, whose sends outlive a broken connection. */
#define RXM_TRAITS                                                                                 \
    .inject_size = 256, .packet_size = 16 * KIB, .batch_size = 16 * KIB, .packet_cost = 16 * KIB,  \
    .gather_size = 2 * KIB, .small_chunk = 2 * KIB, .read_size = MIB, .transmits = SIZE_MAX

/* A provider's own rendezvous can leave a send open for ever if its peer dies, so each packet size
 * below is the most that the provider sends eagerly. */
#define EAGER_TRAITS(inject, packet)                                                               \
    .inject_size = (inject), .packet_size = (packet), .batch_size = (packet),                      \
    .packet_cost = 16 * KIB, .small_chunk = 2 * KIB, .loses_first_packets = true

#define CXI_PROFILE(release, packet, how_it_waits)                                                 \
    {                                                                                              \
        .provider = "cxi", .since = (release),                                                     \
        .traits = {EAGER_TRAITS(192, packet), .gather_size = SIZE_MAX, .read_size = MIB,           \
                   .transmits = SIZE_MAX},                                                         \
        .receive_buffers = 256, .waiting = (how_it_waits), .is_hardware = true,                    \
        .has_cxi_options = true, .has_fixed_packets = true                                         \
    }

/* It has a descriptor from 2.5, which fi_trywait neither drains nor arms. */
#define EFA_PROFILE(release, packet)                                                               \
    {                                                                                              \
        .provider = "efa", .since = (release),                                                     \
        .traits = {EAGER_TRAITS(OFI_MAX_INJECT, packet), .gather_size = 2 * KIB, .read_size = MIB, \
                   .transmits = SIZE_MAX},                                                         \
        .receive_buffers = 128, .waiting = OFI_CANNOT_WAIT, .is_hardware = true,                   \
        .has_shm_inside = true, .wants_event_queue = true, .cannot_forget_peers = true,            \
        .has_fixed_packets = true                                                                  \
    }

/* The first that applies is taken. */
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
     .traits = {RXM_TRAITS, .finishes_begun_reads = true},
     .receive_buffers = 64,
     .is_wrecked_by_a_failed_enable = true},
    /* Closing a queue pair stops its peer's reads and writes in the NIC. */
    {.provider = "verbs",
     .traits = {.inject_size = 256,
                .packet_size = 16 * KIB,
                .batch_size = 16 * KIB,
                .packet_cost = 16 * KIB,
                .gather_size = 2 * KIB,
                .small_chunk = 2 * KIB,
                .read_size = 8 * MIB,
                .abandon_stops_reads = true,
                .has_one_sided = true,
                .nic_serves_peers = true,
                .puts_end_early = true},
     .receive_buffers = 256,
     .waiting = OFI_WAITS_FOR_BOTH_QUEUES,
     .is_hardware = true,
     .is_connected = true,
     .may_cache_mrs = true,
     .keeps_devices_open = true},
    /* For a device with no shared receive queue, or no IP address. */
    {.provider = "verbs;ofi_rxm",
     .traits = {RXM_TRAITS},
     .receive_buffers = 64,
     .is_wrecked_by_a_failed_enable = true,
     .is_hardware = true,
     .asks_for_shared_receives = true,
     .may_cache_mrs = true,
     .keeps_devices_open = true},
    CXI_PROFILE(FI_VERSION(2, 2), 16 * KIB, OFI_WAITS_BY_TRYWAIT),
    CXI_PROFILE(FI_VERSION(2, 1), 4 * KIB, OFI_WAITS_BY_TRYWAIT),
    CXI_PROFILE(0, 4 * KIB, OFI_CANNOT_WAIT),
    EFA_PROFILE(FI_VERSION(2, 4), 64 * KIB),
    EFA_PROFILE(0, 8 * KIB),
    /* Its fi_trywait is a null pointer. */
    {.provider = "opx",
     .verdict = "only on request: a late read from a lost peer can crash it",
     .traits = {EAGER_TRAITS(16, 8 * KIB), .gather_size = SIZE_MAX, .read_size = MIB,
                .transmits = 1024, .can_wedge = true},
     .receive_buffers = 128,
     .waiting = OFI_CANNOT_WAIT,
     .is_hardware = true,
     .cannot_forget_peers = true,
     .has_fixed_packets = true},
    /* Only its own polling signals its descriptor. It sends each piece of a gather as a message,
     * and splits a read up within the call. It chooses among its NICs by itself. */
    {.provider = "psm3",
     .verdict = "only on request: it aborts the process if a peer does not poll for 10 s",
     .traits = {EAGER_TRAITS(64, 16000), .gather_size = SIZE_MAX, .read_size = 64 * KIB,
                .transmits = 1024, .can_wedge = true},
     .has_one_lane = true,
     .receive_buffers = 128,
     .waiting = OFI_CANNOT_WAIT,
     .cannot_forget_peers = true,
     .has_fixed_packets = true,
     .has_fixed_reads = true},
    /* An unanswered send above 4 KiB holds up those to other peers. A read is a copy made with a
     * lock held, so it is kept short. */
    {.provider = "shm",
     .verdict = "only on request: it cannot sleep, and a killed peer can wedge it",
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
    {.verdict = "only on request: it is neither RDMA hardware nor tcp",
     .traits = {EAGER_TRAITS(256, 8 * KIB), .gather_size = 2 * KIB, .read_size = MIB,
                .transmits = SIZE_MAX},
     .receive_buffers = 128,
     .cannot_forget_peers = true,
     .has_fixed_packets = true,
     .is_wrecked_by_a_failed_enable = true, /* it may be under rxm */
     .wants_event_queue = true},
};

const struct ofi_profile *ofi_profile_for(const char *provider)
{
    const struct ofi_profile *profile = profiles;
    while (profile->provider &&
           (strcmp(profile->provider, provider) != 0 || profile->since > ofi_library.version))
        profile++;
    return profile;
}

const char *const *ofi_candidates_for(const char *name)
{
    static const char *const automatic[] = {"cxi", "efa", "verbs",       "verbs;ofi_rxm",
                                            "tcp", "net", "tcp;ofi_rxm", NULL};
    static const char *const tcp[] = {"tcp", "net", "tcp;ofi_rxm", NULL};
    static const char *const verbs[] = {"verbs", "verbs;ofi_rxm", NULL};
    if (strcmp(name, "auto") == 0)
        return automatic;
    if (strcmp(name, "tcp") == 0)
        return tcp;
    return strcmp(name, "verbs") == 0 ? verbs : NULL;
}

const char *ofi_why_unusable(const char *provider)
{
    return strcmp(provider, "ucx") == 0
               ? "its memory keys are longer than 8 bytes (FI_MR_RAW); verbs drives the same "
                 "devices"
               : "it has no device here that offers reliable datagrams and remote reads";
}
