/* Flows between the ranks of a job, and the two ends of a gateway. */
#include "service.h"

#include "pattern.h"

#include <malloc.h>
#include <parcel/flow.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static parcel_flow *flow;
static atomic_ulong consumed, answered, failed, returned, marked_answers;
static parcel_error last_failure;
static parcel_store *store;

static void open_flow(void)
{
    char member[16];
    snprintf(member, sizeof member, "rank%d", (int)rank);
    create_service("");
    start();
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", member, &flow, PATIENCE_MS, &error));
}

static void close_flow(void)
{
    barrier();
    OK(parcel_flow_close(flow, PATIENCE_MS, &error));
}

static parcel_queue *declare(parcel_queue_spec spec)
{
    parcel_queue *queue = NULL;
    OK(parcel_flow_declare(flow, &spec, &queue, PATIENCE_MS, &error));
    return queue;
}

static void hear_back(const parcel_item *item, const parcel_item *answer,
                      const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(!answer != !failure);
    CHECK(!answer ||
          (*(const uint64_t *)answer->body == item->key + 1 && answer->chunk_count == 1));
    if (failure)
        last_failure = *failure;
    marked_answers += answer && answer->flags == PARCEL_REDELIVERED;
    ++*(answer ? &answered : &failed);
}

static parcel_output *output_named(const char *name, parcel_chooser *chooser)
{
    parcel_output *output = NULL;
    OK(parcel_flow_output(flow, &(parcel_output_spec){name, hear_back, .chooser = chooser}, &output,
                          PATIENCE_MS, &error));
    return output;
}

static void bind_route(const char *name, const char *output, const char *target, const char *set)
{
    OK(parcel_flow_bind(flow, &(parcel_route){name, output, target, .set = set}, PATIENCE_MS,
                        &error));
}

static int send_key(parcel_output *output, uint64_t key, int timeout_ms)
{
    return parcel_flow_send(output, &(parcel_item){.key = key}, timeout_ms, &error);
}

static void send_keys(parcel_output *output, uint64_t first, uint64_t count)
{
    for (uint64_t key = first; key < first + count; key++)
        OK(send_key(output, key, PATIENCE_MS));
}

static void flush(void)
{
    OK(parcel_flow_flush(flow, PATIENCE_MS, &error));
}

static parcel_item *pop(parcel_queue *queue)
{
    parcel_item *item = NULL;
    OK(parcel_flow_pop(queue, &item, PATIENCE_MS, &error));
    return item;
}

static uint64_t flow_counter(const char *name)
{
    uint64_t value = 0;
    OK(parcel_flow_counter(flow, name, &value));
    return value;
}

static void count_item(parcel_item *item, void *count)
{
    ++*(atomic_ulong *)count;
    parcel_flow_finish(item, NULL);
}

/* ---- Items with payloads ---- */

static struct shape shape_of(uint64_t key)
{
    uint64_t state = key;
    return (struct shape){key, pattern_size(&state, 12), key % 3, pattern_size(&state, 19), true};
}

static void give_back(const parcel_error *failure, void *cargo)
{
    CHECK(!failure);
    cargo_destroy(cargo);
    returned++;
}

/* The odd ones are lent, and the even ones copied. */
static void send_cargoes(parcel_output *output, uint64_t count)
{
    for (uint64_t key = 0; key < count; key++) {
        struct cargo *cargo = cargo_create(shape_of(key));
        parcel_item item = {key,           0,
                            cargo->body,   cargo->shape.body_size,
                            cargo->chunks, .chunk_count = cargo->shape.chunk_count};
        cargo_fill(cargo);
        if (key % 2)
            item.completion = (parcel_completion){.done = give_back, .arg = cargo};
        OK(parcel_flow_send(output, &item, PATIENCE_MS, &error));
        if (key % 2 == 0)
            cargo_destroy(cargo);
    }
    flush();
    CHECK(returned == count / 2 && failed == 0);
}

static void send_answer(const parcel_item *item)
{
    uint64_t reply = item->key + 1;
    OK(parcel_flow_answer(item,
                          &(parcel_item){.body = &reply,
                                         .body_size = sizeof reply,
                                         .chunks = &(parcel_chunk){.data = &reply, .size = 1},
                                         .chunk_count = 1},
                          0, &error));
}

static void check_and_answer(parcel_item *item, void *arg)
{
    (void)arg;
    struct shape shape = shape_of(item->key);
    struct cargo *expected = cargo_create(shape);
    cargo_fill(expected);
    CHECK(item->key == consumed++ && item->body_size == shape.body_size &&
          item->chunk_count == shape.chunk_count);
    CHECK(memcmp(item->body, expected->body, shape.body_size) == 0 &&
          shape_matches_chunks(shape, item->chunks));
    CHECK((uintptr_t)item->body % PARCEL_ALIGNMENT == 0 && item->flags == 0);
    send_answer(item);
    parcel_flow_finish(item, NULL);
    cargo_destroy(expected);
}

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

/* A frozen producer stays in the store, so only its consumer's port can tell that it is lost. */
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

static bool report_has(const char *topic, const char *words)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    CHECK(out);
    OK(parcel_flow_report(flow, topic, out));
    fclose(out);
    bool has = strstr(text, words) != NULL;
    free(text);
    return has;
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

SCENARIO(removed_queues_and_routes_leave_nothing_behind)
{
    enum { CLIENTS = 500, LEAST_LEAK = 64 };
    uint64_t value = 0;
    open_flow();
    parcel_output *output = output_named("out", NULL);
    for (unsigned number = 0; number < CLIENTS; number++)
        serve_one_client(output, number);
    size_t before = mallinfo2().uordblks;
    for (unsigned number = CLIENTS; number < 2 * CLIENTS; number++)
        serve_one_client(output, number);
    CHECK_AT_MOST(mallinfo2().uordblks, before + CLIENTS * LEAST_LEAK);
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
          "member \"old\" cannot be reached: it speaks flow version 1, and not version 2");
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
