/* Adds peers to the directory, records how they end, and frees the guests that have gone. */
#include "job/peers/peers.h"

#include "base/error.h"
#include "base/list.h"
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

static void entry_free(struct entry *entry)
{
    if (entry) {
        free(entry->reason);
        free(entry->names);
    }
    free(entry);
}

void peers_destroy(struct peers *peers)
{
    for (size_t slot = 0; slot < peers->slot_count; slot++)
        entry_free(peers->slots[slot].entry);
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

/* It is held once, for the directory. NULL on failure. */
static struct entry *entry_create(struct peers *peers, uint64_t host_id, const unsigned char *bytes,
                                  size_t size, parcel_error *error)
{
    struct wire_address record;
    struct wire_address own = *peers->own;
    own.host_id = host_id;
    if (wire_parse_address(bytes, size, &own, &record, error) < 0)
        return NULL;
    bool is_near = wire_addresses_are_near(&record, &own);
    struct wire_name names =
        wire_address_field(bytes, size, is_near ? WIRE_FIELD_LOCAL_NAMES : WIRE_FIELD_FABRIC_NAMES);
    struct entry *entry = malloc(sizeof *entry);
    unsigned char *copy = entry ? malloc(names.size + 1) : NULL;
    if (!copy) {
        free(entry);
        fail(error, PARCEL_ENOMEM, "could not be recorded: out of memory");
        return NULL;
    }
    *entry = (struct entry){
        .peer = {.token = record.incarnation + peers->own->incarnation,
                 .features = record.features & peers->own->features,
                 .max_parcel = record.max_parcel,
                 .packet_size = record.packet_size,
                 .lanes = record.lanes,
                 .channels = (uint16_t)min_u64(record.channels, peers->own->channels),
                 .first_window_log2 = (uint8_t)record.window_log2,
                 .transport = is_near ? TRANSPORT_LOCAL : TRANSPORT_FABRIC},
        .peers = peers,
        .holds = 1,
    };
    list_init(&entry->in_news);
    entry->names = memcpy(copy, names.bytes, names.size);
    return entry;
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

int peers_introduce(struct peers *peers, parcel_peer rank, const unsigned char *record, size_t size,
                    parcel_error *error)
{
    parcel_error mismatch = {0};
    struct entry *entry = entry_create(peers, peers->own->host_id, record, size, &mismatch);
    if (!entry)
        return fail_peer(error, mismatch.code, rank, "rank %" PRIu64 " %s", rank, mismatch.text);
    struct peer *presumed = peers_hold_slot(peers, (uint32_t)rank);
    if (presumed) {
        entry->names = atomic_exchange(&entry_of(presumed)->names, entry->names);
        entry_free(entry);
        peer_drop(presumed);
        peers->callbacks.changed(peers->callbacks.arg, false);
        return 0;
    }
    entry->peer.id = rank;
    if (rank == peers->rank)
        entry->peer.transport = TRANSPORT_SELF;
    if (entry->peer.transport == TRANSPORT_FABRIC)
        peers->need_fabric = true;
    entry->peer.our_slot = (uint32_t)peers->rank;
    entry->was_announced = true;
    lock_acquire(&peers->lock);
    entry->peer.status = peers->ending;
    bool has_slot = grow(peers, peers->ranks);
    if (has_slot)
        peers->slots[rank].entry = entry;
    peers->fewest_channels = (unsigned)min_u64(peers->fewest_channels, entry->peer.channels);
    lock_release(&peers->lock);
    if (!has_slot)
        entry_free(entry);
    return has_slot ? 0 : fail_plainly(error, PARCEL_ENOMEM);
}

int peers_presume(struct peers *peers, parcel_peer rank, uint64_t incarnation)
{
    const struct entry *self = entry_in(peers, (uint32_t)peers->rank);
    if (entry_in(peers, (uint32_t)rank))
        return 0;
    struct entry *entry = malloc(sizeof *entry);
    if (!entry)
        return PARCEL_ENOMEM;
    *entry = (struct entry){.peer = self->peer, .peers = peers, .holds = 1, .was_announced = true};
    entry->peer.id = rank;
    entry->peer.token = incarnation + peers->own->incarnation;
    entry->peer.transport = TRANSPORT_FABRIC;
    list_init(&entry->in_news);
    peers->slots[rank].entry = entry;
    peers->need_fabric = true;
    return 0;
}

static bool give_slot(struct peers *peers, struct entry *guest)
{
    if (peers->first_free == 0) {
        if (peers->slot_count == MAX_SLOTS || !grow(peers, peers->slot_count + 1))
            return false;
        peers->first_free = (uint32_t)peers->slot_count - 1;
    }
    struct slot *slot = &peers->slots[peers->first_free];
    guest->peer.id = (uint64_t)++slot->generation << 32 | peers->first_free;
    peers->first_free = slot->next_free;
    slot->entry = guest;
    peers->guest_count++;
    return true;
}

int peers_admit(struct peers *peers, const unsigned char *record, size_t size, uint64_t host_id,
                uint64_t token, struct peer **guest, parcel_error *error)
{
    parcel_error mismatch = {0};
    struct entry *entry = entry_create(peers, host_id, record, size, &mismatch);
    if (!entry)
        return fail(error, mismatch.code, "%s", mismatch.text);
    if (entry->peer.transport == TRANSPORT_FABRIC)
        peers->need_fabric = true;
    entry->peer.token = token;
    entry->peer.first_window_log2 = WIRE_GUEST_WINDOW_LOG2;
    entry->was_contacted = true;
    entry->holds = 2;
    lock_acquire(&peers->lock);
    bool has_slot = peers->ending == 0 && give_slot(peers, entry);
    lock_release(&peers->lock);
    *guest = has_slot ? &entry->peer : NULL;
    if (has_slot)
        return 0;
    entry_free(entry);
    return fail(error, PARCEL_ENOMEM, "came when this port could take no more guests");
}

/* The list holds the peer. */
static void add_news(struct entry *entry, parcel_event_kind kind)
{
    if (!list_linked(&entry->in_news)) {
        entry->holds++;
        list_append(&entry->peers->news, &entry->in_news);
    }
    entry->news |= (uint16_t)(1U << kind);
}

void peer_welcome(struct peer *guest, uint32_t our_slot)
{
    struct entry *entry = entry_of(guest);
    struct peers *peers = entry->peers;
    lock_acquire(&peers->lock);
    guest->our_slot = our_slot;
    entry->was_announced = peer_lives(guest);
    if (entry->was_announced)
        add_news(entry, PARCEL_EVENT_PEER_JOINED);
    lock_release(&peers->lock);
    peers->callbacks.changed(peers->callbacks.arg, false);
}

/* ---- Contact ---- */

bool peer_has_address(const struct peer *peer)
{
    return entry_of(peer)->names != NULL;
}

struct wire_name peer_link_name(const struct peer *peer, unsigned lane)
{
    return peer->transport == TRANSPORT_SELF ? (struct wire_name){0}
                                             : wire_address_name(entry_of(peer)->names, lane);
}

void peer_contact(struct peer *peer)
{
    struct entry *entry = entry_of(peer);
    struct peers *peers = entry->peers;
    if (peer->id == peers->rank || entry->was_contacted ||
        atomic_exchange(&entry->was_contacted, true))
        return;
    log_line(peers->log, LOG_LEVEL_DEBUG, "first contact with rank %" PRIu64, peer->id);
    peers->callbacks.contacted(peers->callbacks.arg, peer, false);
}

void peer_doubt(struct peer *peer)
{
    struct peers *peers = entry_of(peer)->peers;
    if (!peer_is_guest(peer) && peer->id != peers->rank)
        peers->callbacks.contacted(peers->callbacks.arg, peer, true);
}

void peer_ask_if_polling(struct peer *peer)
{
    entry_of(peer)->is_asked_about = true;
}

bool peer_take_question(struct peer *peer)
{
    return atomic_exchange(&entry_of(peer)->is_asked_about, false);
}

void peer_add_polling_lanes(struct peer *peer, uint64_t lanes)
{
    entry_of(peer)->polling_lanes |= lanes;
}

bool peer_take_answer(struct peer *peer, unsigned lane)
{
    uint64_t bit = UINT64_C(1) << lane % 64;
    return atomic_fetch_and(&entry_of(peer)->polling_lanes, ~bit) & bit;
}

/* ---- Holding ---- */

struct peer *peers_hold_slot(struct peers *peers, uint32_t slot)
{
    lock_acquire(&peers->lock);
    struct entry *entry = entry_in(peers, slot);
    bool is_known = entry && entry->was_announced;
    if (is_known)
        entry->holds++;
    lock_release(&peers->lock);
    return is_known ? &entry->peer : NULL;
}

bool peers_is_joining(struct peers *peers, uint32_t slot, uint64_t token)
{
    lock_acquire(&peers->lock);
    const struct entry *entry = entry_in(peers, slot);
    bool is_joining = entry && entry->peer.token == token && peer_lives(&entry->peer);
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
    entry_of(peer)->holds++;
}

/* Under the lock, since a holder can appear from the directory until the peer is out of it. */
void peer_drop(struct peer *peer)
{
    struct entry *entry = entry_of(peer);
    struct peers *peers = entry->peers;
    lock_acquire(&peers->lock);
    bool is_last = --entry->holds == 0;
    if (is_last) {
        struct slot *slot = &peers->slots[(uint32_t)peer->id];
        slot->entry = NULL;
        peers->guest_count--;
        if (slot->generation < INT32_MAX) { /* or else it is retired, so that no id comes twice */
            slot->next_free = peers->first_free;
            peers->first_free = (uint32_t)peer->id;
        }
    }
    lock_release(&peers->lock);
    if (is_last)
        entry_free(entry);
}

/* ---- Departures ---- */

/* With no reason, it has left. */
static void end(struct peer *peer, const char *reason)
{
    struct entry *entry = entry_of(peer);
    struct peers *peers = entry->peers;
    lock_acquire(&peers->lock);
    bool is_new = peer_lives(peer);
    if (is_new) {
        entry->reason = reason ? strdup(reason) : NULL;
        entry->has_left = !reason;
        atomic_store(&peer->status, PARCEL_EPEER);
        peers->ended_count++;
        peers->lost_count += reason && entry->was_announced;
        if (entry->was_announced)
            add_news(entry, reason                ? PARCEL_EVENT_PEER_LOST
                            : peer_is_guest(peer) ? PARCEL_EVENT_PEER_LEFT
                                                  : PARCEL_EVENT_RANK_LEFT);
        if (reason && !peer_is_guest(peer) && peers->first_lost_rank == PARCEL_NO_PEER)
            peers->first_lost_rank = peer->id;
        entry->holds -= peer_is_guest(peer); /* the directory's; our caller has another */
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
        struct entry *entry = entry_in(peers, slot);
        if (entry && peer_lives(&entry->peer))
            atomic_store(&entry->peer.status, status);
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
