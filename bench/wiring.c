/* What a flow's outputs and queues cost when there are few, and when there are many:
 *
 *     parcel-run -n 2 parcel-bench-wiring 1000 10000
 *
 * Rank 1 declares the queues, and rank 0 binds the routes and opens the outputs, sends an item
 * along each route, and ends the outputs. The times are for one route. */
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <parcel/flow.h>
#include <stdlib.h>

enum { PATIENCE_MS = 600000, MOST_ROUTES = 100000, STEPS = 4 };

static const struct shape {
    const char *name;
    bool has_many_outputs, has_many_queues;
} shapes[] = {{"pairs", true, true}, {"fan-in", true, false}, {"fan-out", false, true}};

static parcel_port *port;
static parcel_error error;
static size_t ends;

static void check(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "parcel-bench-wiring: %s\n", error.text);
    exit(1);
}

static struct words name_of(size_t index)
{
    struct words name;
    snprintf(name.text, sizeof name.text, "n%zu", index);
    return name;
}

static void consume(parcel_item *item, void *arg)
{
    (void)arg;
    parcel_flow_finish(item, NULL);
}

static void count_end(const parcel_error *failure, void *arg)
{
    (void)arg;
    check(failure ? fail(&error, failure->code, "%s", failure->text) : 0);
    ends++;
}

static bool have_ended(void *count)
{
    return ends == *(const size_t *)count;
}

static void declare(parcel_flow *flow, size_t index)
{
    parcel_queue *queue = NULL;
    struct words name = name_of(index);
    check(parcel_flow_declare(flow, &(parcel_queue_spec){name.text, 16, .handler = consume}, &queue,
                              PATIENCE_MS, &error));
    check(parcel_flow_expect_end(queue, count_end, NULL, PATIENCE_MS, &error));
}

static void bind_route(parcel_flow *flow, const struct shape *shape, size_t index)
{
    struct words name = name_of(index);
    parcel_route route = {name.text, shape->has_many_outputs ? name.text : "n0",
                          .target = shape->has_many_queues ? name.text : "n0"};
    check(parcel_flow_bind(flow, &route, PATIENCE_MS, &error));
}

static double end_step(uint64_t *began, size_t count)
{
    uint64_t then = *began;
    check(parcel_barrier(port, PATIENCE_MS, &error));
    *began = clock_now();
    return (double)(*began - then) / MICROSECOND / (double)count;
}

static void measure(parcel_flow *flow, const struct shape *shape, size_t count)
{
    static parcel_output *outputs[MOST_ROUTES];
    bool produces = parcel_rank(port) == 0;
    size_t queue_count = produces ? 0 : shape->has_many_queues ? count : 1;
    size_t output_count = !produces ? 0 : shape->has_many_outputs ? count : 1;
    double times[STEPS];
    uint64_t began = 0;
    ends = 0;
    end_step(&began, count);
    for (size_t i = 0; i < queue_count; i++)
        declare(flow, i);
    times[0] = end_step(&began, count);
    for (size_t i = 0; i < count && produces; i++)
        bind_route(flow, shape, i);
    times[1] = end_step(&began, count);
    for (size_t i = 0; i < output_count; i++) {
        check(parcel_flow_output(flow, &(parcel_output_spec){.name = name_of(i).text}, &outputs[i],
                                 PATIENCE_MS, &error));
        check(parcel_flow_send(outputs[i], &(parcel_item){.key = i}, PATIENCE_MS, &error));
    }
    times[2] = end_step(&began, count);
    for (size_t i = 0; i < output_count; i++)
        check(parcel_flow_end(outputs[i], NULL, PATIENCE_MS, &error));
    check(parcel_wait(port, have_ended, &queue_count, PATIENCE_MS, &error));
    check(parcel_flow_close(flow, PATIENCE_MS, &error));
    times[3] = end_step(&began, count);
    if (produces)
        printf("%-8s %8zu %10.1f %10.1f %10.1f %10.1f\n", shape->name, count, times[0], times[1],
               times[2], times[3]);
}

int main(int argc, char **argv)
{
    parcel_store *store = NULL;
    size_t flows = 0;
    port = parcel_create();
    check(port ? parcel_set(port, "min_ranks", "2", &error) : PARCEL_ENOMEM);
    check(parcel_start(port, PATIENCE_MS, &error));
    check(parcel_store_of(port, &store, PATIENCE_MS, &error));
    if (parcel_rank(port) == 0)
        printf("%-8s %8s %10s %10s %10s %10s\n", "shape", "routes", "declare us", "bind us",
               "open us", "end us");
    for (int i = 1; i < argc; i++) {
        uint64_t count = 0;
        if (!text_parse_count(argv[i], &count) || count < 1 || count > MOST_ROUTES)
            check(fail(&error, PARCEL_EINVAL, "each argument must be a count, up to %d",
                       MOST_ROUTES));
        for (const struct shape *shape = shapes; shape < shapes + count_of(shapes); shape++) {
            parcel_flow *flow = NULL;
            check(parcel_flow_open(port, store, name_of(flows++).text,
                                   name_of(parcel_rank(port)).text, &flow, PATIENCE_MS, &error));
            measure(flow, shape, count);
        }
    }
    check(parcel_close(port, PATIENCE_MS, &error));
    return 0;
}
