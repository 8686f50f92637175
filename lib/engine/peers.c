/* Adds peers to the directory, records how they end, and frees the guests that have gone. */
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

static void peer_free(struct peer *peer)
{
    if (peer)
        free(peer->reason);
    free(peer);
}

void peers_destroy(struct peers *peers)
{
    for (size_t slot = 0; slot < peers->slot_count; slot++)
        peer_free(peers->slots[slot].peer);
    free(peers->slots);
}

/* ---- Arrivals ---- */

/* It is held once, for the directory. */
static int peer_from_address(struct engine *engine, bool is_self, const unsigned char *bytes,
                             size_t size, struct peer **made, parcel_error *error)
{
    struct wire_address record;
    int status = wire_parse_address(bytes, size, &engine->record, &record, error);
    if (status < 0)
        return status;
    const unsigned char *local_names =
        wire_address_name(bytes + sizeof record, record.lanes).bytes - sizeof(uint16_t);
    bool is_near = wire_addresses_are_near(&record, &engine->record);
    const unsigned char *names = is_near ? local_names : bytes + sizeof record;
    size_t names_size = (size_t)((is_near ? bytes + size : local_names) - names);
    struct peer *peer = *made = malloc(sizeof *peer + names_size);
    if (!peer)
        return fail(error, PARCEL_ENOMEM, "could not be recorded: out of memory");
    *peer = (struct peer){
        .token = record.incarnation + engine->record.incarnation,
        .max_parcel = record.max_parcel,
        .packet_size = record.packet_size,
        .lanes = record.lanes,
        .channels = (uint16_t)min_u64(record.channels, engine->record.channels),
        .first_window_log2 = (uint8_t)record.window_log2,
        .transport = is_near ? TRANSPORT_LOCAL : TRANSPORT_FABRIC,
        .holds = 1,
    };
    list_init(&peer->in_news);
    memcpy(peer->names, names, names_size);
    if (is_self)
        peer->transport = TRANSPORT_SELF;
    if (peer->transport == TRANSPORT_FABRIC)
        engine->peers.need_fabric = true;
    return 0;
}

static bool grow(struct peers *peers, size_t count)
{
    if (count > peers->capacity) {
        size_t capacity = max_u64(count, 2 * peers->capacity);
        struct peer_slot *slots = realloc(peers->slots, capacity * sizeof *slots);
        if (!slots)
            return false;
        peers->slots = slots;
        peers->capacity = capacity;
    }
    while (peers->slot_count < count)
        peers->slots[peers->slot_count++] = (struct peer_slot){0};
    return true;
}

int peers_introduce(struct engine *engine, parcel_peer rank, const unsigned char *record,
                    size_t size, parcel_error *error)
{
    struct peer *peer = NULL;
    parcel_error mismatch;
    if (!grow(&engine->peers, engine->ranks))
        return fail_plainly(error, PARCEL_ENOMEM);
    if (peer_from_address(engine, rank == engine->rank, record, size, &peer, &mismatch) < 0 ||
        !peer)
        return fail_peer(error, mismatch.code, rank, "rank %" PRIu64 " %s", rank, mismatch.text);
    peer->id = rank;
    peer->our_slot = (uint32_t)engine->rank;
    peer->was_announced = true;
    engine->peers.slots[rank].peer = peer;
    return 0;
}

static bool seat(struct peers *peers, struct peer *guest)
{
    if (peers->first_free == 0) {
        if (peers->slot_count == MAX_PEER_SLOTS || !grow(peers, peers->slot_count + 1))
            return false;
        peers->first_free = (uint32_t)peers->slot_count - 1;
    }
    struct peer_slot *slot = &peers->slots[peers->first_free];
    guest->id = (uint64_t)++slot->generation << 32 | peers->first_free;
    peers->first_free = slot->next_free;
    slot->peer = guest;
    peers->guest_count++;
    return true;
}

int peers_admit(struct engine *engine, const unsigned char *record, size_t size, uint64_t token,
                struct peer **guest, parcel_error *error)
{
    struct peers *peers = &engine->peers;
    struct peer *peer = NULL;
    int status = peer_from_address(engine, false, record, size, &peer, error);
    if (!peer)
        return status;
    peer->token = token;
    peer->first_window_log2 = WIRE_GUEST_WINDOW_LOG2;
    peer->was_contacted = true;
    peer->holds = 2;
    lock_acquire(&peers->lock);
    bool is_seated = peers->ending == 0 && seat(peers, peer);
    lock_release(&peers->lock);
    *guest = is_seated ? peer : NULL;
    if (is_seated)
        return 0;
    free(peer);
    return fail(error, PARCEL_ENOMEM, "came when this port could take no more guests");
}

/* The list holds the peer. */
static void add_news(struct peers *peers, struct peer *peer, parcel_event_kind kind)
{
    if (!list_linked(&peer->in_news)) {
        peer_hold(peer);
        list_append(&peers->news, &peer->in_news);
    }
    peer->news |= (uint8_t)(1U << kind);
}

void peers_welcome(struct engine *engine, struct peer *guest, uint32_t our_slot)
{
    lock_acquire(&engine->peers.lock);
    guest->our_slot = our_slot;
    guest->was_announced = peer_lives(guest);
    if (guest->was_announced)
        add_news(&engine->peers, guest, PARCEL_EVENT_PEER_JOINED);
    lock_release(&engine->peers.lock);
    lanes_defer(engine, DEFERRED_REVIEW_PEERS);
}

void peer_contact(struct engine *engine, struct peer *peer)
{
    if (peer->id == engine->rank || peer->was_contacted ||
        atomic_exchange(&peer->was_contacted, true))
        return;
    log_line(&engine->log, LOG_LEVEL_DEBUG, "first contact with rank %" PRIu64, peer->id);
    if (engine->host->contacted)
        engine->host->contacted(engine->host, peer);
}

/* ---- Holding ---- */

struct peer *peers_hold_slot(struct engine *engine, uint32_t slot)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    struct peer *peer = slot < peers->slot_count ? peers->slots[slot].peer : NULL;
    if (peer && peer->was_announced)
        peer_hold(peer);
    else
        peer = NULL;
    lock_release(&peers->lock);
    return peer;
}

bool peers_is_joining(struct engine *engine, uint32_t slot, uint64_t token)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    const struct peer *peer = slot < peers->slot_count ? peers->slots[slot].peer : NULL;
    bool is_joining = peer && peer->token == token && peer_lives(peer);
    lock_release(&peers->lock);
    return is_joining;
}

static int explain_absence(struct engine *engine, parcel_peer id, parcel_error *error)
{
    struct peers *peers = &engine->peers;
    uint32_t slot = (uint32_t)id;
    lock_acquire(&peers->lock);
    bool was_a_guest =
        slot < peers->slot_count && id >> 32 != 0 && id >> 32 <= peers->slots[slot].generation;
    lock_release(&peers->lock);
    if (was_a_guest)
        return fail_peer(error, PARCEL_EPEER, id, "peer %" PRIu64 " has gone", id);
    return fail(error, PARCEL_EINVAL, "there is no peer %" PRIu64 "; the job's ranks are 0 to %zu",
                id, engine->ranks - 1);
}

int peers_hold(struct engine *engine, parcel_peer id, struct peer **peer, parcel_error *error)
{
    struct peer *found = peers_hold_slot(engine, (uint32_t)id);
    *peer = found && found->id == id && peer_lives(found) ? found : NULL;
    if (*peer)
        return 0;
    int status = found && found->id == id ? peer_explain_status(engine, found, error)
                                          : explain_absence(engine, id, error);
    if (found)
        peer_drop(engine, found);
    return status;
}

int peers_check(struct engine *engine, parcel_peer id, parcel_error *error)
{
    struct peer *peer = NULL;
    int status = peers_hold(engine, id, &peer, error);
    if (peer)
        peer_drop(engine, peer);
    return status;
}

/* Under the lock, since a holder can appear from the directory until the peer is out of it. */
void peer_drop(struct engine *engine, struct peer *peer)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    bool is_last = --peer->holds == 0;
    if (is_last) {
        struct peer_slot *slot = &peers->slots[(uint32_t)peer->id];
        slot->peer = NULL;
        peers->guest_count--;
        if (slot->generation < INT32_MAX) { /* or else it is retired, so that no id comes twice */
            slot->next_free = peers->first_free;
            peers->first_free = (uint32_t)peer->id;
        }
    }
    lock_release(&peers->lock);
    if (is_last)
        peer_free(peer);
}

/* ---- Departures ---- */

/* With no reason, it has left. */
static void end(struct engine *engine, struct peer *peer, const char *reason)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    bool is_new = peer_lives(peer);
    if (is_new) {
        peer->reason = reason ? strdup(reason) : NULL;
        peer->has_left = !reason;
        atomic_store(&peer->status, PARCEL_EPEER);
        peers->lost_count += reason && peer->was_announced;
        if (peer->was_announced && (reason || peer_is_guest(peer)))
            add_news(peers, peer, reason ? PARCEL_EVENT_PEER_LOST : PARCEL_EVENT_PEER_LEFT);
        if (reason && !peer_is_guest(peer) && peers->first_lost_rank == PARCEL_NO_PEER)
            peers->first_lost_rank = peer->id;
        peer->holds -= peer_is_guest(peer); /* the directory's; our caller has another */
    }
    lock_release(&peers->lock);
    if (!is_new)
        return;
    if (reason)
        log_line(&engine->log, LOG_LEVEL_WARN, "peer %" PRIu64 " is lost: %s", peer->id, reason);
    lanes_defer(engine, DEFERRED_REVIEW_PEERS);
    if (engine->host->peers_changed)
        engine->host->peers_changed(engine->host);
}

void peer_fail(struct engine *engine, struct peer *peer, const char *format, ...)
{
    char reason[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    end(engine, peer, reason);
}

void peer_leave(struct engine *engine, struct peer *peer)
{
    end(engine, peer, NULL);
}

void peers_end_all(struct engine *engine, int status)
{
    struct peers *peers = &engine->peers;
    lock_acquire(&peers->lock);
    if (peers->ending == 0)
        peers->ending = status;
    for (size_t slot = 0; slot < peers->slot_count; slot++)
        if (peers->slots[slot].peer && peer_lives(peers->slots[slot].peer))
            atomic_store(&peers->slots[slot].peer->status, status);
    lock_release(&peers->lock);
}

bool peers_have_news(struct peers *peers)
{
    lock_acquire(&peers->lock);
    bool have_news = !list_empty(&peers->news);
    lock_release(&peers->lock);
    return have_news;
}

void peers_count(struct peers *peers, struct counters *counters)
{
    lock_acquire(&peers->lock);
    for (size_t slot = 0; slot < peers->slot_count; slot++) {
        const struct peer *peer = peers->slots[slot].peer;
        if (peer && peer_lives(peer) && peer->transport != TRANSPORT_SELF)
            counters->of[peer->transport == TRANSPORT_LOCAL ? PEERS_LOCAL : PEERS_FABRIC]++;
    }
    lock_release(&peers->lock);
    counters->of[GUESTS] = atomic_load(&peers->guest_count);
    counters->of[PEERS_LOST] = atomic_load(&peers->lost_count);
}

/* A peer stays in the list while it is being announced, so that no other thread can tell of its
 * departure before its arrival has been told. */
bool peers_announce_one(struct engine *engine)
{
    struct peers *peers = &engine->peers;
    struct peer *peer = NULL;
    lock_acquire(&peers->lock);
    list_each (node, &peers->news)
        if (!peer && !container_of(node, struct peer, in_news)->is_being_announced)
            peer = container_of(node, struct peer, in_news);
    while (peer && peer->news) {
        parcel_event_kind kind = peer->news & 1U << PARCEL_EVENT_PEER_JOINED
                                     ? PARCEL_EVENT_PEER_JOINED
                                     : (parcel_event_kind)log2_floor(peer->news);
        parcel_error error;
        peer->news &= (uint8_t) ~(1U << kind);
        peer->is_being_announced = true;
        lock_release(&peers->lock);
        bool is_loss =
            kind == PARCEL_EVENT_PEER_LOST && peer_explain_status(engine, peer, &error) < 0;
        watchers_tell(&engine->watchers,
                      &(parcel_event){kind, peer->id, 0, is_loss ? &error : NULL});
        lock_acquire(&peers->lock);
        peer->is_being_announced = false;
    }
    if (peer)
        list_remove(&peer->in_news);
    lock_release(&peers->lock);
    if (peer)
        peer_drop(engine, peer);
    return peer != NULL;
}

int peer_explain_status(const struct engine *engine, const struct peer *peer, parcel_error *error)
{
    int status = atomic_load(&peer->status);
    if (status == PARCEL_EABORTED)
        return engine_explain_abort(engine, error);
    if (status == PARCEL_ECLOSED)
        return fail_peer(error, status, peer->id,
                         "the port closed with work pending for peer %" PRIu64, peer->id);
    if (peer->has_left)
        return fail_peer(error, status, peer->id, "peer %" PRIu64 " has left", peer->id);
    return fail_peer(error, status, peer->id, "peer %" PRIu64 " is lost: %s", peer->id,
                     peer->reason ? peer->reason : "out of memory");
}

int peer_explain_no_action(parcel_peer peer, parcel_action action, parcel_error *error)
{
    return fail_peer(error, PARCEL_ENOACTION, peer,
                     "peer %" PRIu64 " has no handler for action %" PRIu32, peer, action);
}
