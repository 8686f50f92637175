/* Adds peers to the directory, and records their loss. */
#include "engine/peers.h"

#include "base/error.h"
#include "engine/lane.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void peers_init(struct peers *peers)
{
    *peers = (struct peers){.first_lost_rank = PARCEL_NO_PEER};
    list_init(&peers->news);
}

void peers_destroy(struct peers *peers)
{
    for (size_t slot = 0; slot < peers->slot_count; slot++) {
        if (peers->slots[slot])
            free(peers->slots[slot]->reason);
        free(peers->slots[slot]);
    }
    free(peers->slots);
}

static struct peer *peer_from_card(const struct engine *engine, const struct wire_card *card,
                                   const unsigned char *names, size_t names_size)
{
    struct peer *peer = malloc(sizeof *peer + names_size);
    if (!peer)
        return NULL;
    *peer = (struct peer){
        .token = card->incarnation + engine->card.incarnation,
        .max_parcel = card->max_parcel,
        .packet_size = card->packet_size,
        .lanes = card->lanes,
        .channels = (uint16_t)min_u64(card->channels, engine->card.channels),
        .first_window_log2 = (uint8_t)card->window_log2,
    };
    list_init(&peer->in_news);
    memcpy(peer->names, names, names_size);
    return peer;
}

int peers_introduce(struct engine *engine, parcel_peer rank, const unsigned char *card, size_t size,
                    parcel_error *error)
{
    struct peers *peers = &engine->peers;
    struct wire_card theirs;
    parcel_error mismatch;
    if (wire_parse_card(card, size, &engine->card, &theirs, &mismatch) < 0)
        return fail_peer(error, mismatch.code, rank, "rank %" PRIu64 " %s", rank, mismatch.text);
    if (!peers->slots) {
        peers->slots = calloc(engine->ranks, sizeof(struct peer *));
        peers->slot_count = peers->slots ? engine->ranks : 0;
    }
    struct peer *peer =
        peers->slots ? peer_from_card(engine, &theirs, card + sizeof theirs, size - sizeof theirs)
                     : NULL;
    if (!peer)
        return fail_plainly(error, PARCEL_ENOMEM);
    peer->id = rank;
    peer->our_slot = (uint32_t)engine->rank;
    peer->rail = rank == engine->rank ? RAIL_SELF : RAIL_FABRIC;
    peers->slots[rank] = peer;
    return 0;
}

struct peer *peers_at(struct peers *peers, uint32_t slot)
{
    lock_acquire(&peers->lock);
    struct peer *peer = slot < peers->slot_count ? peers->slots[slot] : NULL;
    lock_release(&peers->lock);
    return peer;
}

int peers_check(struct engine *engine, parcel_peer id, parcel_error *error)
{
    const struct peer *peer = peers_at(&engine->peers, (uint32_t)id);
    if (!peer || peer->id != id)
        return fail(error, PARCEL_EINVAL,
                    "there is no peer %" PRIu64 "; the job's ranks are 0 to %zu", id,
                    engine->ranks - 1);
    return peer_lives(peer) ? 0 : peer_explain_status(peer, error);
}

void peer_fail(struct engine *engine, struct peer *peer, const char *format, ...)
{
    struct peers *peers = &engine->peers;
    char reason[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);

    lock_acquire(&peers->lock);
    bool is_news = peer_lives(peer);
    if (is_news) {
        peer->reason = strdup(reason);
        atomic_store(&peer->status, PARCEL_EPEER);
        list_append(&peers->news, &peer->in_news);
        peers->lost_count++;
        if (peers->first_lost_rank == PARCEL_NO_PEER)
            peers->first_lost_rank = peer->id;
    }
    lock_release(&peers->lock);
    if (!is_news)
        return;
    log_line(&engine->log, LOG_LEVEL_WARN, "peer %" PRIu64 " is lost: %s", peer->id, reason);
    lanes_assign(engine, CHORE_BURY_PEERS);
}

void peers_close_all(struct engine *engine)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    for (size_t slot = 0; slot < peers->slot_count; slot++)
        if (peers->slots[slot] && peer_lives(peers->slots[slot]))
            atomic_store(&peers->slots[slot]->status, PARCEL_ECLOSED);
    lock_release(&peers->lock);
}

static struct peer *take_news(struct peers *peers)
{
    lock_acquire(&peers->lock);
    struct peer *peer = list_empty(&peers->news)
                            ? NULL
                            : container_of(list_pop(&peers->news), struct peer, in_news);
    lock_release(&peers->lock);
    return peer;
}

void peers_announce(struct lane *lane)
{
    struct engine *engine = lane->engine;
    for (struct peer *peer; (peer = take_news(&engine->peers)) != NULL;) {
        parcel_error error;
        peer_explain_status(peer, &error);
        lane_leave_for_callback(lane);
        watchers_tell(&engine->watchers,
                      &(parcel_event){PARCEL_EVENT_PEER_LOST, peer->id, 0, &error});
        lane_return_from_callback(lane);
    }
}

int peer_explain_status(const struct peer *peer, parcel_error *error)
{
    int status = atomic_load(&peer->status);
    if (status == PARCEL_ECLOSED)
        return fail_peer(error, status, peer->id,
                         "the port closed with work pending for peer %" PRIu64, peer->id);
    return fail_peer(error, status, peer->id, "peer %" PRIu64 " is lost: %s", peer->id,
                     peer->reason ? peer->reason : "out of memory");
}

int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error)
{
    return fail_peer(error, PARCEL_ENOACTION, peer,
                     "peer %" PRIu64 " has no handler for action %" PRIu32, peer, action);
}
