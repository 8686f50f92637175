/* The local link's sockets: first contact, doorbells and hang-ups. */
#pragma once

#include "local/state.h"

int connections_listen(struct local *local, parcel_error *error);
int local_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
void connections_destroy_outbound(struct outbound *outbound);
/* Gives the outbound its segment. */
int connections_dial(struct local *local, struct outbound *outbound);
/* Asks for the doorbell. False if there is something to take first. */
bool connections_ask_for_bell(struct inbound *inbound);
void connections_ring_slowly(const struct outbound *outbound);
/* Takes new connections, doorbells and hang-ups, and stops polling the quiet. */
void connections_look(struct local *local);
void connections_drop(struct local *local, struct inbound *inbound);
void connections_close(struct local *local);

/* Call it after writing something that the consumer must see. */
static inline void connections_ring_if_wanted(const struct outbound *outbound)
{
    /* Either the consumer, which looks after setting the flag, sees our write, or we
     * see the flag. */
    atomic_thread_fence(memory_order_seq_cst);
    if (unlikely(atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed)))
        connections_ring_slowly(outbound);
}
