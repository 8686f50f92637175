/* Parcels of every size and shape arrive once, intact and in order. */
#include "rank.h"

#include "pattern.h"

#include <sys/mman.h>
#include <unistd.h>

enum { WHOLE, TWO_PHASE, MOST_RANKS = 8 };
#define MOST_LENT (32 * MIB)

/* Every rank sends this list to the next rank and to itself. */
static struct shape *shapes;
static size_t shape_count;
static size_t handled_from[MOST_RANKS];
static atomic_ulong checked, lent_bytes;

static void add_shape(struct shape shape)
{
    shapes = realloc(shapes, (shape_count + 1) * sizeof *shapes);
    CHECK(shapes);
    shape.seed = pattern_mix(test_seed(), shape_count);
    shapes[shape_count++] = shape;
}

static void on_fetched(const parcel_error *failure, void *arg)
{
    struct cargo *cargo = arg;
    CHECK(!failure && shape_matches_chunks(cargo->shape, cargo->chunks));
    cargo_destroy(cargo);
    checked++;
}

static void on_shape(parcel *p, void *arg)
{
    size_t index = handled_from[parcel_source(p)]++;
    (void)arg;
    CHECK(index < shape_count);
    if (!shape_matches(shapes[index], p))
        fail_at(__FILE__, __LINE__, "parcel %zu (a body of %zu, and %zu chunks of %zu) is wrong",
                index, shapes[index].body_size, shapes[index].chunk_count,
                shapes[index].chunk_size);
    for (size_t i = 0; i < parcel_chunk_count(p); i++) {
        const void *data = parcel_chunks(p)[i].data;
        CHECK((data != NULL) == (parcel_action_of(p) == WHOLE) &&
              (uintptr_t)data % PARCEL_ALIGNMENT == 0);
    }
    if (parcel_action_of(p) == WHOLE) {
        checked++;
        return;
    }
    struct cargo *cargo = cargo_create(shapes[index]);
    OK(parcel_fetch(p, cargo->chunks, parcel_chunk_count(p),
                    &(parcel_completion){.done = on_fetched, .arg = cargo}, NULL));
}

static void on_returned(const parcel_error *failure, void *arg)
{
    struct cargo *cargo = arg;
    CHECK(!failure);
    lent_bytes -= cargo->total;
    cargo_destroy(cargo);
}

static bool may_lend(void *arg)
{
    (void)arg;
    return lent_bytes < MOST_LENT;
}

/* Neighbours in the list go in different ways: copied or lent, and whole or in two phases. */
static void send_shape(parcel_peer to, size_t index)
{
    struct cargo *cargo = cargo_create(shapes[index]);
    parcel_message message = cargo_message(cargo);
    bool lends = index & 1;
    cargo_fill(cargo);
    message.to = to;
    message.action = index & 2 ? TWO_PHASE : WHOLE;
    if (lends) {
        OK(parcel_wait(port, may_lend, NULL, PATIENCE_MS, &error));
        lent_bytes += cargo->total;
        message.completion = (parcel_completion){.done = on_returned, .arg = cargo};
    }
    post(message);
    if (!lends)
        cargo_destroy(cargo);
}

static void add_in_all_ways(struct shape shape)
{
    for (int way = 0; way < 4; way++)
        add_shape(shape);
}

static void start_exchange(const char *settings)
{
    create(settings);
    OK(parcel_on(port, WHOLE, on_shape, NULL));
    OK(parcel_on_body(port, TWO_PHASE, on_shape, NULL));
    start();
}

static void exchange_shapes(void)
{
    for (size_t index = 0; index < shape_count; index++) {
        send_shape((rank + 1) % ranks, index);
        send_shape(rank, index);
    }
    drain();
    CHECK_EQUAL(checked, 2 * shape_count);
    CHECK_EQUAL(lent_bytes, 0);
    CHECK_EQUAL(counter("backlog_bytes") < 4096, true);
    CHECK_EQUAL(counter("held_bytes"), 0);
    CHECK_EQUAL(counter("packets_dropped"), 0);
    free(shapes);
}

/* Headers and tables move each switch of protocol to somewhere below its round number. */
SCENARIO(sizes_around_every_threshold)
{
    start_exchange("read_size=192K");
    const size_t thresholds[] = {128,
                                 256,
                                 512,
                                 KIB,
                                 2 * KIB,
                                 4 * KIB,
                                 8 * KIB,
                                 size_option("packet_size"),
                                 size_option("read_size")};
    size_t step = is_slow_machine() ? 13 : 1;
    for (size_t i = 0; i < count_of(thresholds); i++)
        for (size_t size = thresholds[i] - min_u64(thresholds[i], 288); size <= thresholds[i] + 64;
             size += step) {
            add_in_all_ways((struct shape){.body_size = size});
            add_in_all_ways((struct shape){.body_size = 8, .chunk_count = 1, .chunk_size = size});
            if (size % 8 == 0)
                add_in_all_ways((struct shape){
                    .body_size = size, .chunk_count = 5, .chunk_size = size, .is_ragged = true});
        }
    exchange_shapes();
}

SCENARIO(any_number_of_chunks)
{
    static const size_t counts[] = {0, 1, 5, 160, 10000};
    start_exchange("");
    for (size_t i = 0; i < count_of(counts); i++) {
        add_in_all_ways((struct shape){.chunk_count = counts[i]});
        add_in_all_ways((struct shape){
            .body_size = 3, .chunk_count = counts[i], .chunk_size = 33, .is_ragged = true});
        add_in_all_ways((struct shape){.body_size = 300000,
                                       .chunk_count = counts[i],
                                       .chunk_size = counts[i] > 1000 ? 1100 : 20000,
                                       .is_ragged = true});
    }
    exchange_shapes();
}

/* Packets then hold almost nothing, and the heap has to stand in for the pool. */
SCENARIO(smallest_settings_still_deliver)
{
    start_exchange("channels=1,receive_budget=64K,send_budget=64K,backlog=4K,pool_max=64K,packet_"
                   "size=256,read_size=256");
    uint64_t state = test_seed();
    for (int i = 0; i < 300; i++)
        add_shape((struct shape){.body_size = pattern_size(&state, 13),
                                 .chunk_count = pattern_size(&state, 4),
                                 .chunk_size = pattern_size(&state, 13),
                                 .is_ragged = true});
    add_in_all_ways((struct shape){.body_size = 100000, .chunk_count = 1, .chunk_size = 100000});
    exchange_shapes();
    CHECK(counter("pool_misses") > 0);
}

/* Each is alone, so that it can go straight to the link. */
SCENARIO(lone_parcels_fit_the_receivers_smaller_packets)
{
    static unsigned char bytes[4 * KIB];
    create(rank == 1 ? "packet_size=256" : "stall_timeout=5s");
    OK(parcel_on(port, WHOLE, count_parcel, &checked));
    start();
    for (size_t size = 64; rank == 0 && size <= sizeof bytes; size += 64) {
        post((parcel_message){1, WHOLE, .flags = PARCEL_NOW, .body = bytes, .body_size = size});
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
    }
    drain();
    CHECK_EQUAL(checked, rank == 1 ? sizeof bytes / 64 : 0);
}

/* Soft-RoCE's largest message is 8 MiB. */
SCENARIO(parcels_above_the_providers_limit)
{
    start_exchange("read_size=1G");
    add_in_all_ways((struct shape){.body_size = 8, .chunk_count = 1, .chunk_size = 9 * MIB + 1});
    add_shape((struct shape){.body_size = 9 * MIB + 1});
    exchange_shapes();
}

/* ---- Sizes beyond 32 bits ---- */

enum { STAMP_SPACING = 16 * 1024 * 1024 - 4093 };

static unsigned char *map_at(void *where, size_t size, int flags, int file)
{
    void *bytes = mmap(where, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, file, 0);
    CHECK(bytes != MAP_FAILED);
    return bytes;
}

/* Untouched pages cost nothing, so only a word here and there is written. */
static unsigned char *map_source(size_t size)
{
    unsigned char *bytes = map_at(NULL, size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    for (size_t end = size; end >= STAMP_SPACING; end -= STAMP_SPACING)
        pattern_fill(bytes + end - 16, 16, end);
    return bytes;
}

/* Only the mebibytes that will hold a stamp get memory of their own. */
static unsigned char *map_target(size_t size)
{
    unsigned char *bytes = map_at(NULL, size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    int sink = memfd_create("sink", MFD_CLOEXEC);
    CHECK(ftruncate(sink, MIB) == 0);
    for (size_t at = 0; at + MIB < size; at += MIB)
        if ((size - at) % STAMP_SPACING > MIB + 32)
            map_at(bytes + at, MIB, MAP_SHARED | MAP_FIXED | MAP_POPULATE, sink);
    close(sink);
    return bytes;
}

static void check_stamps(const unsigned char *bytes, size_t size)
{
    for (size_t end = size; end >= STAMP_SPACING; end -= STAMP_SPACING)
        CHECK(pattern_holds(bytes + end - 16, 16, end) && bytes[end - 17] == 0);
}

static void on_huge_fetched(const parcel_error *failure, void *arg)
{
    const parcel_chunk *into = arg;
    CHECK(!failure);
    check_stamps(into->data, into->size);
    munmap(into->data, into->size);
    checked++;
}

static void on_huge(parcel *p, void *expected)
{
    static parcel_chunk into;
    size_t total = parcel_body_size(p);
    check_stamps(parcel_body(p), total);
    for (size_t i = 0; i < parcel_chunk_count(p); total += parcel_chunks(p)[i++].size)
        if (parcel_chunks(p)[i].data)
            check_stamps(parcel_chunks(p)[i].data, parcel_chunks(p)[i].size);
    CHECK_EQUAL(total, *(const size_t *)expected);
    if (parcel_action_of(p) == WHOLE) {
        checked++;
        return;
    }
    into = (parcel_chunk){.data = map_target(total), .size = total};
    OK(parcel_fetch(p, &into, 1, &(parcel_completion){.done = on_huge_fetched, .arg = &into},
                    NULL));
}

enum huge_form { ONE_CHUNK, COPIED_BODY, THREE_CHUNKS };

static void send_huge(size_t size, enum huge_form form)
{
    static atomic_ulong returned;
    size_t count = form == THREE_CHUNKS ? 3 : 1;
    parcel_chunk chunks[3];
    for (size_t i = 0; i < count; i++) {
        size_t part = size / count + (i == 0 ? size % count : 0);
        chunks[i] = (parcel_chunk){.data = map_source(part), .size = part};
    }
    if (form == COPIED_BODY)
        post((parcel_message){.to = 1, .action = WHOLE, .body = chunks[0].data, .body_size = size});
    else
        post((parcel_message){.to = 1,
                              .action = form == ONE_CHUNK ? TWO_PHASE : WHOLE,
                              .chunks = chunks,
                              .chunk_count = count,
                              .completion = count_success(&returned)});
    drain();
    for (size_t i = 0; i < count; i++)
        munmap(chunks[i].data, chunks[i].size);
}

SCENARIO(parcels_beyond_four_gibibytes)
{
    static const size_t sizes[] = {4 * GIB + 1, 2 * GIB + 1, 2 * GIB - 1};
    static size_t expected;
    if (is_slow_machine() || (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE) <
                                 quick_or_thorough(0, 12) * GIB)
        skip("this needs a fast machine, with 16 GiB of memory when thorough");
    create("read_size=1M");
    OK(parcel_on(port, WHOLE, on_huge, &expected));
    OK(parcel_on_body(port, TWO_PHASE, on_huge, &expected));
    start();
    uint64_t cases = quick_or_thorough(1, 9);
    for (uint64_t i = 0; i < cases; i++) {
        expected = sizes[i % 3];
        barrier();
        if (rank == 0)
            send_huge(expected, (enum huge_form)(i / 3));
        else
            drain();
    }
    CHECK_EQUAL(checked, rank == 1 ? cases : 0);
}

SCENARIO(parcel_over_the_cap_is_refused)
{
    static unsigned char bytes[MIB + 1];
    create(rank == 1 ? "max_parcel=1M" : "");
    OK(parcel_on(port, WHOLE, count_parcel, &checked));
    start();
    if (rank == 0) {
        parcel_chunk chunk = {.data = bytes, .size = MIB};
        parcel_message message = {
            .to = 1, .body = bytes, .body_size = 1, .chunks = &chunk, .chunk_count = 1};
        FAILS(parcel_post(port, &message, 0, &error), PARCEL_ETOOBIG, "its max_parcel is 1 MiB");
        FAILS(parcel_send(port, 1, WHOLE, bytes, MIB + 1), PARCEL_ETOOBIG, NULL);
        FAILS(parcel_send(port, 1, WHOLE, bytes, SIZE_MAX), PARCEL_ETOOBIG, NULL);
        OK(parcel_send(port, 1, WHOLE, bytes, MIB));
    }
    drain();
    CHECK_EQUAL(checked, rank == 1);
}
