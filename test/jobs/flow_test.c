/* The flow library's programs: the pipeline example, the gateway and parcel-flow. */
#include "run.h"

/* Starts a store. `await WORDS FILE` waits for a line. */
#define WITH_STORE(address)                                                                        \
    "cd $TEST_DIRECTORY; export PARCEL_KEY=key; mkfifo out; parcel-store serve " address           \
    " >out & "                                                                                     \
    "trap \"kill $!\" EXIT; read at <out; await() { until grep -qs \"$1\" $2; do sleep 0.02; "     \
    "done; }; "

/* Worker a never finishes its first item, so the source cannot end before the kill. */
Test(pipeline, accounts_for_every_item_as_workers_die_and_join)
{
    int count = is_slow_machine() ? 30000 : 100000;
    const struct outcome *outcome =
        run(WITH_STORE("") "p=\"$BUILD/examples/pipeline $at\"; "
                           "$p worker a 600000000 >a & doomed=$!; $p worker b >b & "
                           "$p worker c >c & await ready a; await ready b; await ready c; "
                           "$p source %d & source=$!; $p sink %d >sink & sink=$!; "
                           "await 'so far' sink; kill -STOP $source; "
                           "kill -9 $doomed; wait $doomed; $p worker d >d & await ready d; "
                           "parcel-flow --store $at pipeline routes; kill -CONT $source; "
                           "wait $source && wait $sink && wait $! && "
                           "tail -1 sink | grep -v ' 0 marked'",
            count, count);
    expect(outcome, 0,
           is_slow_machine() ? "30000 of 30000 numbers, 0 wrong"
                             : "100000 of 100000 numbers, 0 wrong");
    expect(outcome, 0,
           "route work: numbers -> workers; on a loss, redeliver\n    group least-loaded:\n"
           "    queue b: depth 16, of member b\n    queue c: depth 16, of member c\n    queue d:");
}

/* The second host gets another network, and only the gateway is on both. */
Test(gateway, joins_two_networks_with_back_pressure_and_its_death_is_reported)
{
    expect(run_on_hosts(
               "PARCEL_ACCESS_KEY=key", 2,
               "on() { host=$1; shift; nsenter --net=$TEST_HOSTS/$host env PARCEL_KEY= \"$@\"; }; "
               "ip link set port1 nomaster; ip address add 10.99.0.254/24 dev port1; "
               "on 1 sh -c 'ip address flush dev wire; ip address add 10.99.0.2/24 dev wire'; "
               "! on 0 ip route get 10.99.0.2 2>&- || exit; " WITH_STORE(
                   "0.0.0.0:7000") "export PARCEL_STORE=127.0.0.1:7000; parcel-flow test bind "
                                   "first out door; parcel-flow test bind second onward far; "
                                   "parcel-gateway --flow test --in ' listen=10.88.0.254:0, "
                                   "provider=TCP' --depth 8 door=onward & gateway=$!; "
                                   "unset PARCEL_STORE; on 1 TEST_STORE=10.99.0.254:7000 "
                                   "PARCEL_LISTEN=10.99.0.2:0 $BUILD/test/scenarios "
                                   "consume_from_a_gateway & consumer=$!; "
                                   "on 0 TEST_STORE=10.88.0.254:7000 $BUILD/test/scenarios "
                                   "produce_for_a_gateway & "
                                   "until [ -e 'held back' ] || ! kill -0 $!; do sleep 0.02; done; "
                                   "kill -9 $gateway; wait $! && wait $consumer && echo passed"),
           0, "passed");
}

/* Two gateways stand between the source and the worker. One is stopped under load, while the other
 * has no route yet, and so keeps the source from ending. */
Test(gateway, stops_cleanly_on_sigterm)
{
    expect(run(WITH_STORE(
               "") "p=\"$BUILD/examples/pipeline $at\"; "
                   "f=\"parcel-flow --store $at pipeline\"; export PARCEL_ACCESS_KEY=key; "
                   "g() { exec parcel-gateway --store $at --flow pipeline "
                   "--in listen=127.0.0.1:0 --name $1 --group workers $1 >$1; }; "
                   "g one & first=$!; g two & second=$!; await ready one; await ready two; "
                   "$p worker real >real & await ready real; "
                   "parcel-store --store $at delete flow/pipeline/joins/workers/real; "
                   "$f bind a one real; $p sink 25000 >sink & sink=$!; $p source 25000 & "
                   "await 'so far' sink; kill $first; wait $first && $f bind b two real && "
                   "$f unbind a && wait $sink && tail -1 sink; $f abort over; wait $second"),
           1, "25000 of 25000 numbers, 0 wrong; 0 repeats, 0 marked");
}

/* The first queue's item is with a frozen consumer, and the gateway would wait an hour for it. */
Test(gateway, retires_its_other_queues_while_a_consumer_is_frozen)
{
    expect(
        run(WITH_STORE(
            "") "f=\"parcel-flow --store $at test\"; export TEST_STORE=$at PARCEL_ACCESS_KEY=key; "
                "$f bind first out door; $f bind second door far; $f bind third unused other; "
                "parcel-gateway --store $at --flow test --timeout 60min --in listen=127.0.0.1:0 "
                "door other >log & gateway=$!; await ready log; "
                "PARCEL_KEY= PARCEL_LISTEN=127.0.0.1:0 $BUILD/test/scenarios "
                "hold_an_item_from_a_gateway & "
                "holder=$!; "
                "until [ -e holding ] || ! kill -0 $holder; do sleep 0.02; done; kill $gateway; "
                "until $f routes | grep -q 'other is not declared'; do sleep 0.02; done; "
                "touch retired; wait $gateway && wait $holder && echo passed"),
        0, "passed");
}

/* The source dies with numbers unsent, and that must not pass for the end of them. */
Test(gateway, passes_on_that_a_producer_was_lost)
{
    expect(
        run(WITH_STORE(
            "") "p=\"$BUILD/examples/pipeline $at\"; f=\"parcel-flow --store $at pipeline\"; "
                "export PARCEL_ACCESS_KEY=key; "
                "parcel-gateway --store $at --flow pipeline --in listen=127.0.0.1:0 --group "
                "workers door >log & gateway=$!; await ready log; "
                "$p worker real >real 2>&1 & worker=$!; await ready real; "
                "parcel-store --store $at delete flow/pipeline/joins/workers/real; $f bind a door "
                "real; "
                "$p sink 10000000 >sink & sink=$!; $p source 10000000 & await 'so far' sink; kill "
                "-9 $!; "
                "wait $worker; wait $sink; status=$?; kill $gateway; wait $gateway; exit $status"),
        1, "output \"squares\" ended with a failure: member \"source\" was lost");
}

Test(gateway, serves_on_if_it_ignores_the_end)
{
    expect(
        run(WITH_STORE(
            "") "f=\"parcel-flow --store $at test\"; export TEST_STORE=$at PARCEL_ACCESS_KEY=key; "
                "$f bind second door far; "
                "parcel-gateway --store $at --flow test --ignore-end --in listen=127.0.0.1:0 door "
                ">log & gateway=$!; await ready log; "
                "PARCEL_KEY= PARCEL_LISTEN=127.0.0.1:0 $BUILD/test/scenarios "
                "send_through_a_gateway_after_an_end && echo passed; "
                "kill $gateway; wait $gateway"),
        0, "passed");
}

Test(gateway, ends_a_shared_output_after_all_its_queues)
{
    expect(run(WITH_STORE("") "export TEST_STORE=$at PARCEL_ACCESS_KEY=key; "
                              "parcel-gateway --store $at --flow test --in listen=127.0.0.1:0 "
                              "a=results 'b= results' >log & gateway=$!; await ready log; "
                              "PARCEL_KEY= $BUILD/test/scenarios "
                              "end_crosses_a_gateway_whose_queues_share_an_output && echo passed; "
                              "kill $gateway; wait $gateway"),
           0, "passed");
}

Test(gateway, reports_a_lost_store_and_runs_on)
{
    expect(run(WITH_STORE("") "trap - EXIT; store=$!; parcel-gateway --store $at --flow f --in "
                              "listen=127.0.0.1:0 q >log 2>&1 & await ready log; kill $store; "
                              "await 'last wiring' log; cat log; kill $! && wait $!"),
           0, "it has closed, or its process has ended; items go on along the last wiring");
}

Test(parcel_flow, changes_and_prints_the_wiring)
{
    expect(run(WITH_STORE("") "f=\"parcel-flow --store $at f\"; $f routes; $f group g ' By-Key'; "
                              "$f bind r out g --set s --redeliver; "
                              "$f pause s; $f clear s; $f routes; $f resume s; $f bind r out q; $f "
                              "routes; $f unbind r; $f unbind r; "
                              "$f abort 'for a test'; $f routes"),
           1,
           "no routes are bound\nroute r: out -> g; on a loss, redeliver; in set s, paused\n    "
           "group by-key, with no members\n"
           "route r: out -> q; on a loss, fail\n    q is not declared\nparcel-flow: flow \"f\" has "
           "no route \"r\"\n"
           "parcel-flow: the flow was aborted: for a test");
}

Test(parcel_flow, tools_explain_a_bad_command_line)
{
    expect(run("parcel-flow f"), 2, "usage:");
    expect(run("parcel-flow f draw"), 2, "it takes routes, bind, unbind");
    expect(run("parcel-flow f bind r"), 2, "bind takes 3 arguments");
    expect(run("parcel-gateway --flow f q"), 2, "needs --flow, --in and a queue");
    expect(run("parcel-gateway --key secret"), 2, "others can read a command line");
    expect(run(WITH_STORE("") "parcel-gateway --store $at --flow f --in lanes=1 q"), 2,
           "--in needs listen=");
    expect(run(WITH_STORE("") "parcel-gateway --store $at --flow f --in tcp q"), 2,
           "--in cannot be \"tcp\"");
}

SCENARIO_TEST(batches, batched_items_leave_while_their_producer_computes, 2)
SCENARIO_TEST(batches, clear_stops_a_batch_in_the_middle, 2)
SCENARIO_TEST(batches, abort_stops_a_batch_in_the_middle, 2)
SCENARIO_TEST(lost_store, items_go_on_without_the_store, 2)
SCENARIO_TEST(one_member, groups_follow_their_policies, 1)
SCENARIO_TEST(one_member, close_after_an_abort_waits_for_a_running_handler, 1)
SCENARIO_TEST(one_member, mistakes_get_clear_errors, 1)

Test(frozen_members, healthy_worker_does_the_items_meanwhile)
{
    expect(run("$BUILD/test/scenarios healthy_worker_does_the_items_while_others_are_frozen && "
               "echo passed"),
           0, "passed");
}

SCENARIO_TEST(end_of_input, input_ends_after_all_its_producers, 3)
SCENARIO_TEST(end_of_input, end_waits_for_items_and_is_final, 1)

Test(end_of_input, input_fails_when_its_producer_freezes)
{
    expect(run("parcel-run -n 2 --keep-going $BUILD/test/scenarios "
               "input_fails_when_its_producer_freezes"),
           137, "survived");
}

/* For a scenario that starts the flow's other members itself. */
#define PROCESSES_TEST(name)                                                                       \
    Test(end_of_input, name)                                                                       \
    {                                                                                              \
        expect(run("$BUILD/test/scenarios " #name " && echo passed"), 0, "passed");                \
    }

PROCESSES_TEST(failure_that_nobody_has_heard_of_fails_the_end)
PROCESSES_TEST(lost_source_fails_the_end_with_no_count)
PROCESSES_TEST(lost_stage_with_results_of_its_own_fails_the_end)
PROCESSES_TEST(end_waits_for_the_source_while_no_stage_is_left)
PROCESSES_TEST(bypassed_and_spare_stages_hold_up_no_end)
PROCESSES_TEST(stage_that_resumes_works_again_and_fails_no_end)
PROCESSES_TEST(frozen_member_that_was_never_reached_holds_up_nothing)
PROCESSES_TEST(end_comes_when_the_store_is_killed)
PROCESSES_TEST(end_comes_when_the_store_is_frozen)
PROCESSES_TEST(each_run_on_a_store_has_its_own_end)
PROCESSES_TEST(forwards_whose_consumer_is_lost_are_redelivered)
PROCESSES_TEST(unbound_route_holds_up_the_end_only_for_its_items)
PROCESSES_TEST(source_closes_cleanly_though_its_consumer_has_just_frozen)
PROCESSES_TEST(master_that_is_lost_before_it_sends_fails_the_end)
SCENARIO_TEST(end_of_input, shuffle_waits_for_a_rank_that_has_yet_to_send, 2)
SCENARIO_TEST(end_of_input, later_phase_knows_nothing_of_an_earlier_failure, 1)
SCENARIO_TEST(end_of_input, queue_does_not_have_one_end_twice, 2)
SCENARIO_TEST(end_of_input, flush_excuses_only_the_failure_that_it_returns, 1)
SCENARIO_TEST(end_of_input, queue_cannot_feed_an_output_of_another_flow, 1)
SCENARIO_TEST(end_of_input, many_outputs_each_end_their_own_queue, 1)

SCENARIO_TEST(one_member, room_handler_runs_once_a_refused_output_can_send, 1)
SCENARIO_TEST(one_member, removed_queue_hands_its_items_back_and_frees_its_name, 1)
SCENARIO_TEST(one_member, remove_waits_for_a_running_handler, 1)
SCENARIO_TEST(one_member, member_of_another_version_is_refused, 1)
SCENARIO_TEST(one_member, report_topics_ignore_case, 1)
SCENARIO_TEST(long_lived, removed_queues_and_routes_leave_nothing_behind, 1)
SCENARIO_TEST(long_lived, unbound_route_closes_after_its_last_item, 1)
