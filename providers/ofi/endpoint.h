/* A link on one NIC. */
#pragma once

#include "ofi/library.h"
#include "ofi/ofi.h"

int ofi_open_link(const struct ofi_library *library, const struct fi_info *info,
                  const struct ofi_request *request, struct link **link, parcel_error *error);
