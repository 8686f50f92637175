/* Opens an encrypting link, and lets through only what is authentic. */
#include "encrypted/state.h"
#include "packets/packets.h"

#include <stdlib.h>
#include <string.h>

static_assert(sizeof(struct trailer) == ENCRYPTED_OVERHEAD, "a packet gains only its trailer");

/* Some NICs let any peer read and write whatever is registered. So where the link beneath registers
 * its receive buffers, a packet is decrypted in one of these. */
struct copy {
    struct link_packet packet;
    struct list in_link, in_spares;
    _Alignas(CACHE_LINE) unsigned char bytes[];
};

static int encrypted_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    (void)to, (void)size;
    *packet = encrypted_of(link)->injected;
    return 0;
}

static int encrypted_commit(struct link *link, uint64_t to, size_t size)
{
    struct encrypted *self = encrypted_of(link);
    return encrypted_post(self, &(struct send_request){encrypted_peer_at(to), .kind = FOR_CORE},
                          &(struct iovec){self->injected, size}, 1);
}

static int encrypted_send(struct link *link, uint64_t to, const struct link_piece *pieces,
                          size_t count, struct link_op *op)
{
    struct iovec plaintext[LINK_MAX_PIECES];
    for (size_t i = 0; i < count; i++)
        plaintext[i] = (struct iovec){pieces[i].data, pieces[i].size};
    return encrypted_post(encrypted_of(link),
                          &(struct send_request){encrypted_peer_at(to), FOR_CORE, .op = op},
                          plaintext, count);
}

static bool is_copy(const struct encrypted *self, const struct link_packet *packet)
{
    return self->inner->traits.needs_local_mr &&
           packet->data == (const unsigned char *)packet + offsetof(struct copy, bytes);
}

static void encrypted_recycle(struct link *link, struct link_packet *packet)
{
    struct encrypted *self = encrypted_of(link);
    if (is_copy(self, packet))
        list_prepend(&self->spare_copies, &container_of(packet, struct copy, packet)->in_spares);
    else
        self->inner->methods->recycle(self->inner, packet);
    encrypted_after(self, 0);
}

/* False if memory is short. */
static bool have_spare_copy(struct encrypted *self)
{
    size_t size = round_up(sizeof(struct copy) + self->inner->traits.packet_size, CACHE_LINE);
    struct copy *copy = list_empty(&self->spare_copies) ? aligned_alloc(CACHE_LINE, size) : NULL;
    if (copy) {
        list_append(&self->copies, &copy->in_link);
        list_append(&self->spare_copies, &copy->in_spares);
    }
    return !list_empty(&self->spare_copies);
}

static struct link_packet *move_to_copy(struct encrypted *self, struct link_packet *packet)
{
    struct copy *copy = container_of(list_pop(&self->spare_copies), struct copy, in_spares);
    copy->packet = (struct link_packet){.data = memcpy(copy->bytes, packet->data, packet->size),
                                        .size = packet->size};
    encrypted_recycle(&self->link, packet);
    return &copy->packet;
}

static void encrypted_abandon(struct link *link, uint64_t address)
{
    struct encrypted *self = encrypted_of(link);
    struct encrypted_peer *peer = encrypted_peer_at(address);
    peer->is_abandoned = true;
    reads_abandon(self, peer);
    if (self->inner->methods->abandon)
        self->inner->methods->abandon(self->inner, peer->address);
    encrypted_after(self, 0);
}

/* ---- Receiving ---- */

static struct packet_header header_of(const struct link_packet *packet)
{
    struct packet_header header = {0};
    memcpy(&header, packet->data, min_u64(packet->size, sizeof header));
    return header;
}

/* A connection request is in the clear. All that it can do is have the core resolve a peer. */
static bool is_greeting(const struct link_packet *packet)
{
    return unlikely(packet->size == LINK_HEADROOM) &&
           (unsigned)header_of(packet).flags == PACKET_GREETING;
}

/* Returns its sender, or NULL if it is not authentic. The core goes by its own header, so that
 * must name the same one. */
static struct encrypted_peer *decrypt(struct encrypted *self, struct link_packet *packet,
                                      struct trailer *trailer)
{
    if (packet->size < sizeof *trailer) {
        self->link.counters->of[PACKETS_UNAUTHENTICATED]++;
        return NULL;
    }
    packet->size -= sizeof *trailer;
    memcpy(trailer, packet->data + packet->size, sizeof *trailer);
    struct encrypted_peer *peer = encrypted_find_peer(self, trailer->source, trailer->nonce.lane);
    if (peer &&
        cipher_decrypt(&peer->receiving, &peer->window, trailer, packet->data, packet->size) &&
        (trailer->nonce.kind != FOR_CORE || header_of(packet).source == peer->slot))
        return peer;
    /* With no peer, it may only be late, from a guest that has left. */
    self->link.counters->of[peer ? PACKETS_UNAUTHENTICATED : PACKETS_DROPPED]++;
    if (peer && !peer->is_resolved && peer->receiving.number == 0) /* made only for this packet */
        encrypted_free_peer(self, peer);
    return NULL;
}

static struct link_event take_packet(struct encrypted *self, struct link_packet *packet)
{
    struct trailer trailer;
    struct link_op *ended = NULL;
    if (is_greeting(packet))
        return (struct link_event){.packet = packet};
    if (self->inner->traits.needs_local_mr)
        packet = move_to_copy(self, packet);
    struct encrypted_peer *peer = decrypt(self, packet, &trailer);
    if (peer && !list_empty(&peer->reads))
        reads_probe_if_stuck(self, peer);
    if (likely(peer && trailer.nonce.kind == FOR_CORE))
        return (struct link_event){.packet = packet};
    if (peer)
        ended = reads_take_packet(self, peer, trailer.nonce.kind, packet);
    encrypted_recycle(&self->link, packet);
    return (struct link_event){.op = ended};
}

static struct link_event take_ended_send(struct encrypted *self, struct link_event event)
{
    struct send_request request = encrypted_end_send(self, event.op);
    if (event.status < 0)
        reads_take_failed_send(self, &request);
    encrypted_release_peer(self, request.peer);
    return (struct link_event){.op = request.op, .status = request.op ? event.status : 0};
}

/* Its answer, and ours to that, are the packets most likely to come next. */
static void prepare_for_last_peer(struct encrypted *self)
{
    cipher_prepare(&self->unprepared->receiving, FOR_CORE);
    cipher_prepare(&self->unprepared->sending, FOR_CORE);
    self->unprepared = NULL;
}

static int encrypted_poll(struct link *link, struct link_event *events, int most)
{
    struct encrypted *self = encrypted_of(link);
    if (unlikely(!list_empty(&self->failed_reads))) {
        *events = reads_take_failed(self);
        return 1;
    }
    bool copies = self->inner->traits.needs_local_mr;
    int count = !copies || have_spare_copy(self)
                    ? self->inner->methods->poll(self->inner, events, copies ? 1 : most)
                    : 0;
    if (count == 0 && self->unprepared)
        prepare_for_last_peer(self);
    for (struct link_event *event = events; event < events + count; event++)
        if (event->packet)
            *event = take_packet(self, event->packet);
        else if (event->op)
            *event = take_ended_send(self, *event);
    if (!list_empty(&self->replying))
        reads_send_replies(self);
    encrypted_after(self, count > 0 ? events[count - 1].status : 0);
    return count;
}

static bool encrypted_arm(struct link *link)
{
    struct encrypted *self = encrypted_of(link);
    bool is_hindered = !reads_send_replies(self);
    bool may_sleep = list_empty(&self->failed_reads) && self->inner->methods->arm(self->inner);
    link->is_disarmed = false;
    link->needs_naps = self->inner->needs_naps || is_hindered;
    return may_sleep;
}

/* ---- Opening and closing ---- */

static void encrypted_close(struct link *link)
{
    struct encrypted *self = encrypted_of(link);
    self->inner->methods->close(self->inner);
    reads_close(self);
    encrypted_free_buffers(self);
    list_each (struct copy, copy, &self->copies, in_link)
        free(copy);
    list_each (struct encrypted_peer, peer, &self->peers, in_link)
        encrypted_free_peer(self, peer);
    hash_table_clear(&self->by_slot, NULL);
    free(self);
}

static const struct link_methods methods = {.resolve = encrypted_resolve,
                                            .forget = encrypted_forget,
                                            .abandon = encrypted_abandon,
                                            .reserve = encrypted_reserve,
                                            .commit = encrypted_commit,
                                            .send = encrypted_send,
                                            .read = encrypted_read,
                                            .poll = encrypted_poll,
                                            .recycle = encrypted_recycle,
                                            .register_memory = encrypted_register,
                                            .deregister_memory = encrypted_deregister,
                                            .arm = encrypted_arm,
                                            .close = encrypted_close};

static struct link_traits traits_above(struct link_traits traits)
{
    traits.packet_size -= ENCRYPTED_OVERHEAD;
    traits.inject_size -= min_u64(traits.inject_size, ENCRYPTED_OVERHEAD);
    traits.batch_size = min_u64(traits.batch_size, traits.packet_size);
    traits.read_segments = MOST_SEGMENTS;
    traits.shortest_segment = 0;
    traits.needs_local_mr = traits.mrs_lock_pages = false;
    /* No byte is served after `abandon`, so a validity read need not wait for those before it. */
    traits.reads_in_order = true;
    traits.finishes_begun_reads = traits.abandon_stops_reads = false;
    traits.has_one_sided = traits.nic_serves_peers = false;
    return traits;
}

bool encrypted_wrap(struct link **link, unsigned lane, struct keyring *keyring)
{
    struct link *inner = *link;
    struct encrypted *self = calloc(1, sizeof *self + inner->traits.inject_size);
    if (!self)
        return false;
    self->link = *inner; /* for its name and its descriptor */
    self->link.methods = &methods;
    self->link.traits = traits_above(inner->traits);
    self->inner = inner;
    self->keyring = keyring;
    self->lane = lane;
    list_init(&self->peers);
    list_init(&self->buffers);
    list_init(&self->copies);
    list_init(&self->spare_copies);
    for (size_t i = 0; i < BUFFER_CLASSES; i++)
        list_init(&self->spare_buffers[i]);
    list_init(&self->replying);
    list_init(&self->failed_reads);
    *link = &self->link;
    return true;
}
