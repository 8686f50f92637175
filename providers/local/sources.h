/* Copies from a peer's memory with no help from the peer: by memcpy from its pool, which we map,
 * or by the kernel's cross-memory attach (CMA). */
#pragma once

#include "base/error.h"
#include "local/state.h"

#include <errno.h>

/* Takes up to `most` bytes from the front of a part that is not empty, all from one segment. */
struct link_rma read_part_take(struct read_part *part, size_t most);

/* NULL unless it is all in the peer's pool. A later call may move the mapping. */
const unsigned char *sources_map_more(struct inbound *inbound, uint64_t address, size_t size);
bool sources_are_mapped(struct inbound *inbound, const struct link_rma *segments, size_t count);
/* Returns 0 or an errno. */
int sources_copy(struct inbound *inbound, struct read_part part);

static inline const unsigned char *sources_mapping(struct inbound *inbound, uint64_t address,
                                                   size_t size)
{
    uint64_t offset = address - inbound->pool_address;
    if (offset >= inbound->pool_size)
        return NULL;
    return likely(offset + size <= inbound->pool_mapped) ? inbound->pool + offset
                                                         : sources_map_more(inbound, address, size);
}

static inline int sources_explain(struct local *local, int cause)
{
    errno = cause;
    return fail_errno(&local->link.trouble, PARCEL_EFABRIC, "its memory could not be read");
}
