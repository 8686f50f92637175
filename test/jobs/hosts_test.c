/* Awkward hosts, and jobs of many ranks. */
#include "run.h"

SCENARIO_TEST(hosts, core_dump_leaves_out_pools_and_rings, 2)
SCENARIO_TEST(hosts, full_server_names_its_limit, 1)
SCENARIO_TEST(hosts, memory_that_cannot_be_pinned_is_sent, 2)
SCENARIO_TEST(hosts, listeners_keep_to_the_port_range, 2)
SCENARIO_TEST(hosts, port_can_be_used_and_aborted_while_it_starts, 2)
SCENARIO_TEST(hosts, signal_during_a_start_finds_the_programs_handler, 1)
SCENARIO_TEST(hosts, time_outs_say_what_often_lies_behind_them, 1)
SCENARIO_TEST(many, same_host_peers_cost_no_descriptors, 40)
SCENARIO_TEST(many, idle_ranks_give_their_credit_back, 7)

/* `on N COMMAND` runs on a host. `job` runs a rank on each of two, with the store at $STORE. */
#define ON_HOSTS                                                                                   \
    "on() { h=$1; shift; nsenter --net=$TEST_HOSTS/$h \"$@\"; }; "                                 \
    "job() { export PARCEL_SIZE=2 PARCEL_KEY=k PARCEL_STORE=${STORE:-10.88.0.1:7000}; "            \
    "on 1 env PARCEL_RANK=1 $BUILD/test/scenarios large_chunk_crosses & "                          \
    "on 0 env PARCEL_RANK=0 $BUILD/test/scenarios large_chunk_crosses; s=$?; wait $! && return "   \
    "$s; }; "

/* Drops, with no answer, every new connection but those to the store and to ports 20000-20099. */
#define FIREWALL                                                                                   \
    "for h in 0 1; do on $h nft 'table inet site { chain in { type filter hook input priority 0; " \
    "iifname wire tcp flags syn / syn,ack tcp dport != { 7000, 20000-20099 } drop; }; }' || exit " \
    "77; done; "

Test(hosts, one_range_of_ports_is_enough_for_a_firewall)
{
    expect(run_on_hosts("PARCEL_PORT_RANGE=20000-20099", 2, ON_HOSTS FIREWALL "job"), 0, "");
}

Test(hosts, firewall_in_front_of_the_fabric_alone_fails_the_peer)
{
    expect(
        run_on_hosts(
            "PARCEL_STALL_TIMEOUT=1s", 2,
            ON_HOSTS
            "for h in 0 1; do on $h sysctl -qw net.ipv4.ip_local_port_range='20000 20099'; done; "
            "export FI_TCP_PORT_LOW_RANGE=30000 FI_TCP_PORT_HIGH_RANGE=30099 "
            "FI_NET_PORT_LOW_RANGE=30000 FI_NET_PORT_HIGH_RANGE=30099; " FIREWALL "job"),
        1, "nothing has got through");
}

Test(hosts, slow_link_loses_nobody)
{
    expect(run_on_hosts("PARCEL_STALL_TIMEOUT=2s TEST_SIZE=4000000", 2,
                        ON_HOSTS "for h in 0 1; do on $h tc qdisc add dev wire root tbf rate 8mbit "
                                 "burst 32kb latency 50ms || exit 77; done; job"),
           0, "");
}

Test(hosts, name_of_the_store_may_resolve_late)
{
    expect(run_on_hosts("STORE=late.test:7000", 2,
                        ON_HOSTS
                        "cd $TEST_DIRECTORY; echo 'hosts: files' >switch; : >names; mount --bind "
                        "switch /etc/nsswitch.conf && mount --bind names /etc/hosts || exit 77; "
                        "(sleep 1; echo '10.88.0.1 late.test' >>names) & job"),
           0, "");
}

Test(hosts, link_local_addresses_alone_are_refused_by_name)
{
    expect(run_on_hosts("TEST_FAMILIES=6 STORE='[fe80::1%wire]:7000'", 2,
                        ON_HOSTS "for h in 0 1; do on $h ip address flush dev wire; on $h ip "
                                 "address add fe80::$((h + 1))/64 dev wire nodad; done; job"),
           1, "only a link-local address");
}

Test(hosts, ranks_in_user_namespaces_of_their_own_meet)
{
    const struct outcome *outcome =
        run("unshare --user true || { echo 'this needs user namespaces'; exit 77; }; "
            "parcel-run -n 2 sh -c 'exec unshare --map-user=$((PARCEL_RANK * 1000)) "
            "$BUILD/test/scenarios large_chunk_crosses'");
    skip_if_asked(outcome);
    expect(outcome, 0, "");
}

/* In Turkish, the capital of i is not I. */
Test(hosts, locale_does_not_change_what_options_mean)
{
    const struct outcome *outcome = run(
        "localedef -i tr_TR -f UTF-8 $TEST_DIRECTORY/tr_TR.UTF-8 2>/dev/null || { echo 'this needs "
        "the sources of locales'; exit 77; }; "
        "LOCPATH=$TEST_DIRECTORY LC_ALL=tr_TR.UTF-8 PARCEL_TIMING=ON PARCEL_BIND_POLLERS=OFF "
        "PARCEL_RECEIVE_BUDGET=64MIB parcel-run -n 2 $BUILD/test/scenarios large_chunk_crosses");
    skip_if_asked(outcome);
    expect(outcome, 0, "");
}

Test(many, addresses_are_looked_up_at_first_contact)
{
    expect(run_on_hosts("", 2,
                        "$SOURCE/test/mixed/parcel-run -n 10 $BUILD/test/scenarios "
                        "addresses_are_looked_up_at_first_contact"),
           0, "looked up");
}

Test(many, ranks_that_differ_exchange_all_addresses_at_the_start)
{
    const struct outcome *outcome =
        run_on_hosts("", 2,
                     "$SOURCE/test/mixed/parcel-run -n 10 sh -c 'PARCEL_LANES=$((PARCEL_RANK / 9 + "
                     "1)) exec $BUILD/test/scenarios addresses_are_looked_up_at_first_contact'");
    expect(outcome, 0, "");
    cr_assert_str_empty(outcome->output);
}

Test(many, benchmarks_of_threads_and_ranks_run)
{
    expect(run("PARCEL_LANES=2 parcel-bench threads --threads 2 --sizes 8 --iters 1000 --json"), 0,
           "\"parcels\": 4000");
    expect(run("parcel-bench alltoall --ranks 3 --sizes 8 --iters 10 --json"), 0,
           "\"descriptors\"");
    expect(run("parcel-bench pingpong --answer loop --verify --sizes 8,4K,1M --iters 20"), 0,
           "1 MiB");
    expect(run("parcel-bench stream --pages 16K --ack-every 4 --sizes 1M --iters 20"), 0, "1 MiB");
}
