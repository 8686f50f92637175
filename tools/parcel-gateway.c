/* parcel-gateway: forwards a flow's items from one network to another. */
#include "base/clock.h"
#include "base/text.h"
#include "command_line.h"
#include "service.h"

#include <getopt.h>
#include <parcel/flow.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char usage[] =
    "usage: parcel-gateway --flow NAME --in OPTIONS [FLAG...] QUEUE[=OUTPUT]...\n"
    "\n"
    "Declares each QUEUE, and forwards its items along the routes of its OUTPUT, which by default\n"
    "has the same name. An item stays unfinished until its last consumer has finished it.\n"
    "It ends an output once the inputs of all its queues have ended.\n"
    "It prints \"ready\", and runs until SIGTERM or SIGINT, or until the flow is aborted.\n"
    "Both ports use the store's key as their access_key, unless they have their own.\n"
    "\n"
    "  --flow NAME       the flow to join\n"
    "  --in OPTIONS      for the port that has the queues: listen=10.0.0.1:0,provider=verbs\n"
    "  --out OPTIONS     for the port that has the outputs: provider=tcp,interface=eth0\n"
    "  --name NAME       it joins as NAME.in and NAME.out; default: gateway\n"
    "  --group GROUP     a group for its queues to join\n"
    "  --depth N         of each queue; default: 64\n"
    "  --max-hops N      fail an item that has been forwarded this often; default: 16\n"
    "  --ignore-end      keep the queues open at the end of their input, and do not pass it on\n"
    "  --store ADDRESS   default: PARCEL_STORE\n"
    "  --key-file FILE   holds the store's key; default: the key in PARCEL_KEY\n"
    "  --timeout T       for starting, and for stopping; default: 30 s\n";

enum { IN, OUT, SIDES };
enum { SLICE_MS = 200 };

static struct {
    const char *flow, *name, *group, *store, *key_file, *options[SIDES];
    uint64_t depth, max_hops;
    int timeout_ms;
    bool ignores_end;
    parcel_port *ports[SIDES];
    parcel_flow *flows[SIDES];
    _Atomic uint64_t give_up_at; /* on items that cannot go on; 0 until it is stopping */
} gateway = {.name = "gateway", .options = {NULL, ""}, .depth = 64, .timeout_ms = 30000};

struct outlet {
    char name[128];
    parcel_output *output;
    _Atomic unsigned open_queues;
};

struct relay {
    parcel_queue *queue;
    struct outlet *outlet; /* which others may share */
    pthread_t thread, retirer;
    parcel_error failure; /* of retiring; its code is 0 if there was none */
};

static void check(int status, const parcel_error *error)
{
    if (status < 0)
        tool_fail(1, "%s", error->text);
}

static void apply_options(parcel_port *port, const char *flag, const char *list)
{
    parcel_error error;
    char *copy = strdup(list);
    char *rest = copy;
    for (char *value; rest && (value = strsep(&rest, ",")) != NULL;) {
        const char *name = strsep(&value, "=");
        if (!value && name[strspn(name, " \t\r\n")])
            flag_refuse(flag, list, "options such as provider=tcp, with commas between");
        if (value && parcel_set(port, name, value, &error) < 0)
            tool_fail(STATUS_USAGE, "%s: %s", flag, error.text);
    }
    free(copy);
}

static bool is_set(parcel_port *port, const char *option)
{
    char value[sizeof "none"];
    return parcel_get(port, option, value, sizeof value) < 0 || strcmp(value, "none") != 0;
}

static void open_side(int side, parcel_store *store, const char *key)
{
    parcel_error error = {.text = "out of memory"};
    char member[128];
    parcel_port *port = gateway.ports[side] = parcel_create();
    check(port ? parcel_set_job(port, 0, 1, NULL, NULL, &error) : PARCEL_ENOMEM, &error);
    check(parcel_set(port, "pollers", "1", &error), &error);
    apply_options(port, side == IN ? "--in" : "--out", gateway.options[side]);
    if (!is_set(port, "access_key") && !is_set(port, "access_key_file") && !is_set(port, "ca_file"))
        check(parcel_set(port, "access_key", key, &error), &error);
    check(parcel_start(port, gateway.timeout_ms, &error), &error);
    if (side == IN && parcel_get(port, "address", member, sizeof member) < 0)
        tool_fail(STATUS_USAGE, "--in needs listen=HOST:PORT, for producers to connect to");
    snprintf(member, sizeof member, "%s.%s", gateway.name, side == IN ? "in" : "out");
    check(parcel_flow_open(port, store, gateway.flow, member, &gateway.flows[side],
                           gateway.timeout_ms, &error),
          &error);
}

/* It waits for room and for the wiring as long as the gateway runs, which is the back-pressure. */
static void forward(const struct relay *relay, parcel_item *item)
{
    parcel_error error;
    int status;
    do
        status = parcel_flow_forward(relay->outlet->output, item, SLICE_MS, &error);
    while ((status == PARCEL_ETIMEDOUT || status == PARCEL_ENOENT) &&
           (gateway.give_up_at == 0 || clock_now() < gateway.give_up_at));
    if (status < 0)
        parcel_flow_finish(item, error.text);
}

/* Its consumers find any failure upstream for themselves, through parcel_flow_feed. */
static void pass_end_on(const struct relay *relay)
{
    parcel_error error;
    int status;
    do
        status = parcel_flow_end(relay->outlet->output, NULL, gateway.timeout_ms, &error);
    while (status == PARCEL_ETIMEDOUT && gateway.give_up_at == 0);
    if (status < 0)
        tool_warn("cannot pass the end of input on: %s", error.text);
}

static bool is_end(int status)
{
    return status == PARCEL_END_OF_INPUT || status == PARCEL_EPEER || status == PARCEL_EREMOTE ||
           status == PARCEL_ESTORE || status == PARCEL_ESTATE;
}

/* For a queue whose input has ended: whether it has been retired, or the flow has failed. */
static bool has_stopped(void *queue)
{
    parcel_item *none = NULL;
    return !is_end(parcel_flow_pop(queue, &none, 0, NULL));
}

static void *run_relay(void *arg)
{
    const struct relay *relay = arg;
    parcel_item *item = NULL;
    parcel_error error;
    int status;
    while ((status = parcel_flow_pop(relay->queue, &item, PARCEL_FOREVER, &error)) == 0)
        forward(relay, item);
    if (is_end(status)) {
        if (--relay->outlet->open_queues == 0)
            pass_end_on(relay);
        parcel_wait(gateway.ports[IN], has_stopped, relay->queue, PARCEL_FOREVER, NULL);
        status = parcel_flow_pop(relay->queue, &item, 0, NULL);
    }
    if (status != PARCEL_ECLOSED)
        kill(getpid(), SIGTERM); /* closing will say why */
    return NULL;
}

/* `outlets` has room for one more, and all after those in use are zeroes. */
static struct outlet *outlet_for(struct outlet *outlets, const char *given)
{
    parcel_error error;
    char name[sizeof outlets->name];
    if (!text_trim(given, name, sizeof name))
        tool_fail(STATUS_USAGE, "\"%.80s...\" is too long to name an output", given);
    while (outlets->output && strcmp(outlets->name, name) != 0)
        outlets++;
    if (!outlets->output)
        check(parcel_flow_output(gateway.flows[OUT],
                                 &(parcel_output_spec){name, .max_hops = gateway.max_hops},
                                 &outlets->output, gateway.timeout_ms, &error),
              &error);
    memcpy(outlets->name, name, sizeof name);
    outlets->open_queues++;
    return outlets;
}

static void open_relay(struct relay *relay, struct outlet *outlets, char *output)
{
    parcel_error error;
    const char *queue = strsep(&output, "=");
    relay->outlet = outlet_for(outlets, output ? output : queue);
    check(parcel_flow_declare(gateway.flows[IN],
                              &(parcel_queue_spec){queue, .depth = gateway.depth}, &relay->queue,
                              gateway.timeout_ms, &error),
          &error);
    check(parcel_flow_feed(relay->queue, relay->outlet->output, gateway.timeout_ms, &error),
          &error);
    if (gateway.group)
        check(parcel_flow_join(relay->queue, gateway.group, gateway.timeout_ms, &error), &error);
    if (!gateway.ignores_end)
        check(parcel_flow_expect_end(relay->queue, NULL, NULL, gateway.timeout_ms, &error), &error);
}

static void ignore_change(const char *key, const void *value, size_t size, void *arg)
{
    (void)key, (void)value, (void)size, (void)arg;
}

/* Nothing is watched, so the wait ends only with the connection. */
static void *report_lost_store(void *store)
{
    parcel_error error;
    if (parcel_store_changes(store, ignore_change, NULL, PARCEL_FOREVER, &error) == PARCEL_ESTORE)
        tool_warn("%s; items go on along the last wiring", error.text);
    return NULL;
}

static void take_flags(int argc, char **argv)
{
    const char **texts[] = {&gateway.flow,    &gateway.options[IN], &gateway.options[OUT],
                            &gateway.name,    &gateway.group,       &gateway.store,
                            &gateway.key_file};
    static const struct option flags[] = {
        {"flow", required_argument, NULL, 0},     {"in", required_argument, NULL, 1},
        {"out", required_argument, NULL, 2},      {"name", required_argument, NULL, 3},
        {"group", required_argument, NULL, 4},    {"store", required_argument, NULL, 5},
        {"key-file", required_argument, NULL, 6}, {"key", required_argument, NULL, 'K'},
        {"depth", required_argument, NULL, 'd'},  {"max-hops", required_argument, NULL, 'm'},
        {"ignore-end", no_argument, NULL, 'e'},   {"timeout", required_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},         {0}};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag < (int)count_of(texts))
            *texts[flag] = optarg;
        else if (flag == 'd')
            gateway.depth = flag_count("--depth", optarg, 1, 1 << 24);
        else if (flag == 'm')
            gateway.max_hops = flag_count("--max-hops", optarg, 1, UINT8_MAX);
        else if (flag == 'e')
            gateway.ignores_end = true;
        else if (flag == 't')
            gateway.timeout_ms = (int)(flag_duration("--timeout", optarg) / MILLISECOND);
        else if (flag == 'K')
            flag_refuse_key();
        else
            usage_exit(usage, flag == 'h');
    }
    if (!gateway.flow || !gateway.options[IN] || optind == argc)
        tool_fail(STATUS_USAGE, "it needs --flow, --in and a queue: see --help");
}

static void *retire(void *arg)
{
    struct relay *relay = arg;
    relay->failure.code = parcel_flow_retire(relay->queue, gateway.timeout_ms, &relay->failure);
    return NULL;
}

/* The queues retire together, since any may wait for a silent consumer. Returns the first failure.
 */
static int stop(struct relay *relays, int count, parcel_error *error)
{
    int status = 0;
    gateway.give_up_at = clock_now() + (uint64_t)gateway.timeout_ms / 2 * MILLISECOND;
    for (struct relay *relay = relays; relay < relays + count; relay++)
        if (pthread_create(&relay->retirer, NULL, retire, relay) != 0)
            tool_fail(1, "cannot start a thread");
    for (struct relay *relay = relays; relay < relays + count; relay++) {
        pthread_join(relay->retirer, NULL);
        pthread_join(relay->thread, NULL);
        if (status == 0 && (status = relay->failure.code) < 0)
            *error = relay->failure;
    }
    for (int side = SIDES - 1; side >= 0; side--)
        if (parcel_flow_close(gateway.flows[side], gateway.timeout_ms, status == 0 ? error : NULL) <
            0)
            status = -1;
    for (int side = SIDES - 1; side >= 0; side--)
        parcel_close(gateway.ports[side], gateway.timeout_ms, NULL);
    return status;
}

int main(int argc, char **argv)
{
    parcel_error error = {.text = "out of memory"};
    parcel_store *store = NULL;
    take_flags(argc, argv);
    sigset_t endings = block_endings();
    const char *key = access_key_or_exit(gateway.key_file);
    check(parcel_store_connect(store_address_or_exit(gateway.store), key, &store,
                               gateway.timeout_ms, &error),
          &error);
    for (int side = 0; side < SIDES; side++)
        open_side(side, store, key);
    int count = argc - optind;
    struct relay *relays = calloc((size_t)count, sizeof *relays);
    struct outlet *outlets = calloc((size_t)count, sizeof *outlets);
    if (!relays || !outlets)
        tool_fail(1, "out of memory");
    for (int i = 0; i < count; i++)
        open_relay(&relays[i], outlets, argv[optind + i]);
    for (int i = 0; i < count; i++)
        if (pthread_create(&relays[i].thread, NULL, run_relay, &relays[i]) != 0)
            tool_fail(1, "cannot start a thread");
    pthread_t reporter;
    if (pthread_create(&reporter, NULL, report_lost_store, store) != 0)
        tool_fail(1, "cannot start a thread");
    announce_and_await("ready", &endings);
    parcel_store_abort(store);
    pthread_join(reporter, NULL);
    parcel_store_close(store, 0, NULL);
    int status = stop(relays, count, &error);
    free(relays);
    free(outlets);
    check(status, &error);
    return 0;
}
