/* What an operation's arguments must be. */
#pragma once

#include "layers/collective/state.h"

/* Fails with EINVAL or ENOMEM. */
int arguments_check(const struct layout *layout, const struct request *request, size_t element_size,
                    parcel_error *error);
