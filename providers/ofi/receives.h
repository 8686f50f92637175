/* The buffers that a link keeps posted for packets. */
#pragma once

#include "ofi/state.h"

/* A failure's reason is in `trouble`. receives_close must follow either way. */
int receives_open(struct ofi_link *ofi);
void receives_close(struct ofi_link *ofi);
/* Keeps enough posted for that many peers to be in mid-packet at once. */
void ofi_expect_peers(struct ofi_link *ofi, size_t count);

/* The provider has filled so many, which the core now has. */
void receives_count_filled(struct ofi_link *ofi, size_t count);
void receives_recycle(struct ofi_link *ofi, struct receive_buffer *receive);
/* For one that failed, and for those that the provider has put off. */
void receives_post_again(struct ofi_link *ofi, struct receive_buffer *receive);
void receives_post_those_put_off(struct ofi_link *ofi);

/* Told by its address, since the flags of an error entry cannot be relied on. NULL if it is none.
 */
static inline struct receive_buffer *as_receive(const struct ofi_link *ofi, void *context)
{
    return (uintptr_t)context - (uintptr_t)ofi->receives <
                   ofi->receive_count * sizeof(struct receive_buffer)
               ? context
               : NULL;
}
