/* What a rank's costs and credit come to in a larger job. */
#include "service.h"

#include "base/clock.h"

enum { COUNT, KEEP, SIZE = 256, MOST_KEPT = 4000 };

static atomic_ulong handled;

static void start_counting(const char *settings)
{
    create_service(settings);
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
}

SCENARIO(same_host_peers_cost_no_descriptors)
{
    start_counting("provider=local,lanes=2,peer_timeout=off");
    for (parcel_peer to = 0; to < ranks; to++)
        for (uint32_t channel = 0; channel < 2; channel++)
            post((parcel_message){to, COUNT, channel, .flags = 0});
    drain();
    CHECK_EQUAL(handled, 2 * ranks);
    CHECK_AT_MOST(entries_in("/proc/self/fd", ""), 40);
    if (!is_slow_machine())
        CHECK_AT_MOST(status_bytes("VmSize:"), 2 * GIB);
}

/* Run across hosts. Half the ranks never hear from a sender until its parcel comes. */
SCENARIO(addresses_are_looked_up_at_first_contact)
{
    char *state = NULL;
    size_t size = 0;
    start_counting("lazy_ranks=2");
    parcel_peer far = (rank + 3) % ranks;

    FILE *report = open_memstream(&state, &size);
    OK(parcel_send(port, far, COUNT, NULL, 0));
    OK(parcel_report(port, "state", report));
    CHECK(fclose(report) == 0);
    if (strstr(state, "[waits for its address]"))
        printf("looked up\n");
    free(state);
    census_of(far);
    drain();
    CHECK_EQUAL(handled, 1);
}

static parcel *kept[MOST_KEPT];
static atomic_ulong kept_count;
static bool keeps;

static void keep(parcel *p, void *arg)
{
    (void)arg;
    if (keeps)
        CHECK((kept[kept_count++] = parcel_keep(p)) != NULL);
}

static bool has_kept_more(void *before)
{
    return kept_count != *(uint64_t *)before;
}

/* How many parcels come while all are kept. */
static uint64_t measure_window(void)
{
    uint64_t count = 0;
    while (parcel_wait(port, has_kept_more, &count, count ? 3 * BRIEF_MS : PATIENCE_MS, NULL) == 0)
        count = kept_count;
    return count;
}

static void release_kept(void)
{
    for (keeps = false; kept_count > 0;)
        parcel_release(kept[--kept_count]);
}

/* What this rank now allows `peer` on channel 0. */
static uint64_t window_for(parcel_peer peer)
{
    char title[48];
    char *state = NULL;
    size_t size = 0;
    FILE *report = open_memstream(&state, &size);
    OK(parcel_report(port, "state", report));
    CHECK(fclose(report) == 0);
    snprintf(title, sizeof title, "peer %d, channel 0:", (int)peer);
    const char *at = strstr(state, title);
    CHECK(at && (at = strstr(at, " in: ")) && (at = strstr(at, " of ")));
    uint64_t window = strtoull(at + strlen(" of "), NULL, 10);
    free(state);
    return window;
}

/* The budget is enough for two or three windows to grow in full. */
SCENARIO(idle_ranks_give_their_credit_back)
{
    static char body[SIZE];
    uint64_t first = 0;
    uint64_t last = 0;
    uint64_t grown = 0;
    start_counting("provider=local,receive_budget=3M,channels=2,peer_timeout=off");
    OK(parcel_on(port, KEEP, keep, NULL));
    for (parcel_peer turn = 1; turn < ranks; turn++) {
        keeps = true;
        barrier();
        for (int i = 0; rank == turn && i < 200000 + MOST_KEPT; i++)
            OK(parcel_send_wait(port, 0, i < 200000 ? COUNT : KEEP, body, SIZE, PATIENCE_MS,
                                &error));
        last = rank == 0 ? measure_window() : 0;
        first = turn == 1 ? last : first;
        if (rank == 0 && turn == 1)
            grown = window_for(1);
        /* Windows that never grew would be alike too. */
        if (rank == 0 && turn == ranks - 1)
            CHECK(window_for(1) < grown);
        release_kept();
        drain();
    }
    CHECK_AT_MOST(first, 2 * last + last / 2);
}
