/* Numbers packets as they leave, keeps them within a window, and posts failed operations again. */
#include "base/error.h"
#include "packets/state.h"

#include <stdlib.h>
#include <string.h>

enum { HEADER_SIZE = sizeof(struct packet_header), ATTEMPTS = 8, PROBES_PER_WINDOW = 4 };

/* The window bounds what the peer's provider may have to buffer. */
static bool fills_window(const struct packets *self, const struct packets_peer *peer,
                         size_t packets)
{
    return packets >= PACKETS_MOST_IN_FLIGHT ||
           (packets >= 2 &&
            packets * self->link.traits.packet_cost >= peer->connection->send_window);
}

void packets_owe(struct packets *self, struct packets_peer *peer, unsigned flags)
{
    peer->owed_flags |= flags;
    list_append_once(&self->owing, &peer->in_owing);
    self->link.owes = true;
}

static bool has_window(struct packets *self, struct packets_peer *peer)
{
    const struct link_connection *connection = peer->connection;
    if (likely(!peer->is_in_doubt &&
               !fills_window(self, peer, connection->sent - connection->delivered)))
        return true;
    if (peer->probed != connection->sent)
        packets_probe(&self->link, (uintptr_t)peer);
    return false;
}

/* Returns its flags. It is a probe if the peer has long had no other reason to answer. */
static unsigned write_header(const struct packets *self, const struct packets_peer *peer,
                             unsigned char *packet)
{
    const struct link_connection *connection = peer->connection;
    size_t unasked =
        min_u64(connection->sent - connection->delivered, connection->sent - peer->probed);
    unsigned flags = peer->owed_flags |
                     (fills_window(self, peer, PROBES_PER_WINDOW * unasked) ? PACKET_PROBE : 0U);
    struct packet_header header = peer->header;
    header.flags = flags & 15U;
    header.sequence = connection->sent & PACKET_NUMBER_MASK;
    header.received = (peer->received - peer->unclaimed) & PACKET_NUMBER_MASK;
    memcpy(packet, &header, sizeof header);
    return flags;
}

static void count_as_sent(struct packets_peer *peer, unsigned flags, size_t size)
{
    peer->connection->sent += size > 0;
    if (likely(!flags))
        return;
    if (flags & PACKET_PROBE)
        peer->probed = peer->connection->sent;
    peer->owed_flags &= peer->unclaimed > 0 ? PACKET_ANSWER : 0U;
    if (!peer->owed_flags)
        list_remove(&peer->in_owing);
}

static inline int reserve(struct packets *self, const struct packets_peer *peer, size_t size)
{
    return packets_after(self, self->inner->methods->reserve(self->inner, peer->address,
                                                             HEADER_SIZE + size, &self->reserved));
}

int packets_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = packets_peer_at(to);
    int status = has_window(self, peer) ? reserve(self, peer, size) : PARCEL_EAGAIN;
    if (status == 0)
        *packet = self->reserved + HEADER_SIZE;
    return status;
}

int packets_commit(struct link *link, uint64_t to, size_t size)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = packets_peer_at(to);
    unsigned flags = write_header(self, peer, self->reserved);
    int status = self->inner->methods->commit(self->inner, peer->address, HEADER_SIZE + size);
    if (likely(status == 0))
        count_as_sent(peer, flags, size);
    return packets_after(self, status);
}

static int post(struct packets *self, struct link_op *op)
{
    const struct link_resend *resend = &op->resend;
    struct link *inner = self->inner;
    uint64_t address = resend->peer->address;
    return packets_after(
        self, resend->segments
                  ? inner->methods->read(inner, address, resend->segments, resend->count, op)
                  : inner->methods->send(inner, address, resend->pieces, resend->count, op));
}

int packets_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                 struct link_op *op)
{
    op->resend = (struct link_resend){
        .segments = segments, .peer = packets_peer_at(from), .count = (uint32_t)count};
    op->retries = 0;
    return post(packets_of(link), op);
}

static inline int send_pieces(struct packets *self, struct packets_peer *peer,
                              const struct link_piece *pieces, size_t count, struct link_op *op)
{
    struct link_resend *resend = &op->resend;
    op->retries = 0;
    op->kind = LINK_SEND_OR_READ;
    *resend = (struct link_resend){
        .peer = peer, .sequence = peer->connection->sent, .count = (uint32_t)count};
    memcpy(resend->pieces, pieces, count * sizeof *pieces);
    resend->pieces->data = (unsigned char *)pieces->data - HEADER_SIZE;
    resend->pieces->size += HEADER_SIZE;
    unsigned flags = write_header(self, peer, resend->pieces->data);
    int status = post(self, op);
    if (status >= 0)
        count_as_sent(peer, flags, pieces->size);
    return status;
}

int packets_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                 struct link_op *op)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = packets_peer_at(to);
    return has_window(self, peer) ? send_pieces(self, peer, pieces, count, op) : PARCEL_EAGAIN;
}

/* ---- Headers alone, which need no room in the window ---- */

static bool make_bare_send(struct packets *self, struct packets_peer *peer)
{
    struct link *inner = self->inner;
    struct bare_send *bare = calloc(1, sizeof *bare);
    if (!bare || (inner->traits.needs_local_mr &&
                  inner->methods->register_memory(inner, &bare->header, HEADER_SIZE, LINK_SOURCE,
                                                  &bare->mr, NULL) < 0)) {
        free(bare);
        return false;
    }
    list_append(&self->bare_sends, &bare->in_link);
    peer->bare = bare;
    return true;
}

static void send_header(struct packets *self, struct packets_peer *peer)
{
    if (self->inner->traits.inject_size >= HEADER_SIZE) {
        if (reserve(self, peer, 0) == 0)
            packets_commit(&self->link, (uintptr_t)peer, 0);
    } else if (peer->bare ? !peer->bare->is_posted : make_bare_send(self, peer)) {
        struct link_piece nothing = {&peer->bare->header + 1, 0, peer->bare->mr.descriptor};
        peer->bare->is_posted = send_pieces(self, peer, &nothing, 1, &peer->bare->op) == 0;
    }
}

void packets_probe(struct link *link, uint64_t to)
{
    packets_owe(packets_of(link), packets_peer_at(to), PACKET_PROBE);
    send_header(packets_of(link), packets_peer_at(to));
    link->is_disarmed |= packets_peer_at(to)->owed_flags != 0;
}

void packets_push(struct link *link)
{
    struct packets *self = packets_of(link);
    list_each (struct packets_peer, peer, &self->owing, in_owing)
        send_header(self, peer);
    link->owes = !list_empty(&self->owing);
    link->is_disarmed |= link->owes;
}

/* ---- Failures ---- */

struct link_event packets_end_op(struct packets *self, struct link_event ended)
{
    if (ended.op->kind != LINK_SEND_OR_READ)
        return ended;
    struct packets_peer *peer = ended.op->resend.peer;
    if (peer->bare && ended.op == &peer->bare->op) {
        peer->bare->is_posted = false;
        packets_free_if_unused(self, peer);
        return (struct link_event){0};
    }
    if (likely(ended.status == 0) || peer->is_abandoned || ++ended.op->retries == ATTEMPTS)
        return ended;
    self->link.counters->of[RETRIES]++;
    list_append(&self->failed, &ended.op->in_link);
    self->link.is_disarmed = true;
    return (struct link_event){0};
}

/* The receiver drops a number that it has seen, so sending again never delivers twice. */
struct link_event packets_post_again(struct packets *self)
{
    struct link_op *op = container_of(list_pop(&self->failed), struct link_op, in_link);
    const struct packets_peer *peer = op->resend.peer;
    if (peer->is_abandoned)
        return (struct link_event){.op = op, .status = PARCEL_EPEER};
    /* One that has arrived after all could be too old for the receiver to recognise. */
    if (!op->resend.segments && (int32_t)(peer->connection->delivered - op->resend.sequence) > 0)
        return (struct link_event){.op = op};
    int status = post(self, op);
    if (status == PARCEL_EAGAIN || status == PARCEL_ENOMEM || status == PARCEL_ESYSTEM)
        list_append(&self->failed, &op->in_link);
    else if (status != 0)
        return packets_end_op(self,
                              (struct link_event){.op = op, .status = status < 0 ? status : 0});
    return (struct link_event){0};
}
