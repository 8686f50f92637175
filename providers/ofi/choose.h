/* Chooses a provider and its NICs. */
#pragma once

#include "ofi/library.h"
#include "ofi/nics.h"

/* Everything of `provider`'s (or anyone's, for NULL) that meets our needs; NULL if nothing does. */
struct fi_info *ofi_query(const struct ofi_library *library, const char *provider);
/* The installed providers, usable or not. */
struct fi_info *ofi_query_installed(const struct ofi_library *library);
/* Whether no earlier entry of the list has the same provider. */
bool ofi_is_first_of_provider(const struct fi_info *list, const struct fi_info *entry);

/* The NICs of one provider that are equally good for this process. */
struct ofi_choice {
    struct fi_info *list; /* which they are in; the caller frees it, even after a failure */
    const struct fi_info *nics[MAX_NICS];
    size_t count;
};

int ofi_choose(const struct ofi_library *library, const struct ofi_request *request,
               struct ofi_choice *choice, parcel_error *error);

/* The profile's figures, within the provider's limits and the request's. */
struct link_traits ofi_traits(const struct fi_info *info, const struct ofi_request *request);
void ofi_describe(const struct fi_info *const *nics, size_t count,
                  struct ofi_description *description);
