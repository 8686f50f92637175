/* Finds a lane's stream for a peer and channel, makes it on first contact, and takes it apart. */
#pragma once

#include "reliable/types.h"

/* NULL if there is none yet. */
struct stream *stream_find(const struct lane *lane, parcel_peer id, uint32_t channel,
                           enum stream_kind kind);
/* The same for the parcels of channel 0, which every peer has. */
struct stream *stream_find_first(const struct lane *lane, parcel_peer id);
/* Makes the stream if it is new. Fails with EINVAL, ENOMEM, EFABRIC, or the peer's status. */
int stream_open(struct lane *lane, parcel_peer id, uint32_t channel, enum stream_kind kind,
                struct stream **stream, parcel_error *error);
void stream_destroy(struct stream *stream);

/* Has `abandon` end the work of every stream whose peer no longer lives. Operations that a link
 * still holds, and kept parcels, end later and hold their stream till then. */
void routes_tear_down_lost(struct lane *lane, void (*abandon)(struct stream *stream));
/* Lets the streams go whose peers have now been looked up. */
void routes_resolve_new_addresses(struct lane *lane);
