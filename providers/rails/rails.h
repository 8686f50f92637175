/* Several links as one: a lane's rails, each on a NIC of its own (see docs/providers.md).
 *
 * One rail is the link's *home*. Peers send their packets and short reads there. A long transfer is
 * read in stripes, each of which takes whichever rail has the least to do. A lane with one NIC uses
 * none of this. */
#pragma once

#include "link.h"

enum { MAX_RAILS = 8 };

/* Takes over `links`, which are of one provider, unless it fails: they must then be closed. Their
 * order should be the same on every host, since rail i talks to a peer's rail i. */
int rails_open(struct link **links, size_t count, size_t home, struct link **link,
               parcel_error *error);

/* A peer as a link with one NIC sees it: if it has rails, that is its home alone. */
struct link_peer rails_home_of(const struct link_peer *peer);
