/* Asks for reads, serves them, and puts their pieces in place. A peer may ask only for what the
 * core has registered, and gets nothing once it has been abandoned. */
#include "base/clock.h"
#include "base/error.h"
#include "encrypted/state.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* Enough to keep a NIC busy while the next piece is encrypted, and to stay in the cache. */
#define REPLY_BYTES_IN_FLIGHT (768 * KIB)
#define TIME_TO_SUSPECT_A_LOSS SECOND
#define IS_PROBE (UINT64_C(1) << 63) /* in an id, whose other bits are the last read's */
enum { MOST_REPLY_SENDS = 32, MOST_REQUESTS = 1 << 15 };

struct region {
    struct hash_node by_key;
    unsigned char *base;
    size_t size;
    const struct encrypted_peer *guest; /* who alone may read it; or NULL, for the ranks */
};

/* On the wire, it ends after its last segment. */
struct request {
    uint64_t id;
    uint32_t packet_size, count; /* the largest that the reader takes; and of segments */
    struct {
        uint64_t key, offset, size;
    } segments[MOST_SEGMENTS];
};

/* A READ_REPLY's bytes follow it. The offset counts through all the segments. */
struct reply_head {
    uint64_t id, offset;
};

struct reply {
    struct list in_peer;
    struct request request;
    uint64_t sent;
    bool has_failed;
};

/* The link beneath never sees a read's op, so this takes the place of its provider's context. */
struct __attribute__((may_alias)) read {
    struct list node;
    uint64_t id, missing;
    const struct link_rma *segments;
    size_t count;
};
static_assert(sizeof(struct read) <= sizeof((struct link_op *)NULL)->provider_context, "it fits");

static size_t size_on_wire(const struct request *request)
{
    return offsetof(struct request, segments) + request->count * sizeof *request->segments;
}

/* ---- Regions ---- */

static const struct region *find_region(const struct encrypted *self, uint64_t key)
{
    struct hash_node *node = hash_table_find(&self->regions, key);
    return node ? container_of(node, struct region, by_key) : NULL;
}

static void free_region(struct hash_node *node)
{
    free(container_of(node, struct region, by_key));
}

int encrypted_register(struct link *link, void *base, size_t size, unsigned access,
                       struct link_mr *mr, parcel_error *error)
{
    struct encrypted *self = encrypted_of(link);
    uint64_t key;
    do {
        if (random_take(&self->random, &key, error) < 0)
            return PARCEL_ESYSTEM;
    } while (find_region(self, key));
    struct region *region = malloc(sizeof *region);
    if (!region)
        return fail_plainly(error, PARCEL_ENOMEM);
    *region =
        (struct region){.base = base,
                        .size = access & LINK_FOR_PEERS ? size : 0,
                        .guest = access & LINK_FOR_GUEST ? encrypted_peer_at(mr->guest) : NULL};
    hash_table_add(&self->regions, &region->by_key, key);
    *mr = (struct link_mr){.handle = &region->by_key, .key = key, .origin = (uintptr_t)base};
    return 0;
}

void encrypted_deregister(struct link *link, struct link_mr *mr)
{
    hash_table_remove(&encrypted_of(link)->regions, mr->handle);
    free_region(mr->handle);
}

/* ---- The reader ---- */

int encrypted_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
                   struct link_op *op)
{
    struct encrypted *self = encrypted_of(link);
    struct encrypted_peer *peer = encrypted_peer_at(from);
    struct request request = {++self->last_read_id, (uint32_t)link->traits.packet_size,
                              .count = (uint32_t)count};
    for (size_t i = 0; i < count; i++) {
        request.segments[i].key = segments[i].key;
        request.segments[i].offset = segments[i].address;
        request.segments[i].size = segments[i].local.size;
    }
    if (peer->is_abandoned) /* by one stream, a moment before the rest */
        return PARCEL_EAGAIN;
    int status = encrypted_post(self, &(struct send_request){peer, READ_REQUEST, NULL, request.id},
                                &(struct iovec){&request, size_on_wire(&request)}, 1);
    if (status < 0)
        return status;
    struct read *read = (void *)op->provider_context;
    *read = (struct read){.id = request.id,
                          .missing = link_size_of_segments(segments, count),
                          .segments = segments,
                          .count = count};
    if (list_empty(&peer->reads))
        peer->reads_moved_at = clock_roughly_now();
    list_append(&peer->reads, &read->node);
    return 0;
}

/* NULL for one that has failed since. */
static struct read *find_read(struct encrypted_peer *peer, uint64_t id)
{
    list_each (struct read, read, &peer->reads, node)
        if (read->id == id)
            return read;
    return NULL;
}

static void fail_read(struct encrypted *self, struct read *read)
{
    list_remove(&read->node);
    list_append(&self->failed_reads, &read->node);
    self->link.is_disarmed = true;
}

static void fail_reads_up_to(struct encrypted *self, struct encrypted_peer *peer, uint64_t id)
{
    list_each (struct read, read, &peer->reads, node)
        if (read->id <= id)
            fail_read(self, read);
}

void reads_probe_if_stuck(struct encrypted *self, struct encrypted_peer *peer)
{
    uint64_t now = clock_roughly_now();
    if (likely(now - peer->reads_moved_at < TIME_TO_SUSPECT_A_LOSS))
        return;
    struct request probe = {self->last_read_id | IS_PROBE, .packet_size = UINT32_MAX};
    peer->reads_moved_at = now;
    encrypted_post(self, &(struct send_request){peer, READ_REQUEST, NULL, probe.id},
                   &(struct iovec){&probe, size_on_wire(&probe)}, 1);
}

static struct link_op *end_read(struct read *read)
{
    list_remove(&read->node);
    return container_of(read, struct link_op, provider_context);
}

struct link_event reads_take_failed(struct encrypted *self)
{
    return (struct link_event){
        .op = end_read(container_of(self->failed_reads.next, struct read, node)),
        .status = fail(&self->link.trouble, PARCEL_EFABRIC, "the peer did not serve a read")};
}

/* No piece comes twice, so they need only be counted. */
static void put_in_place(struct read *read, uint64_t offset, const unsigned char *bytes,
                         size_t size)
{
    for (const struct link_rma *segment = read->segments; segment < read->segments + read->count;
         segment++) {
        size_t skipped = min_u64(offset, segment->local.size);
        size_t taken = min_u64(size, segment->local.size - skipped);
        memcpy((unsigned char *)segment->local.data + skipped, bytes, taken);
        read->missing -= min_u64(taken, read->missing);
        offset -= skipped;
        bytes += taken;
        size -= taken;
    }
}

/* ---- The owner of the memory ---- */

static void queue_reply(struct encrypted *self, struct encrypted_peer *peer, struct reply wanted)
{
    struct reply *reply = peer->reply_count < MOST_REQUESTS ? malloc(sizeof *reply) : NULL;
    if (!reply) {
        struct reply_head head = {wanted.request.id, 0};
        encrypted_post(self, &(struct send_request){peer, .kind = READ_FAILURE},
                       &(struct iovec){&head, sizeof head}, 1);
        return;
    }
    *reply = wanted;
    list_append(&peer->replies, &reply->in_peer);
    peer->reply_count++;
    list_append_once(&self->replying, &peer->in_replying);
}

static void drop_first_reply(struct encrypted_peer *peer)
{
    free(container_of(list_pop(&peer->replies), struct reply, in_peer));
    if (--peer->reply_count == 0)
        list_remove(&peer->in_replying);
}

static void take_request(struct encrypted *self, struct encrypted_peer *peer,
                         const struct link_packet *packet)
{
    struct reply reply = {0};
    memcpy(&reply.request, packet->data, min_u64(packet->size, sizeof reply.request));
    if (reply.request.count <= MOST_SEGMENTS && packet->size == size_on_wire(&reply.request) &&
        reply.request.packet_size > sizeof(struct reply_head))
        queue_reply(self, peer, reply);
}

/* Adds the bytes of a reply's next packet to `pieces`, and returns how many are left after it. The
 * regions are found anew each time, since any may have gone. */
static uint64_t gather(const struct encrypted *self, const struct encrypted_peer *peer,
                       struct reply *reply, struct iovec *pieces, size_t *count)
{
    const struct request *request = &reply->request;
    size_t room =
        min_u64(request->packet_size, self->link.traits.packet_size) - sizeof(struct reply_head);
    uint64_t done = reply->sent;
    uint64_t left = 0;
    for (size_t i = 0; i < request->count && !reply->has_failed; i++) {
        const struct region *region = find_region(self, request->segments[i].key);
        uint64_t offset = request->segments[i].offset;
        uint64_t size = request->segments[i].size;
        uint64_t skipped = min_u64(done, size);
        size_t taken = min_u64(room, size - skipped);
        reply->has_failed = !region || region->guest != (peer->is_guest ? peer : NULL) ||
                            offset > region->size || size > region->size - offset;
        if (taken > 0 && !reply->has_failed)
            pieces[(*count)++] = (struct iovec){region->base + offset + skipped, taken};
        done -= skipped;
        room -= taken;
        left += size - skipped - taken;
    }
    return left;
}

static int send_next_piece(struct encrypted *self, struct encrypted_peer *peer)
{
    struct reply *reply = container_of(peer->replies.next, struct reply, in_peer);
    struct reply_head head = {reply->request.id, reply->sent};
    struct iovec pieces[1 + MOST_SEGMENTS] = {{&head, sizeof head}};
    size_t count = 1;
    uint64_t left = gather(self, peer, reply, pieces, &count);
    struct send_request request = {peer, reply->has_failed ? READ_FAILURE : READ_REPLY, NULL,
                                   head.id};
    int status = encrypted_post(self, &request, pieces, reply->has_failed ? 1 : count);
    if (status < 0)
        return status;
    for (size_t i = 1; i < count; i++)
        reply->sent += pieces[i].iov_len;
    if (left == 0 || reply->has_failed)
        drop_first_reply(peer);
    return 0;
}

/* A peer that has stopped polling must leave the link's transmits to the others. */
static unsigned most_reply_sends(const struct link_traits *traits)
{
    size_t most = min_u64(REPLY_BYTES_IN_FLIGHT / traits->packet_size, MOST_REPLY_SENDS);
    return (unsigned)max_u64(traits->transmits ? min_u64(most, traits->transmits / 4) : most, 1);
}

bool reads_send_replies(struct encrypted *self)
{
    unsigned most = most_reply_sends(&self->link.traits);
    bool is_unhindered = true;
    list_each (struct encrypted_peer, peer, &self->replying, in_replying) {
        int status = 0;
        while (status >= 0 && peer->reply_count > 0 && peer->reply_sends < most)
            status = send_next_piece(self, peer);
        is_unhindered &= status >= 0;
    }
    return is_unhindered;
}

/* ---- Both ---- */

struct link_op *reads_take_packet(struct encrypted *self, struct encrypted_peer *peer,
                                  enum packet_kind kind, const struct link_packet *packet)
{
    struct reply_head head;
    if (!peer->is_resolved || peer->is_abandoned || packet->size < sizeof head)
        return NULL;
    if (kind == READ_REQUEST) {
        take_request(self, peer, packet);
        return NULL;
    }
    memcpy(&head, packet->data, sizeof head);
    struct read *read = find_read(peer, head.id);
    if (read && &read->node == peer->reads.next)
        peer->reads_moved_at = clock_roughly_now();
    if (head.id & IS_PROBE)
        fail_reads_up_to(self, peer, head.id & ~IS_PROBE);
    else if (read && kind != READ_REPLY)
        fail_read(self, read);
    else if (read)
        put_in_place(read, head.offset, packet->data + sizeof head, packet->size - sizeof head);
    return read && read->missing == 0 ? end_read(read) : NULL;
}

void reads_take_failed_send(struct encrypted *self, const struct send_request *request)
{
    struct encrypted_peer *peer = request->peer;
    struct read *read = request->kind == READ_REQUEST ? find_read(peer, request->read_id) : NULL;
    if (read)
        fail_read(self, read);
    if (request->kind == READ_REPLY && !peer->is_abandoned && peer->is_resolved)
        queue_reply(self, peer, (struct reply){.request.id = request->read_id, .has_failed = true});
}

void reads_abandon(struct encrypted *self, struct encrypted_peer *peer)
{
    fail_reads_up_to(self, peer, UINT64_MAX);
    while (peer->reply_count > 0)
        drop_first_reply(peer);
}

void reads_close(struct encrypted *self)
{
    list_each (struct encrypted_peer, peer, &self->peers, in_link)
        reads_abandon(self, peer);
    hash_table_clear(&self->regions, free_region);
}
