/* The receiver's side of a withdrawal: a promise never to read a parcel's buffers. A parcel that
 * has not reached its handler then never does. */
#pragma once

#include "reliable/types.h"

struct receive;

bool withdrawals_take_control(struct stream *stream, const struct wire_control *control);
/* For a new receive, whose withdrawal may have overtaken it. */
void withdrawals_check(struct receive *receive);
void withdrawals_close_stream(struct stream *stream);
