/* Threads of one port pass a token around through its handlers, each waiting in its own way. */
#include "world.h"

#include "base/util.h"
#include "support/setting.h"

#include <criterion/criterion.h>
#include <parcel/parcel.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { TOKEN, CALLED, MOST_WAITERS = 5, LAPS = 6 };

/* Any longer, and a tick or a time-out has covered up for a lost wake-up. */
#define LONGEST_HOP (100 * MILLISECOND)

enum style { IN_WAIT, IN_PROGRESS, IN_EPOLL, POLLING, STYLES };

static parcel_port *port;
static unsigned waiter_count;
static uint64_t sent_at;
static struct waiter {
    pthread_t thread;
    enum style style;
    atomic_uint tokens;
    unsigned wanted;
} waiters[MOST_WAITERS];

static void take_token(parcel *p, void *arg)
{
    struct waiter *waiter = &waiters[*(const unsigned *)parcel_body(p)];
    (void)arg;
    waiter->tokens++;
    if (waiter->style != IN_WAIT)
        parcel_wake(port);
    if (below(4) == 0)
        world_sleep(below(MILLISECOND));
}

static void answer(parcel *p, void *arg)
{
    (void)arg;
    REQUIRE(parcel_reply(p, &(parcel_message){0}, NULL) == 0, "a reply was refused");
}

static bool has_token(void *arg)
{
    const struct waiter *waiter = arg;
    return waiter->tokens >= waiter->wanted;
}

static void await_token(struct waiter *waiter)
{
    if (waiter->style == IN_WAIT)
        REQUIRE(parcel_wait(port, has_token, waiter, PARCEL_FOREVER, NULL) == 0, "a wait failed");
    while (!has_token(waiter)) {
        if (waiter->style == IN_EPOLL && parcel_arm(port) == 0 && !has_token(waiter))
            ppoll(&(struct pollfd){parcel_descriptor(port), POLLIN, 0}, 1, NULL, NULL);
        if (waiter->style == POLLING)
            world_sleep(50 * MICROSECOND);
        parcel_progress(port, waiter->style == IN_PROGRESS ? 20 : 0);
    }
}

static void pass_token(unsigned to)
{
    parcel_message message = {0, CALLED, (uint32_t)below(4), .body = &to, .body_size = sizeof to};
    sent_at = world.now;
    if (below(3) == 0)
        REQUIRE(parcel_call_wait(port, &message, NULL, PARCEL_FOREVER, NULL) == 0, "a call failed");
    message.action = TOKEN;
    message.channel = (uint32_t)below(4);
    REQUIRE(parcel_post(port, &message, 0, NULL) == 0, "a send was refused");
}

static void *take_turns(void *arg)
{
    struct waiter *waiter = arg;
    for (waiter->wanted = 1; waiter->wanted <= LAPS; waiter->wanted++) {
        await_token(waiter);
        REQUIRE(world.now - sent_at < LONGEST_HOP, "a waiter of style %d was woken late",
                waiter->style);
        if (below(2))
            world_sleep(below(10 * MILLISECOND)); /* so that the others fall asleep */
        pass_token((unsigned)(waiter - waiters + 1) % waiter_count);
    }
    return NULL;
}

static void set(const char *option, uint64_t value, const char *unit)
{
    char text[32];
    snprintf(text, sizeof text, "%d%s", (int)value, unit);
    REQUIRE(parcel_set(port, option, text, NULL) == 0, "%s was refused", option);
}

static void run_schedule(uint64_t seed)
{
    world_open(seed, 0);
    port = parcel_create();
    set("lanes", 1 + below(3), "");
    set("pollers", below(4) == 0, "");
    set("bind_pollers", 0, "");
    set("spin", below(2) * 200, "us");
    REQUIRE(parcel_set(port, "provider", "local", NULL) == 0 &&
                parcel_on(port, TOKEN, take_token, NULL) == 0 &&
                parcel_on(port, CALLED, answer, NULL) == 0 &&
                parcel_start(port, PARCEL_FOREVER, NULL) == 0 && parcel_descriptor(port) >= 0,
            "the port could not start");
    world.preemption = (unsigned)below(300);
    waiter_count = 2 + (unsigned)below(MOST_WAITERS - 1);
    for (unsigned i = 0; i < waiter_count; i++) {
        enum style style = below(2) ? IN_WAIT : (enum style)below(STYLES);
        waiters[i] = (struct waiter){.style = style == IN_EPOLL && i > 0 ? IN_WAIT : style};
        pthread_create(&waiters[i].thread, NULL, take_turns, &waiters[i]);
    }
    pass_token(0);
    for (unsigned i = 0; i < waiter_count; i++)
        pthread_join(waiters[i].thread, NULL);
    REQUIRE(parcel_close(port, PARCEL_FOREVER, NULL) == 0, "the close failed");
}

Test(progress, no_wake_up_is_lost)
{
    uint64_t schedules = setting("TEST_SCHEDULES", quick_or_thorough(200, 20000));
    for (uint64_t i = 0; i < schedules; i++)
        run_schedule(test_seed() + i);
    cr_assert(schedules == 0 || waiters[1].tokens == LAPS);
}
