/* Opens a numbering link, keeps its peers, and passes the rest on to the link beneath. */
#include "base/error.h"
#include "packets/state.h"

#include <stdlib.h>
#include <string.h>

static int packets_resolve(struct link *link, const struct link_peer *far, uint64_t *address)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = malloc(sizeof *peer);
    if (!peer)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    *peer = (struct packets_peer){
        self, far->connection,
        .header = {far->token, .source = far->our_slot & 0xffffffU, .lane = far->our_lane & 63U},
        .is_in_doubt = link->traits.loses_first_packets};
    struct link_peer greeted = *far;
    struct packet_header greeting = peer->header;
    greeting.flags = PACKET_GREETING;
    memcpy(greeted.greeting, &greeting, sizeof greeting);
    self->inner->counters = link->counters;
    int status = self->inner->methods->resolve(self->inner, &greeted, &peer->address);
    if (status < 0) {
        free(peer);
        return packets_after(self, status);
    }
    peer->probed -= peer->is_in_doubt; /* so that the first send is preceded by a probe */
    list_init(&peer->in_owing);
    list_init(&peer->early);
    hash_table_add(&self->peers, &peer->by_slot, packets_key(far->slot, far->lane));
    *address = (uintptr_t)peer;
    return packets_after(self, 0);
}

void packets_free_if_unused(struct packets *self, struct packets_peer *peer)
{
    struct link *inner = self->inner;
    if (peer->connection || (peer->bare && peer->bare->is_posted))
        return;
    if (peer->bare) {
        if (inner->traits.needs_local_mr)
            inner->methods->deregister_memory(inner, &peer->bare->mr);
        list_remove(&peer->bare->in_link);
        free(peer->bare);
    }
    if (inner->methods->forget)
        inner->methods->forget(inner, peer->address);
    free(peer);
    packets_after(self, 0);
}

static void packets_forget(struct link *link, uint64_t address)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = packets_peer_at(address);
    packets_drop_from(self, &self->ready, peer->connection);
    packets_drop_from(self, &peer->early, NULL);
    hash_table_remove(&self->peers, &peer->by_slot);
    list_remove(&peer->in_owing);
    peer->connection = NULL;
    packets_free_if_unused(self, peer);
}

static void packets_abandon(struct link *link, uint64_t address)
{
    struct packets *self = packets_of(link);
    struct packets_peer *peer = packets_peer_at(address);
    peer->is_abandoned = true;
    list_remove(&peer->in_owing);
    if (self->inner->methods->abandon)
        self->inner->methods->abandon(self->inner, peer->address);
    packets_after(self, 0);
}

static void packets_fail_over(struct link *link, uint64_t address, uint64_t patience)
{
    struct link *inner = packets_of(link)->inner;
    if (inner->methods->fail_over)
        inner->methods->fail_over(inner, packets_peer_at(address)->address, patience);
    packets_after(packets_of(link), 0);
}

/* One that fails is not posted again, since its key may have been revoked. */
static int packets_one_sided(struct link *link, uint64_t to, const struct link_rma *segments,
                             size_t count, struct link_op *op)
{
    struct link *inner = packets_of(link)->inner;
    return packets_after(
        packets_of(link),
        inner->methods->one_sided(inner, packets_peer_at(to)->address, segments, count, op));
}

static void packets_begin_epoch(struct link *link, uint64_t address, uint32_t epoch)
{
    struct link *inner = packets_of(link)->inner;
    inner->methods->begin_epoch(inner, packets_peer_at(address)->address, epoch);
    packets_after(packets_of(link), 0);
}

static bool packets_peek(struct link *link, uint64_t from, uint64_t address, uint64_t key,
                         uint64_t *word)
{
    struct link *inner = packets_of(link)->inner;
    return inner->methods->peek &&
           inner->methods->peek(inner, packets_peer_at(from)->address, address, key, word);
}

static int packets_register(struct link *link, void *base, size_t size, unsigned access,
                            struct link_mr *mr, parcel_error *error)
{
    struct link *inner = packets_of(link)->inner;
    if (access & LINK_FOR_GUEST)
        mr->guest = packets_peer_at(mr->guest)->address;
    return inner->methods->register_memory(inner, base, size, access, mr, error);
}

static void packets_deregister(struct link *link, struct link_mr *mr)
{
    struct link *inner = packets_of(link)->inner;
    inner->methods->deregister_memory(inner, mr);
}

static bool packets_arm(struct link *link)
{
    struct packets *self = packets_of(link);
    packets_push(link);
    bool may_sleep = self->next_event == self->last_event && list_empty(&self->ready) &&
                     self->inner->methods->arm(self->inner);
    link->is_disarmed = false;
    link->needs_naps = self->inner->needs_naps || link->owes || !list_empty(&self->failed) ||
                       !list_empty(&self->put_off);
    return may_sleep;
}

static void free_peer(struct hash_node *node)
{
    struct packets_peer *peer = container_of(node, struct packets_peer, by_slot);
    packets_drop_from(peer->link, &peer->early, NULL);
    free(peer);
}

static void packets_close(struct link *link)
{
    struct packets *self = packets_of(link);
    struct link *inner = self->inner;
    packets_drop_from(self, &self->ready, NULL);
    while (!list_empty(&self->put_off))
        inner->methods->recycle(inner, packet_at(list_pop(&self->put_off)));
    for (; self->next_event < self->last_event; self->next_event++)
        if (self->next_event->packet)
            inner->methods->recycle(inner, self->next_event->packet);
    inner->methods->close(inner);
    list_each (struct bare_send, bare, &self->bare_sends, in_link) {
        if (bare->is_posted && !bare->op.resend.peer->connection)
            free(bare->op.resend.peer);
        free(bare);
    }
    hash_table_clear(&self->peers, free_peer);
    free(self);
}

bool packets_wrap(struct link **link)
{
    static const struct link_methods methods = {
        .resolve = packets_resolve,
        .forget = packets_forget,
        .abandon = packets_abandon,
        .fail_over = packets_fail_over,
        .reserve = packets_reserve,
        .commit = packets_commit,
        .send = packets_send,
        .probe = packets_probe,
        .push = packets_push,
        .read = packets_read,
        .one_sided = packets_one_sided,
        .begin_epoch = packets_begin_epoch,
        .peek = packets_peek,
        .poll = packets_poll,
        .recycle = packets_recycle,
        .register_memory = packets_register,
        .deregister_memory = packets_deregister,
        .arm = packets_arm,
        .close = packets_close,
    };
    struct packets *self = calloc(1, sizeof *self);
    if (!self)
        return false;
    self->inner = *link;
    self->link = **link; /* for its name, its descriptor and its traits */
    self->link.methods = &methods;
    self->link.traits.inject_size -= min_u64(self->link.traits.inject_size, LINK_HEADROOM);
    self->link.traits.has_costly_packets = true;
    self->next_event = self->last_event = self->events;
    struct list *lists[] = {&self->owing, &self->failed, &self->bare_sends, &self->ready,
                            &self->put_off};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    *link = &self->link;
    return true;
}
