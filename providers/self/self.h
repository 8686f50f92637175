/* The link from a lane to itself, so that a parcel to self takes the same path as any other. */
#pragma once

#include "link.h"

/* NULL if memory is short. */
struct link *self_link_open(void);
