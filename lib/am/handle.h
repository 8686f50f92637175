/* What the user can do with a received parcel. The functions are those of <parcel/parcel.h>. */
#pragma once

struct lane;

/* Cuts the lane's kept parcels loose from it, so that they can be released after the
 * port is gone. */
void handles_orphan(struct lane *lane);
