/* Makes a new job's key and address. It is apart from job_info.c, since the tools need it too. */
#include "base/random.h"
#include "job/boot/job_info.h"

#include <inttypes.h>

int job_info_invent(struct job_info *info, parcel_error *error)
{
    uint64_t words[3];
    if (random_fill(words, sizeof words, error) < 0)
        return PARCEL_ESYSTEM;
    snprintf(info->store, sizeof info->store, "@parcel-%016" PRIx64, words[0]);
    snprintf(info->serve_at, sizeof info->serve_at, "@parcel-%016" PRIx64, words[0]);
    snprintf(info->key, sizeof info->key, "%016" PRIx64 "%016" PRIx64, words[1], words[2]);
    return 0;
}
