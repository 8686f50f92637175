/* Threads put into a window and count, by stores or by parcels, while another thread revokes it. */
#include "world.h"

#include "support/setting.h"

#include <criterion/criterion.h>
#include <parcel/rma.h>
#include <pthread.h>
#include <stdatomic.h>

enum { ORIGINS = 3, PART = 6000, SIZE = 8 + ORIGINS * PART };

static parcel_port *port;
static parcel_window *window;
static atomic_uint successes, refusals;

static void *put_until_refused(void *arg)
{
    size_t own = *(const size_t *)arg;
    unsigned char bytes[PART];
    parcel_rkey rkey = parcel_window_rkey(window);
    parcel_remote *remote = NULL;
    int status = parcel_remote_open(port, 0, (uint32_t)own, &rkey, &remote, NULL);
    for (uint64_t turn = 0; status == 0; turn++, world_sleep(below(100 * MICROSECOND))) {
        parcel_page page = {bytes, below(2) ? PART : 8, 8 + own * PART};
        pattern_fill(bytes, PART, turn);
        status = parcel_rma_put_pages(
            remote, &(parcel_transfer){&page, 1, .flags = PARCEL_RMA_COUNT}, PARCEL_FOREVER, NULL);
        status = status < 0 ? status : parcel_remote_flush(remote, PARCEL_FOREVER, NULL);
        REQUIRE(status < 0 || memcmp((char *)parcel_window_memory(window) + page.offset, bytes,
                                     page.size) == 0,
                "a put that succeeded is not there");
        successes += status == 0;
    }
    REQUIRE(status == PARCEL_ENOENT, "a put failed with %d", status);
    refusals++;
    parcel_remote_close(remote);
    return NULL;
}

static void run_schedule(uint64_t seed)
{
    static _Alignas(8) unsigned char own[SIZE];
    unsigned char revoked[SIZE];
    pthread_t threads[ORIGINS];
    size_t numbers[ORIGINS] = {0, 1, 2};
    world_open(seed, 0);
    port = parcel_create();
    successes = refusals = 0;
    parcel_window_spec spec = {below(2) ? memset(own, 0, SIZE) : NULL, SIZE,
                               .access = PARCEL_RMA_WRITE};
    spec.access |= spec.memory ? 0 : PARCEL_RMA_SHARED;
    REQUIRE(parcel_set(port, "provider", "local", NULL) == 0 &&
                parcel_set(port, "lanes", below(2) ? "1" : "2", NULL) == 0 &&
                parcel_start(port, PARCEL_FOREVER, NULL) == 0 &&
                parcel_window_expose(port, &spec, &window, NULL) == 0,
            "the window could not be exposed");
    world.preemption = (unsigned)below(300);
    for (size_t i = 0; i < ORIGINS; i++)
        pthread_create(&threads[i], NULL, put_until_refused, &numbers[i]);
    REQUIRE(parcel_window_wait(window, 0, 1 + below(12), PARCEL_NO_PEER, PARCEL_FOREVER, NULL) ==
                    0 &&
                parcel_window_revoke(window, PARCEL_FOREVER, NULL) == 0,
            "the window could not be revoked");
    memcpy(revoked, parcel_window_memory(window), SIZE);
    for (size_t i = 0; i < ORIGINS; i++)
        pthread_join(threads[i], NULL);
    uint64_t count = *(uint64_t *)parcel_window_memory(window);
    REQUIRE(memcmp(revoked, parcel_window_memory(window), SIZE) == 0, "a put landed too late");
    REQUIRE(count >= successes && count <= successes + refusals, "the count is wrong");
    REQUIRE(parcel_close(port, PARCEL_FOREVER, NULL) == 0, "the close failed");
}

Test(windows, no_put_lands_after_a_revocation)
{
    uint64_t schedules = setting("TEST_SCHEDULES", quick_or_thorough(100, 10000));
    for (uint64_t i = 0; i < schedules; i++)
        run_schedule(test_seed() + i);
    cr_assert(schedules == 0 || refusals == ORIGINS);
}
