/* Adds peers to the directory, records how they end, and frees the guests that have gone. */
#include "peers/peers.h"

#include "base/error.h"
#include "base/list.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SLOTS = 1 << 24 };

/* All that a peer costs until it is contacted. */
struct entry {
    struct peer peer;
    struct peers *peers;
    char *reason; /* this and `has_left` are written before `status` */
    struct list in_news;
    _Atomic uint64_t polling_lanes;
    atomic_uint holds;
    atomic_bool is_asked_about, was_contacted;
    bool has_left, was_announced, is_being_announced;
    uint8_t news;          /* a bit for each parcel_event_kind still to announce */
    unsigned char names[]; /* from its address record: those for our transport */
};

struct slot {
    struct entry *entry;
    uint32_t generation;
    uint32_t next_free; /* 0 for none, which is a rank's slot */
};

struct peers {
    const struct log *log;
    struct peers_callbacks callbacks;
    parcel_peer rank;
    size_t ranks;
    const struct wire_address *own;
    atomic_bool need_fabric, is_aborting;
    atomic_int ending;         /* ECLOSED or EABORTED, once no more peers are wanted */
    parcel_error abort_reason; /* written once, before the peers are ended */
    struct lock lock;          /* for the rest; taken after a lane's */
    struct slot *slots;
    size_t slot_count, capacity;
    uint32_t first_free;
    struct list news;
    atomic_uint lost_count, guest_count;
    _Atomic parcel_peer first_lost_rank;
};

static struct entry *entry_of(const struct peer *peer)
{
    return container_of(without_const(peer), struct entry, peer);
}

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
    if (entry)
        free(entry->reason);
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
}

/* ---- Arrivals ---- */

/* It is held once, for the directory. NULL on failure. */
static struct entry *entry_create(struct peers *peers, bool is_self, const unsigned char *bytes,
                                  size_t size, parcel_error *error)
{
    struct wire_address record;
    if (wire_parse_address(bytes, size, peers->own, &record, error) < 0)
        return NULL;
    bool is_near = wire_addresses_are_near(&record, peers->own);
    struct wire_name names =
        wire_address_field(bytes, size, is_near ? WIRE_FIELD_LOCAL_NAMES : WIRE_FIELD_FABRIC_NAMES);
    struct entry *entry = malloc(sizeof *entry + names.size);
    if (!entry) {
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
    memcpy(entry->names, names.bytes, names.size);
    if (is_self)
        entry->peer.transport = TRANSPORT_SELF;
    if (entry->peer.transport == TRANSPORT_FABRIC)
        peers->need_fabric = true;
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
    struct entry *entry = entry_create(peers, rank == peers->rank, record, size, &mismatch);
    if (!entry)
        return fail_peer(error, mismatch.code, rank, "rank %" PRIu64 " %s", rank, mismatch.text);
    entry->peer.id = rank;
    entry->peer.our_slot = (uint32_t)peers->rank;
    entry->was_announced = true;
    lock_acquire(&peers->lock);
    entry->peer.status = peers->ending;
    bool has_slot = grow(peers, peers->ranks);
    if (has_slot)
        peers->slots[rank].entry = entry;
    lock_release(&peers->lock);
    if (!has_slot)
        free(entry);
    return has_slot ? 0 : fail_plainly(error, PARCEL_ENOMEM);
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

int peers_admit(struct peers *peers, const unsigned char *record, size_t size, uint64_t token,
                struct peer **guest, parcel_error *error)
{
    parcel_error mismatch = {0};
    struct entry *entry = entry_create(peers, false, record, size, &mismatch);
    if (!entry)
        return fail(error, mismatch.code, "%s", mismatch.text);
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
    free(entry);
    return fail(error, PARCEL_ENOMEM, "came when this port could take no more guests");
}

/* The list holds the peer. */
static void add_news(struct entry *entry, parcel_event_kind kind)
{
    if (!list_linked(&entry->in_news)) {
        entry->holds++;
        list_append(&entry->peers->news, &entry->in_news);
    }
    entry->news |= (uint8_t)(1U << kind);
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
    peers->callbacks.contacted(peers->callbacks.arg, peer);
}

void peer_mark_contacted(struct peer *peer)
{
    entry_of(peer)->was_contacted = true;
}

void peer_ask_if_polling(struct peer *peer)
{
    entry_of(peer)->is_asked_about = true;
}

bool peer_take_question(struct peer *peer)
{
    return atomic_exchange(&entry_of(peer)->is_asked_about, false);
}

void peer_set_polling_lanes(struct peer *peer, uint64_t lanes)
{
    entry_of(peer)->polling_lanes = lanes;
}

bool peer_take_answer(struct peer *peer, unsigned lane)
{
    uint64_t bit = UINT64_C(1) << lane % 64;
    return atomic_fetch_and(&entry_of(peer)->polling_lanes, ~bit) & bit;
}

/* ---- Holding ---- */

static struct entry *entry_in(const struct peers *peers, uint32_t slot)
{
    return slot < peers->slot_count ? peers->slots[slot].entry : NULL;
}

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
    return fail(error, PARCEL_EINVAL, "there is no peer %" PRIu64 "; the job's ranks are 0 to %zu",
                id, peers->ranks - 1);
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
        peers->lost_count += reason && entry->was_announced;
        if (entry->was_announced && (reason || peer_is_guest(peer)))
            add_news(entry, reason ? PARCEL_EVENT_PEER_LOST : PARCEL_EVENT_PEER_LEFT);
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

/* ---- Questions ---- */

const char *peer_loss_reason(const struct peer *peer)
{
    if (peer->status != PARCEL_EPEER || entry_of(peer)->has_left)
        return NULL;
    return entry_of(peer)->reason ? entry_of(peer)->reason : "out of memory";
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

bool peers_need_fabric(const struct peers *peers)
{
    return atomic_load_explicit(&peers->need_fabric, memory_order_relaxed);
}

bool peers_have_guests(const struct peers *peers)
{
    return peers->guest_count > 0;
}

void peers_count(struct peers *peers, struct counters *counters)
{
    lock_acquire(&peers->lock);
    for (uint32_t slot = 0; slot < peers->slot_count; slot++) {
        const struct entry *entry = entry_in(peers, slot);
        if (entry && peer_lives(&entry->peer) && entry->peer.transport != TRANSPORT_SELF)
            counters->of[entry->peer.transport == TRANSPORT_LOCAL ? PEERS_LOCAL : PEERS_FABRIC]++;
    }
    lock_release(&peers->lock);
    counters->of[GUESTS] = peers->guest_count;
    counters->of[PEERS_LOST] = peers->lost_count;
}

void peers_describe(struct peers *peers, const char *provider, FILE *out)
{
    const char *links[] = {
        [TRANSPORT_FABRIC] = provider, [TRANSPORT_LOCAL] = "local", [TRANSPORT_SELF] = "self"};
    lock_acquire(&peers->lock);
    for (uint32_t slot = 0; slot < peers->slot_count; slot++) {
        const struct entry *entry = entry_in(peers, slot);
        if (!entry)
            continue;
        const struct peer *peer = &entry->peer;
        parcel_error state;
        if (!peer_lives(peer))
            peer_explain_status(peer, &state);
        else if (peer->transport == TRANSPORT_SELF)
            fail(&state, 0, "this port");
        else
            fail(&state, 0, entry->was_contacted ? "alive" : "never contacted");
        fprintf(out, "  %s %" PRIu64 ": link %s, %s\n", peer_is_guest(peer) ? "guest" : "rank",
                peer->id, links[peer->transport], state.text);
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
    struct entry *entry = NULL;
    lock_acquire(&peers->lock);
    list_each (node, &peers->news)
        if (!entry && !container_of(node, struct entry, in_news)->is_being_announced)
            entry = container_of(node, struct entry, in_news);
    while (entry && entry->news) {
        parcel_event_kind kind = entry->news & 1U << PARCEL_EVENT_PEER_JOINED
                                     ? PARCEL_EVENT_PEER_JOINED
                                     : (parcel_event_kind)log2_floor(entry->news);
        parcel_error error;
        entry->news &= (uint8_t) ~(1U << kind);
        entry->is_being_announced = true;
        lock_release(&peers->lock);
        bool is_loss =
            kind == PARCEL_EVENT_PEER_LOST && peer_explain_status(&entry->peer, &error) < 0;
        watchers_tell(watchers, &(parcel_event){kind, entry->peer.id, 0, is_loss ? &error : NULL});
        lock_acquire(&peers->lock);
        entry->is_being_announced = false;
    }
    if (entry)
        list_remove(&entry->in_news);
    lock_release(&peers->lock);
    if (entry)
        peer_drop(&entry->peer);
    return entry != NULL;
}

int peers_explain_abort(const struct peers *peers, parcel_error *error)
{
    return fail(error, PARCEL_EABORTED, "the port was aborted: %s", peers->abort_reason.text);
}

int peer_explain_status(const struct peer *peer, parcel_error *error)
{
    int status = atomic_load(&peer->status);
    if (status == PARCEL_EABORTED)
        return peers_explain_abort(entry_of(peer)->peers, error);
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
