/* Drives lanes until a condition holds. */
#include "port/wait.h"

#include "base/clock.h"
#include "core/core.h"

#include <poll.h>
#include <sched.h>

enum {
    IDLE_PASSES_PER_CLOCK_READING = 32,
    /* A nap is this fraction of the time already spent idle, which bounds the delay
     * that it adds. */
    NAPS_PER_IDLE_TIME = 16,
    SPINS_PER_TRANSFER = 16,
    PASSES_PER_INSISTENCE = 32,
};
/* Longer than a round trip on any provider, so a conversation never pays for a yield. */
#define PURE_SPIN (30 * MICROSECOND)
#define SHORTEST_NAP (20 * MICROSECOND)
#define LONGEST_NAP (4 * MILLISECOND)

void waiting_init(struct waiting *waiting, struct context *context)
{
    *waiting = (struct waiting){.context = context, .idleness.since = clock_now()};
    sleepers_init(&waiting->sleepers, &context->host->sleeping_waiters);
}

void waiting_destroy(struct waiting *waiting)
{
    sleepers_destroy(&waiting->sleepers);
}

static inline bool pass_over(struct waiting *waiting, struct lane *lane, bool insists)
{
    if (insists)
        biased_lock_acquire_politely(&lane->lock);
    else if (!biased_lock_try_politely(&lane->lock))
        return false;
    bool got_on = waiting_pass_locked(waiting, lane);
    waiting_unlock(waiting, lane, got_on);
    return got_on;
}

OUT_OF_LINE static bool pass_over_several(struct waiting *waiting, struct lane_set lanes,
                                          bool insists)
{
    struct context *context = waiting->context;
    uint64_t chosen = lanes.prefers_own ? homes_choose(&waiting->homes, context) : UINT64_MAX;
    bool got_on = false;
    for (unsigned index = lanes.first; index < context->lane_count; index += lanes.step)
        if (chosen >> index & 1)
            got_on |= pass_over(waiting, &context->lanes[index], insists);
    if (lanes.prefers_own && !got_on)
        homes_note_idle(&waiting->homes, context);
    return got_on;
}

/* Unless it `insists`, it skips the lanes that other threads are using. */
static inline bool pass(struct waiting *waiting, struct lane_set lanes, bool insists)
{
    if (lanes.first + lanes.step < waiting->context->lane_count)
        return pass_over_several(waiting, lanes, insists);
    return pass_over(waiting, &waiting->context->lanes[lanes.first], insists);
}

bool waiting_pass(struct waiting *waiting, struct lane_set lanes)
{
    return pass(waiting, lanes, true);
}

void waiting_push(struct waiting *waiting)
{
    struct context *context = waiting->context;
    uint64_t chosen = context->lane_count == 1 ? 1 : homes_choose(&waiting->homes, context);
    for (unsigned index = 0; index < context->lane_count; index++)
        if (chosen >> index & 1) {
            biased_lock_acquire_politely(&context->lanes[index].lock);
            pass_push(&context->lanes[index]);
            lane_unlock(&context->lanes[index]);
        }
}

uint64_t waiting_mark(const struct waiting *waiting, struct lane_set lanes)
{
    uint64_t mark = 0;
    for (unsigned index = lanes.first; index < waiting->context->lane_count; index += lanes.step)
        mark += lane_progress(&waiting->context->lanes[index]);
    return mark;
}

/* Threads may race here, which at worst restarts the spin. */
static uint64_t idle_time(const struct waiting *waiting, struct lane_set lanes, uint64_t now)
{
    uint64_t mark = waiting_mark(waiting, lanes);
    if (mark != atomic_load_explicit(&lanes.idleness->mark, memory_order_relaxed)) {
        atomic_store_explicit(&lanes.idleness->mark, mark, memory_order_relaxed);
        atomic_store_explicit(&lanes.idleness->since, now, memory_order_relaxed);
    }
    return time_until(now, atomic_load_explicit(&lanes.idleness->since, memory_order_relaxed));
}

static uint64_t nap_after(uint64_t idle)
{
    return min_u64(max_u64(idle / NAPS_PER_IDLE_TIME, SHORTEST_NAP), LONGEST_NAP);
}

bool waiting_arm(struct waiting *waiting, struct lane_set lanes, uint64_t now, uint64_t *wake_at)
{
    struct rest rest = {.until = *wake_at};
    bool armed = true;
    for (unsigned index = lanes.first; armed && index < waiting->context->lane_count;
         index += lanes.step)
        armed = lane_arm(&waiting->context->lanes[index], &rest);
    *wake_at = rest.needs_naps
                   ? min_u64(rest.until, now + nap_after(idle_time(waiting, lanes, now)))
                   : rest.until;
    return armed;
}

static void sleep_on(const struct waiting *waiting, struct lane_set lanes, int bell, bool follows,
                     uint64_t duration)
{
    struct pollfd watched[1 + TRANSPORT_SELF * MAX_LANES] = {{.fd = bell, .events = POLLIN}};
    nfds_t count = 1;
    for (unsigned index = lanes.first; index < waiting->context->lane_count; index += lanes.step)
        for (enum transport transport = 0; transport < TRANSPORT_SELF; transport++) {
            int file = waiting->context->lanes[index].descriptors[transport];
            if (file >= 0)
                watched[count++] = (struct pollfd){file, POLLIN, 0};
        }
    struct timespec timeout = timespec_of(min_u64(duration, 3600 * SECOND));
    ppoll(watched, follows ? 1 : count, &timeout, NULL);
}

/* Returns whether the condition came true instead. It is tested after the lanes are armed: a thread
 * that makes it true later takes a lane's lock afterwards, and so sees that we are enlisted. */
static bool sleep_unless_done(struct waiting *waiting, const struct wait *wait, uint64_t now,
                              uint64_t deadline)
{
    struct sleeper *sleeper = sleepers_take(&waiting->sleepers);
    bool follows = sleeper && sleepers_enlist(&waiting->sleepers, sleeper, wait->interest,
                                              wait->lanes.prefers_own);
    bool is_done = false;
    for (bool sleeps = true; sleeps; follows = false, now = clock_now()) {
        uint64_t wake_at = sleeper ? deadline : min_u64(deadline, now + LONGEST_NAP);
        bool armed = waiting_arm(waiting, wait->lanes, now, &wake_at);
        is_done = wait->until(wait->arg);
        if (!armed || is_done)
            break;
        sleep_on(waiting, wait->lanes, sleeper ? sleeper->bell : -1, follows,
                 time_until(follows ? deadline : wake_at, now));
        sleeps = follows && sleepers_take_promotion(&waiting->sleepers, sleeper);
    }
    if (sleeper)
        sleepers_give(&waiting->sleepers, sleeper);
    return is_done;
}

/* A large transfer raises no event until it ends, and waking for each part would slow its sender.
 * A peer may take longer to wake than we spin, and two such would then sleep at every parcel. */
static bool expects_traffic(struct lane *lane, bool counts_woken_peers)
{
    struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    return atomic_load_explicit(&lane->transfers, memory_order_relaxed) > 0 ||
           (local && counts_woken_peers &&
            atomic_load_explicit(&local->has_woken_a_peer, memory_order_relaxed));
}

static uint64_t spin_time(const struct waiting *waiting, struct lane_set lanes)
{
    const struct context *context = waiting->context;
    for (unsigned index = lanes.first; index < context->lane_count; index += lanes.step)
        if (expects_traffic(&context->lanes[index], !waiting->is_oversubscribed))
            return context->options.spin * SPINS_PER_TRANSFER;
    return context->options.spin;
}

bool waiting_run(struct waiting *waiting, const struct wait *wait)
{
    if (wait->until(wait->arg))
        return true;
    uint64_t deadline = deadline_after(wait->timeout_ms);
    uint64_t pure_spin =
        waiting->is_oversubscribed ? 0 : min_u64(PURE_SPIN, waiting->context->options.spin);
    struct lane_set lanes = wait->lanes;
    unsigned spins_left = 0;
    for (unsigned passes = 1;; passes++) {
        /* Insisting now and then keeps other threads from shutting a lane's progress out. */
        bool got_on = pass(waiting, lanes, spins_left == 0 || passes % PASSES_PER_INSISTENCE == 0);
        lanes = wait->lanes;
        if (wait->until(wait->arg))
            return true;
        if (got_on) {
            if (wait->timeout_ms == 0 || (deadline != NEVER && clock_roughly_now() >= deadline))
                return false;
            spins_left = pure_spin ? IDLE_PASSES_PER_CLOCK_READING : 0;
            continue;
        }
        if (spins_left > 0) {
            spins_left--;
            continue;
        }
        uint64_t now = clock_now();
        uint64_t idle = idle_time(waiting, wait->lanes, now);
        if (now >= deadline)
            return false;
        /* Once nobody gets anything done, no lane is worth leaving to its home. */
        lanes.prefers_own &= idle < PURE_SPIN;
        if (idle < pure_spin)
            spins_left = IDLE_PASSES_PER_CLOCK_READING;
        else if (idle < spin_time(waiting, wait->lanes))
            sched_yield();
        else if (sleep_unless_done(waiting, wait, now, deadline))
            return true;
        else
            lanes.prefers_own = false;
    }
}

bool waiting_until(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms)
{
    return waiting_run(
        waiting,
        &(struct wait){waiting_own_lanes(waiting), until, arg, {.in_callbacks = true}, timeout_ms});
}

static bool is_reached(void *arg)
{
    const struct interest *interest = arg;
    return *interest->count >= interest->goal;
}

bool waiting_for_count(struct waiting *waiting, const _Atomic uint64_t *count, uint64_t goal,
                       int timeout_ms)
{
    struct interest interest = {true, count, goal};
    return waiting_run(waiting, &(struct wait){waiting_own_lanes(waiting), is_reached, &interest,
                                               interest, timeout_ms});
}

void waiting_aside(struct waiting *waiting, bool (*until)(void *arg), void *arg, int timeout_ms)
{
    uint64_t deadline = deadline_after(timeout_ms);
    for (bool is_done = false; !is_done && clock_now() < deadline;) {
        struct sleeper *sleeper = sleepers_take(&waiting->sleepers);
        if (sleeper)
            sleepers_enlist(&waiting->sleepers, sleeper, (struct interest){0}, false);
        is_done = until(arg);
        if (!is_done)
            poll(&(struct pollfd){sleeper ? sleeper->bell : -1, POLLIN, 0}, 1,
                 sleeper ? milliseconds_until(deadline) : 1);
        if (sleeper)
            sleepers_give(&waiting->sleepers, sleeper);
    }
}
