/* How sends travel, when they leave, and what they refuse. */
#include "rank.h"

#include "pattern.h"

enum { COUNT, UNKNOWN };

static atomic_ulong handled, completed;

static void start_counting(const char *settings)
{
    create(settings);
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
}

/* Connects ranks 0 and 1 on channel 0, and leaves nothing in flight. */
static void warm_up(void)
{
    OK(parcel_send(port, 1 - rank, COUNT, NULL, 0));
    drain();
    handled--; /* the other rank may have sent more already */
}

static void lend_and_flush(void *data, size_t size)
{
    uint64_t wanted = completed + 1;
    post((parcel_message){.to = 1,
                          .chunks = &(parcel_chunk){.data = data, .size = size},
                          .chunk_count = 1,
                          .completion = count_success(&completed)});
    await_count(&completed, wanted);
    OK(parcel_flush(port, 1, PATIENCE_MS, &error));
}

SCENARIO(each_protocol_really_runs)
{
    static unsigned char bytes[MIB];
    static const unsigned char read_only[MIB] = {1};
    start_counting("timing=on");
    warm_up();
    size_t most_of_a_packet = size_option("packet_size") * 3 / 4;
    if (rank == 0) {
        uint64_t injected = counter("packets_injected");
        OK(parcel_send(port, 1, COUNT, bytes, 8));
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        CHECK(counter("packets_injected") > injected || getenv("TEST_NO_INJECT"));

        const char *copied = counter("peers_local") ? "bytes_injected" : "bytes_sent";
        uint64_t sent = counter(copied);
        OK(parcel_send(port, 1, COUNT, bytes, most_of_a_packet));
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        CHECK(counter(copied) > sent + most_of_a_packet);

        CHECK_EQUAL(counter("packets_gathered"), 0);
        /* From the pool, since a copy is cheaper than pinning other memory on an RDMA device. */
        lend_and_flush(counter("peers_local")
                           ? bytes
                           : memset(parcel_alloc(port, most_of_a_packet), 0, most_of_a_packet),
                       most_of_a_packet);
        CHECK_EQUAL(counter("packets_gathered"),
                    getenv("TEST_NO_GATHER") || counter("peers_local") ? 0 : 1);

        lend_and_flush(without_const(read_only), sizeof read_only);
        CHECK(counter("completions_timed") >= 2 && counter("completion_ns") > 0);
    }
    drain();
    CHECK_EQUAL(counter("bytes_read"), rank == 1 ? sizeof bytes : 0);
    CHECK_EQUAL(counter(rank == 0 ? "parcels_sent" : "parcels_handled"), 5);
}

static void on_fetch_into(parcel *p, void *target)
{
    OK(parcel_fetch(p, &(parcel_chunk){.data = *(void **)target, .size = MIB}, 1,
                    (parcel_completion[]){count_success(&handled)}, NULL));
}

static void transfer_between(void *source, void **target, void *memory)
{
    uint64_t wanted = (rank == 0 ? completed : handled) + 1;
    *target = memory;
    pattern_fill(memory, MIB, rank);
    barrier();
    if (rank == 0)
        lend_and_flush(source, MIB);
    await_count(rank == 0 ? &completed : &handled, wanted);
    CHECK(pattern_holds(memory, MIB, 0));
}

SCENARIO(pool_and_regions_need_no_registration)
{
    static unsigned char long_lived[2 * MIB];
    static unsigned char ordinary[MIB];
    static void *target;
    parcel_region *region = NULL;
    parcel_region *overlap = NULL;
    create("lanes=2");
    OK(parcel_on_body(port, COUNT, on_fetch_into, &target));
    start();
    void *pooled = parcel_alloc(port, MIB);
    CHECK(pooled && (uintptr_t)pooled % PARCEL_ALIGNMENT == 0);
    OK(parcel_register(port, long_lived, sizeof long_lived, 0, &region, &error));
    FAILS(parcel_register(port, long_lived + 5, 5, 0, &overlap, &error), PARCEL_EEXIST, "overlaps");
    FAILS(parcel_register(port, pooled, 5, 0, &overlap, &error), PARCEL_EEXIST, "pool");

    uint64_t registrations = counter("registrations");
    transfer_between(pooled, &target, pooled);
    transfer_between(long_lived + 3, &target, long_lived + 3);
    CHECK_EQUAL(counter("registrations"), registrations);

    transfer_between(ordinary, &target, ordinary);
    CHECK(rank == 1 || counter("registrations_on_demand") == 1);
    parcel_deregister(port, region);
    transfer_between(long_lived, &target, long_lived);
    CHECK(rank == 1 || counter("registrations_on_demand") == 2);
    parcel_free(port, pooled);
}

SCENARIO(pool_stops_at_its_cap_and_recovers)
{
    enum { MOST = 64 };
    void *blocks[MOST];
    size_t count = 0;
    create("pool_max=4M");
    CHECK(!parcel_alloc(port, 1));
    start();
    CHECK(!parcel_alloc(port, SIZE_MAX) && !parcel_alloc(port, 4 * MIB));
    while (count < MOST && (blocks[count] = parcel_alloc(port, 100 * KIB)) != NULL)
        count++;
    CHECK_EQUAL(count, 32);
    CHECK_EQUAL(counter("pool_used_bytes"), 4 * MIB);
    while (count > 0)
        parcel_free(port, blocks[--count]);
    CHECK_EQUAL(counter("pool_used_bytes"), 0);
    CHECK(parcel_alloc(port, 2 * MIB)); /* close frees it */
}

static void on_given(parcel *p, void *arg)
{
    CHECK(pattern_holds(parcel_body(p), parcel_body_size(p), 1));
    CHECK(pattern_holds(parcel_chunks(p)->data, parcel_chunks(p)->size, 2));
    count_parcel(p, arg);
}

SCENARIO(given_buffers_go_back_to_the_pool)
{
    static const size_t sizes[] = {8, 3000, 50000, MIB};
    create("");
    OK(parcel_on(port, COUNT, on_given, &handled));
    start();
    for (size_t i = 0; i < count_of(sizes); i++) {
        void *body = parcel_alloc(port, sizes[i]);
        parcel_chunk chunk = {.data = parcel_alloc(port, 100), .size = 100};
        CHECK(body && chunk.data);
        pattern_fill(body, sizes[i], 1);
        pattern_fill(chunk.data, chunk.size, 2);
        post((parcel_message){.to = 1 - rank,
                              .flags = PARCEL_GIVE,
                              .body = body,
                              .body_size = sizes[i],
                              .chunks = &chunk,
                              .chunk_count = 1});
    }
    parcel_message not_pooled = {
        .to = 1 - rank, .flags = PARCEL_GIVE, .body = sizes, .body_size = 8};
    FAILS(parcel_post(port, &not_pooled, 0, &error), PARCEL_EINVAL, "parcel_alloc");
    drain();
    CHECK_EQUAL(handled, count_of(sizes));
    CHECK_AT_MOST(counter("pool_used_bytes"), 2000);
}

static void lend_to_rank_zero(parcel *p, void *chunk)
{
    (void)p;
    parcel_message answer = {.action = COUNT,
                             .chunks = chunk,
                             .chunk_count = 1,
                             .completion = count_success(&completed)};
    OK(parcel_post(port, &answer, 0, &error));
}

SCENARIO(lent_answer_carries_the_receipt)
{
    static unsigned char bytes[MIB];
    enum { ASK = UNKNOWN + 1, ROUNDS = 50 };
    parcel_chunk chunk = {.data = bytes};
    start_counting("");
    chunk.size = size_option("packet_size") * 3 / 4;
    OK(parcel_on(port, ASK, lend_to_rank_zero, &chunk));
    warm_up();
    uint64_t before = packets();
    for (uint64_t round = 1; rank == 0 && round <= ROUNDS; round++) {
        post((parcel_message){.to = 1, .action = ASK, .completion = count_success(&completed)});
        await_count(&handled, round);
    }
    await_count(&completed, ROUNDS);
    /* A few more may return credit. Receipts that went apart would double the count. */
    if (rank == 1)
        CHECK_AT_MOST(packets() - before, ROUNDS * 3 / 2);
}

static void send_some(int count)
{
    while (count-- > 0)
        OK(parcel_send(port, 1, COUNT, "12345678", 8));
}

SCENARIO(parcels_share_packets_until_pushed)
{
    start_counting("auto_push=off"); /* or any pause of a millisecond would be a push */
    warm_up();
    if (rank == 1) {
        await_count(&handled, 14);
        signal_outside("all came");
        return;
    }
    OK(parcel_progress(port, 0));
    uint64_t before = packets();
    send_some(1);
    CHECK_EQUAL(packets(), before + 1);
    send_some(10);
    CHECK_EQUAL(packets(), before + 1);
    parcel_push(port);
    CHECK_EQUAL(packets(), before + 2);
    send_some(2);
    post((parcel_message){.to = 1, .flags = PARCEL_NOW});
    CHECK_EQUAL(packets(), before + 3);
    await_outside("all came"); /* with no progress here */
}

SCENARIO(batching_can_be_switched_off)
{
    start_counting("batching=off");
    warm_up();
    uint64_t before = packets();
    if (rank == 0)
        send_some(1000);
    drain();
    CHECK(rank == 0 ? packets() >= before + 1000 : handled == 1000);
}

/* The polling thread is asleep when the batch is made, and nobody else makes progress. */
SCENARIO(poller_sends_what_was_batched)
{
    start_counting("pollers=1");
    warm_up();
    for (uint64_t round = 1; round <= 20; round++) {
        char name[32];
        snprintf(name, sizeof name, "round %d", (int)round);
        if (rank == 0) {
            compute_for(round % 4);
            send_some(5);
            await_outside(name);
        } else {
            await_count(&handled, 5 * round);
            signal_outside(name);
        }
    }
}

SCENARIO(bad_sends_are_refused_with_no_effect)
{
    create("channels=2");
    FAILS(parcel_send(port, 0, COUNT, NULL, 0), PARCEL_ESTATE, NULL);
    FAILS(parcel_flush(port, 0, 0, &error), PARCEL_ESTATE, "not been started");
    start();
    const struct {
        parcel_message message;
        const char *words;
    } cases[] = {
        {{.to = ranks}, "there is no peer"},
        {{.to = UINT64_C(1) << 32}, "there is no peer"},
        {{.channel = 2}, "raise the channels option"},
        {{.flags = 1 << 20}, "unknown flags"},
        {{.reserved = 1}, "not zeroed"},
        {{.body_size = 1}, "no data"},
        {{.chunk_count = 1}, "array of its chunks"},
        {{.chunks = &(parcel_chunk){.size = 1}, .chunk_count = 1}, "no data"},
        {{.chunks = &(parcel_chunk){.reserved = {1}}, .chunk_count = 1}, "not zeroed"},
    };
    for (size_t i = 0; i < count_of(cases); i++) {
        parcel_message message = cases[i].message;
        message.completion = count_success(&completed);
        FAILS(parcel_post(port, &message, 0, &error), PARCEL_EINVAL, cases[i].words);
    }
    FAILS(parcel_flush(port, ranks, 0, &error), PARCEL_EINVAL, "there is no peer");
    FAILS(parcel_set(port, "lanes", "2", &error), PARCEL_ESTATE, "started");
    FAILS(parcel_start(port, 0, &error), PARCEL_ESTATE, "only once");
    drain();
    CHECK_EQUAL(counter("parcels_sent") + completed, 0);
}

static void on_bounced(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure && failure->code == PARCEL_ENOACTION && failure->peer == 1);
    CHECK(strstr(failure->text, "peer 1 has no handler for action 1"));
    completed++;
}

static void on_no_action(const parcel_event *event, void *count)
{
    if (is_news_of_closing(event))
        return;
    CHECK(event->kind == PARCEL_EVENT_NO_ACTION && event->peer == 1 &&
          event->error->code == PARCEL_ENOACTION);
    ++*(atomic_ulong *)count;
}

SCENARIO(unknown_action_is_reported_to_its_sender)
{
    static unsigned char bytes[MIB];
    static atomic_ulong heard[3];
    start_counting("");
    for (int i = 0; i < 3; i++)
        OK(parcel_watch(port, on_no_action, &heard[i]));
    OK(parcel_unwatch(port, on_no_action, &heard[1]));
    FAILS(parcel_unwatch(port, on_no_action, &heard[1]), PARCEL_EINVAL, NULL);
    for (size_t size = 8; rank == 0 && size <= MIB; size += MIB - 8) {
        uint64_t events = heard[0];
        post((parcel_message){.to = 1,
                              .action = UNKNOWN,
                              .body = bytes,
                              .body_size = size,
                              .completion.done = on_bounced});
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        OK(parcel_send(port, 1, UNKNOWN, bytes, size));
        OK(parcel_send(port, 1, COUNT, bytes, size));
        FAILS(parcel_flush(port, PARCEL_ALL_PEERS, PATIENCE_MS, &error), PARCEL_ENOACTION,
              "action 1");
        OK(parcel_flush(port, 1, PATIENCE_MS, &error));
        await_count(&heard[2], events + 1);
    }
    drain();
    if (rank == 0)
        CHECK(completed == 2 && heard[0] == 2 && heard[1] == 0 && heard[2] == 2);
    else
        CHECK(counter("parcels_no_action") == 4 && handled == 2 && counter("bytes_read") == MIB);
}
