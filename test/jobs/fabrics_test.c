/* Several NICs, the fallback to tcp, and parcel-info --check. */
#include "run.h"

#include <string.h>

#define JOB "$SOURCE/test/mixed/parcel-run "
#define STREAM "$BUILD/test/scenarios stream_is_striped"
#define TWO_RAILS "TEST_RAILS=1 PARCEL_INTERFACE=' wire, WIRE2:1' "
/* Each rank's impersonated NICs stand on its own host's address. */
#define AS_CXI "sh -c 'export STRICT_ADDRESS=10.88.0.$((PARCEL_RANK % 2 + 1)); "
#define WITH_CXI "STRICT_PERSONA=cxi FI_PROVIDER_PATH=$BUILD/test "

Test(rails, long_stream_is_striped)
{
    expect(run_on_hosts(TWO_RAILS, 2, JOB "-n 2 " STREAM), 0, "striped, 0 rails lost");
    expect(run_on_hosts(TWO_RAILS "PARCEL_RAILS=1", 2, JOB "-n 2 " STREAM), 0, "on one rail");
    expect(run_on_hosts("TEST_RAILS=1", 2, JOB "-n 2 " STREAM), 0, "on one rail");
}

/* Those want a descriptor, and give a key, for each NIC. */
Test(rails, impersonated_fabrics_are_striped)
{
    expect(run(WITH_CXI "PARCEL_PROVIDER=cxi parcel-run -n 2 " STREAM), 0, "striped, 0 rails");
    expect(run(WITH_CXI "STRICT_PERSONA=efa PARCEL_PROVIDER=efa parcel-run -n 2 " STREAM), 0,
           "striped, 0 rails");
}

Test(rails, ranks_with_fewer_nics_are_reached)
{
    expect(run(WITH_CXI "STRICT_PERSONA=efa parcel-run -n 3 sh -c 'PARCEL_RAILS=$((PARCEL_RANK + "
                        "1)) exec parcel-info --check --provider efa'"),
           0, "All traffic arrived intact");
    expect(run_on_hosts(TWO_RAILS, 2,
                        JOB
                        "-n 2 sh -c 'PARCEL_RAILS=$((PARCEL_RANK + 1)) exec parcel-info --check'"),
           0, "All traffic arrived intact");
}

/* The ranks of one host are those with even numbers, which would otherwise all get one NIC. */
Test(rails, each_hosts_ranks_share_its_nics_evenly)
{
    expect(run_on_hosts(TWO_RAILS, 2,
                        JOB "--label -n 8 $BUILD/test/scenarios each_rank_names_its_nic | grep "
                            "'^.[0246]' | cut -c5- | sort | uniq -c | xargs"),
           0, "2 wire 2 wire2");
}

Test(rails, stream_outlives_a_nic_that_carries_no_packets)
{
    expect(run_on_hosts(TWO_RAILS "PARCEL_STALL_TIMEOUT=4s TEST_MIDWAY='ip link set wire2 down'", 2,
                        JOB "-n 2 " STREAM),
           0, "striped, 1 rails lost");
}

Test(rails, peer_is_lost_with_the_nic_that_carries_its_packets)
{
    expect(run_on_hosts(TWO_RAILS "PARCEL_STALL_TIMEOUT=1s PARCEL_PEER_TIMEOUT=2s "
                                  "TEST_MIDWAY='ip link set wire down'",
                        2, JOB "-n 2 " STREAM),
           1, "is lost");
}

Test(rails, misspelt_name_in_a_list_is_refused)
{
    expect(run("PARCEL_INTERFACE=lo,ib9 $BUILD/examples/hello"), 1, "but not \"ib9\"");
}

Test(fallback, whole_job_follows_one_rank_to_tcp)
{
    const struct outcome *outcome =
        run_on_hosts(WITH_CXI "PARCEL_LOG=warn", 2,
                     JOB "-n 4 " AS_CXI "[ $PARCEL_RANK != 3 ] || export STRICT_CANNOT_PIN=1; exec "
                         "parcel-info --check'");
    expect(outcome, 0, "falling back to tcp, since rank 3 has no faster fabric: fi_enable failed");
    expect(outcome, 0, "tcp stands in for a faster fabric");
    expect(outcome, 0, "4 of 4 ranks are slower");
    cr_assert_null(strstr(outcome->output, "link cxi"));
}

Test(fallback, rank_with_no_device_is_followed_too)
{
    expect(run_on_hosts(WITH_CXI, 2,
                        JOB "-n 2 " AS_CXI "[ $PARCEL_RANK = 1 ] || unset FI_PROVIDER_PATH; exec "
                            "parcel-info --check'"),
           0, "since rank 0 has no faster fabric.");
}

Test(fallback, happens_only_under_auto_and_only_at_need)
{
    expect(run_on_hosts(WITH_CXI, 2, JOB "-n 2 " AS_CXI "exec parcel-info --check'"), 0,
           "to rank 1: link cxi, to its NIC cxi0; verified");
    expect(run(WITH_CXI "STRICT_CANNOT_PIN=1 PARCEL_PROVIDER=cxi $BUILD/examples/hello"), 1,
           "fi_enable failed on provider cxi");
}

Test(check, names_each_pairs_link)
{
    const struct outcome *outcome =
        run_on_hosts("PARCEL_ACCESS_KEY=hidden PARCEL_LANES=2", 2, JOB "-n 3 parcel-info --check");
    expect(outcome, 0, "to rank 1: link tcp, to its NIC wire; verified");
    expect(outcome, 0, "to rank 2: link local; verified");
    expect(outcome, 0, "3 ranks, from PARCEL_RANK");
    expect(outcome, 0, "PARCEL_LANES=2");
    cr_assert_null(strstr(outcome->output, "hidden"));
}

Test(check, says_what_is_slow_and_what_has_failed)
{
    expect(run("parcel-info --check"), 0, "This was a job of one");
    expect(
        run("taskset -c $(grep -oP 'Cpus_allowed_list:\\s*\\K\\d+' /proc/self/status) parcel-run "
            "-n 2 parcel-info --check"),
        0, "The job puts 2.0 threads on this rank's 1 cpus");
    expect(run("parcel-info --check --provider nonesuch"), 1, "FAILED: the port cannot start");
    expect(run("PARCEL_MAX_PARCEL=1M parcel-run -n 2 parcel-info --check"), 1,
           "FAILED: a rendezvous from the heap failed");
}

Test(providers, others_that_run_here_pass_the_check)
{
    expect(run("parcel-run -n 3 parcel-info --check --provider 'udp;ofi_rxd'"), 0,
           "arrived intact");
    expect(run("parcel-run -n 3 parcel-info --check --provider sockets"), 0, "arrived intact");
}
