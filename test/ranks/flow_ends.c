/* Flows: end of input, room, removal, gateways and frozen workers. */
#include "flow_support.h"

/* ---- End of input, room, and removal ---- */

static atomic_ulong ends, rooms;
static parcel_error last_end;

static void note_end(const parcel_error *failure, void *arg)
{
    (void)arg;
    last_end = failure ? *failure : (parcel_error){0};
    ends++;
}

static parcel_queue *declare_with_end(parcel_queue_spec spec)
{
    parcel_queue *queue = declare(spec);
    OK(parcel_flow_expect_end(queue, note_end, NULL, PATIENCE_MS, &error));
    return queue;
}

static void end(parcel_output *output, const char *failure)
{
    OK(parcel_flow_end(output, failure, PATIENCE_MS, &error));
}

static int pop_nothing(parcel_queue *queue, int timeout_ms)
{
    parcel_item *item = NULL;
    int status = parcel_flow_pop(queue, &item, timeout_ms, &error);
    CHECK(!item);
    return status;
}

/* Lets this member's queues look at all that the others have done so far. */
static void catch_up(void)
{
    barrier();
    OK(parcel_flow_settle(flow, PATIENCE_MS, &error));
    drain();
}

/* Rank 1 has ended before rank 2 has its output. Rank 0 has a queue on each of two routes. */
SCENARIO(input_ends_after_all_its_producers)
{
    open_flow();
    parcel_queue *popped = NULL;
    if (rank == 0) {
        bind_route("a", "out", "popped", NULL);
        bind_route("b", "out", "handled", NULL);
        popped = declare_with_end((parcel_queue_spec){"popped", .depth = 4});
        declare_with_end(
            (parcel_queue_spec){"handled", 4, .handler = count_item, .arg = &consumed});
    }
    for (parcel_peer producer = 1; producer <= 2; producer++) {
        catch_up();
        if (rank == producer) {
            parcel_output *output = output_named("out", NULL);
            OK(parcel_flow_set_producers(output, 2, PATIENCE_MS, &error));
            send_keys(output, 0, 50);
            end(output, NULL);
            FAILS(parcel_flow_send(output, &(parcel_item){.body = ""}, 0, &error), PARCEL_ESTATE,
                  "has been ended");
        } else if (rank == 0) {
            CHECK(producer == 2 || ends == 0);
            for (int i = 0; i < 50; i++)
                parcel_flow_finish(pop(popped), NULL);
        }
        catch_up();
        if (rank == 0 && producer == 1)
            FAILS(pop_nothing(popped, 0), PARCEL_EAGAIN, "only 1 of the 2 producers");
        barrier();
    }
    if (rank == 0) {
        CHECK(pop_nothing(popped, PATIENCE_MS) == PARCEL_END_OF_INPUT &&
              pop_nothing(popped, 0) == PARCEL_END_OF_INPUT);
        await_count(&ends, 2);
        CHECK(consumed == 100 && last_end.code == 0);
    }
    close_flow();
    CHECK_EQUAL(ends, rank == 0 ? 2 : 0);
}

SCENARIO(end_waits_for_items_and_is_final)
{
    open_flow();
    parcel_output *output = output_named("out", NULL);
    parcel_queue *queue = declare_with_end((parcel_queue_spec){"q", .depth = 4});
    parcel_queue *endless = declare((parcel_queue_spec){"endless", .depth = 4});
    FAILS(parcel_flow_expect_end(queue, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTATE, "already");
    FAILS(parcel_flow_set_producers(output, 0, PATIENCE_MS, &error), PARCEL_EINVAL, "0 producers");
    FAILS(pop_nothing(queue, BRIEF_MS), PARCEL_ETIMEDOUT, "no route leads to it");
    bind_route("r", "out", "q", NULL);
    send_keys(output, 0, 1);
    parcel_item *item = pop(queue);
    FAILS(parcel_flow_end(output, "no luck", BRIEF_MS, &error), PARCEL_ETIMEDOUT,
          "1 items on route \"r\"");
    FAILS(parcel_flow_send(output, &(parcel_item){.body = ""}, 0, &error), PARCEL_ESTATE,
          "has been ended");
    FAILS(pop_nothing(queue, BRIEF_MS), PARCEL_ETIMEDOUT, "\"rank0\" has not ended output \"out\"");
    parcel_flow_finish(item, NULL);
    end(output, "no luck");
    FAILS(pop_nothing(queue, PATIENCE_MS), PARCEL_EREMOTE, "no luck (from \"rank0\")");
    CHECK(ends == 1 && last_end.code == PARCEL_EREMOTE);
    FAILS(parcel_flow_set_producers(output, 1, PATIENCE_MS, &error), PARCEL_ESTATE,
          "has been ended");

    parcel_output *late = output_named("late", NULL);
    bind_route("late", "late", "q", NULL);
    bind_route("other", "out", "endless", NULL);
    catch_up();
    FAILS(send_key(late, 0, 0), PARCEL_ENOENT, "has reached the end of its input");
    FAILS(pop_nothing(endless, 0), PARCEL_EAGAIN, "is empty");

    OK(parcel_flow_expect_end(endless, note_end, NULL, PATIENCE_MS, &error));
    await_count(&ends, 2);
    declare_with_end((parcel_queue_spec){"aborted", .depth = 1});
    OK(parcel_flow_abort(flow, "enough", &error));
    await_count(&ends, 3);
    CHECK(last_end.code == PARCEL_EABORTED);
    FAILS(parcel_flow_close(flow, PATIENCE_MS, &error), PARCEL_EABORTED, "enough");
}

/* The producer's member stays, so this is no new run, and a second clean end would be an empty one.
 */
SCENARIO(queue_does_not_have_one_end_twice)
{
    open_flow();
    bind_route("r", "out", "q", NULL);
    if (rank == 1)
        end(output_named("out", NULL), NULL);
    for (int turn = 0; rank == 0 && turn < 2; turn++) {
        parcel_queue *queue = declare_with_end((parcel_queue_spec){"q", .depth = 1});
        FAILS(pop_nothing(queue, PATIENCE_MS), turn == 0 ? PARCEL_END_OF_INPUT : PARCEL_ESTATE,
              NULL);
        OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
    }
    close_flow();
}

static void refuse_item(parcel_item *item, void *arg)
{
    (void)arg;
    parcel_flow_finish(item, "no luck");
}

SCENARIO(flush_excuses_only_the_failure_that_it_returns)
{
    parcel_output *outputs[2];
    open_flow();
    declare((parcel_queue_spec){"q", 2, .handler = refuse_item});
    for (char name[] = "0"; name[0] < '2'; name[0]++) {
        bind_route(name, name, "q", NULL);
        OK(parcel_flow_output(flow, &(parcel_output_spec){.name = name}, &outputs[name[0] - '0'],
                              PATIENCE_MS, &error));
        send_keys(outputs[name[0] - '0'], 0, 1);
    }
    FAILS(parcel_flow_flush(flow, PATIENCE_MS, &error), PARCEL_EREMOTE, "no luck");
    end(outputs[0], NULL);
    FAILS(parcel_flow_end(outputs[1], NULL, PATIENCE_MS, &error), PARCEL_EREMOTE, "no luck");
    close_flow();
}

SCENARIO(queue_cannot_feed_an_output_of_another_flow)
{
    parcel_flow *other = NULL;
    parcel_output *output = NULL;
    open_flow();
    parcel_queue *queue = declare((parcel_queue_spec){"q", .depth = 1});
    OK(parcel_flow_feed(queue, output_named("out", NULL), PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "other", "rank0", &other, PATIENCE_MS, &error));
    OK(parcel_flow_output(other, &(parcel_output_spec){.name = "out"}, &output, PATIENCE_MS,
                          &error));
    FAILS(parcel_flow_feed(queue, output, PATIENCE_MS, &error), PARCEL_EINVAL,
          "is not in the flow");
    OK(parcel_flow_close(other, PATIENCE_MS, &error));
    close_flow();
}

SCENARIO(input_fails_when_its_producer_freezes)
{
    open_flow();
    publish_pid();
    parcel_queue *queue = rank == 0 ? declare_with_end((parcel_queue_spec){"q", .depth = 4}) : NULL;
    if (rank == 1) {
        parcel_output *output = output_named("out", NULL);
        bind_route("r", "out", "q", NULL);
        OK(parcel_flow_set_producers(output, 1, PATIENCE_MS, &error));
        send_keys(output, 0, 2);
    }
    catch_up();
    let_others_go_first(1);
    if (rank == 1)
        raise(SIGSTOP);
    parcel_item *held = pop(queue);
    parcel_flow_finish(pop(queue), NULL);
    await_count(&peers_lost, 1);
    while (pop_nothing(queue, BRIEF_MS) == PARCEL_ETIMEDOUT && strstr(error.text, "has not ended"))
        continue;
    FAILS(pop_nothing(queue, 0), PARCEL_EAGAIN, "once its items have been finished");
    parcel_flow_finish(held, NULL);
    FAILS(pop_nothing(queue, PATIENCE_MS), PARCEL_EPEER, "\"rank1\" was lost");
    kill(pid_of_rank(1), SIGKILL);
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    printf("survived\n");
}

static void note_room(parcel_output *output, void *wanted)
{
    CHECK(output == wanted);
    rooms++;
}

SCENARIO(room_handler_runs_once_a_refused_output_can_send)
{
    open_flow();
    parcel_queue *queue = declare((parcel_queue_spec){"q", .depth = 1});
    parcel_output *output = output_named("out", NULL);
    parcel_flow_on_room(output, note_room, output);
    FAILS(send_key(output, 0, 0), PARCEL_ENOENT, "not bound");
    bind_route("r", "out", "q", "set");
    await_count(&rooms, 1);
    OK(send_key(output, 0, 0));

    FAILS(send_key(output, 1, 0), PARCEL_EAGAIN, "is full");
    FAILS(send_key(output, 1, 0), PARCEL_EAGAIN, "is full");
    drain();
    CHECK_EQUAL(rooms, 1);
    parcel_flow_finish(pop(queue), NULL);
    drain();
    CHECK_EQUAL(rooms, 2);
    OK(send_key(output, 1, 0));

    OK(parcel_flow_pause(flow, "set", PATIENCE_MS, &error));
    FAILS(send_key(output, 2, 0), PARCEL_EAGAIN, "is paused");
    parcel_flow_finish(pop(queue), NULL);
    drain();
    CHECK_EQUAL(rooms, 2);
    OK(parcel_flow_resume(flow, "set", PATIENCE_MS, &error));
    await_count(&rooms, 3);
    OK(send_key(output, 2, 0));

    FAILS(send_key(output, 3, 0), PARCEL_EAGAIN, "is full");
    OK(parcel_flow_abort(flow, "enough", &error));
    await_count(&rooms, 4);
    FAILS(parcel_flow_close(flow, PATIENCE_MS, &error), PARCEL_EABORTED, "enough");
    CHECK_EQUAL(rooms, 4);
}

SCENARIO(removed_queue_hands_its_items_back_and_frees_its_name)
{
    uint64_t value = 0;
    open_flow();
    parcel_queue *queue = declare_with_end((parcel_queue_spec){"q", .depth = 4});
    OK(parcel_flow_group(flow, "group", PARCEL_LEAST_LOADED, PATIENCE_MS, &error));
    OK(parcel_flow_join(queue, "group", PATIENCE_MS, &error));
    bind_route("r", "out", "group", NULL);
    parcel_output *output = output_named("out", NULL);
    send_keys(output, 0, 4);
    OK(parcel_flow_join(
        declare((parcel_queue_spec){"heir", 1, .handler = count_item, .arg = &consumed}), "group",
        PATIENCE_MS, &error));
    OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
    flush();
    CHECK(consumed == 4 && failed == 0);
    FAILS(parcel_flow_counter(flow, "queue/q/held", &value), PARCEL_EINVAL, NULL);

    queue = declare((parcel_queue_spec){"q", .depth = 1});
    bind_route("r", "out", "q", NULL);
    send_keys(output, 0, 1);
    parcel_item *item = pop(queue);
    FAILS(parcel_flow_remove(queue, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "1 items taken");
    parcel_flow_finish(item, NULL);
    OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
    close_flow();
    CHECK_EQUAL(ends, 0);
}

static atomic_bool is_computing;

static void finish_and_linger(parcel_item *item, void *arg)
{
    (void)arg;
    parcel_flow_finish(item, NULL);
    is_computing = true;
    await_outside("refused");
}

SCENARIO(remove_waits_for_a_running_handler)
{
    setenv("PARCEL_POLLERS", "1", 1);
    open_flow();
    parcel_queue *queue = declare((parcel_queue_spec){"slow", 1, .handler = finish_and_linger});
    bind_route("r", "out", "slow", NULL);
    parcel_output *output = output_named("out", NULL);
    drain();
    OK(send_key(output, 0, 0));
    while (!is_computing)
        sched_yield();
    while (parcel_flow_remove(queue, BRIEF_MS, &error) == PARCEL_ETIMEDOUT &&
           !strstr(error.text, "handler"))
        continue;
    CHECK(strstr(error.text, "a handler of queue \"slow\" is running"));
    signal_outside("refused");
    OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
    close_flow();
}

SCENARIO(report_topics_ignore_case)
{
    open_flow();
    declare((parcel_queue_spec){"q", .depth = 1});
    CHECK(report_has("ROUTES", "no routes") && report_has("Counters", "queue/q/held 0"));
    FAILS(parcel_flow_report(flow, "route", stdout), PARCEL_EINVAL, NULL);
    FAILS(parcel_flow_report(flow, "routesx", stdout), PARCEL_EINVAL, NULL);
    close_flow();
}

/* Makes and removes a queue, a route and a set, all with names that were never used before. */
static void serve_one_client(parcel_output *output, unsigned number)
{
    char name[16];
    parcel_queue *twin = NULL;
    snprintf(name, sizeof name, "n%u", number);
    parcel_queue_spec spec = {name, .depth = 1};
    parcel_queue *queue = declare(spec);
    FAILS(parcel_flow_declare(flow, &spec, &twin, PATIENCE_MS, &error), PARCEL_EEXIST, "already");
    bind_route(name, "out", name, name);
    send_keys(output, 0, 1);
    parcel_flow_finish(pop(queue), NULL);
    flush();
    OK(parcel_flow_unbind(flow, name, PATIENCE_MS, &error));
    OK(parcel_flow_remove(queue, PATIENCE_MS, &error));
}

// NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*): the name is the sanitizers'
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

/* A sanitizer has a heap of its own, which mallinfo2 does not see. */
static size_t heap_in_use(void)
{
    return __sanitizer_get_current_allocated_bytes ? __sanitizer_get_current_allocated_bytes()
                                                   : mallinfo2().uordblks;
}

SCENARIO(removed_queues_and_routes_leave_nothing_behind)
{
    enum { CLIENTS = 500, LEAST_LEAK = 64 };
    uint64_t value = 0;
    open_flow();
    parcel_output *output = output_named("out", NULL);
    for (unsigned number = 0; number < CLIENTS; number++)
        serve_one_client(output, number);
    size_t before = heap_in_use();
    CHECK(before > 0);
    for (unsigned number = CLIENTS; number < 2 * CLIENTS; number++)
        serve_one_client(output, number);
    CHECK_AT_MOST(heap_in_use(), before + CLIENTS * LEAST_LEAK);
    CHECK_EQUAL(flow_counter("route/n936/finished"), 1);
    FAILS(parcel_flow_counter(flow, "route/n935/finished", &value), PARCEL_EINVAL, NULL);
    close_flow();
}

/* The stream of an unbound route would otherwise keep its share of the depth. */
SCENARIO(unbound_route_closes_after_its_last_item)
{
    open_flow();
    parcel_queue *queue = declare((parcel_queue_spec){"q", .depth = 8});
    parcel_output *staying = output_named("staying", NULL);
    bind_route("staying", "staying", "q", NULL);
    bind_route("going", "going", "q", NULL);
    send_keys(output_named("going", NULL), 0, 1);
    OK(parcel_flow_unbind(flow, "going", PATIENCE_MS, &error));
    parcel_flow_finish(pop(queue), NULL);
    drain();
    for (uint64_t key = 0; key < 8; key++)
        OK(send_key(staying, key, 0));
    for (int i = 0; i < 8; i++)
        parcel_flow_finish(pop(queue), NULL);
    close_flow();
}

SCENARIO(member_of_another_version_is_refused)
{
    static const char member[] = "1 job 0 - 1000";
    static const char queue[] = "queue old 1 1001";
    open_flow();
    OK(parcel_store_set(store, "flow/test/members/old", member, strlen(member), PATIENCE_MS,
                        &error));
    OK(parcel_store_set(store, "flow/test/names/q", queue, strlen(queue), PATIENCE_MS, &error));
    bind_route("r", "out", "q", NULL);
    FAILS(send_key(output_named("out", NULL), 0, 0), PARCEL_EREFUSED,
          "member \"old\" cannot be reached: it speaks flow version 1, and not version 3");
    close_flow();
}

/* ---- Through a gateway. Each is a job of one, and the test binds the routes. ---- */

enum { THROUGH_GATEWAY = 300 };

static const char *alone_settings = "";

static void open_flow_alone(const char *member)
{
    create_service(alone_settings);
    start();
    OK(parcel_store_connect(getenv("TEST_STORE"), "key", &store, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", member, &flow, PATIENCE_MS, &error));
}

/* When the consumer stops taking items, the queues along the way fill, and then
 * the gateway dies. */
SCENARIO(produce_for_a_gateway)
{
    open_flow_alone("producer");
    parcel_output *output = output_named("out", NULL);
    send_cargoes(output, THROUGH_GATEWAY);
    CHECK_EQUAL(answered, THROUGH_GATEWAY);
    send_keys(output, 0, 8);
    FAILS(send_key(output, 0, 3 * BRIEF_MS), PARCEL_ETIMEDOUT, "queue \"door\" is full");
    signal_outside("held back");
    flush();
    CHECK(failed == 8 && last_failure.code == PARCEL_EPEER &&
          strstr(last_failure.text, "\"gateway.in\""));
    OK(parcel_flow_abort(flow, "it is over", &error));
    parcel_store_close(store, 0, NULL);
}

SCENARIO(consume_from_a_gateway)
{
    parcel_item *item = NULL;
    open_flow_alone("consumer");
    parcel_queue *queue = declare((parcel_queue_spec){"far", .depth = 4});
    parcel_queue *empty = declare((parcel_queue_spec){"never", .depth = 1});
    for (int i = 0; i < THROUGH_GATEWAY; i++) {
        item = pop(queue);
        CHECK(item->hops == 1 && strcmp(item->producer, "gateway.out") == 0);
        check_and_answer(item, NULL);
    }
    FAILS(parcel_flow_pop(empty, &item, PATIENCE_MS, &error), PARCEL_EABORTED, "it is over");
    await_count(&peers_lost,
                1); /* the abort can come first, and close would then report the loss */
    parcel_store_close(store, 0, NULL);
}

/* It is both the producer and the consumer. */
SCENARIO(hold_an_item_from_a_gateway)
{
    open_flow_alone("holder");
    parcel_queue *queue = declare((parcel_queue_spec){"far", .depth = 1});
    send_keys(output_named("out", NULL), 0, 1);
    parcel_item *item = pop(queue);
    signal_outside("holding");
    await_outside("retired");
    parcel_flow_finish(item, NULL);
    flush();
    CHECK_EQUAL(failed, 0);
    close_flow();
    parcel_store_close(store, 0, NULL);
}

SCENARIO(send_through_a_gateway_after_an_end)
{
    open_flow_alone("both");
    declare_with_end((parcel_queue_spec){"far", 1, .handler = count_item, .arg = &consumed});
    for (char name[] = "out0"; name[3] < '5'; name[3]++) {
        parcel_output *output = output_named(name, NULL);
        bind_route("first", name, "door", NULL);
        send_keys(output, 0, 1);
        end(output, NULL);
        OK(parcel_flow_settle(flow, PATIENCE_MS, &error));
    }
    CHECK(consumed == 5 && failed == 0 && ends == 0);
    close_flow();
    parcel_store_close(store, 0, NULL);
}

/* ---- Workers that are processes of their own ---- */

enum { FROZEN = 6 };
static unsigned worker_number;

static void work_until_killed(void)
{
    char name[16];
    snprintf(name, sizeof name, "worker%u", worker_number);
    open_flow_alone(name);
    OK(parcel_flow_join(
        declare((parcel_queue_spec){name, 4, .handler = count_item, .arg = &consumed}), "workers",
        PATIENCE_MS, &error));
    raise(SIGSTOP);
    OK(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error));
}

/* The healthy worker's name comes last. No peer is ever given up for its silence. */
SCENARIO(healthy_worker_does_the_items_while_others_are_frozen)
{
    char address[4096];
    pid_t workers[FROZEN + 1];
    parcel_store *server = NULL;
    snprintf(address, sizeof address, "%s/store", getenv("TEST_DIRECTORY"));
    setenv("TEST_STORE", address, 1);
    setenv("PARCEL_LISTEN", "127.0.0.1:0", 1);
    alone_settings = "peer_timeout=60min";
    for (worker_number = 0; worker_number <= FROZEN; worker_number++)
        workers[worker_number] = spawn(work_until_killed);
    OK(parcel_store_serve(address, "key", 0, &server, &error));
    for (int i = 0, status = 0; i <= FROZEN; i++)
        CHECK(waitpid(workers[i], &status, WUNTRACED) == workers[i] && WIFSTOPPED(status));
    kill(workers[FROZEN], SIGCONT);

    open_flow_alone("producer");
    OK(parcel_flow_group(flow, "workers", PARCEL_LEAST_LOADED, PATIENCE_MS, &error));
    bind_route("r", "out", "workers", NULL);
    send_keys(output_named("out", NULL), 0, 100);
    flush();
    CHECK(flow_counter("route/r/finished") == 100 && failed == 0);
    close_flow();
    finish();
    for (int i = 0; i <= FROZEN; i++)
        kill_and_reap(workers[i], SIGKILL);
    parcel_store_close(store, 0, NULL);
    parcel_store_close(server, 0, NULL);
}
