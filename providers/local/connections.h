/* First contact. The producer connects, passes its files with a hello, and hangs up, so that a peer
 * costs no descriptor. The segments then last until the engine has finished with the peer. */
#pragma once

#include "local/state.h"

int connections_listen(struct local *local, parcel_error *error);
void connections_close(struct local *local);

int local_resolve(struct link *link, const struct link_peer *peer, uint64_t *address);
/* Gives the outbound its segment. */
int connections_dial(struct local *local, struct outbound *outbound);
void connections_destroy_outbound(struct outbound *outbound);
/* Frees an inbound that has no outbound, once the engine has none of its packets. */
void connections_drop_if_unused(struct local *local, struct inbound *inbound);

/* Takes new connections and doorbells, and stops polling the quiet. */
void connections_look(struct local *local);
