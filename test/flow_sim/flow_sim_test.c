/* Two producers feed workers, while a director rebinds, pauses and clears their route, and workers
 * join, retire and die. A ledger checks what becomes of every item. */
#include "world.h"

#include "pattern.h"

#include <criterion/criterion.h>

enum { PRODUCERS = 2, WORKERS = 5, ITEMS_EACH = 40, MOST_HELD = 3 };
enum { DIRECTOR = PRODUCERS + WORKERS, STEADY = PRODUCERS }; /* a worker that is always there */

static struct ledger {
    struct item {
        uint64_t accepted_at; /* a turn */
        unsigned plain_takes, marked_takes, finishes, outcomes, releases;
        bool is_plain; /* it has no completion, so only its failure is told */
        unsigned char bytes[200];
    } items[PRODUCERS * ITEMS_EACH];
    uint64_t cleared_before; /* the turn at which the last completed clear began */
    unsigned producers_left, deaths, clears;
    uint64_t most_depth; /* a deep queue gets its small items in batches */
    uint64_t plainness;  /* in quarters of the items */
    bool redelivers, is_paused, must_retire[MOST_MEMBERS];
} ledger;
static uint64_t outcomes_by_code[32], redeliveries;
static const char *const names[MOST_MEMBERS] = {"p0", "p1", "w0", "w1",
                                                "w2", "w3", "w4", "director"};

/* ---- Producers ---- */

static void on_outcome(const parcel_error *error, void *arg)
{
    struct item *item = arg;
    int code = error ? error->code : 0;
    REQUIRE(item->outcomes++ == 0 && item->releases == 0, "an item had two outcomes");
    REQUIRE(code != 0 || item->finishes > 0, "an item succeeded that nobody had finished");
    REQUIRE(code == 0 || (code == PARCEL_ECANCELED && ledger.clears > 0) ||
                (code == PARCEL_EPEER && ledger.deaths > 0 &&
                 (!ledger.redelivers || strstr(error->text, "; and route"))) ||
                (code == PARCEL_ENOENT && item->plain_takes == 0),
            "an item failed wrongly: %s", error->text);
    outcomes_by_code[-code]++;
}

static void on_release(void *arg)
{
    struct item *item = arg;
    REQUIRE(item->outcomes == 1 && item->releases++ == 0, "an item was released twice, or early");
    memset(item->bytes, 0, sizeof item->bytes);
}

static void on_failure(const parcel_item *sent, const parcel_item *answer,
                       const parcel_error *error, void *arg)
{
    struct item *item = &ledger.items[sent->key];
    (void)arg;
    REQUIRE(error && !answer && pattern_holds(sent->body, sent->body_size, sent->key),
            "a listener was told the wrong thing");
    if (item->is_plain)
        on_outcome(error, item);
}

static void account_for(struct item *item)
{
    if (item->is_plain && item->outcomes == 0)
        on_outcome(NULL, item);
    if (item->is_plain)
        on_release(item);
    REQUIRE(item->outcomes == 1, "a flush returned before an item's outcome");
}

static void *produce(void *arg)
{
    parcel_port *port = arg;
    parcel_flow *flow = world_join(port, names[port->index]);
    parcel_output *output = NULL;
    parcel_error error;
    REQUIRE(parcel_flow_output(flow, &(parcel_output_spec){"out", .listener = on_failure}, &output,
                               PARCEL_FOREVER, &error) == 0,
            "%s", error.text);
    for (uint64_t key = port->index * ITEMS_EACH; key < (port->index + 1) * ITEMS_EACH; key++) {
        struct item *item = &ledger.items[key];
        parcel_chunk chunk = {.data = item->bytes, .size = sizeof item->bytes};
        pattern_fill(item->bytes, sizeof item->bytes, key);
        parcel_item sent = {key, .chunks = &chunk, .chunk_count = below(2),
                            .completion = {on_outcome, on_release, item}};
        item->is_plain = below(4) < ledger.plainness;
        if (item->is_plain) {
            sent = (parcel_item){key, .body = item->bytes, .body_size = below(2) ? 8 : below(120)};
            pattern_fill(item->bytes, sent.body_size, key);
        }
        REQUIRE(parcel_flow_send(output, &sent, PARCEL_FOREVER, &error) == 0, "%s", error.text);
        REQUIRE(!ledger.is_paused, "a paused route took an item");
        item->accepted_at = world.turns;
        if (ledger.most_depth < ITEMS_EACH || key % ITEMS_EACH == 0 || below(ITEMS_EACH) == 0)
            port_spin(port, below(ledger.most_depth));
    }
    REQUIRE(parcel_flow_flush(flow, PARCEL_FOREVER, &error) == 0, "%s", error.text);
    for (size_t key = port->index * ITEMS_EACH; key < (port->index + 1) * ITEMS_EACH; key++)
        account_for(&ledger.items[key]);
    REQUIRE(parcel_flow_close(flow, PARCEL_FOREVER, &error) == 0, "%s", error.text);
    ledger.producers_left--;
    return NULL;
}

/* ---- Workers ---- */

static void note_taking(const parcel_port *port, const parcel_item *taken)
{
    struct item *item = &ledger.items[taken->key];
    bool is_marked = taken->flags & PARCEL_REDELIVERED;
    if (port->is_dead)
        return;
    REQUIRE(pattern_holds(taken->body, taken->body_size, taken->key) &&
                (taken->chunk_count == 0 ||
                 pattern_holds(taken->chunks->data, taken->chunks->size, taken->key)),
            "an item was damaged");
    REQUIRE(item->accepted_at >= ledger.cleared_before,
            "an item from before a clear appeared after it");
    REQUIRE(is_marked ? ledger.redelivers && ledger.deaths > 0
                      : item->plain_takes + item->marked_takes == 0,
            "an item was doubled, or wrongly marked");
    ++*(is_marked ? &item->marked_takes : &item->plain_takes);
    redeliveries += is_marked;
}

static void finish(const parcel_port *port, parcel_item *item)
{
    ledger.items[item->key].finishes += !port->is_dead;
    parcel_flow_finish(item, NULL);
}

static void handle(parcel_item *item, void *port)
{
    note_taking(port, item);
    finish(port, item);
}

/* It holds a few items, and finishes them in any order. */
static void serve(parcel_port *port, parcel_queue *queue, bool pops)
{
    parcel_item *held[MOST_HELD];
    size_t count = 0;
    while (count > 0 ||
           (!port->is_dead && !ledger.must_retire[port->index] && ledger.producers_left > 0)) {
        if (pops && count < MOST_HELD && parcel_flow_pop(queue, &held[count], 0, NULL) == 0)
            note_taking(port, held[count++]);
        port_spin(port, 0);
        if (count > 0 && below(2)) {
            size_t chosen = below(count--);
            finish(port, held[chosen]);
            held[chosen] = held[count];
        }
    }
}

static void *work(void *arg)
{
    parcel_port *port = arg;
    parcel_queue *queue = NULL;
    parcel_error error;
    port_spin(port, port->index == STEADY ? 0 : below(100));
    parcel_flow *flow = world_join(port, names[port->index]);
    parcel_queue_spec spec = {names[port->index], 1 + below(ledger.most_depth),
                              .handler = below(2) ? handle : NULL, .arg = port};
    if (flow && parcel_flow_declare(flow, &spec, &queue, PARCEL_FOREVER, NULL) == 0 &&
        parcel_flow_join(queue, "keyed", PARCEL_FOREVER, NULL) == 0 &&
        parcel_flow_join(queue, "loaded", PARCEL_FOREVER, NULL) == 0)
        serve(port, queue, !spec.handler);
    REQUIRE(parcel_flow_close(flow, PARCEL_FOREVER, &error) == 0 || port->is_dead, "%s",
            error.text);
    while (ledger.producers_left > 0 && !port->is_dead) /* as parcel_close would flush its guests */
        port_spin(port, 0);
    return NULL;
}

/* ---- The director ---- */

static int clear(parcel_flow *flow, parcel_error *error)
{
    bool pauses = below(2);
    int status = pauses ? parcel_flow_pause(flow, "step", PARCEL_FOREVER, error) : 0;
    uint64_t began = world.turns;
    ledger.is_paused = pauses;
    ledger.clears++;
    if (status == 0)
        status = parcel_flow_clear(flow, "step", PARCEL_FOREVER, error);
    ledger.cleared_before = began;
    ledger.is_paused = false;
    return status < 0 ? status : parcel_flow_resume(flow, "step", PARCEL_FOREVER, error);
}

static int rebind(parcel_flow *flow, parcel_error *error)
{
    static const char *const targets[] = {"keyed", "loaded", "w0"};
    parcel_route route = {"route", "out", targets[below(3)], "step",
                          .flags = ledger.redelivers ? PARCEL_REDELIVER : 0};
    if (below(4) == 0)
        parcel_flow_unbind(flow, "route", PARCEL_FOREVER, NULL);
    return parcel_flow_bind(flow, &route, PARCEL_FOREVER, error);
}

static void direct(parcel_port *port)
{
    parcel_error error;
    parcel_flow *flow = world_join(port, names[port->index]);
    unsigned troubles =
        (unsigned)below(16); /* a bit for each kind, so that each is also seen alone */
    int status = rebind(flow, &error);
    if (status == 0 &&
        (status = parcel_flow_group(flow, "keyed", PARCEL_BY_KEY, PARCEL_FOREVER, &error)) == 0)
        status = parcel_flow_group(flow, "loaded", PARCEL_LEAST_LOADED, PARCEL_FOREVER, &error);
    while (status == 0 && ledger.producers_left > 0) {
        unsigned trouble = troubles & 1U << below(4);
        size_t victim = STEADY + 1 + below(WORKERS - 1);
        port_spin(port, below(40));
        ledger.must_retire[victim] |= trouble == 4;
        ledger.deaths += trouble == 8;
        if (trouble == 8)
            port_kill(&world.ports[victim]);
        status = trouble == 1 ? rebind(flow, &error) : trouble == 2 ? clear(flow, &error) : 0;
    }
    REQUIRE(status == 0 && parcel_flow_close(flow, PARCEL_FOREVER, &error) == 0, "%s", error.text);
}

static void run_schedule(uint64_t seed)
{
    pthread_t threads[DIRECTOR];
    world_begin(seed);
    ledger = (struct ledger){.producers_left = PRODUCERS,
                             .redelivers = below(3) > 0,
                             .plainness = below(5),
                             .most_depth = below(3) ? 12 : 4 * ITEMS_EACH};
    for (size_t index = 0; index < DIRECTOR; index++)
        threads[index] = world_spawn(index < PRODUCERS ? produce : work, index);
    direct(&world.ports[DIRECTOR]);
    for (size_t index = 0; index < DIRECTOR; index++)
        pthread_join(threads[index], NULL);
    world_end();
    for (size_t key = 0; key < count_of(ledger.items); key++)
        REQUIRE(ledger.items[key].releases == 1, "an item was never released");
}

Test(flow_simulation, no_item_is_lost_or_doubled)
{
    uint64_t count = world_run(run_schedule, 300);
    printf("%d schedules: %d items finished, %d redelivered, %d cleared, %d failed by a death\n",
           (int)count, (int)outcomes_by_code[0], (int)redeliveries,
           (int)outcomes_by_code[-PARCEL_ECANCELED], (int)outcomes_by_code[-PARCEL_EPEER]);
    cr_assert(count < 100 || (redeliveries > 0 && outcomes_by_code[-PARCEL_ECANCELED] > 0 &&
                              outcomes_by_code[-PARCEL_EPEER] > 0));
}
