/* Opens and closes local links. */
#include "local/local.h"

#include "base/error.h"
#include "local/bounces.h"
#include "local/connections.h"
#include "local/consumer.h"
#include "local/producer.h"
#include "local/reads.h"
#include "local/serving.h"
#include "local/shared_copy.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A read is a copy that nothing overlaps, so reading far ahead only empties the cache. */
static struct link_traits traits_for(const struct local_request *request)
{
    size_t packet_size =
        request->packet_size ? min_u64(request->packet_size, LOCAL_MAX_PACKET) : LOCAL_MAX_PACKET;
    return (struct link_traits){.inject_size = min_u64(2 * KIB + 256, packet_size),
                                .packet_size = packet_size,
                                .batch_size = min_u64(8 * KIB, packet_size),
                                .packet_cost = 2 * KIB,
                                .gather_size = 512,
                                .small_chunk = 2 * KIB,
                                .read_size = request->read_size ? request->read_size : MIB,
                                .read_window = MIB,
                                .read_segments = LINK_MAX_SEGMENTS,
                                .read_ahead = 256 * KIB,
                                .has_cheap_packets = true};
}

static void local_abandon(struct link *link, uint64_t address)
{
    (void)link;
    outbound_at(address)->is_abandoned = true;
    bounces_abandon(outbound_at(address));
}

/* A living peer passes its segment only once, so that is kept even while no stream uses it. */
static void local_forget(struct link *link, uint64_t address)
{
    struct outbound *outbound = outbound_at(address);
    (void)link;
    if (--outbound->users > 0 || !outbound->is_abandoned)
        return;
    producer_end(outbound);
    connections_destroy_outbound(outbound);
}

static void local_close(struct link *link)
{
    struct local *local = local_of(link);
    list_each (node, &local->outbounds)
        shared_copy_revoke(container_of(node, struct outbound, in_link));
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
        .commit = local_commit,
        .send = local_send,
        .read = local_read,
        .peek = local_peek,
        .read_now = local_read_now,
        .prefers_read = local_prefers_read,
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
    *local = (struct local){.link = {.methods = &methods,
                                     .traits = traits_for(request),
                                     .descriptor = -1,
                                     .name_size = sizeof local->name},
                            .polls_until_look = 1,
                            .pid = getpid(),
                            .listener = -1,
                            .bell = -1,
                            .bell_file = -1,
                            .request = *request};
    struct list *lists[] = {&local->hot,  &local->finished, &local->reading,  &local->greetings,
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
