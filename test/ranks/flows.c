/* Flows between the ranks of a job, and the two ends of a gateway. */
#include "flow_support.h"

SCENARIO(items_fan_out_intact_and_are_answered)
{
    enum { COUNT = 200 };
    open_flow();
    if (rank == 0) {
        bind_route("popped", "out", "one", NULL);
        bind_route("handled", "out", "two", NULL);
        send_cargoes(output_named("out", NULL), COUNT);
        CHECK(answered == 2 * COUNT && flow_counter("route/popped/finished") == COUNT);
    } else if (rank == 1) {
        parcel_queue *queue = declare((parcel_queue_spec){"one", .depth = 3});
        for (int i = 0; i < COUNT; i++) {
            parcel_item *item = pop(queue);
            CHECK(strcmp(item->producer, "rank0") == 0 && flow_counter("queue/one/held") <= 3);
            check_and_answer(item, NULL);
        }
    } else {
        declare((parcel_queue_spec){"two", 100, .handler = check_and_answer});
    }
    close_flow();
    CHECK_EQUAL(consumed, rank == 0 ? 0 : COUNT);
}

SCENARIO(full_queue_holds_back_only_its_producers)
{
    static unsigned char bytes[100000];
    open_flow();
    parcel_queue *stuck = rank == 1 ? declare((parcel_queue_spec){"stuck", .depth = 50}) : NULL;
    if (rank == 1) {
        declare((parcel_queue_spec){"free", 10, .handler = count_item, .arg = &consumed});
    } else {
        bind_route("a", "slow", "stuck", NULL);
        bind_route("b", "fast", "free", NULL);
        parcel_output *slow = output_named("slow", NULL);
        for (int i = 0; i < 50; i++)
            OK(parcel_flow_send(slow, &(parcel_item){.body = bytes, .body_size = sizeof bytes},
                                PATIENCE_MS, &error));
        FAILS(send_key(slow, 0, 0), PARCEL_EAGAIN, "queue \"stuck\" is full");
        FAILS(send_key(slow, 0, BRIEF_MS), PARCEL_ETIMEDOUT, "queue \"stuck\" is full");
        send_keys(output_named("fast", NULL), 0, 1000);
        FAILS(parcel_flow_flush(flow, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "50 in queue \"stuck\"");
    }
    barrier();
    for (int i = 0; rank == 1 && i < 50; i++)
        parcel_flow_finish(pop(stuck), i == 7 ? "it was unlucky" : NULL);
    flush();
    CHECK(rank == 1 || (failed == 1 && last_failure.code == PARCEL_EREMOTE &&
                        strstr(last_failure.text, "unlucky")));
    close_flow();
}

/* ---- Groups and rewiring ---- */

enum { KEYS = 600, QUEUES = 3 };

static unsigned char owners[KEYS];
static const char *const queue_names[QUEUES] = {"q0", "q1", "q2"};

static void note_owner(parcel_item *item, void *name)
{
    owners[item->key] = (unsigned char)((const char *)name)[1];
    parcel_flow_finish(item, NULL);
}

static size_t choose_by_remainder(const parcel_item *item, const parcel_candidate *candidates,
                                  size_t count, void *arg)
{
    (void)arg;
    CHECK(count == QUEUES && strcmp(candidates[1].queue, "q1") == 0);
    return item->key < KEYS ? item->key % count : count;
}

static size_t owned_by(char owner)
{
    size_t count = 0;
    for (size_t key = 0; key < KEYS; key++)
        count += (char)owners[key] == (char)owner;
    return count;
}

SCENARIO(groups_follow_their_policies)
{
    unsigned char before[KEYS];
    parcel_queue *queues[QUEUES];
    open_flow();
    parcel_output *output = output_named("out", choose_by_remainder);
    for (int policy = PARCEL_BY_KEY; policy <= PARCEL_BY_CHOOSER; policy++)
        OK(parcel_flow_group(flow, (char[]){(char)('0' + policy), '\0'}, (parcel_policy)policy,
                             PATIENCE_MS, &error));
    for (int i = 0; i < QUEUES; i++) {
        queues[i] = declare((parcel_queue_spec){queue_names[i], 8, .handler = note_owner,
                                                .arg = without_const(queue_names[i])});
        for (char group[] = "1"; group[0] <= '3'; group[0]++)
            OK(parcel_flow_join(queues[i], group, PATIENCE_MS, &error));
    }
    bind_route("r", "out", "1", NULL);
    send_keys(output, 0, KEYS);
    flush();
    CHECK(owned_by('0') > KEYS / 4 && owned_by('1') > KEYS / 4 && owned_by('2') > KEYS / 4);
    memcpy(before, owners, sizeof before);
    OK(parcel_flow_leave(queues[2], "1", PATIENCE_MS, &error));
    send_keys(output, 0, KEYS);
    flush();
    for (size_t key = 0; key < KEYS; key++)
        CHECK(before[key] == '2' ? owners[key] != '2' : owners[key] == before[key]);

    bind_route("r", "out", "3", NULL);
    send_keys(output, 0, KEYS);
    flush();
    for (size_t key = 0; key < KEYS; key++)
        CHECK_EQUAL(owners[key], '0' + key % QUEUES);
    FAILS(send_key(output, KEYS, 0), PARCEL_EINVAL, "chose 3 of 3");

    /* A queue that is never emptied gets its depth at most, and hands that back when it retires. */
    parcel_queue *idle = declare((parcel_queue_spec){"idle", .depth = 4});
    OK(parcel_flow_join(idle, "2", PATIENCE_MS, &error));
    bind_route("r", "out", "2", NULL);
    memset(owners, 0, sizeof owners);
    send_keys(output, 0, KEYS);
    OK(parcel_flow_retire(idle, PATIENCE_MS, &error));
    flush();
    CHECK(owned_by(0) == 0 && flow_counter("queue/idle/received") - 1 < 4 &&
          flow_counter("route/r/redelivered") == 0);
    close_flow();
}

SCENARIO(nothing_from_before_a_clear_appears_after_it)
{
    open_flow();
    parcel_queue *queue = rank == 1 ? declare((parcel_queue_spec){"q", .depth = 20}) : NULL;
    parcel_output *output = rank == 0 ? output_named("out", NULL) : NULL;
    if (rank == 0) {
        bind_route("r", "out", "q", "step");
        send_keys(output, 0, 20);
        OK(parcel_flow_pause(flow, "step", PATIENCE_MS, &error));
        OK(parcel_flow_clear(flow, "step", PATIENCE_MS, &error));
        flush();
        CHECK(failed == 20 && last_failure.code == PARCEL_ECANCELED);
        FAILS(send_key(output, 0, BRIEF_MS), PARCEL_ETIMEDOUT, "route \"r\" is paused");
        OK(parcel_flow_resume(flow, "step", PATIENCE_MS, &error));
        send_keys(output, 100, 1);
    }
    barrier();
    if (rank == 1) {
        parcel_item *item = pop(queue);
        CHECK(item->key == 100 && flow_counter("queue/q/cleared") == 20);
        parcel_flow_finish(item, NULL);
    }
    flush();
    close_flow();
}

/* ---- Small items that share a parcel ---- */

enum { BURST = 100, STUCK_AT = 50 };

static void (*interruption)(void);

static void await_a_clear(void)
{
    signal_outside("stuck");
    await_outside("cleared");
}

static void abort_the_flow(void)
{
    await_outside("sent");
    OK(parcel_flow_abort(flow, "enough", &error));
}

static void take_in_order(parcel_item *item, void *arg)
{
    (void)arg;
    CHECK(item->key == consumed && item->body_size == item->key / 10 * 11 &&
          pattern_holds(item->body, item->body_size, item->key));
    if (interruption && item->key == STUCK_AT)
        interruption();
    consumed++;
    parcel_flow_finish(item, item->key % 7 == 6 ? "it was unlucky" : NULL);
}

/* The first item opens the window, and the producer makes no progress after that. */
static void send_burst(void (*in_the_middle)(void))
{
    unsigned char body[BURST];
    interruption = in_the_middle;
    open_flow();
    parcel_output *output = rank == 0 ? output_named("out", NULL) : NULL;
    if (rank == 1)
        declare((parcel_queue_spec){"q", 1000, .handler = take_in_order});
    bind_route("r", "out", "q", "set");
    for (uint64_t key = 0; key < BURST; key++) {
        parcel_item item = {key, .body = body, .body_size = key / 10 * 11};
        pattern_fill(body, item.body_size, key);
        if (rank == 0)
            OK(parcel_flow_send(output, &item, key == 0 ? PATIENCE_MS : 0, &error));
        if (key == 0) {
            flush();
            barrier();
        }
    }
    if (rank == 0)
        signal_outside("sent");
}

SCENARIO(batched_items_leave_while_their_producer_computes)
{
    send_burst(NULL);
    if (rank == 1) {
        await_count(&consumed, BURST);
        signal_outside("all have come");
    }
    await_outside("all have come");
    flush();
    CHECK(rank == 1 || (failed == BURST / 7 && flow_counter("route/r/finished") == BURST - failed));
    close_flow();
}

SCENARIO(clear_stops_a_batch_in_the_middle)
{
    send_burst(await_a_clear);
    if (rank == 0) {
        await_inside("stuck");
        OK(parcel_flow_clear(flow, "set", PATIENCE_MS, &error));
        signal_outside("cleared");
        flush();
        CHECK_EQUAL(failed, STUCK_AT / 7 + BURST - STUCK_AT - 1);
    }
    barrier();
    CHECK(rank == 0 ||
          (consumed == STUCK_AT + 1 && flow_counter("queue/q/cleared") == BURST - consumed));
    close_flow();
}

SCENARIO(abort_stops_a_batch_in_the_middle)
{
    send_burst(abort_the_flow);
    if (rank == 1)
        await_count(&consumed, STUCK_AT + 1);
    drain();
    parcel_flow_close(flow, PATIENCE_MS, NULL);
    CHECK_EQUAL(consumed, rank == 1 ? STUCK_AT + 1 : 0);
}

/* ---- Failure ---- */

SCENARIO(abort_wakes_every_member_with_the_reason)
{
    parcel_item *item = NULL;
    open_flow();
    parcel_queue *queue = declare((parcel_queue_spec){queue_names[rank], .depth = 1});
    parcel_output *output = output_named("out", NULL);
    if (rank == 2) {
        bind_route("r", "out", "q0", NULL);
        send_keys(output, 0, 1);
    }
    barrier();
    if (rank == 0)
        OK(parcel_flow_abort(flow, "enough", &error));
    FAILS(rank == 2 ? send_key(output, 1, PATIENCE_MS)
                    : parcel_flow_pop(queue, &item, PATIENCE_MS, &error),
          PARCEL_EABORTED, "enough (from \"rank0\")");
    barrier();
    FAILS(parcel_flow_close(flow, PATIENCE_MS, &error), PARCEL_EABORTED, "enough");
    CHECK_EQUAL(failed, rank == 2);
}

static void count_marked(parcel_item *item, void *arg)
{
    (void)arg;
    CHECK(item->flags == PARCEL_REDELIVERED);
    send_answer(item);
    count_item(item, &consumed);
}

/* Rank 1 dies with five items of each route. Rank 0 has the group's other queue. */
SCENARIO(lost_members_items_are_redelivered_or_failed)
{
    skip_on_shm();
    open_flow();
    if (rank == 1) {
        parcel_queue *queue = declare((parcel_queue_spec){"doomed", .depth = 10});
        OK(parcel_flow_join(queue, "group", PATIENCE_MS, &error));
        for (int i = 0; i < 10; i++)
            pop(queue);
        await_outside("replaced");
        raise(SIGKILL);
    }
    OK(parcel_flow_group(flow, "group", PARCEL_LEAST_LOADED, PATIENCE_MS, &error));
    OK(parcel_flow_bind(flow, &(parcel_route){"safe", "out", "group", .flags = PARCEL_REDELIVER},
                        PATIENCE_MS, &error));
    bind_route("unsafe", "out", "group", NULL);
    send_keys(output_named("out", NULL), 0, 5);
    OK(parcel_flow_join(declare((parcel_queue_spec){"heir", 2, .handler = count_marked}), "group",
                        PATIENCE_MS, &error));
    signal_outside("replaced");
    flush();
    CHECK(consumed == 5 && marked_answers == 5 && failed == 5 &&
          flow_counter("route/safe/redelivered") == 5);
    CHECK(last_failure.code == PARCEL_EPEER &&
          strstr(last_failure.text, "member \"rank1\" is lost"));
    OK(parcel_flow_settle(flow, PATIENCE_MS, &error));
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER,
          NULL); /* with the flow left open */
    port = NULL;
    printf("survived\n");
}

/* Rank 0 serves a store of its own, so that it can take it away. */
SCENARIO(items_go_on_without_the_store)
{
    char address[4096];
    snprintf(address, sizeof address, "%s/store", getenv("TEST_DIRECTORY"));
    create_service("");
    start();
    OK(rank == 0 ? parcel_store_serve(address, "key", 0, &store, &error)
                 : parcel_store_connect(address, "key", &store, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", queue_names[rank], &flow, PATIENCE_MS, &error));
    parcel_queue *queue = rank == 1 ? declare((parcel_queue_spec){"q", .depth = 4}) : NULL;
    barrier();
    bind_route("r", "out", "q", NULL);
    parcel_output *output = rank == 0 ? output_named("out", NULL) : NULL;
    barrier();
    parcel_store_close(store, 0, NULL);
    barrier();
    FAILS(parcel_flow_unbind(flow, "r", PATIENCE_MS, &error), PARCEL_ESTORE, NULL);
    if (rank == 0) {
        send_keys(output, 0, 101);
        flush();
        CHECK(failed == 1 && last_failure.code == PARCEL_EPEER &&
              strstr(last_failure.text, "enough"));
    } else {
        for (int i = 0; i < 100; i++)
            parcel_flow_finish(pop(queue), NULL);
        parcel_item *last = pop(queue);
        FAILS(parcel_flow_abort(flow, "enough", &error), PARCEL_ESTORE, NULL);
        parcel_flow_finish(last, NULL);
    }
    barrier();
    parcel_flow_close(flow, PATIENCE_MS, NULL);
}

static atomic_bool is_computing;

static void compute(parcel_item *item, void *arg)
{
    (void)arg;
    is_computing = true;
    usleep(BRIEF_MS * 1000);
    count_item(item, &consumed);
}

SCENARIO(close_after_an_abort_waits_for_a_running_handler)
{
    setenv("PARCEL_POLLERS", "1", 1);
    open_flow();
    declare((parcel_queue_spec){"slow", 1, .handler = compute});
    bind_route("r", "out", "slow", NULL);
    parcel_output *output = output_named("out", NULL);
    drain();
    OK(send_key(output, 0, 0));
    while (!is_computing)
        sched_yield();
    OK(parcel_flow_abort(flow, "enough", &error));
    FAILS(parcel_flow_close(flow, PATIENCE_MS, &error), PARCEL_EABORTED, "enough");
    CHECK_EQUAL(consumed, 1);
}

static void forward_again(parcel_item *item, void *output)
{
    FAILS(parcel_flow_flush(flow, 1, &error), PARCEL_ESTATE, "callback");
    if (parcel_flow_forward(output, item, 0, &error) < 0)
        parcel_flow_finish(item, error.code == PARCEL_ELOOP ? error.text : "another error");
}

SCENARIO(mistakes_get_clear_errors)
{
    parcel_flow *second = NULL;
    parcel_queue *queue = NULL;
    parcel_output *output = NULL;
    parcel_item *item = NULL;
    open_flow();
    FAILS(parcel_flow_open(port, store, "test", "rank0", &second, PATIENCE_MS, &error),
          PARCEL_EEXIST, "a member \"rank0\" already");
    FAILS(parcel_flow_open(port, store, "test", "other", &second, PATIENCE_MS, &error),
          PARCEL_EEXIST, "joined flow \"test\" before");
    FAILS(parcel_flow_declare(flow, &(parcel_queue_spec){"a/b", .depth = 1}, &queue, PATIENCE_MS,
                              &error),
          PARCEL_EINVAL, "cannot name a queue");
    FAILS(parcel_flow_declare(flow, &(parcel_queue_spec){"q", .depth = 0}, &queue, PATIENCE_MS,
                              &error),
          PARCEL_EINVAL, "needs a depth");
    parcel_queue *private =
        declare((parcel_queue_spec){" private\r\n", 1, .writers = "rank00, somebody ,"});
    FAILS(parcel_flow_declare(flow, &(parcel_queue_spec){"private", .depth = 1}, &queue,
                              PATIENCE_MS, &error),
          PARCEL_EEXIST, "\"private\" already");
    FAILS(parcel_flow_group(flow, "private", PARCEL_BY_KEY, PATIENCE_MS, &error), PARCEL_EEXIST,
          "has a queue");
    FAILS(parcel_flow_leave(private, "g", PATIENCE_MS, &error), PARCEL_ENOENT,
          "is not in group \"g\"");
    FAILS(parcel_flow_unbind(flow, "r", PATIENCE_MS, &error), PARCEL_ENOENT, "no route \"r\"");
    FAILS(parcel_flow_pop(private, &item, BRIEF_MS, &error), PARCEL_ETIMEDOUT,
          "\"private\" is empty");

    OK(parcel_flow_output(flow, &(parcel_output_spec){"out", .max_hops = 3}, &output, PATIENCE_MS,
                          &error));
    FAILS(send_key(output, 0, BRIEF_MS), PARCEL_ENOENT, "output \"out\" is not bound");
    bind_route("r", "out", "g", NULL);
    FAILS(send_key(output, 0, 0), PARCEL_ENOENT, "\"g\", which is not declared");
    OK(parcel_flow_group(flow, "g", PARCEL_BY_KEY, PATIENCE_MS, &error));
    FAILS(send_key(output, 0, 0), PARCEL_ENOENT, "a group with no members");
    bind_route("r", "out", "private", NULL);
    drain();
    FAILS(send_key(output, 0, PATIENCE_MS), PARCEL_EREFUSED, "does not let \"rank0\" write");

    declare((parcel_queue_spec){"loop", 8, "somebody,rank0", forward_again, .arg = output});
    bind_route("r", "out", "loop", NULL);
    drain();
    send_keys(output, 0, 1);
    FAILS(parcel_flow_flush(flow, PATIENCE_MS, &error), PARCEL_EREMOTE, "forwarded 3 times");
    OK(parcel_flow_unbind(flow, "r", PATIENCE_MS, &error));
    FAILS(send_key(output, 0, 0), PARCEL_ENOENT, "not bound");
    close_flow();
}
