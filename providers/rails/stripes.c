/* A stripe for the peer's home is read at once. One for another rail first reads its key there from
 * the peer's directory. Whatever goes wrong on another rail, the stripe is read from the home.
 * Puts and gets are striped in the same way. */
#include "base/clock.h"
#include "base/error.h"
#include "rails/state.h"

static int read_on(struct rails *rails, const struct path *path, struct link_rma segment,
                   struct link_op *op)
{
    struct link *rail = rails->rails[path->ours];
    rails_describe_piece(rails, path->ours, &segment.local);
    return rails_after_post(rails, path->ours,
                            (op->kind == LINK_SEND_OR_READ
                                 ? rail->methods->read
                                 : rail->methods->one_sided)(rail, path->address, &segment, 1, op));
}

static void assign(struct stripe *stripe, struct path *path)
{
    if (stripe->path)
        stripe->path->stripes--;
    stripe->path = path;
    stripe->key = stripe->segment.key;
    if (path && path->stripes++ == 0)
        path->moved_at = clock_roughly_now();
}

static struct link_event retire(struct rails *rails, struct stripe *stripe, int status)
{
    assign(stripe, NULL);
    list_prepend(&rails->free_stripes, &stripe->in_link);
    return (struct link_event){.op = stripe->core_op, .status = status};
}

/* A rail that is still connecting refuses it, and so does one that never will. */
static int post(struct rails *rails, struct stripe *stripe)
{
    struct link_rma segment = stripe->segment;
    segment.key = stripe->key;
    stripe->op.kind = stripe->core_op->kind;
    stripe->op.epoch = stripe->core_op->epoch;
    if (stripe->is_confirming) {
        stripe->op.kind = LINK_GET;
        segment.address += segment.local.size - 1;
        segment.local = (struct link_piece){&stripe->bucket, 1, rails->stripes_mr.descriptor};
        return read_on(rails, stripe->path, segment, &stripe->op);
    }
    if (stripe->path != stripe->peer->home) {
        if (!stripe->path->is_down && read_on(rails, stripe->path, segment, &stripe->op) == 0)
            return 0;
        assign(stripe, stripe->peer->home);
    }
    return read_on(rails, stripe->path, stripe->segment, &stripe->op);
}

static int look_up(struct rails *rails, struct stripe *stripe)
{
    const struct rails_peer *peer = stripe->peer;
    struct link_rma bucket = {
        {&stripe->bucket, sizeof stripe->bucket, rails->stripes_mr.descriptor},
        peer->directory_address + directory_bucket_of(stripe->segment.key) * sizeof stripe->bucket,
        peer->directory_key};
    stripe->op.kind = LINK_SEND_OR_READ;
    return read_on(rails, peer->home, bucket, &stripe->op);
}

static struct path *least_loaded(struct rails_peer *peer)
{
    struct path *best = peer->home;
    for (struct path *path = peer->paths; path < peer->paths + peer->path_count; path++)
        if (!path->is_down && path->stripes < best->stripes)
            best = path;
    return best;
}

int rails_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
               struct link_op *op)
{
    struct rails *rails = rails_of(link);
    struct rails_peer *peer = rails_peer_at(from);
    (void)count; /* which its traits keep to 1 */
    if (segments->local.size <= link->traits.read_size / 2 || list_empty(&rails->free_stripes))
        return read_on(rails, peer->home, *segments, op);
    struct stripe *stripe = container_of(list_pop(&rails->free_stripes), struct stripe, in_link);
    stripe->core_op = op;
    stripe->peer = peer;
    stripe->segment = *segments;
    stripe->is_confirming = false;
    assign(stripe, least_loaded(peer));
    stripe->is_looking_up = stripe->path != peer->home;
    stripe->needs_confirming =
        stripe->is_looking_up && op->kind == LINK_PUT && link->traits.puts_end_early;
    int status = stripe->is_looking_up ? look_up(rails, stripe) : post(rails, stripe);
    if (status < 0)
        retire(rails, stripe, status);
    return status;
}

/* A put or get may fail for its key, so that is no reason to give a path up. The core confirms only
 * the puts that have gone straight to the home. */
struct link_event stripe_ended(struct rails *rails, struct stripe *stripe, int status)
{
    struct rails_peer *peer = stripe->peer;
    bool was_at_home = stripe->is_looking_up || stripe->path == peer->home;
    bool has_moved = status == 0 && !stripe->is_looking_up;
    if (status < 0 && (was_at_home || peer->is_abandoned || stripe->op.kind != LINK_SEND_OR_READ))
        return retire(rails, stripe, status);
    if (has_moved)
        stripe->path->moved_at = clock_roughly_now();
    stripe->is_confirming = has_moved && stripe->needs_confirming && !stripe->is_confirming;
    if (has_moved && !stripe->is_confirming) {
        rails->link.counters->of[BYTES_READ_STRIPED] +=
            was_at_home ? 0 : stripe->segment.local.size;
        return retire(rails, stripe, 0);
    }
    if (status < 0)
        rails_give_up_path(rails, stripe->path);
    else if (stripe->is_looking_up && !directory_find_key(&stripe->bucket, &stripe->segment,
                                                          stripe->path->theirs, &stripe->key))
        assign(stripe, peer->home);
    stripe->is_looking_up = false;
    list_append(&rails->waiting_stripes, &stripe->in_link);
    return (struct link_event){0};
}

bool stripes_post_waiting(struct rails *rails, struct link_event *failure)
{
    list_each (struct stripe, stripe, &rails->waiting_stripes, in_link) {
        int status = stripe->peer->is_abandoned ? fail_plainly(&rails->link.trouble, PARCEL_EPEER)
                                                : post(rails, stripe);
        if (status == PARCEL_EAGAIN)
            continue;
        list_remove(&stripe->in_link);
        if (status < 0) {
            *failure = retire(rails, stripe, status);
            return true;
        }
    }
    return false;
}
