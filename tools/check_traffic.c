/* Each piece holds a pattern made from its sender's rank and its size, which the receiver checks.
 */
#include "check_traffic.h"

#include "base/clock.h"
#include "base/error.h"
#include "command_line.h"
#include "pattern.h"

#include <stdlib.h>

enum { VERIFY, FETCH, COUNT, ECHO };
enum { BATCH = 1000, ROUND_TRIPS = 200, LARGE_SENDS = 8, MOST_CHUNKS = 8192 };
#define LARGE (4 * MIB)

static const struct shape {
    const char *name;
    size_t body, chunk, chunks;
    bool is_lent, is_of_pool;
    parcel_action action;
} shapes[] = {
    {"an injected parcel", .body = 8},
    {"an eager body", .body = 1500},
    {"an eager chunk", .body = 8, .chunk = 1024, .chunks = 1, .is_lent = true},
    {"a middling chunk", .body = 8, .chunk = 48 * KIB, .chunks = 1, .is_lent = true},
    {"a copied rendezvous", .body = 200 * KIB},
    {"a rendezvous from the heap", .chunk = LARGE, .chunks = 1, .is_lent = true},
    {"a rendezvous from the pool", .chunk = 32 * KIB, .chunks = 1, .is_lent = true,
     .is_of_pool = true},
    {"a list of many chunks", .chunk = 40, .chunks = MOST_CHUNKS, .is_lent = true},
    {"a fetch", .chunk = LARGE, .chunks = 1, .is_lent = true, .action = FETCH},
};

struct traffic {
    parcel_port *port;
    void *bodies[count_of(shapes)], *chunks[count_of(shapes)]; /* lent until the port closes */
    parcel_chunk list[MOST_CHUNKS];
    uint64_t counted; /* of the batch that is coming */
    unsigned char *window, *put, *got;
    uint64_t old;
};

static void *allocate(size_t size)
{
    void *memory = calloc(1, size + 1);
    if (!memory)
        tool_fail(1, "out of memory");
    return memory;
}

/* ---- The receiver ---- */

static void answer(parcel *request, bool is_right)
{
    if (is_right)
        parcel_reply(request, &(parcel_message){0}, NULL);
    else
        parcel_reply_error(request, "WRONG BYTES arrived");
}

static void verify(parcel *p, void *arg)
{
    (void)arg;
    bool is_right = pattern_holds(parcel_body(p), parcel_body_size(p), parcel_source(p));
    for (size_t i = 0; i < parcel_chunk_count(p); i++)
        is_right &=
            pattern_holds(parcel_chunks(p)[i].data, parcel_chunks(p)[i].size, parcel_source(p));
    answer(p, is_right);
}

struct fetch {
    parcel *kept;
    unsigned char bytes[LARGE];
};

static void fetched(const parcel_error *error, void *arg)
{
    struct fetch *fetch = arg;
    if (error)
        parcel_reply_error(fetch->kept, error->text);
    else
        answer(fetch->kept, pattern_holds(fetch->bytes, LARGE, parcel_source(fetch->kept)));
    parcel_release(fetch->kept);
    free(fetch);
}

static void start_fetch(parcel *p, void *arg)
{
    (void)arg;
    parcel_error error;
    struct fetch *fetch = allocate(sizeof *fetch);
    parcel_chunk into = parcel_chunk_of(fetch->bytes, LARGE);
    if ((fetch->kept = parcel_keep(p)) == NULL)
        tool_fail(1, "out of memory");
    if (parcel_fetch(fetch->kept, &into, 1, &(parcel_completion){fetched, NULL, fetch}, &error) < 0)
        fetched(&error, fetch);
}

/* Parcels that come out of order are not counted. A call ends the batch. */
static void count(parcel *p, void *arg)
{
    struct traffic *traffic = arg;
    if (!parcel_wants_reply(p)) {
        traffic->counted += memcmp(parcel_body(p), &traffic->counted, sizeof traffic->counted) == 0;
        return;
    }
    answer(p, traffic->counted == BATCH);
    traffic->counted = 0;
}

static void echo(parcel *p, void *arg)
{
    (void)arg;
    answer(p, true);
}

struct traffic *traffic_create(parcel_port *port)
{
    struct traffic *traffic = allocate(sizeof *traffic);
    traffic->port = port;
    traffic->window = allocate(LARGE + sizeof(uint64_t));
    traffic->put = allocate(LARGE);
    traffic->got = allocate(LARGE);
    if (parcel_on(port, VERIFY, verify, NULL) < 0 || parcel_on(port, COUNT, count, traffic) < 0 ||
        parcel_on(port, ECHO, echo, NULL) < 0 || parcel_on_body(port, FETCH, start_fetch, NULL) < 0)
        tool_fail(1, "out of memory");
    return traffic;
}

void traffic_destroy(struct traffic *traffic)
{
    for (size_t i = 0; i < count_of(shapes); i++) {
        free(traffic->bodies[i]);
        if (!shapes[i].is_of_pool)
            free(traffic->chunks[i]);
    }
    free(traffic->window);
    free(traffic->put);
    free(traffic->got);
    free(traffic);
}

int traffic_expose(struct traffic *traffic, parcel_rkey *rkey, parcel_error *error)
{
    parcel_port *port = traffic->port;
    parcel_window *window = NULL;
    for (size_t i = 0; i < count_of(shapes); i++) {
        traffic->bodies[i] = allocate(shapes[i].body);
        traffic->chunks[i] =
            shapes[i].is_of_pool ? parcel_alloc(port, shapes[i].chunk) : allocate(shapes[i].chunk);
        if (!traffic->chunks[i])
            return fail(error, PARCEL_ENOMEM, "the pool has no room: raise pool_max");
        pattern_fill(traffic->bodies[i], shapes[i].body, parcel_rank(port));
        pattern_fill(traffic->chunks[i], shapes[i].chunk, parcel_rank(port));
    }
    pattern_fill(traffic->put, LARGE, parcel_rank(port));
    parcel_window_spec spec = {.memory = traffic->window,
                               .size = LARGE + sizeof(uint64_t),
                               .access = PARCEL_RMA_READ | PARCEL_RMA_WRITE | PARCEL_RMA_ATOMIC};
    int status = parcel_window_expose(port, &spec, &window, error);
    if (status == 0)
        *rkey = parcel_window_rkey(window);
    return status;
}

/* ---- The sender ---- */

static void ignore(const parcel_error *error, void *arg)
{
    (void)error, (void)arg; /* the call says the same */
}

static int call(struct traffic *traffic, parcel_message message, parcel_error *error)
{
    return parcel_call_wait(traffic->port, &message, NULL, CHECK_PATIENCE_MS, error);
}

static parcel_message message_of(struct traffic *traffic, size_t index, parcel_peer peer)
{
    const struct shape *shape = &shapes[index];
    for (size_t i = 0; i < shape->chunks; i++)
        traffic->list[i] = parcel_chunk_of(traffic->chunks[index], shape->chunk);
    return (parcel_message){.to = peer,
                            .action = shape->action,
                            .body = traffic->bodies[index],
                            .body_size = shape->body,
                            .chunks = traffic->list,
                            .chunk_count = shape->chunks,
                            .completion.done = shape->is_lent ? ignore : NULL};
}

static int check_batch(struct traffic *traffic, parcel_peer peer, parcel_error *error)
{
    int status = 0;
    for (uint64_t i = 0; status == 0 && i < BATCH; i++)
        status =
            parcel_send_wait(traffic->port, peer, COUNT, &i, sizeof i, CHECK_PATIENCE_MS, error);
    return status < 0 ? status
                      : call(traffic, (parcel_message){.to = peer, .action = COUNT}, error);
}

static int use_remote(struct traffic *traffic, parcel_remote *remote, parcel_error *error)
{
    enum { MS = CHECK_PATIENCE_MS };
    parcel_atomic swap = {PARCEL_SWAP, LARGE, .operand = 41};
    parcel_atomic add = {PARCEL_FETCH_ADD, LARGE, .operand = 1, .result = &traffic->old};
    memset(traffic->got, 0, LARGE);
    traffic->old = 0;
    if (parcel_rma_put(remote, 0, traffic->put, LARGE, MS, error) < 0 ||
        parcel_rma_atomic(remote, &swap, MS, error) < 0 ||
        parcel_remote_flush(remote, MS, error) < 0 ||
        parcel_rma_get(remote, 0, traffic->got, LARGE, MS, error) < 0 ||
        parcel_rma_atomic(remote, &add, MS, error) < 0 ||
        parcel_remote_flush(remote, MS, error) < 0)
        return error->code;
    return memcmp(traffic->got, traffic->put, LARGE) == 0 && traffic->old == swap.operand
               ? 0
               : fail(error, PARCEL_EREMOTE, "WRONG BYTES came back");
}

static int check_window(struct traffic *traffic, parcel_peer peer, const parcel_rkey *rkey,
                        parcel_error *error)
{
    parcel_remote *remote = NULL;
    int status = parcel_remote_open(traffic->port, peer, 0, rkey, &remote, error);
    if (status == 0)
        status = use_remote(traffic, remote, error);
    parcel_remote_close(remote);
    return status;
}

static int measure(struct traffic *traffic, parcel_peer peer, struct speeds *speeds,
                   parcel_error *error)
{
    parcel_message small = {.to = peer, .action = ECHO};
    parcel_chunk chunk = parcel_chunk_of(traffic->put, LARGE);
    parcel_message large = {
        .to = peer, .action = ECHO, .chunks = &chunk, .chunk_count = 1, .completion.done = ignore};
    int status = 0;
    uint64_t start = clock_now();
    for (int i = 0; status == 0 && i < ROUND_TRIPS; i++)
        status = call(traffic, small, error);
    uint64_t middle = clock_now();
    for (int i = 0; status == 0 && i < LARGE_SENDS; i++)
        status = call(traffic, large, error);
    *speeds = (struct speeds){(double)(middle - start) / MICROSECOND / ROUND_TRIPS,
                              (double)(LARGE * LARGE_SENDS) / (double)(clock_now() - middle)};
    return status;
}

int traffic_check(struct traffic *traffic, parcel_peer peer, const parcel_rkey *rkey,
                  struct speeds *speeds, parcel_error *error)
{
    parcel_error cause;
    for (size_t i = 0; i < count_of(shapes); i++)
        if (call(traffic, message_of(traffic, i, peer), &cause) < 0)
            return fail(error, cause.code, "%s failed: %s", shapes[i].name, cause.text);
    if (check_batch(traffic, peer, &cause) < 0)
        return fail(error, cause.code, "a batch failed: %s", cause.text);
    if (check_window(traffic, peer, rkey, &cause) < 0)
        return fail(error, cause.code, "one-sided operations failed: %s", cause.text);
    return measure(traffic, peer, speeds, error);
}
