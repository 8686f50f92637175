/* pingpong and stream: rank 0 runs rounds, and rank 1 answers from its handlers.
 *
 * A small payload is a copied body, which its handler copies into the receiver's buffer. A larger
 * one is a chunk, lent by the sender and fetched into the receiver's buffer. */
#include "bench.h"

#include "base/clock.h"
#include "pattern.h"

#include <inttypes.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

enum { PLAN, BODY, CHUNK, FINISHED, STOP, LOAD, ACKNOWLEDGED };
#define MOST_VERIFIED_BYTES (128 * MIB)

struct plan {
    uint64_t size, iterations;
};

/* One thread's traffic, on the channel of the same number. */
struct chain {
    _Alignas(CACHE_LINE) struct pair *pair;
    uint32_t channel;
    uint64_t sent, handled;
    void *source, *target;
    uint64_t sampled_at;
    parcel_chunk *pages; /* of the source, and then of the target */
    parcel *kept;        /* for the loop to fetch */
    bool is_answer_due;  /* from the loop */
    atomic_uint_fast64_t fetched, returned, unacknowledged;
    atomic_bool is_finished;
    pthread_mutex_t spare_lock;
    struct checked *spare;
};

struct pair {
    struct bench *bench;
    struct plan plan;
    bool is_pingpong, verifies, sends_chunks;
    size_t page_count;
    uint64_t window;
    uint32_t *samples; /* while chain 0's round trips are being timed one by one */
    atomic_bool must_stop, is_over;
    sem_t stopped;
    parcel_chunk load;
    struct chain chains[MAX_THREADS];
};

/* Under --verify, each chunk in flight has a buffer of its own. */
struct checked {
    struct chain *chain;
    uint64_t seed;
    void *data;
    struct checked *next;
};

static void arrived(struct chain *chain, uint64_t count);

static uint64_t seed_of(const struct chain *chain, parcel_peer from, uint64_t sequence)
{
    return pattern_mix(pattern_mix(from, chain->channel), sequence);
}

static struct checked *checked_take(struct chain *chain, uint64_t seed)
{
    pthread_mutex_lock(&chain->spare_lock);
    struct checked *checked = chain->spare;
    chain->spare = checked ? checked->next : NULL;
    pthread_mutex_unlock(&chain->spare_lock);
    if (!checked) {
        if ((checked = malloc(sizeof *checked)) == NULL)
            bench_fail(chain->pair->bench, "out of memory");
        *checked = (struct checked){
            chain, .data = bench_take_memory(chain->pair->bench, chain->pair->plan.size)};
    }
    checked->seed = seed;
    return checked;
}

static struct chain *checked_give(struct checked *checked)
{
    struct chain *chain = checked->chain;
    pthread_mutex_lock(&chain->spare_lock);
    checked->next = chain->spare;
    chain->spare = checked;
    pthread_mutex_unlock(&chain->spare_lock);
    return chain;
}

static void check(const struct chain *chain, const void *data, size_t size, uint64_t seed)
{
    if (size != chain->pair->plan.size || !pattern_holds(data, size, seed))
        bench_fail(chain->pair->bench,
                   "a parcel of %" PRIu64 " bytes arrived damaged or out of order",
                   chain->pair->plan.size);
}

/* ---- Sending ---- */

static void chunk_returned(const parcel_error *error, void *arg)
{
    struct chain *chain = arg;
    bench_check(chain->pair->bench, error ? error->code : 0, error);
    chain->returned++;
}

static void checked_chunk_returned(const parcel_error *error, void *arg)
{
    chunk_returned(error, checked_give(arg));
}

static void post(struct chain *chain, parcel_message *message, int timeout_ms)
{
    const struct bench *bench = chain->pair->bench;
    parcel_error error;
    message->to = 1 - bench->rank;
    message->channel = chain->channel;
    bench_check(bench, parcel_post(bench->port, message, timeout_ms, &error), &error);
}

static void send_chunk(struct chain *chain, int timeout_ms)
{
    const struct pair *pair = chain->pair;
    parcel_chunk chunk = {.data = chain->source, .size = pair->plan.size};
    parcel_message message = {.action = CHUNK,
                              .chunks = &chunk,
                              .chunk_count = 1,
                              .completion = {.done = chunk_returned, .arg = chain}};
    if (chain->pages) {
        message.chunks = chain->pages;
        message.chunk_count = pair->page_count;
    }
    if (pair->verifies) {
        struct checked *checked =
            checked_take(chain, seed_of(chain, pair->bench->rank, chain->sent));
        pattern_fill(checked->data, chunk.size, checked->seed);
        chunk.data = checked->data;
        message.completion = (parcel_completion){.done = checked_chunk_returned, .arg = checked};
    }
    chain->sent++;
    post(chain, &message, timeout_ms);
}

static inline void send_payload(struct chain *chain, int timeout_ms)
{
    const struct pair *pair = chain->pair;
    const struct bench *bench = pair->bench;
    size_t size = pair->plan.size;
    if (pair->sends_chunks) {
        send_chunk(chain, timeout_ms);
        return;
    }
    if (pair->verifies)
        pattern_fill(chain->source, size, seed_of(chain, bench->rank, chain->sent++));
    if (chain->channel != 0 ||
        parcel_send(bench->port, 1 - bench->rank, BODY, chain->source, size) < 0)
        post(chain, &(parcel_message){.action = BODY, .body = chain->source, .body_size = size},
             timeout_ms);
}

/* ---- Receiving ---- */

static void on_body(parcel *p, void *arg)
{
    struct pair *pair = arg;
    struct chain *chain = &pair->chains[parcel_channel(p)];
    size_t size = parcel_body_size(p);
    if (pair->verifies)
        check(chain, parcel_body(p), size, seed_of(chain, parcel_source(p), chain->handled));
    memcpy(chain->target, parcel_body(p), size);
    arrived(chain, ++chain->handled);
}

static void chunk_fetched(const parcel_error *error, void *arg)
{
    struct chain *chain = arg;
    bench_check(chain->pair->bench, error ? error->code : 0, error);
    arrived(chain, ++chain->fetched);
}

static void checked_chunk_fetched(const parcel_error *error, void *arg)
{
    struct checked *checked = arg;
    if (!error)
        check(checked->chain, checked->data, checked->chain->pair->plan.size, checked->seed);
    chunk_fetched(error, checked_give(checked));
}

static void fetch_chunk(parcel *p, void *arg)
{
    struct pair *pair = arg;
    struct chain *chain = &pair->chains[parcel_channel(p)];
    parcel_chunk into = {.data = chain->target, .size = pair->plan.size};
    parcel_completion completion = {.done = chunk_fetched, .arg = chain};
    if (chain->pages) {
        bench_check(
            pair->bench,
            parcel_fetch(p, chain->pages + pair->page_count, pair->page_count, &completion, NULL),
            NULL);
        return;
    }
    if (parcel_chunk_count(p) != 1 || parcel_chunks(p)->size != into.size)
        bench_fail(pair->bench, "a chunk of %zu bytes arrived with another shape", into.size);
    if (pair->verifies) {
        struct checked *checked =
            checked_take(chain, seed_of(chain, parcel_source(p), chain->handled++));
        into.data = checked->data;
        completion = (parcel_completion){.done = checked_chunk_fetched, .arg = checked};
    }
    bench_check(pair->bench, parcel_fetch(p, &into, 1, &completion, NULL), NULL);
}

static void keep_chunk(parcel *p, void *arg)
{
    struct pair *pair = arg;
    if ((pair->chains->kept = parcel_keep(p)) == NULL)
        bench_fail(pair->bench, "out of memory");
}

/* As a task runtime's scheduler does: handlers only queue work, and the loop does it. */
static void schedule_until(struct pair *pair, const atomic_bool *is_over)
{
    struct chain *chain = pair->chains;
    while (!*is_over) {
        bench_check(pair->bench, parcel_progress(pair->bench->port, 0), NULL);
        if (chain->kept) {
            fetch_chunk(chain->kept, pair);
            parcel_release(chain->kept);
            chain->kept = NULL;
        } else if (chain->is_answer_due) {
            chain->is_answer_due = false;
            send_payload(chain, 0);
        }
    }
}

static void on_acknowledged(parcel *p, void *pair)
{
    ((struct pair *)pair)->chains[parcel_channel(p)].unacknowledged = 0;
}

/* The chain's `count`th payload is in this rank's buffer. */
static void arrived(struct chain *chain, uint64_t count)
{
    const struct pair *pair = chain->pair;
    bool is_last = count >= pair->plan.iterations;
    if (count > pair->plan.iterations)
        bench_fail(pair->bench, "more parcels arrived than were sent");
    if (!pair->is_pingpong) {
        uint64_t ack_every = pair->bench->settings.ack_every;
        if (is_last)
            post(chain, &(parcel_message){.action = FINISHED}, 0);
        else if (ack_every && count % ack_every == 0)
            post(chain, &(parcel_message){.action = ACKNOWLEDGED}, 0);
        return;
    }
    if (pair->samples && chain->channel == 0)
        pair->samples[count - 1] = results_lap(&chain->sampled_at);
    if (pair->bench->rank == 0 && is_last)
        chain->is_finished = true;
    else if (pair->bench->settings.answers_from_loop)
        chain->is_answer_due = true;
    else
        send_payload(chain, 0);
}

static void on_finished(parcel *p, void *pair)
{
    ((struct pair *)pair)->chains[parcel_channel(p)].is_finished = true;
}

static void on_stop(parcel *p, void *arg)
{
    struct pair *pair = arg;
    pair->is_over = *(const bool *)parcel_body(p);
    pair->must_stop = true;
    sem_post(&pair->stopped);
}

/* ---- The load ---- */

static void send_load(const parcel_error *error, void *arg)
{
    struct pair *pair = arg;
    const struct bench *bench = pair->bench;
    parcel_message message = {.to = 1,
                              .action = LOAD,
                              .channel = (uint32_t)bench->settings.threads,
                              .chunks = &pair->load,
                              .chunk_count = 1,
                              .completion = {.done = send_load, .arg = pair}};
    bench_check(bench, error ? error->code : 0, error);
    if (!pair->chains->is_finished)
        bench_check(bench, parcel_post(bench->port, &message, 0, NULL), NULL);
}

static void on_load(parcel *p, void *arg)
{
    const struct pair *pair = arg;
    bench_check(pair->bench, parcel_fetch(p, &pair->load, 1, &(parcel_completion){0}, NULL), NULL);
}

/* ---- Rounds ---- */

static void free_buffers(struct pair *pair)
{
    for (struct chain *chain = pair->chains; chain < pair->chains + pair->bench->settings.threads;
         chain++) {
        bench_give_memory(pair->bench, chain->source);
        bench_give_memory(pair->bench, chain->target);
        free(chain->pages);
        for (struct checked *checked; (checked = chain->spare) != NULL; free(checked)) {
            chain->spare = checked->next;
            bench_give_memory(pair->bench, checked->data);
        }
    }
}

/* Every other page of each buffer, so that no two are neighbours. */
static parcel_chunk *scatter(const struct pair *pair, const struct chain *chain)
{
    size_t page = pair->bench->settings.page;
    parcel_chunk *pages = calloc(2 * pair->page_count, sizeof *pages);
    if (!pages)
        bench_fail(pair->bench, "out of memory");
    for (size_t i = 0; i < pair->page_count; i++) {
        size_t size = min_u64(page, pair->plan.size - i * page);
        pages[i] = parcel_chunk_of((char *)chain->source + 2 * i * page, size);
        pages[pair->page_count + i] = parcel_chunk_of((char *)chain->target + 2 * i * page, size);
    }
    return pages;
}

static void adopt(struct pair *pair, struct plan plan)
{
    const struct settings *settings = &pair->bench->settings;
    pair->sends_chunks = settings->payload == PAYLOAD_BY_SIZE ? plan.size > LARGEST_BODY
                                                              : settings->payload == PAYLOAD_CHUNK;
    pair->page_count = settings->page && pair->sends_chunks
                           ? (plan.size + settings->page - 1) / settings->page
                           : 0;
    size_t size = pair->verifies && pair->sends_chunks ? 0 : plan.size * (pair->page_count ? 2 : 1);
    bool needs_buffers = !pair->chains->source || plan.size != pair->plan.size;
    if (needs_buffers)
        free_buffers(pair);
    pair->plan = plan;
    pair->window = pair->verifies
                       ? MOST_VERIFIED_BYTES / pair->bench->settings.threads / max_u64(plan.size, 1)
                       : MAX_WINDOW;
    pair->window = min_u64(max_u64(pair->window, 1), pair->bench->settings.window);
    for (uint32_t channel = 0; channel < pair->bench->settings.threads; channel++) {
        struct chain *chain = &pair->chains[channel];
        *chain = (struct chain){.pair = pair,
                                .channel = channel,
                                .source = chain->source,
                                .target = chain->target,
                                .pages = chain->pages,
                                .unacknowledged = 1,
                                .spare_lock = PTHREAD_MUTEX_INITIALIZER,
                                .spare = chain->spare};
        if (needs_buffers) {
            chain->source = memset(bench_take_memory(pair->bench, size), 1, size);
            chain->target = memset(bench_take_memory(pair->bench, size), 2, size);
            chain->pages = pair->page_count ? scatter(pair, chain) : NULL;
        }
    }
}

static void on_plan(parcel *p, void *pair)
{
    adopt(pair, *(const struct plan *)parcel_body(p));
}

static bool has_window(void *arg)
{
    const struct chain *chain = arg;
    return chain->sent - chain->returned < chain->pair->window;
}

static bool is_acknowledged(void *chain)
{
    return !((struct chain *)chain)->unacknowledged;
}

static bool is_finished(void *chain)
{
    return ((struct chain *)chain)->is_finished;
}

static void run_chain(void *arg, unsigned thread)
{
    struct pair *pair = arg;
    struct chain *chain = &pair->chains[thread];
    uint64_t sends = pair->is_pingpong ? 1 : pair->plan.iterations;
    bool is_windowed = pair->sends_chunks;
    uint64_t ack_every = pair->bench->settings.ack_every;
    chain->sampled_at = clock_now();
    for (uint64_t i = 0; i < sends; i++) {
        if (is_windowed && !has_window(chain))
            bench_await(pair->bench, has_window, chain, "chunks to be fetched");
        send_payload(chain, PATIENCE_MS);
        if (ack_every && (i + 1) % ack_every == 0 && i + 1 < sends) {
            bench_await(pair->bench, is_acknowledged, chain, "an answer");
            chain->unacknowledged = 1;
        }
    }
    if (pair->bench->settings.answers_from_loop)
        schedule_until(pair, &chain->is_finished);
    bench_await(pair->bench, is_finished, chain, "the other rank");
}

static void tell(const struct bench *bench, parcel_action action, const void *body, size_t size)
{
    parcel_error error;
    bench_check(bench, parcel_send(bench->port, 1, action, body, size), NULL);
    bench_check(bench, parcel_flush(bench->port, 1, PATIENCE_MS, &error), &error);
}

struct round {
    struct pair *pair;
    uint64_t size;
};

static uint64_t run_round(void *arg, uint64_t iterations)
{
    const struct round *round = arg;
    struct pair *pair = round->pair;
    adopt(pair, (struct plan){round->size, iterations});
    tell(pair->bench, PLAN, &pair->plan, sizeof pair->plan);
    for (int i = 0; pair->load.data && i < LOAD_IN_FLIGHT; i++)
        send_load(NULL, pair);
    uint64_t start = clock_now();
    bench_in_threads(pair->bench, run_chain, pair);
    uint64_t took = clock_now() - start;
    /* Both ranks drain, so that nothing of one round is left in the next. */
    tell(pair->bench, STOP, &(bool){false}, sizeof(bool));
    bench_drain(pair->bench);
    return took;
}

static void measure(struct pair *pair, size_t index)
{
    static uint32_t samples[MAX_SAMPLES];
    const struct settings *settings = &pair->bench->settings;
    struct round round = {pair, settings->sizes[index]};
    struct result result = bench_result(pair->bench);
    uint64_t iterations = settings_warm_up(settings, run_round, &round);
    result.nanoseconds = run_round(&round, iterations);
    results_count(&result, iterations * settings->threads * (pair->is_pingpong ? 2 : 1),
                  round.size);
    /* Percentiles come from a round of their own, so that reading the clock is not in the mean. */
    if (pair->is_pingpong) {
        result.samples_ns = pair->samples = samples;
        result.sample_count = min_u64(iterations, MAX_SAMPLES);
        run_round(&round, result.sample_count);
        pair->samples = NULL;
    }
    results_print(settings, &result, index == 0);
}

static bool must_stop(void *pair)
{
    return ((struct pair *)pair)->must_stop;
}

/* With polling threads this thread stays out of the library, so that they do all the work. */
static void serve(void *arg, unsigned thread)
{
    struct pair *pair = arg;
    if (pair->bench->settings.answers_from_loop)
        schedule_until(pair, &pair->must_stop);
    else if (!pair->bench->has_pollers)
        bench_await(pair->bench, must_stop, pair, "rank 0");
    while (thread == 0 && sem_wait(&pair->stopped) != 0)
        continue;
}

void pair_run(struct bench *bench)
{
    static struct pair pair;
    pair.bench = bench;
    pair.is_pingpong = bench->settings.test == TEST_PINGPONG;
    pair.verifies = bench->settings.verify;
    sem_init(&pair.stopped, 0, 0);
    bool is_set =
        parcel_on(bench->port, PLAN, on_plan, &pair) == 0 &&
        parcel_on(bench->port, BODY, on_body, &pair) == 0 &&
        parcel_on_body(bench->port, CHUNK,
                       bench->settings.answers_from_loop ? keep_chunk : fetch_chunk, &pair) == 0 &&
        parcel_on(bench->port, ACKNOWLEDGED, on_acknowledged, &pair) == 0 &&
        parcel_on(bench->port, FINISHED, on_finished, &pair) == 0 &&
        parcel_on(bench->port, STOP, on_stop, &pair) == 0;
    bench_check(bench, is_set ? 0 : PARCEL_ENOMEM, NULL);
    bench_check(bench, parcel_on_body(bench->port, LOAD, on_load, &pair), NULL);
    bench_start_pair(bench);
    if (bench->settings.load)
        pair.load = (parcel_chunk){
            .data = memset(bench_take_memory(bench, bench->settings.load), 3, bench->settings.load),
            .size = bench->settings.load};
    bench_drain(bench);
    if (bench->rank == 0) {
        for (size_t index = 0; index < bench->settings.size_count; index++)
            measure(&pair, index);
        tell(bench, STOP, &(bool){true}, sizeof(bool));
        bench_drain(bench);
    }
    for (bool is_over = bench->rank == 0; !is_over;) {
        bench_in_threads(bench, serve, &pair);
        is_over = pair.is_over;
        pair.must_stop = false;
        bench_drain(bench);
    }
    free_buffers(&pair);
    bench_give_memory(bench, pair.load.data);
}
