/* Opens a link of several rails, sends its packets, and polls it. */
#include "base/error.h"
#include "base/files.h"
#include "rails/state.h"

#include <stdlib.h>
#include <sys/epoll.h>

/* Short enough that a 1 MiB chunk uses four rails, and long beside the read of its key. */
#define STRIPE_SIZE (256 * KIB)

static int rails_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    const struct path *path = rails_peer_at(to)->home;
    struct link *rail = rails_of(link)->rails[path->ours];
    return rails_after(rails_of(link), path->ours,
                       rail->methods->reserve(rail, path->address, size, packet));
}

static int rails_commit(struct link *link, uint64_t to, size_t size)
{
    const struct path *path = rails_peer_at(to)->home;
    struct link *rail = rails_of(link)->rails[path->ours];
    rails_of(link)->due |= 1U << path->ours;
    return rails_after(rails_of(link), path->ours,
                       rail->methods->commit(rail, path->address, size));
}

static int rails_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                      struct link_op *op)
{
    struct rails *rails = rails_of(link);
    const struct path *path = rails_peer_at(to)->home;
    struct link *rail = rails->rails[path->ours];
    struct link_piece described[LINK_MAX_PIECES];
    for (size_t i = 0; i < count; i++) {
        described[i] = pieces[i];
        rails_describe_piece(rails, path->ours, &described[i]);
    }
    return rails_after_post(rails, path->ours,
                            rail->methods->send(rail, path->address, described, count, op));
}

static void rails_recycle(struct link *link, struct link_packet *packet)
{
    unsigned index = packet->rail;
    struct link *rail = rails_of(link)->rails[index];
    rail->methods->recycle(rail, packet);
    rails_after(rails_of(link), index, 0);
}

/* NULL if the operation is the core's own. */
static struct stripe *as_stripe(const struct rails *rails, struct link_op *op)
{
    return (uintptr_t)op - (uintptr_t)rails->stripes < sizeof rails->stripes
               ? container_of(op, struct stripe, op)
               : NULL;
}

static int poll_rail(struct rails *rails, unsigned index, struct link_event *events, int most)
{
    struct link *rail = rails->rails[index];
    int count = rail->methods->poll(rail, events, most);
    rails_after(rails, index, count > 0 ? events[count - 1].status : 0);
    for (struct link_event *event = events; event < events + count; event++) {
        struct stripe *stripe = as_stripe(rails, event->op);
        rails->in_flight[index] -= event->op != NULL;
        if (event->packet)
            event->packet->rail = index;
        else if (stripe)
            *event = stripe_ended(rails, stripe, event->status);
    }
    return count;
}

/* Packets come to the home. The idle others may be serving a peer's reads, and take turns. */
static int rails_poll(struct link *link, struct link_event *events, int most)
{
    struct rails *rails = rails_of(link);
    int count = 0;
    if (unlikely(!list_empty(&rails->waiting_stripes)) && stripes_post_waiting(rails, events))
        return 1;
    rails->turn = (rails->turn + 1) % rails->count;
    rails->due |= 1U << rails->home | 1U << rails->turn;
    for (unsigned step = 0; step < rails->count && count < most; step++) {
        unsigned index = (rails->turn + step) % rails->count;
        if (rails->due >> index & 1 || rails->in_flight[index] > 0)
            count += poll_rail(rails, index, events + count, most - count);
        rails->due &= ~(1U << index);
        if (count > 0 && events[count - 1].status < 0)
            break;
    }
    link->is_disarmed |= !list_empty(&rails->waiting_stripes);
    return count;
}

static bool rails_arm(struct link *link)
{
    struct rails *rails = rails_of(link);
    bool may_sleep = list_empty(&rails->waiting_stripes);
    link->is_disarmed = false;
    rails->due = ~0U;
    for (unsigned index = 0; index < rails->count && may_sleep; index++) {
        may_sleep = rails->rails[index]->methods->arm(rails->rails[index]);
        link->needs_naps |= rails->rails[index]->needs_naps;
    }
    return may_sleep;
}

static void rails_close(struct link *link)
{
    struct rails *rails = rails_of(link);
    for (unsigned index = 0; index < rails->count; index++)
        rails->rails[index]->methods->close(rails->rails[index]);
    close_if_open(link->descriptor);
    list_each (struct region, region, &rails->regions,
               in_link) /* whose registrations have closed with the rails */
        free(region);
    list_each (struct rails_peer, peer, &rails->peers, in_link)
        free(peer);
    free(rails);
}

static const struct link_methods methods = {.resolve = rails_resolve,
                                            .forget = rails_forget,
                                            .abandon = rails_abandon,
                                            .fail_over = rails_fail_over,
                                            .reserve = rails_reserve,
                                            .commit = rails_commit,
                                            .send = rails_send,
                                            .read = rails_read,
                                            .one_sided = rails_read,
                                            .begin_epoch = rails_begin_epoch,
                                            .poll = rails_poll,
                                            .recycle = rails_recycle,
                                            .register_memory = rails_register,
                                            .deregister_memory = rails_deregister,
                                            .arm = rails_arm,
                                            .close = rails_close};

/* NICs of one provider may still be of different models. */
static struct link_traits common_traits(struct link **links, size_t count)
{
    struct link_traits traits = links[0]->traits;
    for (size_t i = 1; i < count; i++) {
        traits.inject_size = min_u64(traits.inject_size, links[i]->traits.inject_size);
        traits.gather_size = max_u64(traits.gather_size, links[i]->traits.gather_size);
        traits.transmits = min_u64(traits.transmits, links[i]->traits.transmits);
    }
    traits.read_size = min_u64(traits.read_size, STRIPE_SIZE);
    traits.first_read_size = min_u64(traits.first_read_size, traits.read_size);
    traits.read_segments = 1;
    traits.reads_in_order = false;
    return traits;
}

static int prepare(struct rails *rails)
{
    struct link *link = &rails->link;
    bool is_watching = (link->descriptor = epoll_create1(EPOLL_CLOEXEC)) >= 0;
    for (unsigned index = 0; index < rails->count && is_watching; index++) {
        const struct link *rail = rails->rails[index];
        link->needs_naps |= rail->needs_naps;
        is_watching =
            rail->descriptor < 0 || epoll_ctl(link->descriptor, EPOLL_CTL_ADD, rail->descriptor,
                                              &(struct epoll_event){.events = EPOLLIN}) == 0;
    }
    if (!is_watching)
        return fail_errno(&link->trouble, PARCEL_ESYSTEM, "cannot watch the rails");
    int status = rails_register(link, rails->directory, sizeof rails->directory, LINK_FOR_RANKS,
                                &rails->directory_mr, &link->trouble);
    if (status == 0)
        status = rails_register(link, rails->stripes, sizeof rails->stripes, LINK_TARGET,
                                &rails->stripes_mr, &link->trouble);
    return status < 0 ? status : rails_write_name(rails);
}

int rails_open(struct link **links, size_t count, size_t home, struct link **link,
               parcel_error *error)
{
    struct rails *rails = calloc(1, sizeof *rails);
    if (!rails)
        return fail_plainly(error, PARCEL_ENOMEM);
    rails->link.methods = &methods;
    rails->link.traits = common_traits(links, count);
    rails->home = (unsigned)home;
    for (; rails->count < count; rails->count++)
        rails->rails[rails->count] = links[rails->count];
    list_init(&rails->peers);
    list_init(&rails->regions);
    list_init(&rails->free_stripes);
    list_init(&rails->waiting_stripes);
    for (size_t i = 0; i < MAX_STRIPES; i++)
        list_append(&rails->free_stripes, &rails->stripes[i].in_link);
    int status = prepare(rails);
    if (status < 0) {
        fail(error, status, "%s", rails->link.trouble.text);
        rails->count = 0;
        rails_close(&rails->link);
        return status;
    }
    *link = &rails->link;
    return 0;
}
