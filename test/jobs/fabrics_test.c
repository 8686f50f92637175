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

/* The receiver's own parcels get through meanwhile. */
Test(rails, chatter_hides_no_dead_nic)
{
    expect(run_on_hosts(TWO_RAILS "PARCEL_STALL_TIMEOUT=4s TEST_CHATTERS=1 "
                                  "TEST_MIDWAY='ip link set wire2 down'",
                        2, JOB "-n 2 " STREAM),
           0, "striped, 1 rails lost");
}

Test(rails, own_trickle_hides_no_dead_path)
{
    expect(
        run_on_hosts("FI_TCP_PORT_LOW_RANGE=30000 FI_TCP_PORT_HIGH_RANGE=30099 "
                     "FI_NET_PORT_LOW_RANGE=30000 FI_NET_PORT_HIGH_RANGE=30099 "
                     "TEST_MIDWAY='nft \"table inet cut { chain out { type filter hook output "
                     "priority 0; tcp dport 30000-30099 drop; tcp sport 30000-30099 drop; }; }\"'",
                     2, JOB "-n 2 $BUILD/test/scenarios sender_of_a_trickle_finds_a_dead_path"),
        0, "");
}

#define SECOND_NETWORK_IS_CUT "ip link set spur1 nomaster; "

/* Each host has two ranks, so the dead NIC would be the home of one. */
Test(trial, nic_that_leads_nowhere_is_left_out_and_named)
{
    const struct outcome *outcome =
        run_on_hosts(TWO_RAILS "PARCEL_STALL_TIMEOUT=2s", 2,
                     SECOND_NETWORK_IS_CUT JOB "-n 4 parcel-info --check");
    expect(outcome, 0, "A NIC is left out, since nothing gets through from rank");
    expect(outcome, 0, " to NIC wire2 of rank");
    cr_assert_null(strstr(outcome->output, "to its NIC wire2"));
}

Test(trial, start_fails_if_no_nic_is_left)
{
    expect(run_on_hosts("TEST_RAILS=1 PARCEL_INTERFACE=wire2 PARCEL_STALL_TIMEOUT=1s", 2,
                        SECOND_NETWORK_IS_CUT JOB "-n 3 $BUILD/examples/hello"),
           1, "to NIC wire2 of rank");
}

Test(trial, auto_falls_back_from_a_fabric_that_leads_nowhere)
{
    const struct outcome *outcome =
        run_on_hosts(WITH_CXI "TEST_DECOY=1 STRICT_ADDRESS=10.1.0.1 PARCEL_STALL_TIMEOUT=2s", 2,
                     JOB "-n 3 parcel-info --check");
    expect(outcome, 0, "tcp stands in for a faster fabric, since nothing gets through from rank");
    expect(outcome, 0, "link tcp, to its NIC wire; verified");
}

Test(trial, rank_that_cannot_start_holds_up_nobody)
{
    expect(run_on_hosts(TWO_RAILS, 2,
                        JOB "-n 3 --keep-going sh -c '[ $PARCEL_RANK != 2 ] || export "
                            "PARCEL_MIN_RANKS=9; exec $BUILD/examples/hello'"),
           1, "rank 2 could not start: the job has 3 ranks");
}

#define AS(persona)                                                                                \
    "STRICT_PERSONA=" persona " PARCEL_PROVIDER=" persona                                          \
    " FI_PROVIDER_PATH=$BUILD/test PARCEL_POOL_MAX=512M "
#define PINNED(scenario)                                                                           \
    AS("mlx5")                                                                                     \
    "STRICT_HOLDS_PAGES=1 PARCEL_RAILS=1 parcel-run -n 2 "                                         \
    "$BUILD/test/scenarios " scenario

static void expect_unless_skipped(const struct outcome *outcome)
{
    skip_if_asked(outcome);
    expect(outcome, 0, "");
}

Test(pinning, reused_heap_buffer_is_registered_once)
{
    expect_unless_skipped(run(PINNED("reused_heap_buffer_is_registered_once")));
}

Test(pinning, happens_only_where_it_pays)
{
    expect(run(PINNED("short_chunks_are_copied_and_not_registered")), 0, "");
    expect(run(PINNED("nothing_stays_registered_with_the_cache_off")), 0, "");
}

Test(pinning, never_gives_stale_bytes)
{
    expect(run(PINNED("address_that_is_remapped_gives_fresh_bytes")), 0, "");
    expect(run(PINNED("memory_that_malloc_or_its_file_takes_back_gives_fresh_bytes")), 0, "");
}

Test(cards, xrc_is_no_second_nic)
{
    expect(run(AS("mlx5") "parcel-info providers"), 0, "chooses mlx5 on mlx5_0,");
    expect(run(AS("mlx5") "PARCEL_INTERFACE=mlx5_0-xrc $BUILD/examples/hello"), 1,
           "has no interface \"mlx5_0-xrc\"; it has mlx5_0, mlx5_1");
}

/* Under this personality the kernel says that it is 2.6. */
Test(cards, fork_is_made_safe_on_an_old_kernel)
{
    expect(run(AS("efa") "setarch --uname-2.6 $BUILD/examples/hello"), 0, "hello");
}

Test(cards, nothing_is_decrypted_where_peers_could_read_it)
{
#define SENDS_A_SECRET                                                                             \
    AS("efa")                                                                                      \
    "STRICT_SECRET='the secret' parcel-run -n 2 $BUILD/test/scenarios secret_is_sent_in_a_packet"
    cr_assert(strstr(run(SENDS_A_SECRET)->output, "could have read a secret"));
    expect(run("PARCEL_ENCRYPT=on " SENDS_A_SECRET), 0, "");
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
