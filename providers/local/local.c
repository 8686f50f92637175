/* Opens and closes local links. */
#include "local/local.h"
#include "local/state.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* A read is a copy that nothing overlaps, so reading far ahead only empties the cache. */
static struct link_traits traits_for(const struct local_request *request)
{
    size_t packet_size =
        request->packet_size ? min_u64(request->packet_size, LOCAL_MAX_PACKET) : LOCAL_MAX_PACKET;
    return (struct link_traits){.inject_size = packet_size,
                                .packet_size = packet_size,
                                .batch_size = min_u64(16 * KIB, packet_size),
                                .largest_batched = 3 * KIB,
                                .gather_size = 512,
                                .small_chunk = 2 * KIB,
                                .read_size = request->read_size ? request->read_size : MIB,
                                .read_window = 2 * MIB,
                                .read_segments = LINK_MAX_SEGMENTS,
                                .read_ahead = 256 * KIB,
                                .filled_key_bit = FILLED_KEY_BIT};
}

static void local_abandon(struct link *link, uint64_t address)
{
    struct outbound *outbound = outbound_at(address);
    outbound->is_abandoned = true;
    local_abandon_reads(outbound);
    if (outbound->inbound)
        bells_forget(local_of(link), outbound->inbound);
}

static bool local_arm(struct link *link)
{
    struct local *local = local_of(link);
    link->is_disarmed = false;
    link->has_woken_a_peer = false;
    link->needs_naps = local->is_short || local->has_early_call || !list_empty(&local->waiting);
    local->polls_until_clock = 0;
    local->polls_until_look = 0;
    local->idle_polls = 0;
    return list_empty(&local->finished) && bells_arm(local);
}

static void local_close(struct link *link)
{
    struct local *local = local_of(link);

    connections_close(local);
    while (local->spare) {
        struct local_packet *spare = local->spare;
        local->spare = spare->next_spare;
        free(spare);
    }
    ids_destroy(&local->mrs);
    free(local);
}

static int open_one(const struct local_request *request, struct link **link, parcel_error *error)
{
    static const struct link_methods methods = {
        .resolve = local_resolve,
        .forget = local_forget,
        .abandon = local_abandon,
        .reserve = local_reserve,
        .fill = local_fill,
        .commit = local_commit,
        .probe = local_probe,
        .read = local_read,
        .peek = local_peek,
        .poll = local_poll,
        .recycle = local_recycle,
        .register_memory = local_register,
        .deregister_memory = local_deregister,
        .arm = local_arm,
        .close = local_close,
    };
    struct local *local = malloc(sizeof *local);
    if (!local)
        return fail_plainly(error, PARCEL_ENOMEM);
    *local =
        (struct local){.link = {.methods = &methods,
                                .traits = traits_for(request),
                                .descriptor = -1,
                                .name_size = sizeof local->name},
                       .bypasses_cache_from = copying_should_bypass_cache() ? 32 * KIB : SIZE_MAX,
                       .listener = -1,
                       .bell = -1,
                       .bell_file = -1,
                       .request = *request};
    struct list *lists[] = {&local->hot,  &local->finished, &local->waiting,
                            &local->cold, &local->callers,  &local->outbounds};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    int status = connections_listen(local, error);
    if (status < 0) {
        local_close(&local->link);
        return status;
    }
    memcpy(local->link.name, &local->name, sizeof local->name);
    *link = &local->link;
    return 0;
}

int local_open(const struct local_request *request, struct link **links, size_t count,
               parcel_error *error)
{
    int status = 0;
    size_t opened = 0;
    while (opened < count && (status = open_one(request, &links[opened], error)) == 0)
        opened++;
    while (status < 0 && opened > 0)
        local_close(links[--opened]);
    return status;
}
