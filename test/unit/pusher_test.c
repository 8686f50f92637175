/* When a lane sets its pusher's timer: a real core that sends to itself, on a clock of our own. */
#include "local/local.h"
#include "port/context.h"

#include <criterion/criterion.h>

static struct context context;
static uint64_t now = SECOND, fires_at = NEVER, settings, handled;

static uint64_t host_now(struct host *host)
{
    (void)host;
    return now;
}

static void host_wake(struct host *host)
{
    (void)host;
}

static bool host_push_after(struct host *host, unsigned lane, uint64_t delay)
{
    (void)host, (void)lane;
    fires_at = delay > 0 ? now + delay : NEVER;
    settings++;
    return true;
}

static void count(parcel *p, void *arg)
{
    (void)p, (void)arg;
    handled++;
}

static void open_core(void)
{
    static struct host host = {host_now, host_wake, .push_after = host_push_after};
    struct bytes record = {0};
    struct link *link = NULL;
    cr_assert(context_init(&context, &host) && actions_set(&context, 0, count, NULL, false) == 0 &&
              context_open(&context, &(struct context_setup){0, 1, 1, false}, NULL) == 0);
    cr_assert(local_open(&(struct local_request){.pool_file = -1}, &link, 1, NULL) == 0 &&
              context_add_local(&context, &link, 1, NULL) == 0);
    cr_assert(lanes_write_address(&context, &record) &&
              peers_introduce(context.peers, 0, record.data, record.size, NULL) == 0);
    bytes_clear(&record);
}

static void close_core(void)
{
    context_destroy(&context);
}

TestSuite(pusher, .init = open_core, .fini = close_core);

/* The second is batched. */
static void send_two(void)
{
    for (int i = 0; i < 2; i++)
        cr_assert_eq(
            send_message(&context, &(parcel_message){.body = &now, .body_size = sizeof now}, NULL),
            0);
}

static void pass_after(uint64_t time)
{
    now += time;
    cr_assert_lt(now, fires_at, "the pusher has woken, though the lane is being served");
    lane_lock(context.lanes);
    pass_run(context.lanes);
    lane_unlock(context.lanes);
}

static void stream_with_passes_every(uint64_t period)
{
    uint64_t end = now + 100 * MILLISECOND;
    pass_after(0);
    while (now < end) {
        send_two();
        cr_assert_leq(fires_at, now + MILLISECOND);
        pass_after(period);
    }
    cr_assert_leq(settings, 100 * MILLISECOND / (MILLISECOND / 2));
}

Test(pusher, sleeps_through_quick_passes_which_seldom_set_its_timer)
{
    stream_with_passes_every(MICROSECOND);
}

Test(pusher, sleeps_through_slow_passes)
{
    stream_with_passes_every(250 * MICROSECOND);
}

Test(pusher, timer_is_cleared_once_nothing_is_left_to_push)
{
    send_two();
    cr_assert_neq(fires_at, NEVER);
    for (int i = 0; i < 3000; i++)
        pass_after(MICROSECOND);
    cr_assert(handled == 2 && fires_at == NEVER);
}

Test(pusher, every_batch_that_is_left_gets_its_push)
{
    for (uint64_t batches = 1; batches <= 3; batches++) {
        send_two();
        cr_assert_leq(fires_at, now + MILLISECOND);
        now = fires_at;
        fires_at = NEVER;
        lane_lock(context.lanes);
        pass_push_alone(context.lanes);
        lane_unlock(context.lanes);
        cr_assert_eq(context.lanes->counters.of[PACKETS_INJECTED], 1 + batches);
        cr_assert_eq(fires_at, NEVER);
    }
}

static void keep(parcel *p, void *kept)
{
    *(parcel **)kept = parcel_keep(p);
}

/* Its receiver keeps the chunk unread. */
static void lend_to_a_peer_that(bool reads_unaided, uint64_t delay)
{
    static unsigned char bytes[MIB];
    parcel *kept = NULL;
    struct stream *stream = NULL;
    parcel_chunk chunk = parcel_chunk_of(bytes, sizeof bytes);
    cr_assert(actions_set(&context, 1, keep, &kept, true) == 0 &&
              stream_open(context.lanes, 0, 0, STREAM_PARCELS, &stream, NULL) == 0);
    stream->connection->reads_unaided = reads_unaided;
    parcel_message message = {
        .action = 1, .chunks = &chunk, .chunk_count = 1, .completion.release = free};
    cr_assert_eq(send_message(&context, &message, NULL), 0);
    for (int i = 0; i < 10000; i++) {
        cr_assert_leq(fires_at, now + delay);
        pass_after(10 * MICROSECOND);
    }
    cr_assert(kept && settings <= 2 * (100 * MILLISECOND / delay));
    send_two();
    cr_assert_leq(fires_at, now + MILLISECOND);
    parcel_release(kept);
}

Test(pusher, stays_ready_to_serve_the_reads_of_a_lent_chunk)
{
    lend_to_a_peer_that(false, MILLISECOND);
}

Test(pusher, timer_is_seldom_set_for_a_peer_that_reads_unaided)
{
    lend_to_a_peer_that(true, 16 * MILLISECOND);
}
