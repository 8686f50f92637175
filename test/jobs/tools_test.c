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

Test(start, alone_is_a_job_of_one)
{
    expect(run("$BUILD/examples/hello"), 0, "rank 0 says hello");
}

Test(start, half_a_job_is_an_error)
{
    expect(run("PARCEL_SIZE=4 $BUILD/examples/hello"), 1,
           "PARCEL_SIZE is set but PARCEL_RANK is not");
    expect(run("PARCEL_SIZE=4 PARCEL_RANK=4 PARCEL_STORE=@x PARCEL_KEY=k $BUILD/examples/hello"), 1,
           "from 0 to 3");
    expect(run("PARCEL_SIZE=2 PARCEL_RANK=0 PARCEL_STORE=@parcel-test-$$ PARCEL_KEY=k "
               "$BUILD/examples/hello"),
           1, "does not answer");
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
    expect(run("FI_PROVIDER=shm $BUILD/examples/hello"), 1,
           "the usable providers are shm (with FI_PROVIDER=shm)");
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
    cr_assert_null(strstr(run("PARCEL_LOG=info $BUILD/examples/hello")->output, "oversubscribed"));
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

Test(parcel_bench, has_a_bare_baseline)
{
    expect(run("parcel-bench-bare pingpong --provider shm --sizes 8,64K --iters 50 --json"), 0,
           "\"size\": 65536, \"latency_us\"");
    expect(run("parcel-bench-bare stream --provider tcp --sizes 8,1M --iters 300"), 0, "1 MiB");
}
