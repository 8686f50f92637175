/* Which ranks hold a liveness connection to each other.
 *
 * Every rank holds those 1, 4, 16, ... places ahead of it, and is held by as many behind: 14 in a
 * job of 16,384. So each death is seen at first hand, and its news (news.c) reaches all in a few
 * hops. In a small job a rank also holds each that it contacts. In a large one it dials another
 * only for a moment, to ask why it does not answer or to tell it that it has been given up. */
#include "job/liveness/state.h"

enum { MOST_TEMPORARY = 8, TICKS_TO_RELEASE = 8, TICKS_TO_GREET = 4, MOST_AHEAD = 256 };

enum role { NEIGHBOUR, NEXT_NEIGHBOUR, CONTACT };

static void dial(struct liveness *liveness, size_t rank, enum role role)
{
    bool is_temporary = role == CONTACT && overlay_is_large(liveness);
    struct rank_state *state = &liveness->ranks[rank];
    if (state->connections > 0 || (is_temporary && state->is_being_asked))
        return;
    struct peer *peer = peers_rank(liveness->context->peers, rank);
    struct connection *connection = connection_create(liveness, CONNECTION_DIALLING);
    if (!connection) {
        peer_fail(peer, "this port had no memory to watch it with");
        return;
    }
    connection_hold_rank(connection, peer, is_temporary);
    connection->may_be_unaccepted = role != NEIGHBOUR;
    if (is_temporary) {
        connection->useful_at = 0;
        state->is_being_asked = true;
        liveness->temporary_count++;
    }
    connection_dial(connection);
}

void overlay_open(struct liveness *liveness)
{
    const struct context *context = liveness->context;
    for (size_t stride = 1; stride < context->ranks; stride *= LIVENESS_STRIDE_FACTOR)
        dial(liveness, (context->rank + stride) % context->ranks, NEIGHBOUR);
}

/* Our own rank, if there is no other. */
static size_t living_after(struct liveness *liveness, size_t rank)
{
    const struct context *context = liveness->context;
    do
        rank = (rank + 1) % context->ranks;
    while (rank != context->rank && !peer_lives(peers_rank(context->peers, rank)));
    return rank;
}

size_t overlay_successor(struct liveness *liveness)
{
    return living_after(liveness, liveness->context->rank);
}

static void note_who_answers(struct liveness *liveness, uint64_t patience)
{
    liveness->ticks++;
    list_each (struct connection, connection, &liveness->all, node) {
        struct rank_state *rank = connection_rank(connection);
        if (!rank || connection->is_temporary)
            continue;
        if (!connection->may_be_unaccepted && connection->silent_ticks < patience)
            rank->answering_at = liveness->ticks;
        if (connection->may_be_unaccepted && connection->silent_ticks < TICKS_TO_GREET)
            rank->greeting_at = liveness->ticks;
    }
}

/* Ranks often stop in runs, as when a host freezes, and then none of them watches the next. To wait
 * peer_timeout for each in turn would take too long, so as many more are dialled as are silent. */
static void look_past_the_silent(struct liveness *liveness)
{
    size_t silent = 0;
    size_t fresh = 0;
    for (size_t next = overlay_successor(liveness);
         next != liveness->context->rank && silent + fresh < MOST_AHEAD;
         next = living_after(liveness, next)) {
        const struct rank_state *rank = &liveness->ranks[next];
        bool is_silent = rank->connections > 0 && rank->greeting_at != liveness->ticks;
        if (rank->answering_at == liveness->ticks || (!is_silent && fresh++ == silent))
            return;
        silent += is_silent;
        dial(liveness, next, NEXT_NEIGHBOUR);
    }
}

static void want_those_who_must_be_told(struct liveness *liveness)
{
    for (uint32_t rank = 0; rank < liveness->context->ranks; rank++) {
        struct rank_state *state = &liveness->ranks[rank];
        struct peer *peer = peers_rank(liveness->context->peers, rank);
        lock_acquire(&liveness->lock);
        if (peer_loss_reason(peer) && !state->knows_its_loss)
            list_append_once(&liveness->wanted, &state->in_wanted);
        lock_release(&liveness->lock);
    }
}

/* NULL if there is none, or none may be dialled yet. */
static struct rank_state *next_wanted(struct liveness *liveness)
{
    lock_acquire(&liveness->lock);
    bool has_one = !list_empty(&liveness->wanted) && liveness->temporary_count < MOST_TEMPORARY;
    struct list *node = has_one ? list_pop(&liveness->wanted) : NULL;
    lock_release(&liveness->lock);
    return node ? container_of(node, struct rank_state, in_wanted) : NULL;
}

void overlay_review(struct liveness *liveness)
{
    unsigned endings = peers_ended_count(liveness->context->peers);
    if (endings != liveness->endings_reviewed &&
        peers_first_lost_rank(liveness->context->peers) != PARCEL_NO_PEER) {
        /* The survivors always form a ring, however many are lost. Until one is, a rank that has
         * left needs no repair, since all are leaving then. */
        size_t next = overlay_successor(liveness);
        if (next != liveness->context->rank)
            dial(liveness, next, NEIGHBOUR);
        want_those_who_must_be_told(liveness);
    }
    liveness->endings_reviewed = endings;
    while (!list_empty(&liveness->inherited)) {
        size_t rank =
            (size_t)(container_of(list_pop(&liveness->inherited), struct rank_state, in_inherited) -
                     liveness->ranks);
        if (peer_lives(peers_rank(liveness->context->peers, rank)))
            dial(liveness, rank, NEIGHBOUR);
    }
    for (struct rank_state *rank; (rank = next_wanted(liveness)) != NULL;)
        if (!rank->knows_its_loss)
            dial(liveness, (size_t)(rank - liveness->ranks), CONTACT);
}

/* Its neighbours have told everyone that this rank is lost, and it would find that out only one
 * rank and one time-out at a time. */
static void give_up_on_job(struct liveness *liveness)
{
    for (uint32_t rank = 0; rank < liveness->context->ranks; rank++) {
        liveness->ranks[rank].knows_its_loss = true;
        if (rank != liveness->context->rank)
            peer_fail(peers_rank(liveness->context->peers, rank),
                      "this port has been cut off from all of its job (peer_timeout)");
    }
}

void overlay_tick(struct liveness *liveness)
{
    uint64_t timeout = liveness->context->options.peer_timeout;
    if (overlay_is_large(liveness) && timeout > 0 &&
        ++liveness->ticks_unheard == (timeout + SECOND) / TICK)
        give_up_on_job(liveness);
    if (timeout > 0) {
        note_who_answers(liveness, max_u64(timeout / TICK / 2, 3));
        look_past_the_silent(liveness);
    }
    list_each (struct connection, connection, &liveness->all, node) {
        if (connection->state == CONNECTION_HOLDING && connection->useful_at != NEVER &&
            connection->ticks > connection->useful_at + TICKS_TO_RELEASE) {
            connection_send(connection, (struct frame){.kind = FRAME_RELEASE}, NULL);
            connection_hang_up(connection);
            connection_drop_peer(connection);
            connection_cut(connection);
        }
    }
    overlay_review(liveness);
}
