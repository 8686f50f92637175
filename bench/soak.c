/* soak: every rank sends to every rank. A parcel's shape and bytes follow from the seed, its ends,
 * its channel and its place in line, so the receiver knows exactly what must come next. */
#include "bench.h"

#include "base/clock.h"
#include "pattern.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WHOLE, TWO_PHASE, COUNT, TOTALS };
enum { MOST_CHUNKS = 200, CHANNELS_PER_THREAD = 2 };
#define MOST_LENT_BYTES (16 * MIB)

struct shape {
    uint64_t seed;
    bool on_body, lent, kept;
    size_t chunk_count;
    size_t sizes[1 + MOST_CHUNKS]; /* the body's, then the chunks' */
    size_t total;
};

/* The parcels between this rank and another on one channel. */
struct line {
    uint64_t sent, handled;
    bool is_counted;
};

struct soak {
    struct bench *bench;
    size_t ranks, channels;
    struct line *lines;
    uint64_t deadline;
    atomic_uint_fast64_t lent_bytes, parcels, bytes, job_parcels, job_bytes;
    parcel *_Atomic kept; /* released by whoever keeps the next one */
};

/* A parcel's pieces, one after another in one block, so that most are unaligned. */
struct cargo {
    struct soak *soak;
    struct shape shape;
    unsigned char *block;
    parcel_chunk pieces[1 + MOST_CHUNKS];
};

static struct line *line_of(const struct soak *soak, parcel_peer peer, uint32_t channel)
{
    return &soak->lines[peer * soak->channels + channel];
}

static void choose_shape(struct shape *shape, const struct soak *soak, parcel_peer from,
                         parcel_peer to, uint32_t channel, uint64_t place)
{
    uint64_t state = pattern_mix(pattern_mix(pattern_mix(soak->bench->settings.seed, from), to),
                                 place * soak->channels + channel);
    uint64_t kind = pattern_below(&state, 200);
    unsigned bits = kind < 140 ? 10 : kind < 196 ? 17 : 22;
    shape->seed = state;
    shape->on_body = pattern_below(&state, 2);
    shape->lent = pattern_below(&state, 2);
    shape->kept = pattern_below(&state, 8) == 0;
    shape->chunk_count =
        kind < 100 ? 0 : pattern_below(&state, kind % 20 == 0 ? MOST_CHUNKS + 1 : 5);
    shape->total = 0;
    for (size_t piece = 0; piece <= shape->chunk_count; piece++) {
        shape->sizes[piece] = pattern_size(&state, shape->chunk_count > 4 ? 13 : bits);
        shape->total += shape->sizes[piece];
    }
}

static struct cargo *cargo_create(struct soak *soak, const struct shape *shape)
{
    struct cargo *cargo = malloc(sizeof *cargo);
    if (!cargo)
        bench_fail(soak->bench, "out of memory");
    cargo->soak = soak;
    cargo->shape = *shape;
    unsigned char *at = cargo->block = bench_take_memory(soak->bench, shape->total);
    for (size_t piece = 0; piece <= shape->chunk_count; at += shape->sizes[piece++])
        cargo->pieces[piece] = (parcel_chunk){.data = at, .size = shape->sizes[piece]};
    return cargo;
}

static void cargo_destroy(struct cargo *cargo)
{
    /* Whoever still read it would now find the wrong bytes. */
    memset(cargo->block, 0xdd, cargo->shape.total);
    bench_give_memory(cargo->soak->bench, cargo->block);
    free(cargo);
}

/* ---- Receiving ---- */

static void check_piece(const struct soak *soak, const struct shape *shape, size_t piece,
                        const void *data, size_t size)
{
    if (size != shape->sizes[piece] || (data && !pattern_holds(data, size, shape->seed + piece)))
        bench_fail(soak->bench,
                   "a parcel arrived damaged, twice or out of order (--seed %" PRIu64 ")",
                   soak->bench->settings.seed);
}

static void count_parcel(struct soak *soak, const struct shape *shape)
{
    soak->parcels++;
    soak->bytes += shape->total;
}

static void on_fetched(const parcel_error *error, void *arg)
{
    struct cargo *cargo = arg;
    bench_check(cargo->soak->bench, error ? error->code : 0, error);
    for (size_t piece = 1; piece <= cargo->shape.chunk_count; piece++)
        check_piece(cargo->soak, &cargo->shape, piece, cargo->pieces[piece].data,
                    cargo->pieces[piece].size);
    count_parcel(cargo->soak, &cargo->shape);
    cargo_destroy(cargo);
}

static void on_parcel(parcel *p, void *arg)
{
    struct soak *soak = arg;
    struct shape shape;
    choose_shape(&shape, soak, parcel_source(p), soak->bench->rank, parcel_channel(p),
                 line_of(soak, parcel_source(p), parcel_channel(p))->handled++);
    if (shape.kept && (p = parcel_keep(p)) == NULL)
        bench_fail(soak->bench, "out of memory");
    if (parcel_chunk_count(p) != shape.chunk_count ||
        parcel_action_of(p) != (shape.on_body ? TWO_PHASE : WHOLE))
        bench_fail(soak->bench, "a parcel arrived with the wrong shape (--seed %" PRIu64 ")",
                   soak->bench->settings.seed);
    check_piece(soak, &shape, 0, parcel_body(p), parcel_body_size(p));
    for (size_t i = 0; i < shape.chunk_count; i++) {
        const parcel_chunk *chunk = &parcel_chunks(p)[i];
        check_piece(soak, &shape, i + 1, chunk->data,
                    chunk->data || shape.on_body ? chunk->size : SIZE_MAX);
    }
    if (shape.on_body) {
        struct cargo *cargo = cargo_create(soak, &shape);
        parcel_error error;
        bench_check(soak->bench,
                    parcel_fetch(p, cargo->pieces + 1, parcel_chunk_count(p),
                                 &(parcel_completion){.done = on_fetched, .arg = cargo}, &error),
                    &error);
    } else {
        count_parcel(soak, &shape);
    }
    if (shape.kept) {
        parcel_detach(p);
        parcel_release(atomic_exchange(&soak->kept, p));
    }
}

static void on_count(parcel *p, void *arg)
{
    struct soak *soak = arg;
    struct line *line = line_of(soak, parcel_source(p), parcel_channel(p));
    uint64_t sent = *(const uint64_t *)parcel_body(p);
    if (sent != line->handled)
        bench_fail(soak->bench,
                   "rank %" PRIu64 " sent %" PRIu64 " parcels, and %" PRIu64 " arrived",
                   parcel_source(p), sent, line->handled);
    line->is_counted = true;
}

static void on_totals(parcel *p, void *arg)
{
    struct soak *soak = arg;
    const uint64_t *totals = parcel_body(p);
    soak->job_parcels += totals[0];
    soak->job_bytes += totals[1];
}

/* ---- Sending ---- */

static void post(const struct soak *soak, const parcel_message *message)
{
    parcel_error error;
    bench_check(soak->bench, parcel_post(soak->bench->port, message, PATIENCE_MS, &error), &error);
}

static void on_returned(const parcel_error *error, void *arg)
{
    struct cargo *cargo = arg;
    bench_check(cargo->soak->bench, error ? error->code : 0, error);
    cargo->soak->lent_bytes -= sizeof *cargo + cargo->shape.total;
    cargo_destroy(cargo);
}

static void send_next(struct soak *soak, parcel_peer to, uint32_t channel)
{
    struct shape shape;
    choose_shape(&shape, soak, soak->bench->rank, to, channel, line_of(soak, to, channel)->sent++);
    struct cargo *cargo = cargo_create(soak, &shape);
    for (size_t piece = 0; piece <= shape.chunk_count; piece++)
        pattern_fill(cargo->pieces[piece].data, shape.sizes[piece], shape.seed + piece);
    parcel_message message = {.to = to,
                              .action = shape.on_body ? TWO_PHASE : WHOLE,
                              .channel = channel,
                              .body = cargo->block,
                              .body_size = shape.sizes[0],
                              .chunks = cargo->pieces + 1,
                              .chunk_count = shape.chunk_count};
    if (shape.lent) {
        soak->lent_bytes += sizeof *cargo + shape.total;
        message.completion = (parcel_completion){.done = on_returned, .arg = cargo};
    }
    post(soak, &message);
    if (!shape.lent)
        cargo_destroy(cargo);
}

static bool may_lend(void *soak)
{
    return ((struct soak *)soak)->lent_bytes < MOST_LENT_BYTES;
}

static void send_until_deadline(void *arg, unsigned thread)
{
    struct soak *soak = arg;
    uint64_t state =
        pattern_mix(pattern_mix(soak->bench->settings.seed, soak->bench->rank), thread);
    uint32_t first_channel = thread * CHANNELS_PER_THREAD;
    while (clock_now() < soak->deadline) {
        parcel_peer to = pattern_below(&state, soak->ranks);
        uint32_t channel = first_channel + (uint32_t)pattern_below(&state, CHANNELS_PER_THREAD);
        for (uint64_t burst = pattern_below(&state, 16) + 1; burst > 0; burst--) {
            bench_await(soak->bench, may_lend, soak, "lent buffers to come back");
            send_next(soak, to, channel);
        }
        if (!soak->bench->has_pollers)
            bench_check(soak->bench, parcel_progress(soak->bench->port, 0), NULL);
    }
    for (parcel_peer to = 0; to < soak->ranks; to++)
        for (uint32_t channel = first_channel; channel < first_channel + CHANNELS_PER_THREAD;
             channel++)
            post(soak, &(parcel_message){.to = to,
                                         .action = COUNT,
                                         .channel = channel,
                                         .body = &line_of(soak, to, channel)->sent,
                                         .body_size = sizeof(uint64_t)});
}

static void check_counts(const struct soak *soak)
{
    uint64_t handled = 0;
    for (size_t i = 0; i < soak->ranks * soak->channels; i++) {
        if (!soak->lines[i].is_counted)
            bench_fail(soak->bench, "the drain ended before rank %zu's last parcel came",
                       i / soak->channels);
        handled += soak->lines[i].handled;
    }
    if (handled != soak->parcels || soak->lent_bytes != 0)
        bench_fail(soak->bench, "the drain ended before every completion had run");
}

void soak_run(struct bench *bench)
{
    static struct soak soak;
    parcel_error error;
    soak.bench = bench;
    soak.channels = bench->settings.threads * CHANNELS_PER_THREAD;
    bench_start(bench);
    soak.ranks = parcel_ranks(bench->port);
    soak.lines = calloc(soak.ranks * soak.channels, sizeof *soak.lines);
    bool is_set = soak.lines && parcel_on(bench->port, WHOLE, on_parcel, &soak) == 0 &&
                  parcel_on_body(bench->port, TWO_PHASE, on_parcel, &soak) == 0 &&
                  parcel_on(bench->port, COUNT, on_count, &soak) == 0 &&
                  parcel_on(bench->port, TOTALS, on_totals, &soak) == 0;
    bench_check(bench, is_set ? 0 : PARCEL_ENOMEM, NULL);
    bench_check(bench, parcel_barrier(bench->port, PATIENCE_MS, &error), &error);

    uint64_t start = clock_now();
    soak.deadline = start + bench->settings.duration_ns;
    bench_in_threads(bench, send_until_deadline, &soak);
    bench_drain(bench);
    struct result result = bench_result(bench);
    result.nanoseconds = clock_now() - start;
    check_counts(&soak);
    uint64_t totals[] = {soak.parcels, soak.bytes};
    post(&soak,
         &(parcel_message){.to = 0, .action = TOTALS, .body = totals, .body_size = sizeof totals});
    bench_drain(bench);
    result.parcels = soak.job_parcels;
    result.bytes = soak.job_bytes;
    if (bench->rank == 0)
        results_print(&bench->settings, &result, true);
    parcel_release(soak.kept);
    free(soak.lines);
}
