/* Chooses a provider and one of its interfaces. */
#pragma once

#include "ofi/library.h"
#include "ofi/ofi.h"

/* Everything of `provider`'s (or anyone's, for NULL) that meets our needs; NULL if nothing does. */
struct fi_info *ofi_query(const struct ofi_library *library, const char *provider);
/* The installed providers, usable or not. */
struct fi_info *ofi_query_installed(const struct ofi_library *library);
/* Whether no earlier entry of the list has the same provider. */
bool ofi_is_first_of_provider(const struct fi_info *list, const struct fi_info *entry);

/* The caller frees *chosen. */
int ofi_choose(const struct ofi_library *library, const struct ofi_request *request,
               struct fi_info **chosen, parcel_error *error);

/* The profile's figures, within the provider's limits and the request's. */
struct link_traits ofi_traits(const struct fi_info *info, const struct ofi_request *request);
void ofi_describe(const struct ofi_library *library, const struct fi_info *info,
                  struct ofi_description *description);
