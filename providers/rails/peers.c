/* Pairs a link's rails with a peer's. Both ends make the same pairs, since a connection is accepted
 * only from a name that has been resolved. */
#include "base/clock.h"
#include "base/error.h"
#include "rails/state.h"

#include <stdlib.h>
#include <string.h>

#define NAME_MAGIC UINT64_C(0xff736c696172ff00) /* with which no provider's own names begin */

/* The rails' own names follow it. */
struct name_head {
    uint64_t magic;
    uint64_t directory_address, directory_key;
    uint32_t count, home;
    uint8_t sizes[MAX_RAILS];
};

int rails_write_name(struct rails *rails)
{
    struct link *link = &rails->link;
    struct name_head head = {NAME_MAGIC,
                             (uintptr_t)rails->directory - rails->directory_mr.origin,
                             rails->directory_mr.key,
                             rails->count,
                             rails->home,
                             {0}};
    link->name_size = sizeof head;
    for (unsigned i = 0; i < rails->count; i++) {
        const struct link *rail = rails->rails[i];
        if (rail->name_size > min_u64(UINT8_MAX, sizeof link->name - link->name_size))
            return fail(&link->trouble, PARCEL_EFABRIC,
                        "the addresses of %u NICs are too long together: lower the rails option",
                        rails->count);
        memcpy(link->name + link->name_size, rail->name, rail->name_size);
        link->name_size += head.sizes[i] = (uint8_t)rail->name_size;
    }
    memcpy(link->name, &head, sizeof head);
    return 0;
}

/* False for the name of a link that has no rails. */
static bool read_head(const struct link_peer *peer, struct name_head *head)
{
    size_t size = sizeof *head;
    if (peer->name_size < size)
        return false;
    memcpy(head, peer->name, size);
    for (size_t i = 0; i < MAX_RAILS; i++)
        size += head->sizes[i];
    return head->magic == NAME_MAGIC && head->count <= MAX_RAILS && head->home < head->count &&
           size == peer->name_size;
}

static struct link_peer rail_of(const struct link_peer *peer, const struct name_head *head,
                                size_t index)
{
    struct link_peer rail = *peer;
    const unsigned char *name = (const unsigned char *)peer->name + sizeof *head;
    for (size_t i = 0; i < index; i++)
        name += head->sizes[i];
    rail.name = name;
    rail.name_size = head->sizes[index];
    return rail;
}

struct link_peer rails_home_of(const struct link_peer *peer)
{
    struct name_head head;
    return read_head(peer, &head) ? rail_of(peer, &head, head.home) : *peer;
}

static int add_path(struct rails *rails, struct rails_peer *peer, size_t ours, size_t theirs,
                    struct link_peer far)
{
    struct link *rail = rails->rails[ours];
    struct path *path = &peer->paths[peer->path_count];
    *path = (struct path){.ours = (uint8_t)ours, .theirs = (uint8_t)theirs};
    int status = rails_after(rails, path->ours, rail->methods->resolve(rail, &far, &path->address));
    peer->path_count += status == 0;
    return status;
}

/* The end with fewer rails uses them again, so that each end's home is on some path. */
static int add_paths(struct rails *rails, struct rails_peer *peer, const struct link_peer *far)
{
    struct name_head head;
    int status = 0;
    peer->home = peer->own_home = peer->paths;
    if (!read_head(far, &head))
        return add_path(rails, peer, rails->home, 0, *far);
    for (size_t i = 0; status == 0 && i < max_u64(rails->count, head.count); i++)
        status = add_path(rails, peer, i % rails->count, i % head.count,
                          rail_of(far, &head, i % head.count));
    peer->home = &peer->paths[head.home];
    peer->own_home = &peer->paths[rails->home];
    peer->directory_address = head.directory_address;
    peer->directory_key = head.directory_key;
    return status;
}

int rails_resolve(struct link *link, const struct link_peer *far, uint64_t *address)
{
    struct rails *rails = rails_of(link);
    struct rails_peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    list_append(&rails->peers, &peer->in_link);
    int status = add_paths(rails, peer, far);
    if (status < 0)
        rails_forget(link, (uintptr_t)peer);
    else
        *address = (uintptr_t)peer;
    return status;
}

void rails_forget(struct link *link, uint64_t address)
{
    struct rails *rails = rails_of(link);
    struct rails_peer *peer = rails_peer_at(address);
    for (const struct path *path = peer->paths; path < peer->paths + peer->path_count; path++) {
        struct link *rail = rails->rails[path->ours];
        if (rail->methods->forget)
            rail->methods->forget(rail, path->address);
        rails_after(rails, path->ours, 0);
    }
    list_remove(&peer->in_link);
    free(peer);
}

static void abandon_path(struct rails *rails, const struct path *path)
{
    struct link *rail = rails->rails[path->ours];
    if (rail->methods->abandon)
        rail->methods->abandon(rail, path->address);
    rails_after(rails, path->ours, 0);
}

void rails_abandon(struct link *link, uint64_t address)
{
    struct rails_peer *peer = rails_peer_at(address);
    peer->is_abandoned = true;
    for (size_t i = 0; i < peer->path_count; i++)
        abandon_path(rails_of(link), &peer->paths[i]);
}

void rails_give_up_path(struct rails *rails, struct path *path)
{
    rails->link.counters->of[RAILS_LOST] += !path->is_down;
    path->is_down = true;
}

/* A path to either home has packets on it, which nothing could send again. */
void rails_fail_over(struct link *link, uint64_t address, uint64_t patience)
{
    struct rails_peer *peer = rails_peer_at(address);
    for (struct path *path = peer->paths; path < peer->paths + peer->path_count; path++)
        if (path->stripes > 0 && clock_roughly_now() - path->moved_at >= patience &&
            path != peer->home && path != peer->own_home) {
            rails_give_up_path(rails_of(link), path);
            abandon_path(rails_of(link), path);
        }
}

void rails_begin_epoch(struct link *link, uint64_t address, uint32_t epoch)
{
    const struct rails_peer *peer = rails_peer_at(address);
    for (const struct path *path = peer->paths; path < peer->paths + peer->path_count; path++) {
        struct link *rail = rails_of(link)->rails[path->ours];
        rail->methods->begin_epoch(rail, path->address, epoch);
        rails_after(rails_of(link), path->ours, 0);
    }
}
