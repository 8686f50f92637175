/* Doorbells. A link polls only its busy inbounds, and none while it sleeps. The producers of the
 * others ring its one bell, a datagram socket, and it then looks to see who has. */
#pragma once

#include "local/state.h"

#include <sys/socket.h>
#include <sys/un.h>

/* Each link has a "link" socket that it listens at, and a "bell". */
socklen_t local_socket_address(const char *kind, struct local_name name,
                               struct sockaddr_un *address);

void bells_ring(const struct outbound *outbound);
/* Takes the rings, and polls those who rang from now on. */
void bells_answer(struct local *local);
void bells_heat(struct local *local, struct inbound *inbound);
void bells_forget(struct local *local, struct inbound *inbound);
void bells_cool_the_quiet(struct local *local);
/* Has every producer ring. False if there is something to take first. */
bool bells_arm(struct local *local);

/* Call it after writing something that the consumer must see. A fence here would cost as much as
 * the packet, so the consumer makes up for it: see TIME_FOR_A_STORE. */
static inline void bells_ring_if_wanted(const struct outbound *outbound)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (unlikely(atomic_load_explicit(&outbound->segment->wants_bell, memory_order_relaxed)))
        bells_ring(outbound);
}
