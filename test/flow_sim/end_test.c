/* Two sources fan their items out to an audit queue and to a group of stages, which forward them to
 * a sink. Nobody is told when to stop, except by the end of input. Meanwhile a director rebinds the
 * route, and kills stages and a source; and stages remove their queues and declare them again. */
#include "world.h"

#include <criterion/criterion.h>
#include <string.h>

enum { SOURCES = 2, STAGES = 4, ITEMS_EACH = 20, ITEMS = SOURCES * ITEMS_EACH };
enum { STEADY = SOURCES, SINK = SOURCES + STAGES, DIRECTOR, MORTAL_SOURCE = 1 };

/* A queue that gives its items to a handler. */
struct consumer {
    parcel_port *port;
    bool seen[ITEMS], is_removed;
    unsigned ends;
};

static struct ledger {
    struct source {
        bool is_counted, is_ending, has_ended, may_retry;
    } sources[SOURCES];
    struct consumer sink, audit;
    unsigned troubles, working; /* the threads that still need the others' ports */
    bool is_steady; /* the stage that never goes is known to all, so that no item lacks a queue */
    bool has_failed_source, has_forwarded[MOST_MEMBERS];
} ledger;
static uint64_t complete_ends, failed_ends, removals, retries, redeliveries;
static const char *const names[MOST_MEMBERS] = {"p0", "p1", "w0",   "w1",
                                                "w2", "w3", "sink", "director"};

enum { REBINDS = 1, KILLS_STAGES = 2, KILLS_SOURCE = 4, REMOVES = 8, FAILS_SOURCE = 16 };

static bool none_is_working(void *arg)
{
    (void)arg;
    return ledger.working == 0;
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

static void *leave(parcel_port *port, parcel_flow *flow)
{
    parcel_error error;
    MUST(parcel_flow_close(flow, PARCEL_FOREVER, &error));
    ledger.working--;
    for (size_t index = 0; index < MOST_MEMBERS; index++)
        parcel_wake(&world.ports[index]);
    parcel_wait(port, none_is_working, NULL, PARCEL_FOREVER, NULL);
    return NULL;
}

static void check_end(const parcel_port *port, const parcel_error *failure)
{
    const struct source *mortal = &ledger.sources[MORTAL_SOURCE];
    bool has_died = world.ports[MORTAL_SOURCE].is_dead;
    if (port->is_dead)
        return;
    REQUIRE(ledger.sources[0].is_ending && (mortal->is_ending || has_died),
            "an input ended before its sources");
    if (!failure)
        REQUIRE(mortal->is_ending && !ledger.has_failed_source,
                "an incomplete input passed for complete");
    else if (ledger.has_failed_source)
        REQUIRE(failure->code == PARCEL_EREMOTE && strstr(failure->text, "bad luck"),
                "a failure was not passed on: %s", failure->text);
    else
        REQUIRE(has_died && !mortal->has_ended && strstr(failure->text, "\"p1\" was lost"),
                "an input failed wrongly: %s", failure->text);
    ++*(failure ? &failed_ends : &complete_ends);
}

/* ---- Sources ---- */

static void on_room(parcel_output *output, void *source)
{
    (void)output;
    ((struct source *)source)->may_retry = true;
}

/* It never blocks in a send, so it hangs if the room handler is not run. */
static void send_all(parcel_port *port, parcel_output *output, struct source *source)
{
    parcel_flow_on_room(output, on_room, source);
    for (uint64_t sent = 0; sent < ITEMS_EACH && !port->is_dead;) {
        parcel_error error;
        source->may_retry = false;
        int status = parcel_flow_send(
            output, &(parcel_item){port->index * ITEMS_EACH + sent, .body = ""}, 0, &error);
        REQUIRE(status == 0 || status == PARCEL_EAGAIN || status == PARCEL_ENOENT, "%s",
                error.text);
        sent += status == 0;
        retries += status < 0;
        if (status < 0)
            parcel_wait(port, is_set, &source->may_retry, PARCEL_FOREVER, NULL);
        else
            port_spin(port, 0);
    }
}

static void *be_a_source(void *arg)
{
    parcel_port *port = arg;
    struct source *source = &ledger.sources[port->index];
    parcel_output *output = NULL;
    parcel_error error;
    port_spin(port, (below(2) * below(400)));
    parcel_flow *flow = world_join(port, names[port->index]);
    MUST(parcel_flow_output(flow, &(parcel_output_spec){.name = "out"}, &output, PARCEL_FOREVER,
                            &error));
    MUST(parcel_flow_set_producers(output, SOURCES, PARCEL_FOREVER, &error));
    source->is_counted = true;
    send_all(port, output, source);
    bool fails = port->index == 0 && ledger.troubles & FAILS_SOURCE;
    ledger.has_failed_source |= fails;
    source->is_ending = !port->is_dead;
    MUST(parcel_flow_end(output, fails ? "bad luck" : NULL, PARCEL_FOREVER, &error));
    source->has_ended = !port->is_dead;
    if (port->index == MORTAL_SOURCE && below(2)) /* before the news has got round */
        port_kill(port);
    return leave(port, flow);
}

/* ---- Stages ---- */

static parcel_queue *open_stage(parcel_port *port, parcel_flow *flow)
{
    parcel_queue *queue = NULL;
    parcel_error error;
    MUST(parcel_flow_declare(flow, &(parcel_queue_spec){names[port->index], .depth = 1 + below(8)},
                             &queue, PARCEL_FOREVER, &error));
    if (!queue)
        return NULL;
    MUST(parcel_flow_join(queue, "keyed", PARCEL_FOREVER, &error));
    MUST(parcel_flow_join(queue, "loaded", PARCEL_FOREVER, &error));
    MUST(parcel_flow_expect_end(queue, NULL, NULL, PARCEL_FOREVER, &error));
    return queue;
}

static parcel_queue *replace_queue(parcel_port *port, parcel_flow *flow, parcel_queue *queue)
{
    parcel_error error;
    char counter[32];
    uint64_t value = 0;
    snprintf(counter, sizeof counter, "queue/%s/held", names[port->index]);
    MUST(parcel_flow_remove(queue, PARCEL_FOREVER, &error));
    REQUIRE(port->is_dead || parcel_flow_counter(flow, counter, &value) == PARCEL_EINVAL,
            "a removed queue is still there");
    removals++;
    return open_stage(port, flow);
}

static void *be_a_stage(void *arg)
{
    parcel_port *port = arg;
    parcel_output *output = NULL;
    parcel_item *item = NULL;
    parcel_error error;
    int status = 0;
    port_spin(port, port->index == STEADY ? 0 : below(600));
    parcel_flow *flow = world_join(port, names[port->index]);
    if (flow)
        MUST(parcel_flow_output(flow, &(parcel_output_spec){.name = "onward"}, &output,
                                PARCEL_FOREVER, &error));
    parcel_queue *queue = output ? open_stage(port, flow) : NULL;
    if (port->index == STEADY) {
        MUST(parcel_flow_settle(flow, PARCEL_FOREVER, &error));
        ledger.is_steady = true;
    }
    while (queue && !port->is_dead &&
           (status = parcel_flow_pop(queue, &item, PARCEL_FOREVER, &error)) == 0) {
        status = parcel_flow_forward(output, item, PARCEL_FOREVER, &error);
        MUST(status);
        ledger.has_forwarded[port->index] = true;
        if (status < 0)
            parcel_flow_finish(item, "it has died");
        if (ledger.troubles & REMOVES && ledger.is_steady && port->index != STEADY && below(4) == 0)
            queue = replace_queue(port, flow, queue);
    }
    if (!port->is_dead) {
        parcel_error failure = error;
        check_end(port, status < 0 ? &failure : NULL);
        MUST(parcel_flow_end(output, status < 0 ? failure.text : NULL, PARCEL_FOREVER, &error));
    }
    return leave(port, flow);
}

/* ---- The sink ---- */

static void take_item(parcel_item *item, void *arg)
{
    struct consumer *consumer = arg;
    REQUIRE(consumer->ends == 0 && !consumer->is_removed, "an item came after the end");
    redeliveries += (item->flags & PARCEL_REDELIVERED) != 0;
    consumer->seen[item->key] = true;
    parcel_flow_finish(item, NULL);
}

static void take_end(const parcel_error *failure, void *arg)
{
    struct consumer *consumer = arg;
    REQUIRE(consumer->ends++ == 0, "an input ended twice");
    check_end(consumer->port, failure);
    for (size_t key = 0; key < ITEMS; key++)
        REQUIRE(consumer->seen[key] || (failure && key / ITEMS_EACH == MORTAL_SOURCE &&
                                        !ledger.sources[MORTAL_SOURCE].has_ended),
                "an input ended before its last item");
}

static bool has_ended(void *consumer)
{
    return ((struct consumer *)consumer)->ends > 0;
}

/* The run lasts while the sink does, so that a late stage has its end too. */
static bool is_the_last(void *arg)
{
    (void)arg;
    return ledger.working == 1;
}

static void *be_the_sink(void *arg)
{
    parcel_port *port = arg;
    struct consumer *consumers[] = {&ledger.sink, &ledger.audit};
    parcel_queue *queues[2];
    parcel_error error;
    parcel_flow *flow = world_join(port, names[port->index]);
    for (size_t i = 0; i < 2; i++) {
        parcel_queue_spec spec = {i ? "audit" : "sink", 1 + below(8), .handler = take_item,
                                  .arg = consumers[i]};
        consumers[i]->port = port;
        MUST(parcel_flow_declare(flow, &spec, &queues[i], PARCEL_FOREVER, &error));
        MUST(parcel_flow_expect_end(queues[i], take_end, consumers[i], PARCEL_FOREVER, &error));
    }
    MUST(parcel_wait(port, is_the_last, NULL, PARCEL_FOREVER, &error));
    for (size_t i = 0; i < 2; i++) {
        MUST(parcel_wait(port, has_ended, consumers[i], PARCEL_FOREVER, &error));
        MUST(parcel_flow_remove(queues[i], PARCEL_FOREVER, &error));
        consumers[i]->is_removed = true;
    }
    return leave(port, flow);
}

/* ---- The director ---- */

static void bind_route(parcel_port *port, parcel_flow *flow, const char *name, const char *output,
                       const char *target)
{
    parcel_error error;
    MUST(parcel_flow_bind(flow, &(parcel_route){name, output, target, .flags = PARCEL_REDELIVER},
                          PARCEL_FOREVER, &error));
}

static void make_trouble(parcel_port *port, parcel_flow *flow)
{
    unsigned trouble = ledger.troubles & 1U << below(3);
    size_t stage = STEADY + 1 + below(STAGES - 1);
    port_spin(port, below(40));
    if (trouble == REBINDS)
        bind_route(port, flow, "work", "out", below(2) ? "keyed" : "loaded");
    if (trouble == KILLS_STAGES && ledger.is_steady &&
        (ledger.has_forwarded[stage] || below(16) == 0))
        port_kill(&world.ports[stage]);
    if (trouble == KILLS_SOURCE && ledger.sources[MORTAL_SOURCE].is_counted && below(4) == 0)
        port_kill(&world.ports[MORTAL_SOURCE]);
}

static void run_schedule(uint64_t seed)
{
    pthread_t threads[DIRECTOR];
    parcel_port *port = &world.ports[DIRECTOR];
    parcel_error error;
    world_begin(seed);
    ledger = (struct ledger){.troubles = (unsigned)below(16) | (below(8) ? 0 : FAILS_SOURCE),
                             .working = DIRECTOR};
    parcel_flow *flow = world_join(port, names[DIRECTOR]);
    MUST(parcel_flow_group(flow, "keyed", PARCEL_BY_KEY, PARCEL_FOREVER, &error));
    MUST(parcel_flow_group(flow, "loaded", PARCEL_LEAST_LOADED, PARCEL_FOREVER, &error));
    bind_route(port, flow, "work", "out", below(2) ? "keyed" : "loaded");
    bind_route(port, flow, "copies", "out", "audit");
    bind_route(port, flow, "results", "onward", "sink");
    for (size_t index = 0; index < SINK; index++)
        threads[index] = world_spawn(index < SOURCES ? be_a_source : be_a_stage, index);
    threads[SINK] = world_spawn(be_the_sink, SINK);
    while (ledger.working > 0)
        make_trouble(port, flow);
    for (size_t index = 0; index < DIRECTOR; index++)
        pthread_join(threads[index], NULL);
    world_end();
}

Test(end_of_input, reaches_every_consumer_after_its_last_item)
{
    uint64_t count = world_run(run_schedule, 150);
    printf(
        "%d schedules: %d inputs complete, %d failed; %d removals, %d retries, %d redeliveries\n",
        (int)count, (int)complete_ends, (int)failed_ends, (int)removals, (int)retries,
        (int)redeliveries);
    cr_assert(count < 100 || (complete_ends > 0 && failed_ends > 0 && removals > 0 && retries > 0 &&
                              redeliveries > 0));
}
