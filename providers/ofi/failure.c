/* Turns libfabric's results into sentences. */
#include "base/error.h"
#include "base/text.h"
#include "ofi/state.h"

#include <sys/resource.h>

int ofi_fail(struct ofi_link *ofi, const char *call, long result)
{
    parcel_error *trouble = &ofi->link.trouble;
    bool lacks_memory = result == -FI_ENOMEM;
    fail(trouble, lacks_memory ? PARCEL_ENOMEM : PARCEL_EFABRIC, "%s failed on provider %s: %s",
         call, ofi->info->fabric_attr->prov_name, ofi_library.strerror((int)-result));
    struct rlimit locked;
    if ((lacks_memory || result == -FI_EPERM) && ofi->link.traits.mrs_lock_pages &&
        getrlimit(RLIMIT_MEMLOCK, &locked) == 0 && locked.rlim_cur != RLIM_INFINITY)
        error_append(trouble, "; the limit on locked memory (ulimit -l) is %s",
                     text_of_size(locked.rlim_cur).text);
    else
        error_append_limit(trouble, (int)-result);
    return trouble->code;
}

void ofi_break(struct ofi_link *ofi, const char *call, long result)
{
    ofi_fail(ofi, call, result);
    ofi->is_broken = true;
}
