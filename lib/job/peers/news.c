/* Says how the peers are: in answers, reports, events and errors. */
#include "base/error.h"
#include "job/peers/state.h"

#include <inttypes.h>

/* ---- Questions ---- */

const char *peer_loss_reason(const struct peer *peer)
{
    if (peer->status != PARCEL_EPEER || peer->has_left)
        return NULL;
    return peer->reason ? peer->reason : "out of memory";
}

bool peers_are_aborted(const struct peers *peers)
{
    return peers->ending == PARCEL_EABORTED;
}

const char *peers_abort_reason(const struct peers *peers)
{
    return peers_are_aborted(peers) ? peers->abort_reason.text : NULL;
}

parcel_peer peers_first_lost_rank(const struct peers *peers)
{
    return peers->first_lost_rank;
}

bool peers_need(const struct peers *peers, enum transport transport)
{
    return atomic_load_explicit(&peers->needs[transport], memory_order_relaxed);
}

unsigned peers_ended_count(const struct peers *peers)
{
    return peers->ended_count;
}

unsigned peers_common_channels(const struct peers *peers)
{
    return peers->fewest_channels;
}

bool peers_have_guests(const struct peers *peers)
{
    return peers->guest_count > 0;
}

void peers_count(struct peers *peers, struct counters *counters)
{
    lock_acquire(&peers->lock);
    for (uint32_t slot = 0; slot < peers->slot_count; slot++) {
        const struct peer *peer = peer_in(peers, slot);
        if (peer && peer_lives(peer) && peer->transport != TRANSPORT_SELF)
            counters->of[peer->transport == TRANSPORT_LOCAL ? PEERS_LOCAL : PEERS_FABRIC]++;
    }
    lock_release(&peers->lock);
    counters->of[GUESTS] = peers->guest_count;
    counters->of[PEERS_LOST] = peers->lost_count;
}

const char *transport_name(enum transport transport, const char *provider)
{
    static const char *const names[] = {[TRANSPORT_TCP] = "tcp",
                                        [TRANSPORT_ENCRYPTED_TCP] = "encrypted tcp",
                                        [TRANSPORT_LOCAL] = "local",
                                        [TRANSPORT_SELF] = "self"};
    return transport == TRANSPORT_FABRIC ? provider : names[transport];
}

void peers_describe(struct peers *peers, const char *provider, FILE *out)
{
    lock_acquire(&peers->lock);
    for (uint32_t slot = 0; slot < peers->slot_count; slot++) {
        const struct peer *peer = peer_in(peers, slot);
        if (!peer)
            continue;
        parcel_error state;
        if (!peer_lives(peer))
            peer_explain_status(peer, &state);
        else if (peer->transport == TRANSPORT_SELF)
            fail(&state, 0, "this port");
        else
            fail(&state, 0, peer->was_contacted ? "alive" : "never contacted");
        fprintf(out, "  %s: link %s, %s\n", peer_title(peer).text,
                transport_name(peer->transport, provider), state.text);
    }
    lock_release(&peers->lock);
}

struct words peer_title(const struct peer *peer)
{
    struct words title;
    snprintf(title.text, sizeof title.text, "%s %" PRIu64, peer_is_guest(peer) ? "guest" : "rank",
             peer->id);
    return title;
}

void peers_diagnose(struct peers *peers, struct causes *causes)
{
    lock_acquire(&peers->lock);
    for (uint32_t slot = 0; slot < min_u64(peers->ranks, peers->slot_count); slot++) {
        const struct peer *peer = peer_in(peers, slot);
        if (peer && peer_loss_reason(peer))
            causes_add(causes, CAUSE_ROOT,
                       "has lost rank %" PRIu32
                       ", since %s; only parcel_wait_on ends a wait for a lost peer",
                       slot, peer_loss_reason(peer));
    }
    lock_release(&peers->lock);
}

/* ---- News ---- */

bool peers_have_news(struct peers *peers)
{
    lock_acquire(&peers->lock);
    bool have_news = !list_empty(&peers->news);
    lock_release(&peers->lock);
    return have_news;
}

/* A peer stays in the list while it is being announced, so that no other thread can tell of its
 * departure before its arrival has been told. */
bool peers_announce_one(struct peers *peers, struct watchers *watchers)
{
    struct peer *peer = NULL;
    lock_acquire(&peers->lock);
    list_each (struct peer, other, &peers->news, in_news)
        if (!peer && !other->is_being_announced)
            peer = other;
    while (peer && peer->news) {
        parcel_event_kind kind = peer->news & 1U << PARCEL_EVENT_PEER_JOINED
                                     ? PARCEL_EVENT_PEER_JOINED
                                     : (parcel_event_kind)log2_floor(peer->news);
        parcel_error error;
        peer->news &= (uint16_t) ~(1U << kind);
        peer->is_being_announced = true;
        lock_release(&peers->lock);
        bool is_loss = kind == PARCEL_EVENT_PEER_LOST && peer_explain_status(peer, &error) < 0;
        watchers_tell(watchers, &(parcel_event){kind, peer->id, 0, is_loss ? &error : NULL});
        lock_acquire(&peers->lock);
        peer->is_being_announced = false;
    }
    if (peer)
        list_remove(&peer->in_news);
    lock_release(&peers->lock);
    if (peer)
        peer_drop(peer);
    return peer != NULL;
}

int peers_explain_abort(const struct peers *peers, parcel_error *error)
{
    return fail(error, PARCEL_EABORTED, "the port was aborted: %s", peers->abort_reason.text);
}

int peer_explain_status(const struct peer *peer, parcel_error *error)
{
    int status = atomic_load(&peer->status);
    if (status == PARCEL_EABORTED)
        return peers_explain_abort(peer->peers, error);
    if (status == PARCEL_ECLOSED)
        return fail_peer(error, status, peer->id,
                         "the port closed with work pending for peer %" PRIu64, peer->id);
    if (!peer_loss_reason(peer))
        return fail_peer(error, status, peer->id, "peer %" PRIu64 " has left", peer->id);
    return fail_peer(error, status, peer->id, "peer %" PRIu64 " is lost: %s", peer->id,
                     peer_loss_reason(peer));
}

int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error)
{
    return fail_peer(error, PARCEL_ENOACTION, peer,
                     "peer %" PRIu64 " has no handler for action %" PRIu32, peer, action);
}
