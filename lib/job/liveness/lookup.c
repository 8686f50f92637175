/* In a large job, a rank's address is looked up at first contact. Parcels for it wait in their
 * stream meanwhile, so no send blocks.
 *
 * The asker's own address record goes from neighbour to neighbour until it reaches that rank, whose
 * record comes back in the same way. So no one process has to serve the job, or to survive. */
#include "base/hash.h"
#include "job/liveness/state.h"

#include <string.h>

enum { MOST_PENDING = 256, MOST_HOPS = 48, TICKS_PER_ATTEMPT = 2, ATTEMPTS_AT_FULL_RATE = 16 };

/* A frame's `value`. */
struct lookup_route {
    uint32_t origin;
    uint8_t is_answer, hops_left;
    uint16_t attempt;
};

static size_t distance(const struct context *context, size_t from, size_t to)
{
    size_t ahead = (to + context->ranks - from) % context->ranks;
    return min_u64(ahead, context->ranks - ahead);
}

/* A stopped rank swallows frames, so each repeat shuns a different third of the ranks. The noise
 * then keeps a frame from going round in a circle. */
static uint64_t cost_of(const struct context *context, parcel_peer hop, uint32_t target,
                        struct lookup_route route)
{
    uint64_t steps = distance(context, hop, target);
    if (steps == 0 || route.attempt == 0)
        return steps;
    uint64_t noise = hash_pair(hop, (uint64_t)route.attempt << 8 | route.hops_left) % (steps + 8);
    return steps + noise + (hash_pair(hop, route.attempt) % 3 == 0 ? 4 * context->ranks : 0);
}

/* The neighbour nearest to the target, other than the one that the frame came from. */
static struct connection *next_hop(struct liveness *liveness, uint32_t target,
                                   struct lookup_route route, const struct peer *previous)
{
    struct connection *best = NULL;
    uint64_t least = UINT64_MAX;
    list_each (struct connection, other, &liveness->all, node) {
        if (other->state != CONNECTION_HOLDING || !connection_rank(other) || other->is_temporary)
            continue;
        uint64_t cost = other->peer == previous
                            ? UINT64_MAX - 1
                            : cost_of(liveness->context, other->peer->id, target, route);
        if (cost < least) {
            least = cost;
            best = other;
        }
    }
    return best;
}

static void pass_on(struct liveness *liveness, uint32_t target, struct lookup_route route,
                    struct bytes record, const struct peer *previous)
{
    struct frame frame = {
        .kind = FRAME_LOOK_UP, .payload_size = (uint32_t)record.size, .slot = target};
    struct connection *hop =
        route.hops_left-- > 0 ? next_hop(liveness, target, route, previous) : NULL;
    memcpy(&frame.value, &route, sizeof route);
    if (hop)
        connection_send(hop, frame, record.data);
}

static void send_own(struct liveness *liveness, uint32_t target, bool is_answer, uint16_t attempt)
{
    pass_on(liveness, target,
            (struct lookup_route){(uint32_t)liveness->context->rank, is_answer, MOST_HOPS, attempt},
            liveness->setup->lookup.record, NULL);
}

static void end(struct liveness *liveness, struct rank_state *rank)
{
    if (rank->lookup_ticks == 0)
        return;
    rank->lookup_ticks = 0;
    list_remove(&rank->in_lookups);
    liveness->lookups.pending_count--;
}

void lookups_review(struct liveness *liveness)
{
    struct lookups *lookups = &liveness->lookups;
    while (lookups->pending_count < MOST_PENDING) {
        lock_acquire(&liveness->lock);
        struct list *node = list_empty(&lookups->wanted) ? NULL : list_pop(&lookups->wanted);
        lock_release(&liveness->lock);
        if (!node)
            return;
        list_append(&lookups->pending, node);
        lookups->pending_count++;
        struct rank_state *state = container_of(node, struct rank_state, in_lookups);
        state->lookup_ticks = 1;
        send_own(liveness, (uint32_t)(state - liveness->ranks), false, 0);
    }
}

/* A stopped rank on the way is lost within one time-out, and the second finds a way round it. */
void lookups_tick(struct liveness *liveness)
{
    uint64_t timeout = liveness->context->options.peer_timeout;
    list_each (struct rank_state, state, &liveness->lookups.pending, in_lookups) {
        uint32_t rank = (uint32_t)(state - liveness->ranks);
        struct peer *peer = peers_rank(liveness->context->peers, rank);
        uint32_t ticks = ++state->lookup_ticks;
        uint32_t attempt = ticks / TICKS_PER_ATTEMPT;
        if (!peer_has_address(peer) && timeout > 0 && ticks * TICK > 2 * timeout + 2 * SECOND)
            peer_fail(peer, "no rank that is left has a way to it, to ask for its address");
        if (peer_has_address(peer) || !peer_lives(peer))
            end(liveness, state);
        else if (ticks % TICKS_PER_ATTEMPT == 0 &&
                 (attempt < ATTEMPTS_AT_FULL_RATE || attempt % 4 == 0))
            send_own(liveness, rank, false, (uint16_t)attempt);
    }
    lookups_review(liveness);
}

void lookups_take(struct connection *connection)
{
    struct liveness *liveness = connection->liveness;
    struct context *context = liveness->context;
    const struct lookup_setup *setup = &liveness->setup->lookup;
    struct bytes record = {.data = connection->payload, .size = connection->frame.payload_size};
    uint32_t target = connection->frame.slot;
    struct lookup_route route;
    memcpy(&route, &connection->frame.value, sizeof route);
    if (!connection_rank(connection) || !setup->introduce || target >= context->ranks ||
        route.origin >= context->ranks || route.origin == target)
        return;
    if (target != context->rank) {
        pass_on(liveness, target, route, record, connection->peer);
        return;
    }
    parcel_error error;
    struct peer *origin = peers_rank(context->peers, route.origin);
    if (!peer_has_address(origin) &&
        setup->introduce(setup->arg, route.origin, record.data, record.size, &error) < 0)
        peer_fail(origin, "%.480s", error.text);
    if (!route.is_answer)
        send_own(liveness, route.origin, true, route.attempt);
    end(liveness, &liveness->ranks[route.origin]);
    lookups_review(liveness);
}
