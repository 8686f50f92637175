/* Stands in for pmix.c in a build without PMIx. */
#include "base/error.h"
#include "job/boot/bootstrap.h"

int bootstrap_open_pmix(struct bootstrap *bootstrap, parcel_error *error)
{
    (void)bootstrap;
    return fail(error, PARCEL_EJOB,
                "the launcher speaks PMIx, but libparcel was built without it: build it with "
                "libpmix's headers, or use srun --mpi=pmi2");
}
