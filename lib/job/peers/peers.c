/* Adds peers to the directory, records how they end, and frees the guests that have gone. */
#include "base/error.h"
#include "job/peers/state.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SLOTS = 1 << 24 };

struct peers *peers_create(const struct log *log, struct peers_callbacks callbacks)
{
    struct peers *peers = malloc(sizeof *peers);
    if (!peers)
        return NULL;
    *peers = (struct peers){.log = log, .callbacks = callbacks, .first_lost_rank = PARCEL_NO_PEER};
    list_init(&peers->news);
    return peers;
}

static void peer_free(struct peer *peer)
{
    if (peer) {
        free(peer->reason);
        free(peer->names);
    }
    free(peer);
}

void peers_destroy(struct peers *peers)
{
    for (size_t slot = 0; slot < peers->slot_count; slot++)
        peer_free(peers->slots[slot].peer);
    free(peers->slots);
    free(peers);
}

void peers_set_job(struct peers *peers, parcel_peer rank, size_t ranks,
                   const struct wire_address *own)
{
    peers->rank = rank;
    peers->ranks = ranks;
    peers->own = own;
    peers->fewest_channels = own->channels;
}

/* ---- Arrivals ---- */

/* It is held once, for the directory, and has no address yet. NULL if memory is short. */
static struct peer *peer_create(struct peers *peers, const struct wire_address *record,
                                bool is_near)
{
    struct peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (struct peer){.token = record->incarnation + peers->own->incarnation,
                          .features = record->features & peers->own->features,
                          .max_parcel = record->max_parcel,
                          .packet_size = record->packet_size,
                          .lanes = record->lanes,
                          .channels = (uint16_t)min_u64(record->channels, peers->own->channels),
                          .first_window_log2 = (uint8_t)record->window_log2,
                          .transport = is_near ? TRANSPORT_LOCAL : TRANSPORT_FABRIC,
                          .peers = peers,
                          .holds = 1};
    list_init(&peer->in_news);
    return peer;
}

/* NULL on failure. */
static struct peer *peer_from_record(struct peers *peers, const struct wire_address *own,
                                     const unsigned char *bytes, size_t size, parcel_error *error)
{
    struct wire_address record;
    if (wire_parse_address(bytes, size, own, &record, error) < 0)
        return NULL;
    bool is_near = wire_addresses_are_near(&record, own);
    struct wire_name names =
        wire_address_field(bytes, size, is_near ? WIRE_FIELD_LOCAL_NAMES : WIRE_FIELD_FABRIC_NAMES);
    struct peer *peer = peer_create(peers, &record, is_near);
    unsigned char *copy = peer ? malloc(names.size + 1) : NULL;
    if (!copy) {
        free(peer);
        fail(error, PARCEL_ENOMEM, "could not be recorded: out of memory");
        return NULL;
    }
    peer->names = memcpy(copy, names.bytes, names.size);
    return peer;
}

static bool grow(struct peers *peers, size_t count)
{
    if (count > peers->capacity) {
        size_t capacity = max_u64(count, 2 * peers->capacity);
        struct slot *slots = realloc(peers->slots, capacity * sizeof *slots);
        if (!slots)
            return false;
        peers->slots = slots;
        peers->capacity = capacity;
    }
    while (peers->slot_count < count)
        peers->slots[peers->slot_count++] = (struct slot){0};
    return true;
}

/* It takes over `peer`, which is NULL if memory was short. */
static int add_rank(struct peers *peers, parcel_peer rank, struct peer *peer, parcel_error *error)
{
    lock_acquire(&peers->lock);
    bool has_slot = peer && grow(peers, peers->ranks);
    if (has_slot) {
        peer->id = rank;
        peer->status = peers->ending;
        peer->our_slot = (uint32_t)peers->rank;
        peer->takes_packets = peer->was_announced = true;
        if (rank == peers->rank)
            peer->transport = TRANSPORT_SELF;
        peers->needs[peer->transport] = true;
        peers->slots[rank].peer = peer;
        peers->fewest_channels = (unsigned)min_u64(peers->fewest_channels, peer->channels);
    }
    lock_release(&peers->lock);
    if (!has_slot)
        peer_free(peer);
    return has_slot ? 0 : fail_plainly(error, PARCEL_ENOMEM);
}

int peers_introduce(struct peers *peers, parcel_peer rank, const unsigned char *record, size_t size,
                    parcel_error *error)
{
    parcel_error mismatch = {0};
    if (rank == peers->rank) /* which needs no link, and may have none but for guests */
        return peers_presume(peers, rank, peers->own->incarnation) < 0
                   ? fail_plainly(error, PARCEL_ENOMEM)
                   : 0;
    struct peer *peer = peer_from_record(peers, peers->own, record, size, &mismatch);
    if (!peer)
        return fail_peer(error, mismatch.code, rank, "rank %" PRIu64 " %s", rank, mismatch.text);
    struct peer *presumed = peers_rank(peers, rank);
    if (!presumed)
        return add_rank(peers, rank, peer, error);
    peer->names = atomic_exchange(&presumed->names, peer->names);
    peer_free(peer);
    peers->callbacks.changed(peers->callbacks.arg, false);
    return 0;
}

int peers_presume(struct peers *peers, parcel_peer rank, uint64_t incarnation)
{
    struct wire_address record = *peers->own;
    record.incarnation = incarnation;
    return peers_rank(peers, rank)
               ? 0
               : add_rank(peers, rank, peer_create(peers, &record, false), NULL);
}

static bool give_slot(struct peers *peers, struct peer *guest)
{
    if (peers->first_free == 0) {
        if (peers->slot_count == MAX_SLOTS || !grow(peers, peers->slot_count + 1))
            return false;
        peers->first_free = (uint32_t)peers->slot_count - 1;
    }
    struct slot *slot = &peers->slots[peers->first_free];
    guest->id = (uint64_t)++slot->generation << 32 | peers->first_free;
    peers->first_free = slot->next_free;
    slot->peer = guest;
    peers->guest_count++;
    return true;
}

int peers_admit(struct peers *peers, struct wire_name record, const struct wire_address *own,
                enum transport network, uint64_t token, struct peer **guest, parcel_error *error)
{
    parcel_error mismatch = {0};
    struct peer *peer = peer_from_record(peers, own, record.bytes, record.size, &mismatch);
    if (!peer)
        return fail(error, mismatch.code, "%s", mismatch.text);
    if (peer_is_on_network(peer))
        peer->transport = (uint8_t)network;
    peers->needs[peer->transport] = true;
    peer->token = token;
    peer->first_window_log2 = WIRE_GUEST_WINDOW_LOG2;
    peer->was_contacted = true;
    peer->holds = 2;
    lock_acquire(&peers->lock);
    bool has_slot = peers->ending == 0 && give_slot(peers, peer);
    lock_release(&peers->lock);
    *guest = has_slot ? peer : NULL;
    if (has_slot)
        return 0;
    peer_free(peer);
    return fail(error, PARCEL_ENOMEM, "came when this port could take no more guests");
}

/* The list holds the peer. */
static void add_news(struct peer *peer, parcel_event_kind kind)
{
    if (!list_linked(&peer->in_news)) {
        peer->holds++;
        list_append(&peer->peers->news, &peer->in_news);
    }
    peer->news |= (uint16_t)(1U << kind);
}

void peer_begin_trial(struct peer *guest, uint32_t our_slot)
{
    struct peers *peers = guest->peers;
    lock_acquire(&peers->lock);
    guest->our_slot = our_slot;
    guest->takes_packets = true;
    lock_release(&peers->lock);
    peers->callbacks.changed(peers->callbacks.arg, false);
}

void peer_welcome(struct peer *guest, uint32_t our_slot)
{
    struct peers *peers = guest->peers;
    lock_acquire(&peers->lock);
    if (!guest->takes_packets) /* or else lanes may be reading it */
        guest->our_slot = our_slot;
    guest->takes_packets = guest->was_announced = peer_lives(guest);
    if (guest->was_announced)
        add_news(guest, PARCEL_EVENT_PEER_JOINED);
    lock_release(&peers->lock);
    peers->callbacks.changed(peers->callbacks.arg, false);
}

/* ---- Contact ---- */

bool peer_has_address(const struct peer *peer)
{
    return peer->names != NULL || peer->transport == TRANSPORT_SELF;
}

struct wire_name peer_link_name(const struct peer *peer, unsigned lane)
{
    return peer->transport == TRANSPORT_SELF ? (struct wire_name){0}
                                             : wire_address_name(peer->names, lane);
}

void peer_contact(struct peer *peer)
{
    struct peers *peers = peer->peers;
    if (peer->id == peers->rank || peer->was_contacted ||
        atomic_exchange(&peer->was_contacted, true))
        return;
    log_line(peers->log, LOG_LEVEL_DEBUG, "first contact with rank %" PRIu64, peer->id);
    peers->callbacks.contacted(peers->callbacks.arg, peer, false);
}

void peer_doubt(struct peer *peer)
{
    struct peers *peers = peer->peers;
    if (!peer_is_guest(peer) && peer->id != peers->rank)
        peers->callbacks.contacted(peers->callbacks.arg, peer, true);
}

void peer_ask_if_polling(struct peer *peer)
{
    peer->is_asked_about = true;
}

bool peer_take_question(struct peer *peer)
{
    return atomic_exchange(&peer->is_asked_about, false);
}

void peer_add_polling_lanes(struct peer *peer, uint64_t lanes)
{
    peer->polling_lanes |= lanes;
}

bool peer_take_answer(struct peer *peer, unsigned lane)
{
    uint64_t bit = UINT64_C(1) << lane % 64;
    return atomic_fetch_and(&peer->polling_lanes, ~bit) & bit;
}

/* ---- Holding ---- */

struct peer *peers_hold_slot(struct peers *peers, uint32_t slot)
{
    lock_acquire(&peers->lock);
    struct peer *peer = peer_in(peers, slot);
    bool is_known = peer && peer->takes_packets;
    if (is_known)
        peer->holds++;
    lock_release(&peers->lock);
    return is_known ? peer : NULL;
}

struct peer *peers_rank(struct peers *peers, parcel_peer rank)
{
    lock_acquire(&peers->lock);
    struct peer *peer = peer_in(peers, (uint32_t)rank);
    lock_release(&peers->lock);
    return peer;
}

bool peers_is_joining(struct peers *peers, uint32_t slot, uint64_t token)
{
    lock_acquire(&peers->lock);
    const struct peer *peer = peer_in(peers, slot);
    bool is_joining = peer && peer->token == token && peer_lives(peer);
    lock_release(&peers->lock);
    return is_joining;
}

static int explain_absence(struct peers *peers, parcel_peer id, parcel_error *error)
{
    uint32_t slot = (uint32_t)id;
    lock_acquire(&peers->lock);
    bool was_a_guest =
        slot < peers->slot_count && id >> 32 != 0 && id >> 32 <= peers->slots[slot].generation;
    lock_release(&peers->lock);
    if (was_a_guest)
        return fail_peer(error, PARCEL_EPEER, id, "peer %" PRIu64 " has gone", id);
    return fail(error, PARCEL_EINVAL,
                "there is no peer %" PRIu64 "; the job's ranks are 0 to %zu%s", id,
                peers->ranks - 1, peers->ranks == 1 ? ", since this process is a job of one" : "");
}

int peers_hold(struct peers *peers, parcel_peer id, struct peer **peer, parcel_error *error)
{
    struct peer *found = peers_hold_slot(peers, (uint32_t)id);
    *peer = found && found->id == id && peer_lives(found) ? found : NULL;
    if (*peer)
        return 0;
    int status = found && found->id == id ? peer_explain_status(found, error)
                                          : explain_absence(peers, id, error);
    if (found)
        peer_drop(found);
    return status;
}

int peers_check(struct peers *peers, parcel_peer id, parcel_error *error)
{
    struct peer *peer = NULL;
    int status = peers_hold(peers, id, &peer, error);
    if (peer)
        peer_drop(peer);
    return status;
}

void peer_hold(struct peer *peer)
{
    peer->holds++;
}

/* Under the lock, since a holder can appear from the directory until the peer is out of it. */
void peer_drop(struct peer *peer)
{
    struct peers *peers = peer->peers;
    lock_acquire(&peers->lock);
    bool is_last = --peer->holds == 0;
    if (is_last) {
        struct slot *slot = &peers->slots[(uint32_t)peer->id];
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
static void end(struct peer *peer, const char *reason)
{
    struct peers *peers = peer->peers;
    lock_acquire(&peers->lock);
    bool is_new = peer_lives(peer);
    if (is_new) {
        peer->reason = reason ? strdup(reason) : NULL;
        peer->has_left = !reason;
        atomic_store(&peer->status, PARCEL_EPEER);
        peers->ended_count++;
        peers->lost_count += reason && peer->was_announced;
        if (peer->was_announced)
            add_news(peer, reason                ? PARCEL_EVENT_PEER_LOST
                           : peer_is_guest(peer) ? PARCEL_EVENT_PEER_LEFT
                                                 : PARCEL_EVENT_RANK_LEFT);
        if (reason && !peer_is_guest(peer) && peers->first_lost_rank == PARCEL_NO_PEER)
            peers->first_lost_rank = peer->id;
        peer->holds -= peer_is_guest(peer); /* the directory's; our caller has another */
    }
    lock_release(&peers->lock);
    if (!is_new)
        return;
    if (reason)
        log_line(peers->log, LOG_LEVEL_WARN, "peer %" PRIu64 " is lost: %s", peer->id, reason);
    peers->callbacks.changed(peers->callbacks.arg, true);
}

void peer_fail(struct peer *peer, const char *format, ...)
{
    char reason[sizeof((parcel_error *)NULL)->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    end(peer, reason);
}

void peer_leave(struct peer *peer)
{
    end(peer, NULL);
}

static void end_all(struct peers *peers, int status)
{
    lock_acquire(&peers->lock);
    if (peers->ending == 0)
        peers->ending = status;
    for (uint32_t slot = 0; slot < peers->slot_count; slot++) {
        struct peer *peer = peer_in(peers, slot);
        if (peer && peer_lives(peer))
            atomic_store(&peer->status, status);
    }
    lock_release(&peers->lock);
}

void peers_close(struct peers *peers)
{
    end_all(peers, PARCEL_ECLOSED);
}

void peers_abort(struct peers *peers, const char *reason)
{
    if (atomic_exchange(&peers->is_aborting, true))
        return;
    fail(&peers->abort_reason, PARCEL_EABORTED, "%s", reason);
    end_all(peers, PARCEL_EABORTED);
    peers->callbacks.changed(peers->callbacks.arg, true);
}
