/* Reports on stuck jobs, the counters as JSON, and the trace. */
#include "run.h"

#include <string.h>

#define SCENARIOS "$BUILD/test/scenarios "

/* Starts three ranks, and once they are stuck asks one for its state. */
static const struct outcome *attach_to(unsigned rank, const char *scenario)
{
    return run(
        "cd $TEST_DIRECTORY; parcel-run -n 3 sh -c 'echo $$ >pid$PARCEL_RANK; exec " SCENARIOS
        "%s' & "
        "until [ -e stuck ] || ! kill -0 $!; do sleep 0.02; done; parcel-info --attach $(cat "
        "pid%u); "
        "status=$?; kill $!; wait; exit $status",
        scenario, rank);
}

static void expect_line(const struct outcome *outcome, unsigned number, const char *words)
{
    const char *line = outcome->output;
    while (--number > 0 && strchr(line, '\n'))
        line = strchr(line, '\n') + 1;
    const char *found = strstr(line, words);
    cr_assert(found && found < line + strcspn(line, "\n"), "the line should say \"%s\" in:\n%s",
              words, outcome->output);
}

Test(attach, leads_with_the_cause)
{
    static const struct {
        const char *scenario;
        unsigned rank;
        const char *words;
    } hangs[] = {
        {"hang_of_kept_parcels_holding_credit", 2,
         "from rank 0 on channel 0, the oldest of action 1: they hold all of its credit"},
        {"hang_of_kept_parcels_holding_credit", 0,
         "waits for credit from rank 2 on channel 0, which is keeping"},
        {"hang_of_a_rank_that_makes_no_progress", 2, "rank 2 is making no progress"},
        {"hang_of_a_handler_that_never_returns", 2,
         "rank 2 is in a handler that has not returned, for a parcel from rank 0"},
        {"hang_of_a_missing_handler", 2, "action 3, which had no handler"},
    };
    for (size_t i = 0; i < count_of(hangs); i++) {
        const struct outcome *outcome = attach_to(hangs[i].rank, hangs[i].scenario);
        expect(outcome, 0, "lane 0:");
        expect_line(outcome, 1, hangs[i].words);
    }
}

Test(attach, says_why_it_cannot)
{
    expect(run("parcel-info --attach $$"), 1, "has no port that answers");
    expect(run("parcel-info --attach 2147483647"), 1, "does not exist");
    expect(run("parcel-info --attach one"), 2, "--attach");
    expect(run("PARCEL_ATTACH=off parcel-run -n 2 --timeout 1 --report-on-timeout " SCENARIOS
               "hang_of_a_missing_handler"),
           124, "or has attach=off");
}

Test(attach, refuses_another_user)
{
    const struct outcome *outcome = run(
        "[ $(id -u) = 0 ] || { echo 'this needs root, to be two users'; exit 77; }; cd "
        "$TEST_DIRECTORY; "
        "parcel-run -n 2 sh -c 'echo $$ >pid; exec " SCENARIOS "hang_of_a_missing_handler' & "
        "until [ -e stuck ] || ! kill -0 $!; do sleep 0.02; done; setpriv --reuid 65534 --inh-caps "
        "+dac_override "
        "--ambient-caps +dac_override $BUILD/tools/parcel-info --attach $(cat pid); kill $!; wait");
    skip_if_asked(outcome);
    expect_line(outcome, 1, "it belongs to another user");
    cr_assert_null(strstr(outcome->output, "lane 0"));
}

/* The time-out is what is being tested, so these cannot wait for a sign that the job is stuck. */
static void expect_cause(const char *scenario, const char *words)
{
    const struct outcome *outcome =
        run("parcel-run -n 3 --timeout 3 --grace 100ms --report-on-timeout sh -c '" SCENARIOS
            "%s; exit'",
            scenario);
    expect(outcome, 124, "state of rank 1");
    expect_line(outcome, 2, "likely causes");
    expect_line(outcome, 3, words);
}

Test(report_on_timeout, names_kept_parcels)
{
    expect_cause("hang_of_kept_parcels_holding_credit", "rank 2 keeps");
}

Test(report_on_timeout, names_the_rank_that_never_entered_the_barrier)
{
    expect_cause("hang_of_a_rank_that_never_enters_the_barrier",
                 "waits in parcel_barrier for rank 2, which has not entered it");
}

Test(report_on_timeout, names_the_rank_that_makes_no_progress)
{
    expect_cause("hang_of_a_rank_that_makes_no_progress", "rank 2 is making no progress");
}

Test(report_on_timeout, names_the_handler)
{
    expect_cause("hang_of_a_handler_that_never_returns", "rank 2 is in a handler");
}

Test(report_on_timeout, names_what_holds_the_drain_up)
{
    expect_cause("hang_of_a_drain_behind_one_kept_parcel",
                 "rank 2 keeps 1 parcels from rank 0 on channel 0, the oldest of action 1: the "
                 "drain cannot end");
}

Test(report_on_timeout, names_the_stopped_rank)
{
    expect_cause("hang_of_a_stopped_rank", "rank 2 is stopped");
}

/* Runs a job, and then one of the checks in reports.py on what it has written. */
#define CHECKED(variables, check)                                                                  \
    run("cd $TEST_DIRECTORY; " variables " parcel-run -n 3 " SCENARIOS                             \
        "known_traffic_is_reported >counters.json && "                                             \
        "python3 $SOURCE/test/jobs/reports.py " check)

Test(json, has_each_peers_traffic_and_the_sizes)
{
    expect(CHECKED("", "counters"), 0, "as expected");
    expect(CHECKED("PARCEL_PROVIDER=tcp PARCEL_LANES=2 PARCEL_TRACE=trace.json", "counters"), 0,
           "as expected");
}

Test(trace, has_an_arrow_from_each_send_to_its_handler)
{
    expect(CHECKED("echo stale >trace.json; PARCEL_TRACE=trace.json", "trace"), 0, "as expected");
    expect(CHECKED("PARCEL_PROVIDER=tcp PARCEL_LANES=2 PARCEL_TRACE=trace.json", "trace"), 0,
           "as expected");
}

Test(trace, keeps_the_latest_events_within_its_size)
{
    expect(CHECKED("TEST_PARCELS=50000 PARCEL_TRACE_SIZE=64k PARCEL_TRACE=trace.json", "bounded"),
           0, "as expected");
}

Test(trace, file_that_is_locked_holds_up_no_close)
{
    expect(run("cd $TEST_DIRECTORY; PARCEL_TRACE=t flock t $BUILD/test/scenarios "
               "close_with_a_locked_trace"),
           0, "");
}

Test(trace, file_that_cannot_be_written_fails_the_start)
{
    expect(run("PARCEL_TRACE=/nonexistent/t.json parcel-run -n 2 $BUILD/examples/hello"), 1,
           "cannot write the trace to /nonexistent/t.json");
}

static void run_transport(const char *scenario, const char *words)
{
    static const char *const providers[] = {"local", "tcp"};
    for (size_t i = 0; i < count_of(providers); i++) {
        const struct outcome *outcome = run(
            "PARCEL_PROVIDER=%s PARCEL_BACKLOG=64k parcel-run -n 3 $BUILD/test/hpx-transport %s",
            providers[i], scenario);
        skip_if_asked(outcome);
        expect(outcome, 0, words);
    }
}

Test(hpx, transport_serves_small_stacks_that_move_between_threads)
{
    run_transport("exchange", "every byte came");
}

Test(hpx, batches_lose_no_parcel_as_tasks_move_between_threads)
{
    run_transport("exchange_batches", "every parcel came");
}

Test(hpx, batch_leaves_whether_or_not_its_worker_polls)
{
    run_transport("leave_batches_behind", "every batch went");
}

Test(hpx, parcel_wakes_sleeping_workers)
{
    run_transport("wake_workers", "the workers woke");
}

Test(hpx, lost_locality_is_reported_and_fails_sends)
{
    const struct outcome *outcome =
        run("parcel-run -n 2 --keep-going $BUILD/test/hpx-transport lose_a_rank");
    skip_if_asked(outcome);
    expect(outcome, 128 + 9, "lost 1, and a send to it failed");
}
