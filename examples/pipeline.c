/* A source, a group of workers and a sink, as separate programs that may start in any order.
 * Workers may join, and may be killed: the sink still gets the square of every number.
 * Each stage ends its output at the end of its input, and so they all stop by themselves.
 *
 *     pipeline STORE source COUNT      pipeline STORE worker NAME [MICROSECONDS]
 *     pipeline STORE sink COUNT        with the store's key in PARCEL_KEY */
#include <inttypes.h>
#include <parcel/flow.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PATIENCE_MS = 120000 };

static parcel_flow *flow;
static parcel_error error;

static void check(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "pipeline: %s\n", error.text);
    exit(1);
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void be_the_source(uint64_t count)
{
    parcel_output *numbers;
    check(parcel_flow_group(flow, "workers", PARCEL_LEAST_LOADED, PATIENCE_MS, &error));
    check(parcel_flow_bind(flow,
                           &(parcel_route){"work", "numbers", "workers", .flags = PARCEL_REDELIVER},
                           PATIENCE_MS, &error));
    check(parcel_flow_bind(flow, &(parcel_route){"results", "squares", "sink", .flags = 0},
                           PATIENCE_MS, &error));
    check(parcel_flow_output(flow, &(parcel_output_spec){.name = "numbers"}, &numbers, PATIENCE_MS,
                             &error));
    for (uint64_t number = 0; number < count; number++)
        check(parcel_flow_send(numbers, &(parcel_item){.key = number}, PATIENCE_MS, &error));
    check(parcel_flow_end(numbers, NULL, PATIENCE_MS, &error));
}

/* A number is finished only once the sink has its square, so that a death loses neither. */
static void finish_number(const parcel_error *failure, void *number)
{
    parcel_flow_finish(number, failure ? failure->text : NULL);
}

static void be_a_worker(const char *name, long microseconds)
{
    parcel_queue *queue;
    parcel_output *squares;
    parcel_item *number;
    int status;
    check(parcel_flow_output(flow, &(parcel_output_spec){.name = "squares"}, &squares, PATIENCE_MS,
                             &error));
    check(parcel_flow_declare(flow, &(parcel_queue_spec){name, .depth = 16}, &queue, PATIENCE_MS,
                              &error));
    check(parcel_flow_join(queue, "workers", PATIENCE_MS, &error));
    check(parcel_flow_expect_end(queue, NULL, NULL, PATIENCE_MS, &error));
    puts("ready");
    fflush(stdout);
    while ((status = parcel_flow_pop(queue, &number, PATIENCE_MS, &error)) == 0) {
        uint64_t square = number->key * number->key;
        if (microseconds > 0)
            nanosleep(&(struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000},
                      NULL);
        parcel_item result = {.key = number->key,
                              .flags = PARCEL_NOW | (number->flags & PARCEL_REDELIVERED),
                              .body = &square,
                              .body_size = sizeof square,
                              .completion = {.done = finish_number, .arg = number}};
        if (parcel_flow_send(squares, &result, PATIENCE_MS, &error) < 0)
            parcel_flow_finish(number, error.text);
    }
    check(parcel_flow_end(squares, status < 0 ? error.text : NULL, PATIENCE_MS, &error));
    check(status);
}

static int be_the_sink(uint64_t count)
{
    struct tally {
        unsigned plain, marked;
    } *tallies = calloc(count, sizeof *tallies);
    uint64_t received = 0, distinct = 0, marked = 0, wrong = 0;
    double first = 0, last = 0;
    parcel_queue *queue;
    parcel_item *item;
    int status;
    if (!tallies)
        return 1;
    check(parcel_flow_declare(flow, &(parcel_queue_spec){"sink", .depth = 1024}, &queue,
                              PATIENCE_MS, &error));
    check(parcel_flow_expect_end(queue, NULL, NULL, PATIENCE_MS, &error));
    for (; (status = parcel_flow_pop(queue, &item, PATIENCE_MS, &error)) == 0;
         parcel_flow_finish(item, NULL)) {
        struct tally *tally = &tallies[item->key % count];
        bool is_marked = item->flags & PARCEL_REDELIVERED;
        distinct += tally->plain + tally->marked == 0;
        marked += is_marked;
        ++*(is_marked ? &tally->marked : &tally->plain);
        wrong += tally->plain > 1 || *(const uint64_t *)item->body != item->key * item->key;
        last = seconds_now();
        first = received == 0 ? last : first;
        if (++received % 10000 == 0 && printf("%" PRIu64 " so far\n", received) > 0)
            fflush(stdout);
    }
    printf("%" PRIu64 " of %" PRIu64 " numbers, %" PRIu64 " wrong; %" PRIu64 " repeats, %" PRIu64
           " marked as redelivered; %" PRIu64 " a second\n",
           distinct, count, wrong, received - distinct, marked,
           last > first ? (uint64_t)((double)received / (last - first)) : 0);
    free(tallies);
    check(status);
    return distinct != count || wrong != 0;
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fprintf(stderr,
                "usage: pipeline STORE source COUNT | worker NAME [MICROSECONDS] | sink COUNT\n");
        return 2;
    }
    bool is_worker = strcmp(argv[2], "worker") == 0;
    parcel_port *port = parcel_create();
    parcel_store *store;
    int status = 0;
    check(parcel_set_job(port, 0, 1, NULL, NULL, &error));
    if (!getenv("PARCEL_LISTEN"))
        check(parcel_set(port, "listen", "127.0.0.1:0", &error));
    check(parcel_start(port, PATIENCE_MS, &error));
    check(parcel_store_connect(argv[1], getenv("PARCEL_KEY"), &store, PATIENCE_MS, &error));
    check(parcel_flow_open(port, store, "pipeline", argv[is_worker ? 3 : 2], &flow, PATIENCE_MS,
                           &error));
    if (is_worker)
        be_a_worker(argv[3], argc > 4 ? strtol(argv[4], NULL, 10) : 0);
    else if (strcmp(argv[2], "source") == 0)
        be_the_source(strtoull(argv[3], NULL, 10));
    else
        status = be_the_sink(strtoull(argv[3], NULL, 10));
    parcel_flow_close(flow, PATIENCE_MS, NULL);
    parcel_store_close(store, 0, NULL);
    parcel_close(port, PATIENCE_MS, NULL);
    return status;
}
