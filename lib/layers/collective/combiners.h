/* The built-in reductions. */
#pragma once

#include <parcel/collective.h>

/* Checks a reduction, and fills in `combine` and `element_size` if it is a built-in one. */
int combiner_resolve(const parcel_reduction *given, parcel_reduction *resolved,
                     parcel_error *error);
