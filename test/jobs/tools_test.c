/* The tools and the library's messages, as a user meets them. */
#include "run.h"

#include <string.h>

Test(parcel_run, gives_each_rank_its_number)
{
    expect(run("parcel-run -n ' 3' -- sh -c 'echo $PARCEL_RANK/$PARCEL_SIZE' | sort | xargs"), 0,
           "0/3 1/3 2/3");
}

Test(parcel_run, leaves_the_programs_flags_alone)
{
    expect(run("parcel-run -n 1 echo -n --bind"), 0, "--bind");
}

Test(parcel_run, ends_the_job_at_the_first_failure)
{
    expect(run("parcel-run -n 3 sh -c '[ $PARCEL_RANK = 1 ] && exit 7; exec sleep 500'"), 7,
           "rank 1 exited with status 7");
    expect(run("parcel-run -n 2 sh -c '[ $PARCEL_RANK = 0 ] && kill -9 $$; exec sleep 500'"), 137,
           "rank 0 was killed by signal 9");
}

Test(parcel_run, kills_ranks_that_ignore_a_signal)
{
    expect(run("parcel-run -n 1 sh -c 'trap \"\" TERM; kill $PPID; exec sleep 500'"), 143, "");
}

Test(parcel_run, stops_and_continues_with_its_ranks)
{
    expect(run("cd $TEST_DIRECTORY; setsid -w sh -c 'echo $$ >launcher; exec parcel-run -n 2 sh -c "
               "\"echo \\$\\$ >>pids; exec sleep 500\"' & "
               "await() { until [ $(for pid in $(cat pids 2>&-); do cut -d' ' -f3 /proc/$pid/stat; "
               "done | "
               "grep -c $1) = 2 ]; do sleep 0.02; done; }; "
               "await S; kill -STOP $(cat launcher); await T; kill -CONT $(cat launcher); await S; "
               "kill $(cat launcher); wait $!"),
           143, "");
}

/* Ranks behind shells, with children in sessions of their own. They note all those pids. */
#define STUBBORN_JOB(flags, last_words)                                                            \
    "cd $TEST_DIRECTORY; parcel-run -n 4 --grace 200ms " flags                                     \
    " sh -c '[ $PARCEL_RANK = 1 ] && trap \"\" TERM INT; "                                         \
    "setsid sleep 500 & echo $$ $! >>pids; " last_words "; sleep 500' "
#define ALL_STARTED "until [ $(cat pids 2>&- | wc -l) = 4 ]; do sleep 0.02; done"
#define NONE_LEFT                                                                                  \
    "for pid in $(cat pids); do ! [ -e /proc/$pid ] || echo $pid is left; done; echo end"

Test(parcel_run, labels_whole_lines_and_leaves_nothing_after_a_failure)
{
    expect(run(STUBBORN_JOB(
               "--label",
               "for i in 1 2 3; do printf %%0100000d 0; echo $PARCEL_RANK; done; "
               "echo >>said; if [ $PARCEL_RANK = 2 ]; then until [ $(wc -l <said) = 4 ]; do sleep "
               "0.02; done; "
               "printf last >&2; exit 7; fi") ">out 2>&1; echo status $?; grep -cE '^\\[(.)\\] "
                                              "0*\\1$' out; grep -vE '00000|Terminated|Killed' out "
                                              "| sort; " NONE_LEFT),
           0, "status 7\n12\n[2] last\nparcel-run: rank 2 exited with status 7\nend");
}

Test(parcel_run, leaves_nothing_however_it_ends)
{
    expect(run(STUBBORN_JOB("", ":") "& " ALL_STARTED "; kill $!; wait $!; echo $?; " NONE_LEFT), 0,
           "143\nend");
    expect(run(STUBBORN_JOB(
               "", "(" ALL_STARTED
                   "; kill -INT $(cut -d\" \" -f4 /proc/$PPID/stat))") "; echo $?; " NONE_LEFT),
           0, "130\nend");
    expect(run(STUBBORN_JOB("", ALL_STARTED "; kill -9 $PPID") "; echo $?; " NONE_LEFT), 0,
           "137\nend");
    expect(run(STUBBORN_JOB("", ALL_STARTED "; exit") "; echo $?; " NONE_LEFT), 0, "0\nend");
    expect(
        run(STUBBORN_JOB("", ":") "& " ALL_STARTED "; kill -9 $!; for pid in $(cat pids); do "
                                  "while [ -e /proc/$pid ]; do sleep 0.02; done; done; echo end"),
        0, "end");
}

Test(parcel_run, has_a_timeout_and_forwards_signals_and_input)
{
    expect(run("parcel-run -n 2 --timeout '100 ms' sleep 500"), 124, "its --timeout of 100 ms");
    expect(
        run("cd $TEST_DIRECTORY; parcel-run -n 1 sh -c 'trap \"echo got it; exit 0\" USR1; touch "
            "up; sleep 500 & wait' & "
            "until [ -e up ]; do sleep 0.02; done; kill -USR1 $!; wait $!"),
        0, "got it");
    expect(run("echo words | parcel-run -n 3 --label cat"), 0, "[0] words\n");
    expect(run("parcel-run -n 2 --label yes | head -1"), 0, "] y");
}

Test(parcel_run, copes_with_its_readers)
{
    expect(run("bash -c 'parcel-run -n 1 seq 3 > >(sleep 0.2; xargs echo read:); wait $!'"), 0,
           "read: 1 2 3");
    expect(run("parcel-run -n 1 --label echo words >/dev/full"), 125, "some output was lost");
    expect(run("cd $TEST_DIRECTORY; parcel-run -n 1 --timeout 3 sh -c 'echo $$ >pid; exec yes' "
               "2>&1 | "
               "(until [ -s pid ] && ! [ -e /proc/$(cat pid) ]; do sleep 0.02; done; echo ended)"),
           0, "ended");
}

Test(parcel_run, crash_is_a_crash_and_leaves_no_file)
{
    if (is_slow_machine())
        cr_skip_test("a sanitizer takes the signal for itself");
    expect(run("cd $TEST_DIRECTORY; for provider in auto tcp shm; do PARCEL_PROVIDER=$provider "
               "parcel-run -n 2 "
               "$BUILD/test/scenarios crash 2>&1; done | uniq -c; echo files: $(ls) end"),
           0, "3 parcel-run: rank 1 was killed by signal 11 (Segmentation fault)\nfiles: end");
}

Test(parcel_run, shows_the_key_to_nobody)
{
    expect(run("cd $TEST_DIRECTORY; PARCEL_LOG=debug parcel-run -n 2 sh -c 'echo $PARCEL_KEY >key; "
               "echo $PARCEL_STORE; "
               "cat /proc/$PPID/cmdline /proc/net/unix; parcel-info options peers' >all 2>&1; "
               "wc -c <key; grep -caf key all"),
           1, "33\n0");
}

#define WITH_STORE                                                                                 \
    "cd $TEST_DIRECTORY; printf '\\357\\273\\277%%s\\r\\n' $(parcel-store key) >key; mkfifo out; " \
    "s() { parcel-store --key-file key \"$@\"; }; parcel-store --key-file key serve ./socket "     \
    ">out & "                                                                                      \
    "trap \"kill $!\" EXIT; read PARCEL_STORE <out; export PARCEL_STORE; "

Test(parcel_store, serves_scripts)
{
    expect(run(WITH_STORE "s set a 1 && s ADD a -3 && printf 'x\\0\\ny' | s set 'b\tc' - && s get "
                          "'b\tc' | wc -c && "
                          "s cas a -2 5 && ! s cas a 7 && s list && s delete a; s get a; echo $?"),
           0,
           "-2\n4\nparcel-store: key \"a\" holds another value\na\t5\nb\\x09c\tx\\x00\\x0ay\n"
           "parcel-store: the store has no key \"a\"\n1\n");
    expect(run(WITH_STORE "s watch none/ --timeout 0.1; s set -- w/--a 1; mkfifo seen; "
                          "parcel-store --key-file key watch w/ "
                          ">seen & head -1 seen; kill $!; "
                          "(s wait k; s barrier b 0 2) & s set k v; "
                          "s barrier b 1 2 && echo passed"),
           0, "w/--a\t1\npassed");
    expect(run(WITH_STORE "PARCEL_KEY=other parcel-store list"), 4, "another access key");
    expect(run(WITH_STORE "head -c 5000000 /dev/zero | s set k -"), 4, "limit of 4 MiB");
}

Test(parcel_store, explains_a_bad_command_line)
{
    expect(run("parcel-store"), 2, "usage:");
    expect(run("parcel-store serve"), 2, "give the store's key");
    expect(run("PARCEL_KEY=k parcel-store get k"), 2, "say where the store is");
    expect(run("parcel-store fetch k"), 2, "there is no command");
    expect(run("parcel-store set k"), 2, "cannot take 1 arguments");
    expect(run("parcel-store --timeout soon list"), 2, "--timeout cannot be");
}

Test(parcel_run, binds_ranks_apart)
{
    if (strcmp(run("nproc")->output, "1\n") == 0)
        cr_skip_test("this needs two cores");
    expect(run("parcel-run -n 2 --bind grep Cpus_allowed_list /proc/self/status | sort -u | wc -l"),
           0, "2");
}

Test(parcel_run, explains_a_bad_command_line)
{
    expect(run("parcel-run true"), 2, "-n is missing");
    expect(run("parcel-run -n 2"), 2, "the program is missing");
    expect(run("parcel-run -n 0 true"), 2, "from 1 to 4096");
    expect(run("parcel-run -n 2x true"), 2, "cannot be \"2x\"");
    expect(run("parcel-run -n 1 /no/such/program"), 127, "cannot run /no/such/program");
}

Test(parcel_run, clears_away_the_files_of_killed_ranks)
{
    expect(run("cd $TEST_DIRECTORY; parcel-run -n 1 sh -c '"
               "parcel-bench idle --provider shm --seconds 500 & until ls /dev/shm | grep -- -$!- "
               ">name; do sleep 0.1; done; kill -9 $!; wait'; "
               "test -s name && ! test -e /dev/shm/$(cat name)"),
           0, "");
}

Test(start, names_a_bad_variable)
{
    expect(run("PARCEL_PROVIDR=tcp $BUILD/examples/hello"), 1,
           "\"PARCEL_PROVIDR\" names no option; the options are provider,");
    expect(run("PARCEL_LANES=0 $BUILD/examples/hello"), 1,
           "PARCEL_LANES cannot be \"0\": it takes a whole number from 1 to 64");
    expect(run("PARCEL_LANES= PARCEL_PROVIDER=' TCP ' PARCEL_LOG=Info $BUILD/examples/hello"), 0,
           "info: started as one of 1 ranks");
}

Test(start, names_a_missing_provider_and_the_usable_ones)
{
    const struct outcome *outcome = run("PARCEL_PROVIDER=tpc $BUILD/examples/hello");
    expect(outcome, 1, "provider \"tpc\" is not available: libfabric offers no such provider");
    expect(outcome, 1, "shm");
    expect(run("PARCEL_PROVIDER=tcp PARCEL_INTERFACE=nowhere0 $BUILD/examples/hello"), 1,
           "has no interface \"nowhere0\"; it has");
    expect(run("FI_PROVIDER=shm PARCEL_LISTEN=127.0.0.1:0 $BUILD/examples/hello"), 1,
           "the usable providers are shm, local (with FI_PROVIDER=shm)");
}

/* Each either carries a job or says why not. Hardware is left out, as it may reach a network. */
Test(start, every_software_provider_works_or_explains)
{
    static const char *const providers[] = {"tcp;ofi_rxm", "net", "sockets", "udp;ofi_rxd", "sm2"};
    for (size_t i = 0; i < count_of(providers); i++) {
        const struct outcome *outcome =
            run("PARCEL_PROVIDER='%s' parcel-run -n 2 $BUILD/examples/hello", providers[i]);
        bool works = outcome->status == 0 || i == 0;
        expect(outcome, !works, works ? "rank 1 says hello" : providers[i]);
    }
}

Test(start, one_host_stays_on_loopback)
{
    expect(run("PARCEL_PROVIDER=tcp parcel-info providers"), 0, " on lo, libfabric");
}

Test(start, oversubscription_is_noticed)
{
    expect(run("PARCEL_LOG=info parcel-run -n $(($(nproc) + 1)) $BUILD/examples/hello"), 0,
           "oversubscribed");
    const struct outcome *alone = run("PARCEL_LOG=info $BUILD/examples/hello");
    expect(alone, 0, "started as one of 1 ranks");
    cr_assert_null(strstr(alone->output, "oversubscribed"));
}

Test(parcel_info, reports_providers_topology_and_options)
{
    const struct outcome *outcome = run("PARCEL_BACKLOG='64 k' parcel-info --provider tcp");
    expect(outcome, 0, ": chosen\n");
    expect(outcome, 0, "shm: not the one that the provider option names");
    expect(outcome, 0, "this process may use cpus");
    expect(outcome, 0, "backlog = 64 KiB  (PARCEL_BACKLOG, default 4 MiB)");
    expect(run("parcel-info providers"), 0, "shm: only on request");
    expect(run("parcel-info counters"), 0, "packets_gathered");
    expect(run("parcel-info --provider nothing"), 1, "a port cannot start");
    expect(run("parcel-info weather"), 2, "there is no topic");
}

Test(parcel_bench, prints_json_lines)
{
    const struct outcome *outcome =
        run("parcel-bench PingPong --provider SHM --sizes ' 8, 4k,' --iters 10 --json");
    static const char *const fields[] = {"{\"test\": \"pingpong\", \"provider\": \"shm\"",
                                         "\"ranks\": 2, \"size\": 8, \"latency_us\": ",
                                         "\"size\": 4096",
                                         "\"p50_us\": ",
                                         "\"p99_us\": ",
                                         "\"msgs_per_s\": ",
                                         "\"bytes_per_s\": "};
    for (size_t i = 0; i < count_of(fields); i++)
        expect(outcome, 0, fields[i]);
    expect(run("parcel-bench stream --provider tcp --sizes 1M --iters 7 --json"), 0,
           "\"parcels\": 7,");
    expect(run("parcel-bench idle --provider tcp --seconds 0.1 --json"), 0, "\"cpu_percent\": ");
}

Test(parcel_bench, explains_a_bad_command_line)
{
    expect(run("parcel-bench"), 2, "name one test");
    expect(run("parcel-bench pong"), 2, "pingpong, stream");
    expect(run("parcel-bench stream --sizes 8,4X"), 2, "--sizes cannot be \"4X\"");
    expect(run("parcel-bench stream --iters 0"), 2, "--iters cannot be \"0\"");
    expect(run("parcel-bench stream --pollers many"), 2, "pollers cannot be \"many\"");
    expect(run("parcel-bench stream --provider nothing"), 1,
           "provider \"nothing\" is not available");
    expect(run("parcel-run -n 3 parcel-bench stream"), 1, "needs 2 ranks");
}

/* Ranks with different seeds expect different bytes from each other. */
Test(parcel_bench, fails_when_a_check_does)
{
    expect(run("parcel-run -n 2 sh -c 'exec parcel-bench soak --seconds 5 --seed $PARCEL_RANK'"), 1,
           "a parcel arrived");
}

Test(parcel_bench, measures_load_links_and_start)
{
    expect(run("parcel-bench pingpong --sizes 8 --load 64K --iters 100"), 0, "8 B");
    expect(run("parcel-bench mixed --iters 100 --json"), 0,
           "\"provider\": \"tcp under local load\"");
    expect(run("PARCEL_PRINT_COUNTERS=on parcel-run -n 3 parcel-bench start"), 0,
           "parcel: rank 2: peers_lost 0\n");
    expect(run("parcel-bench-limits stream --sizes 4K --iters 10"), 0, "4 KiB");
}

Test(parcel_bench, has_a_bare_baseline)
{
    expect(run("parcel-bench-bare pingpong --provider shm --sizes 8,64K --iters 50 --json"), 0,
           "\"size\": 65536, \"latency_us\"");
    expect(run("parcel-bench-bare stream --provider tcp --sizes 8,1M --iters 300"), 0, "1 MiB");
}

SCENARIO_TEST(local, forbidden_cross_copies_are_relayed, 2)
SCENARIO_TEST(local, copied_chunk_is_read_in_place_though_its_sender_polls, 2)
SCENARIO_TEST(local, copied_chunk_that_is_out_of_reach_is_relayed, 2)
SCENARIO_TEST(local, chunks_are_never_written_across, 2)
SCENARIO_TEST(local, cross_copies_forbidden_later_are_relayed, 2)
SCENARIO_TEST(local, sender_whose_first_thread_has_ended_is_still_read, 2)
SCENARIO_TEST(local, membarrier_can_be_switched_off, 2)
SCENARIO_TEST(local, cross_copies_can_be_switched_off, 2)

SCENARIO_TEST(local, rings_and_pools_have_no_name_in_dev_shm, 2)
SCENARIO_TEST(local, quiet_peers_are_heard_by_a_busy_rank, 8)
SCENARIO_TEST(local, heap_chunk_of_a_stopped_sender_is_copied_across, 2)
SCENARIO_TEST(local, pool_chunk_of_a_stopped_sender_is_read_from_a_mapping, 2)
