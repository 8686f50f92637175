/* What the user can do with a received parcel. The functions are those of <parcel/parcel.h>. */
#pragma once

#include <parcel/parcel.h>

struct lane;

/* Cuts the lane's kept parcels loose from it, so that they can be released after the
 * port is gone. */
void handles_orphan(struct lane *lane);
/* In a handler. A batch that has begun is handled to its end, even if its sender is evicted. */
bool handle_source_lives(const parcel *p);
/* As parcel_reply_error. The caller gets `code` if it is one of the library's layers. */
int handle_reply_error(parcel *request, int32_t code, const char *text);
