/* Members freeze, and are never found to be lost. So whatever waits for one of them hangs. */
#include "world.h"

#include <criterion/criterion.h>

enum { PRODUCER, FIRST, NEXT, LAST, ITEMS = 12 };

static struct cast {
    parcel_flow *flows[MOST_MEMBERS];
    unsigned finished;
} cast;
static const char *const names[MOST_MEMBERS] = {"producer", "a", "b", "c", "d", "e", "f", "g"};
static parcel_error error;

static void handle(parcel_item *item, void *arg)
{
    (void)arg;
    cast.finished++;
    parcel_flow_finish(item, NULL);
}

static parcel_queue *add_queue(size_t index, const char *name, parcel_item_handler *handler)
{
    parcel_port *port = &world.ports[index];
    parcel_queue *queue = NULL;
    if (!cast.flows[index])
        cast.flows[index] = world_join(port, names[index]);
    MUST(parcel_flow_declare(cast.flows[index],
                             &(parcel_queue_spec){name, handler ? 1 : ITEMS, .handler = handler},
                             &queue, PARCEL_FOREVER, &error));
    return queue;
}

static void join_group(parcel_queue *queue)
{
    REQUIRE(parcel_flow_join(queue, "workers", PARCEL_FOREVER, &error) == 0, "%s", error.text);
}

static void begin(uint64_t seed)
{
    parcel_port *port = &world.ports[PRODUCER];
    world_begin(seed);
    cast = (struct cast){.flows = {world_join(port, names[PRODUCER])}};
    MUST(parcel_flow_group(cast.flows[PRODUCER], "workers", PARCEL_LEAST_LOADED, PARCEL_FOREVER,
                           &error));
    MUST(parcel_flow_bind(cast.flows[PRODUCER],
                          &(parcel_route){"route", "out", .target = "workers"}, PARCEL_FOREVER,
                          &error));
}

static parcel_output *add_output(const char *name)
{
    parcel_port *port = &world.ports[PRODUCER];
    parcel_output *output = NULL;
    MUST(parcel_flow_output(cast.flows[PRODUCER], &(parcel_output_spec){.name = name}, &output,
                            PARCEL_FOREVER, &error));
    return output;
}

static void progress_all_but(size_t busy)
{
    for (size_t index = 0; index < MOST_MEMBERS; index++)
        if (cast.flows[index] && index != busy)
            port_spin(&world.ports[index], 0);
}

static void send_items(parcel_output *output, unsigned count)
{
    for (; count > 0; progress_all_but(MOST_MEMBERS))
        count -= parcel_flow_send(output, &(parcel_item){.key = count}, 0, NULL) == 0;
}

static void await_held(size_t index, const char *counter, uint64_t wanted)
{
    for (uint64_t held = 0; held < wanted; progress_all_but(MOST_MEMBERS))
        parcel_flow_counter(cast.flows[index], counter, &held);
}

static void await_finished(unsigned wanted, size_t busy)
{
    while (cast.finished < wanted)
        progress_all_but(busy);
}

static void end(void)
{
    for (size_t index = 0; index < MOST_MEMBERS; index++)
        world.ports[index].is_frozen = false;
    world_end();
}

static void freeze_before_connecting(uint64_t seed)
{
    parcel_port *port = &world.ports[PRODUCER];
    begin(seed);
    size_t healthy = FIRST + below(MOST_MEMBERS - FIRST);
    for (size_t index = FIRST; index < MOST_MEMBERS; index++) {
        join_group(add_queue(index, names[index], handle));
        world.ports[index].is_frozen = index != healthy;
    }
    send_items(add_output("out"), ITEMS);
    await_finished(ITEMS, MOST_MEMBERS);
    MUST(parcel_flow_unbind(cast.flows[PRODUCER], "route", PARCEL_FOREVER, &error));
    end();
}

Test(frozen_members, hold_up_no_other_connection)
{
    world_run(freeze_before_connecting, 30);
}

/* One queue hands back all the items at once, when neither of the others has room for them. */
static void freeze_before_a_reroute(uint64_t seed)
{
    parcel_port *port = &world.ports[FIRST];
    begin(seed);
    parcel_queue *retiring = add_queue(FIRST, "retiring", NULL);
    join_group(retiring);
    send_items(add_output("out"), ITEMS);
    join_group(add_queue(NEXT, "frozen", handle));
    join_group(add_queue(LAST, "healthy", handle));
    world.ports[NEXT].is_frozen = true;
    MUST(parcel_flow_settle(cast.flows[FIRST], PARCEL_FOREVER, &error));
    MUST(parcel_flow_retire(retiring, PARCEL_FOREVER, &error));
    await_finished(ITEMS - 1, MOST_MEMBERS);
    end();
}

Test(frozen_members, get_no_more_rerouted_items_than_their_window)
{
    world_run(freeze_before_a_reroute, 30);
}

static void *close_flow(void *arg)
{
    parcel_port *port = arg;
    MUST(parcel_flow_close(cast.flows[port->index], PARCEL_FOREVER, &error));
    return NULL;
}

/* The unfinished item stands for one that was forwarded to a frozen member. */
static void close_with_an_item_unfinished(uint64_t seed)
{
    parcel_port *port = &world.ports[PRODUCER];
    parcel_item *unfinished = NULL;
    begin(seed);
    parcel_queue *stuck = add_queue(FIRST, "stuck", NULL);
    MUST(parcel_flow_bind(cast.flows[PRODUCER], &(parcel_route){"other", "slow", .target = "stuck"},
                          PARCEL_FOREVER, &error));
    send_items(add_output("slow"), 1);
    while (parcel_flow_pop(stuck, &unfinished, 0, NULL) < 0)
        progress_all_but(MOST_MEMBERS);
    join_group(add_queue(FIRST, "waiting", NULL));
    send_items(add_output("out"), ITEMS);
    await_held(FIRST, "queue/waiting/held", ITEMS);
    join_group(add_queue(NEXT, "healthy", handle));
    MUST(parcel_flow_settle(cast.flows[PRODUCER], PARCEL_FOREVER, &error));
    pthread_t closer = world_spawn(close_flow, FIRST);
    await_finished(ITEMS, FIRST);
    parcel_flow_finish(unfinished, NULL);
    pthread_join(closer, NULL);
    end();
}

Test(frozen_members, hold_up_no_other_queue_of_a_closing_member)
{
    world_run(close_with_an_item_unfinished, 30);
}
