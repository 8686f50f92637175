/* What only an RDMA device shows. `tools/dev test verbs` runs these where there is one. */
#include "run.h"

#include <string.h>

Test(verbs, auto_chooses_it)
{
    expect(run("env -u PARCEL_PROVIDER parcel-info providers"), 0,
           "provider=auto chooses verbs;ofi_rxm");
}

Test(verbs, needs_no_libfabric_variable)
{
    expect(run("! env | grep ^FI_ && parcel-bench pingpong --sizes 8 --iters 4 --json"), 0,
           "\"provider\": \"verbs;ofi_rxm\"");
}

/* Root is exempt from the limit, so the job gives up that privilege first. */
static const struct outcome *run_with_locked_memory(unsigned kibibytes)
{
    return run(
        "ulimit -l %u && PARCEL_LOG=warn setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock "
        "parcel-bench stream --verify --sizes 8,4M --iters 20",
        kibibytes);
}

Test(verbs, low_limit_on_locked_memory_is_named)
{
    expect(run_with_locked_memory(64), 1, "the limit on locked memory (ulimit -l) is 64 KiB");
    expect(run_with_locked_memory(8192), 1, "the limit on locked memory (ulimit -l) is 8 MiB");
}

Test(verbs, modest_limit_on_locked_memory_gives_a_smaller_pool)
{
    const struct outcome *outcome = run_with_locked_memory(131072);
    expect(outcome, 0, "the pool is limited to 32 MiB");
    expect(outcome, 0, "4 MiB");
}

Test(verbs, device_goes_by_its_network_interfaces_name_too)
{
    expect(run("env -u PARCEL_PROVIDER PARCEL_INTERFACE=dummy0 parcel-info providers"), 0,
           "provider=auto chooses verbs;ofi_rxm on rxe0");
}
