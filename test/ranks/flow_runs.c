/* The two rules of a flow's end, between processes. This one is the source and the sink, unless it
 * says otherwise, and the others wait to be started by name. */
#include "flow_support.h"

enum { ITEMS = 50 };

static const char *own_name;
static pid_t store_process;
static atomic_ulong ends;
static parcel_error last_end;

/* ---- The other processes ---- */

static void join_as(const char *name)
{
    create_service("listen=127.0.0.1:0");
    start();
    OK(parcel_store_connect(getenv("TEST_STORE"), "key", &store, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", name, &flow, PATIENCE_MS, &error));
}

/* Whatever has been lost on the way, the survivors close cleanly. */
static void leave(void)
{
    OK(parcel_flow_close(flow, PATIENCE_MS, &error));
    parcel_store_close(store, 0, NULL);
    finish();
}

static void serve_the_store(void)
{
    OK(parcel_store_serve(getenv("TEST_STORE"), "key", 0, &store, &error));
    for (;;)
        pause();
}

static pid_t hire(const char *name, void (*run)(void))
{
    char address[4096];
    if (!store_process) {
        snprintf(address, sizeof address, "%s/store", getenv("TEST_DIRECTORY"));
        setenv("TEST_STORE", address, 1);
        store_process = spawn(serve_the_store);
    }
    own_name = name;
    return spawn(run);
}

static void begin_work(void)
{
    await_outside(own_name);
    join_as(own_name);
}

static void say_ready(void)
{
    char words[32];
    snprintf(words, sizeof words, "%s is ready", own_name);
    signal_outside(words);
}

static void start_member(const char *name)
{
    char words[32];
    snprintf(words, sizeof words, "%s is ready", name);
    signal_outside(name);
    (port ? await_inside : await_outside)(words);
}

static void stop_process(pid_t pid)
{
    int status = 0;
    CHECK(kill(pid, SIGSTOP) == 0 && waitpid(pid, &status, WUNTRACED) == pid);
}

static parcel_output *open_output(const char *name)
{
    parcel_output *output = NULL;
    OK(parcel_flow_output(flow, &(parcel_output_spec){.name = name}, &output, PATIENCE_MS, &error));
    return output;
}

static void end(parcel_output *output)
{
    OK(parcel_flow_end(output, NULL, PATIENCE_MS, &error));
}

static parcel_queue *open_stage(parcel_output **results)
{
    begin_work();
    *results = open_output("results");
    parcel_queue *queue = declare((parcel_queue_spec){own_name, .depth = ITEMS});
    if (strcmp(own_name, "spare") != 0)
        OK(parcel_flow_join(queue, "workers", PATIENCE_MS, &error));
    OK(parcel_flow_expect_end(queue, NULL, NULL, PATIENCE_MS, &error));
    say_ready();
    return queue;
}

/* It passes no failure on, and it is for the library to do that. */
static void relay(void)
{
    parcel_output *results = NULL;
    parcel_queue *queue = open_stage(&results);
    for (parcel_item *item; parcel_flow_pop(queue, &item, PATIENCE_MS, &error) == 0;)
        OK(parcel_flow_forward(results, item, PATIENCE_MS, &error));
    CHECK(error.code != PARCEL_ETIMEDOUT);
    end(results);
    leave();
}

/* Nobody would send its results again, so they are its own. */
static void send_and_finish(void)
{
    parcel_output *results = NULL;
    parcel_queue *queue = open_stage(&results);
    for (parcel_item *item; parcel_flow_pop(queue, &item, PATIENCE_MS, &error) == 0;) {
        send_keys(results, item->key, 1);
        parcel_flow_finish(item, NULL);
    }
    end(results);
    leave();
}

static void die_with_an_item(void)
{
    parcel_output *results = NULL;
    pop(open_stage(&results));
    raise(SIGKILL);
}

static void leave_in_good_order(void)
{
    parcel_output *results = NULL;
    OK(parcel_flow_remove(open_stage(&results), PATIENCE_MS, &error));
    end(results);
    signal_outside("has left");
    leave();
}

/* It sends, and then waits to be killed, or for word to end. */
static void produce(void)
{
    begin_work();
    parcel_output *results = open_output("results");
    send_keys(results, 0, ITEMS);
    flush();
    say_ready();
    await_inside("end");
    int status = parcel_flow_end(results, NULL, PATIENCE_MS, &error);
    CHECK_EQUAL(status == PARCEL_ESTORE, was_signalled("the store has gone"));
    await_inside("leave");
    leave();
}

/* ---- This process ---- */

static void note_end(const parcel_error *failure, void *arg)
{
    (void)arg;
    last_end = failure ? *failure : (parcel_error){0};
    ends++;
}

static void be_the_sink(void)
{
    join_as("main");
    bind_route("results", "results", "sink", NULL);
    parcel_queue *sink =
        declare((parcel_queue_spec){"sink", ITEMS, .handler = count_item, .arg = &consumed});
    OK(parcel_flow_expect_end(sink, note_end, NULL, PATIENCE_MS, &error));
}

static parcel_output *be_the_source_too(uint64_t flags)
{
    be_the_sink();
    OK(parcel_flow_group(flow, "workers", PARCEL_BY_KEY, PATIENCE_MS, &error));
    OK(parcel_flow_bind(flow, &(parcel_route){"jobs", "jobs", "workers", .flags = flags},
                        PATIENCE_MS, &error));
    return open_output("jobs");
}

static void settle(void)
{
    OK(parcel_flow_settle(flow, PATIENCE_MS, &error));
    drain();
}

static void send_and_flush(parcel_output *jobs)
{
    settle();
    send_keys(jobs, 0, ITEMS);
    flush();
}

static void expect_end(int code, const char *words)
{
    await_count(&ends, 1);
    error = last_end;
    FAILS(last_end.code, code, words);
}

/* The store goes last, since a member that loses it fails its end. */
static void leave_after(pid_t first, pid_t second)
{
    signal_outside("leave");
    leave();
    for (const pid_t *pid = (pid_t[]){first, second, 0}; *pid; pid++)
        reap(*pid);
    kill_and_reap(store_process, SIGKILL);
}

SCENARIO(failure_that_nobody_has_heard_of_fails_the_end)
{
    pid_t healthy = hire("healthy", relay);
    hire("doomed", die_with_an_item);
    parcel_output *jobs = be_the_source_too(0);
    start_member("healthy");
    start_member("doomed");
    settle();
    send_keys(jobs, 0, ITEMS);
    FAILS(parcel_flow_end(jobs, NULL, PATIENCE_MS, &error), PARCEL_EPEER, "\"doomed\" is lost");
    expect_end(PARCEL_EREMOTE, "\"doomed\" is lost");
    leave_after(healthy, 0);
}

SCENARIO(lost_source_fails_the_end_with_no_count)
{
    pid_t first = hire("first", produce);
    pid_t second = hire("second", produce);
    be_the_sink();
    start_member("first");
    start_member("second");
    kill_and_reap(first, SIGKILL);
    signal_outside("end");
    expect_end(PARCEL_EPEER, "\"first\" was lost");
    leave_after(second, 0);
}

SCENARIO(lost_stage_with_results_of_its_own_fails_the_end)
{
    pid_t healthy = hire("healthy", send_and_finish);
    pid_t doomed = hire("doomed", send_and_finish);
    parcel_output *jobs = be_the_source_too(PARCEL_REDELIVER);
    start_member("healthy");
    start_member("doomed");
    send_and_flush(jobs);
    kill_and_reap(doomed, SIGKILL);
    end(jobs);
    expect_end(PARCEL_EPEER, "\"doomed\" was lost");
    leave_after(healthy, 0);
}

SCENARIO(end_waits_for_the_source_while_no_stage_is_left)
{
    pid_t leaver = hire("leaver", leave_in_good_order);
    pid_t doomed = hire("doomed", relay);
    pid_t heir = hire("heir", relay);
    parcel_output *jobs = be_the_source_too(PARCEL_REDELIVER);
    start_member("leaver");
    await_inside("has left");
    settle();
    start_member("doomed");
    send_and_flush(jobs);
    kill_and_reap(doomed, SIGKILL);
    settle();
    start_member("heir");
    send_and_flush(jobs);
    CHECK_EQUAL(ends, 0);
    end(jobs);
    expect_end(0, NULL);
    CHECK_EQUAL(consumed, 2 * ITEMS);
    leave_after(leaver, heir);
}

SCENARIO(bypassed_and_spare_stages_hold_up_no_end)
{
    pid_t old = hire("old", relay);
    pid_t new = hire("new", relay);
    pid_t spare = hire("spare", relay);
    parcel_output *jobs = be_the_source_too(0);
    start_member("old");
    start_member("new");
    start_member("spare");
    send_and_flush(jobs);
    bind_route("jobs", "jobs", "new", NULL);
    send_and_flush(jobs);
    end(jobs);
    expect_end(0, NULL);
    CHECK_EQUAL(consumed, 2 * ITEMS);
    OK(parcel_flow_close(flow, PATIENCE_MS, &error));
    flow = NULL;
    finish();
    reap(spare);
    leave_after(old, new);
}

static bool routes_show(void *words)
{
    return report_has("routes", words);
}

SCENARIO(stage_that_resumes_works_again_and_fails_no_end)
{
    pid_t paused = hire("paused", relay);
    parcel_output *jobs = be_the_source_too(PARCEL_REDELIVER);
    start_member("paused");
    send_and_flush(jobs);
    stop_process(paused);
    await_count(&peers_lost, 2);
    OK(parcel_wait(port, routes_show, (char[]){"producer paused: lost"}, PATIENCE_MS, &error));
    kill(paused, SIGCONT);
    send_and_flush(jobs);
    end(jobs);
    expect_end(0, NULL);
    CHECK_AT_MOST(2 * ITEMS, consumed);
    leave_after(paused, 0);
}

/* No port watches it, since it stops before the source has opened its output. */
SCENARIO(frozen_member_that_was_never_reached_holds_up_nothing)
{
    pid_t healthy = hire("healthy", relay);
    pid_t frozen = hire("frozen", relay);
    start_member("frozen");
    stop_process(frozen);
    parcel_output *jobs = be_the_source_too(0);
    start_member("healthy");
    OK(parcel_flow_pause(flow, "set", PATIENCE_MS, &error));
    for (uint64_t key = 0; key < ITEMS; key++, flush())
        OK(send_key(jobs, key, key == 0 ? PATIENCE_MS : 0));
    end(jobs);
    expect_end(0, NULL);
    CHECK_EQUAL(consumed, ITEMS);
    kill_and_reap(frozen, SIGKILL);
    leave_after(healthy, 0);
}

static void end_without_the_store(int signal)
{
    pid_t source = hire("source", produce);
    be_the_sink();
    start_member("source");
    if (signal == SIGSTOP)
        stop_process(store_process);
    else
        kill(store_process, signal);
    FAILS(parcel_flow_settle(flow, PATIENCE_MS, &error), PARCEL_ESTORE, "store");
    drain();
    CHECK_EQUAL(ends, 0);
    signal_outside("the store has gone");
    signal_outside("end");
    expect_end(PARCEL_ESTORE, "cannot tell that all has come");
    leave_after(source, 0);
}

SCENARIO(end_comes_when_the_store_is_killed)
{
    end_without_the_store(SIGKILL);
}

SCENARIO(end_comes_when_the_store_is_frozen)
{
    end_without_the_store(SIGSTOP);
}

static void consume(void)
{
    await_outside(own_name);
    be_the_sink();
    say_ready();
    expect_end(0, NULL);
    CHECK_EQUAL(consumed, ITEMS);
    leave();
}

/* Between two whole runs, one is killed with its source and its sink. */
SCENARIO(each_run_on_a_store_has_its_own_end)
{
    static const char *const names[][2] = {
        {"sink1", "source1"}, {"sink2", "source2"}, {"sink3", "source3"}};
    pid_t pids[3][2];
    for (size_t run = 0; run < 3; run++)
        for (size_t i = 0; i < 2; i++)
            pids[run][i] = hire(names[run][i], i == 0 ? consume : produce);
    signal_outside("leave");
    for (size_t run = 0; run < 3; run++) {
        start_member(names[run][0]);
        start_member(names[run][1]);
        if (run != 1)
            signal_outside("end");
        for (size_t i = 0; i < 2; i++)
            run == 1 ? kill_and_reap(pids[run][i], SIGKILL) : reap(pids[run][i]);
        CHECK(run == 1 || (chdir(getenv("TEST_DIRECTORY")) == 0 && unlink("end") == 0));
    }
    kill_and_reap(store_process, SIGKILL);
}

/* The loss is found only during the close, when the flow's last words to it go unconfirmed. */
SCENARIO(source_closes_cleanly_though_its_consumer_has_just_frozen)
{
    pid_t frozen = hire("frozen", consume);
    join_as("source");
    start_member("frozen");
    parcel_output *results = open_output("results");
    send_and_flush(results);
    stop_process(frozen);
    end(results);
    leave();
    kill_and_reap(frozen, SIGKILL);
    kill_and_reap(store_process, SIGKILL);
}

static void die_with_all_items(void)
{
    begin_work();
    parcel_queue *queue = declare((parcel_queue_spec){"doomed", .depth = ITEMS});
    say_ready();
    for (int i = 0; i < ITEMS; i++)
        pop(queue);
    signal_outside("holding");
    await_outside("never");
}

SCENARIO(forwards_whose_consumer_is_lost_are_redelivered)
{
    pid_t worker = hire("worker", relay);
    pid_t doomed = hire("doomed", die_with_all_items);
    parcel_output *jobs = be_the_source_too(PARCEL_REDELIVER);
    bind_route("results", "results", "doomed", NULL);
    start_member("doomed");
    start_member("worker");
    send_keys(jobs, 0, ITEMS);
    await_inside("holding");
    bind_route("results", "results", "sink", NULL);
    settle();
    kill_and_reap(doomed, SIGKILL);
    end(jobs);
    expect_end(0, NULL);
    CHECK(consumed == ITEMS && flow_counter("route/jobs/redelivered") == ITEMS);
    leave_after(worker, 0);
}

static void send_on_an_unbound_route(void)
{
    begin_work();
    parcel_output *late = open_output("late");
    say_ready();
    await_inside("computing");
    bind_route("late", "late", "sink", NULL);
    send_keys(late, 0, 1);
    OK(parcel_flow_unbind(flow, "late", PATIENCE_MS, &error));
    end(open_output("results"));
    signal_outside("unbound");
    await_inside("leave");
    leave();
}

/* Nobody ends that output, and the consumer makes no progress while its route comes and goes. */
SCENARIO(unbound_route_holds_up_the_end_only_for_its_items)
{
    pid_t source = hire("source", send_on_an_unbound_route);
    be_the_sink();
    start_member("source");
    signal_outside("computing");
    await_outside("unbound");
    expect_end(0, NULL);
    CHECK_EQUAL(consumed, 1);
    leave_after(source, 0);
}

/* It collects the results of its own jobs, but is killed before it has sent one. */
static void be_an_idle_master(void)
{
    await_outside(own_name);
    be_the_source_too(0);
    say_ready();
    await_inside("never");
}

SCENARIO(master_that_is_lost_before_it_sends_fails_the_end)
{
    pid_t worker = hire("worker", relay);
    pid_t master = hire("master", be_an_idle_master);
    start_member("master");
    start_member("worker");
    kill_and_reap(master, SIGKILL);
    reap(worker);
    kill_and_reap(store_process, SIGKILL);
}

/* Each rank's queue is fed by all the ranks' outputs, so one that has not sent looks like a stage.
 */
SCENARIO(shuffle_waits_for_a_rank_that_has_yet_to_send)
{
    open_flow();
    parcel_output *output = open_output("shuffle");
    parcel_queue_spec spec = {rank ? "b" : "a", ITEMS, .handler = count_item, .arg = &consumed};
    parcel_queue *queue = declare(spec);
    OK(parcel_flow_group(flow, "all", PARCEL_BY_KEY, PATIENCE_MS, &error));
    OK(parcel_flow_join(queue, "all", PATIENCE_MS, &error));
    bind_route("shuffle", "shuffle", "all", NULL);
    OK(parcel_flow_expect_end(queue, note_end, NULL, PATIENCE_MS, &error));
    barrier();
    if (rank == 0)
        end(output);
    settle();
    settle();
    CHECK_EQUAL(ends, 0);
    barrier();
    if (rank == 1) {
        send_keys(output, 0, ITEMS);
        end(output);
    }
    expect_end(0, NULL);
    close_flow();
}

/* One member is the source and the sink of both, and the first fails. */
SCENARIO(later_phase_knows_nothing_of_an_earlier_failure)
{
    open_flow();
    OK(parcel_flow_group(flow, "group", PARCEL_BY_KEY, PATIENCE_MS, &error));
    for (char name[] = "1"; name[0] <= '2'; name[0]++) {
        parcel_output *output = open_output(name);
        parcel_queue *queue =
            declare((parcel_queue_spec){name, 1, .handler = count_item, .arg = &consumed});
        ends = 0;
        OK(parcel_flow_join(queue, "group", PATIENCE_MS, &error));
        OK(parcel_flow_expect_end(queue, note_end, NULL, PATIENCE_MS, &error));
        bind_route("route", name, "group", NULL);
        send_and_flush(output);
        CHECK_EQUAL(ends, 0);
        OK(parcel_flow_end(output, name[0] == '1' ? "no luck" : NULL, PATIENCE_MS, &error));
        expect_end(name[0] == '1' ? PARCEL_EREMOTE : 0, NULL);
        OK(parcel_flow_unbind(flow, "route", PATIENCE_MS, &error));
        OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
    }
    close_flow();
}

SCENARIO(many_outputs_each_end_their_own_queue)
{
    enum { COUNT = 1000 };
    static parcel_output *outputs[COUNT];
    open_flow();
    for (int i = 0; i < COUNT; i++) {
        char name[16];
        snprintf(name, sizeof name, "n%d", i);
        parcel_queue_spec spec = {name, 1, .handler = count_item, .arg = &consumed};
        OK(parcel_flow_expect_end(declare(spec), note_end, NULL, PATIENCE_MS, &error));
        bind_route(name, name, name, NULL);
        send_keys(outputs[i] = open_output(name), 0, 1);
    }
    for (uint64_t i = 0; i < COUNT; i++) {
        end(outputs[i]);
        await_count(&ends, i + 1);
        CHECK(ends == i + 1 && last_end.code == 0);
    }
    CHECK_EQUAL(consumed, COUNT);
    close_flow();
}

/* The test has started a gateway with the queues "a" and "b", which share the output "results". */
SCENARIO(end_crosses_a_gateway_whose_queues_share_an_output)
{
    be_the_sink();
    for (char name[] = "a"; name[0] <= 'b'; name[0]++) {
        bind_route(name, name, name, NULL);
        parcel_output *output = open_output(name);
        send_and_flush(output);
        CHECK_EQUAL(ends, 0);
        end(output);
    }
    expect_end(0, NULL);
    CHECK(consumed == 2 * ITEMS && report_has("routes", "producer gateway.out: ended"));
    leave();
}
