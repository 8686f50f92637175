/* What only an RDMA device shows. `tools/dev test verbs` runs these where there is one. */
#include "run.h"

#include <string.h>

Test(verbs, auto_chooses_it)
{
    expect(run("env -u PARCEL_PROVIDER parcel-info providers"), 0,
           "provider=auto chooses verbs on");
}

Test(verbs, needs_no_libfabric_variable)
{
    expect(run("! env | grep ^FI_ && parcel-bench pingpong --sizes 8 --iters 4 --json"), 0,
           "\"provider\": \"verbs\"");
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
    const struct outcome *outcome = run_with_locked_memory(262144);
    expect(outcome, 0, "the pool is limited to 32 MiB");
    expect(outcome, 0, "4 MiB");
}

Test(verbs, device_goes_by_its_network_interfaces_name_too)
{
    expect(run("env -u PARCEL_PROVIDER PARCEL_INTERFACE=dummy0 parcel-info providers"), 0,
           "provider=auto chooses verbs on rxe0");
}

Test(verbs, long_stream_is_striped_over_both_devices)
{
    expect(run("parcel-run -n 2 $BUILD/test/scenarios stream_is_striped"), 0,
           "striped, 0 rails lost");
}

Test(verbs, auto_falls_back_to_tcp_under_a_low_limit_on_locked_memory)
{
    expect(
        run("ulimit -l 8192 && PARCEL_PROVIDER=auto PARCEL_INTERFACE=dummy0 setpriv --bounding-set "
            "-ipc_lock --inh-caps -ipc_lock parcel-info advice"),
        0, "the limit on locked memory (ulimit -l) is 8 MiB");
}

SCENARIO_TEST(verbs, child_is_refused_its_parents_devices, 1)
SCENARIO_TEST(verbs, reused_heap_buffer_is_registered_once, 2)
SCENARIO_TEST(verbs, address_that_is_remapped_gives_fresh_bytes, 2)
SCENARIO_TEST(verbs, memory_that_malloc_or_its_file_takes_back_gives_fresh_bytes, 2)
SCENARIO_TEST(verbs, forked_parent_sends_its_own_bytes, 2)

Test(verbs, transfers_cost_what_the_table_says)
{
    expect(run("parcel-run -n 2 $BUILD/test/scenarios transfers_cost_what_the_table_says"), 0,
           "get: ");
}

Test(verbs, rxm_can_stand_in)
{
    expect(run("parcel-run -n 2 parcel-info --check --provider 'verbs;ofi_rxm'"), 0,
           "arrived intact");
}

Test(verbs, libfabrics_own_cache_is_found)
{
    expect(run("FI_MR_CACHE_MAX_COUNT=1024 parcel-info advice"), 0, "Set FI_MR_CACHE_MAX_COUNT=0");
    cr_assert_null(strstr(run("parcel-info advice")->output, "FI_MR_CACHE_MAX_COUNT"));
}

/* As it is once MPI has set libfabric up, with the cache that registers everything writable. */
Test(verbs, read_only_chunks_are_sent_with_the_mr_cache_on)
{
    expect(run("FI_MR_CACHE_MAX_COUNT=1024 parcel-run -n 2 $BUILD/test/scenarios "
               "read_only_chunks_are_sent"),
           0, "");
}

Test(verbs, cxi_keeps_its_mr_cache_beside_another_device)
{
    expect(run("STRICT_PERSONA=cxi FI_PROVIDER_PATH=$BUILD/test PARCEL_PROVIDER=cxi "
               "$BUILD/examples/hello"),
           0, "hello");
}

/* The guest's kernel has Yama, and the setting ends with the guest. Root gives up its exemption. */
Test(yama, refusal_is_reported_with_a_remedy_that_works)
{
    static const char job[] =
        "[ -e /run/job ] || exit 1; echo 1 >/proc/sys/kernel/yama/ptrace_scope; "
        "export PARCEL_PROVIDER=local PARCEL_SIZE=2 PARCEL_KEY=k PARCEL_STORE=@parcel-test-$$; "
        "plain='setpriv --bounding-set -sys_ptrace --inh-caps -sys_ptrace'; "
        "by_hand() { env $1 PARCEL_RANK=1 $plain parcel-info --check & env $1 PARCEL_RANK=0 $plain "
        "parcel-info --check; wait; }; ";
    expect(run("%s by_hand", job), 0,
           "Yama refuses process_vm_readv (kernel.yama.ptrace_scope is 1)");
    const struct outcome *outcome =
        run("%s by_hand PARCEL_ALLOW_PTRACE=on; $plain parcel-run -n 2 parcel-info --check", job);
    expect(outcome, 0, "arrived intact");
    cr_assert_null(strstr(outcome->output, "Yama"));
}
