/* The short path for the commonest lent parcel: a small body and one chunk. */
#pragma once

#include "reliable/types.h"

/* False, with nothing done, if the parcel is of another shape or anything is short. sender_follow
 * then takes it, or says why not. */
bool one_chunk_post(struct stream *stream, const parcel_message *message, parcel_action action,
                    uint64_t call);
