/* Meeting, the job's store, and living beside the rest of a process. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <arpa/inet.h>
#include <parcel/store.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

enum { COUNT };

static atomic_ulong handled;

static parcel_store *start_with_store(void)
{
    parcel_store *store = NULL;
    create("");
    OK(parcel_on(port, COUNT, count_parcel, &handled));
    start();
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    return store;
}

/* Rank 2 gives up before rank 0 comes. */
SCENARIO(missing_ranks_are_named)
{
    if (rank == 1 || rank == 3)
        return;
    if (rank == 0)
        await_outside("gave up");
    int status = PARCEL_ETIMEDOUT;
    for (int timeout_ms = 300; status == PARCEL_ETIMEDOUT && !strstr(error.text, "these ranks");
         timeout_ms *= 2) {
        finish();
        create("");
        status = parcel_start(port, timeout_ms, &error);
    }
    FAILS(status, PARCEL_ETIMEDOUT,
          rank == 0 ? "are missing: 1, 3; these came, and gave up: 2" : "are missing: 0, 1, 3");
    signal_outside("gave up");
}

/* The others wait for rank 0 to give up, and it gives them time to come. */
SCENARIO(start_without_some)
{
    create("");
    CHECK(parcel_start(port, rank == 0 ? 4000 : PATIENCE_MS, &error) < 0);
    printf("%s\n", error.text);
}

SCENARIO(rank_that_cannot_start_tells_the_others)
{
    create(rank == 1 ? "provider=nothing" : "");
    FAILS(parcel_start(port, PATIENCE_MS, &error), rank == 1 ? PARCEL_EFABRIC : PARCEL_EJOB,
          rank == 1 ? "\"nothing\" is not" : "rank 1 could not start: provider \"nothing\" is not");
}

SCENARIO(every_port_reaches_a_store)
{
    for (int cycle = 0; cycle < 3; cycle++) {
        char key[32];
        int64_t sum = 0;
        parcel_store *store = start_with_store();
        snprintf(key, sizeof key, "count/%d", cycle);
        OK(parcel_store_add(store, key, 1, NULL, PATIENCE_MS, &error));
        OK(parcel_store_barrier(store, "added", rank, ranks, PATIENCE_MS, &error));
        OK(parcel_store_add(store, key, 0, &sum, PATIENCE_MS, &error));
        CHECK_EQUAL((size_t)sum, ranks);
        finish();
    }
}

/* Rank 0's first parcel needs its progress to get through, and it is waiting on the store. */
SCENARIO(store_wait_keeps_the_port_moving)
{
    static unsigned char bytes[MIB];
    parcel_store *store = start_with_store();
    if (rank == 0)
        OK(parcel_send(port, 1, COUNT, bytes, sizeof bytes));
    else
        await_count(&handled, 1);
    OK(parcel_store_barrier(store, "after", rank, ranks, PATIENCE_MS, &error));
}

/* These two need rank 0 to serve the store. */
SCENARIO(store_outlasts_rank_zero)
{
    parcel_store *store = start_with_store();
    parcel_store *own = NULL;
    void *value = NULL;
    if (rank == 0)
        OK(parcel_store_set(store, "late", "here", 4, PATIENCE_MS, &error));
    if (rank == 3)
        OK(parcel_store_duplicate(store, &own, PATIENCE_MS, &error));
    finish();
    if (rank != 3)
        return;
    compute_for(quick_or_thorough(300, 1000));
    OK(parcel_store_get(own, "late", &value, NULL, PATIENCE_MS, &error));
    CHECK(strcmp(value, "here") == 0);
    free(value);
    OK(parcel_store_close(own, 0, &error));
}

SCENARIO(waiters_hear_that_the_store_has_died)
{
    parcel_store *store = start_with_store();
    OK(parcel_store_barrier(store, "connected", rank, ranks, PATIENCE_MS, &error));
    let_others_go_first(0);
    if (rank == 0)
        raise(SIGKILL);
    FAILS(parcel_store_wait(store, (const char *[]){"never"}, 1, PATIENCE_MS, &error),
          PARCEL_ESTORE, "is lost");
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    printf("survived\n");
}

static size_t clients_each;

static void *be_a_client(void *place)
{
    size_t index = *(size_t *)place;
    size_t all = ranks * clients_each;
    parcel_store *store = NULL;
    void *value = NULL;
    char key[32];
    snprintf(key, sizeof key, "client/%zu", index);
    OK(parcel_store_connect(getenv("TEST_STORE"), "key", &store, PATIENCE_MS, &error));
    OK(parcel_store_set(store, key, key, strlen(key), PATIENCE_MS, &error));
    OK(parcel_store_barrier(store, "all set", index, all, PATIENCE_MS, &error));
    snprintf(key, sizeof key, "client/%zu", (index + all / 2) % all);
    OK(parcel_store_get(store, key, &value, NULL, PATIENCE_MS, &error));
    CHECK(strcmp(value, key) == 0);
    free(value);
    OK(parcel_store_close(store, 0, &error));
    return NULL;
}

SCENARIO(thousands_of_clients_join_at_once)
{
    static pthread_t threads[1024];
    static size_t indices[1024];
    struct rlimit files;
    pthread_attr_t small_stack;
    clients_each =
        min_u64(setting("TEST_CLIENTS", is_slow_machine() ? 256 : 4096) / ranks, count_of(threads));
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    if (files.rlim_max < (ranks + 1) * clients_each)
        skip("this needs a higher limit on open files");
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0);
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 256 * KIB);
    for (size_t i = 0; i < clients_each; i++) {
        indices[i] = rank * clients_each + i;
        CHECK(pthread_create(&threads[i], &small_stack, be_a_client, &indices[i]) == 0);
    }
    for (size_t i = 0; i < clients_each; i++)
        pthread_join(threads[i], NULL);
}

/* ---- A guest in the process ---- */

static atomic_ulong alarms;

static void count_alarm(int number)
{
    (void)number;
    alarms++;
}

SCENARIO(timer_signals_and_children_do_no_harm)
{
    struct load load = {.to = 1 - rank, .request_sizes = {8, MIB}, .reply_sizes = {MIB, 8}};
    parcel_store *store = NULL;
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm}, NULL) == 0);
    create_service("");
    start();
    suseconds_t period = is_slow_machine() ? 20000 : 1000;
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, period}, {0, period}}, NULL) == 0);
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    load_start(&load, 4);
    for (uint64_t round = 1; round <= 5; round++) {
        await_count(&load.succeeded, 4 * round);
        CHECK(system("exit 0") == 0); // NOLINT(cert-env33-c): that is the point
        OK(parcel_store_barrier(store, "round", rank, ranks, PATIENCE_MS, &error));
    }
    load_stop(&load);
    FAILS(parcel_store_wait(store, (const char *[]){"never"}, 1, BRIEF_MS, &error),
          PARCEL_ETIMEDOUT, NULL);
    CHECK(load.first_failure.code == 0 && alarms > 0);
}

SCENARIO(crash)
{
    create("");
    start();
    if (rank == 1) {
        CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
        raise(SIGSEGV);
    }
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, "peer 1 is lost");
    port = NULL;
}

/* ---- Strangers ---- */

/* Reads the kernel's table, so that every listener is found, libfabric's too. */
static size_t find_listeners(in_port_t *ports, size_t most)
{
    char line[256];
    size_t count = 0;
    FILE *table = fopen("/proc/net/tcp", "r");
    CHECK(table);
    while (fgets(line, sizeof line, table)) {
        char *address = strchr(line, ':');
        char *end = NULL;
        if (!address || !strstr(line, " 00000000:0000 0A "))
            continue;
        CHECK_EQUAL(strtoul(address + 1, &end, 16), htonl(INADDR_LOOPBACK));
        CHECK(count < most);
        ports[count++] = htons((uint16_t)strtoul(end + 1, NULL, 16));
    }
    fclose(table);
    return count;
}

static int call_at(in_port_t number, const void *bytes, size_t size)
{
    struct sockaddr_in address = {AF_INET, number, {htonl(INADDR_LOOPBACK)}, {0}};
    int stranger = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(stranger, (struct sockaddr *)&address, sizeof address) == 0);
    CHECK(size == 0 || send(stranger, bytes, size, MSG_NOSIGNAL) > 0);
    return stranger;
}

/* It must run in a network namespace of its own, with rank 0 serving the store on TCP. */
SCENARIO(strangers_harm_nothing)
{
    static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    static const uint32_t huge[8] = {1, 1, UINT32_MAX};
    unsigned char noise[4096];
    in_port_t listeners[16];
    parcel_store *store = NULL;
    CHECK(getenv("TEST_HOSTS"));
    create_service("");
    start();
    census_of(1 - rank);
    barrier();
    uint64_t before = status_bytes("VmRSS:");
    size_t count = rank == 1 ? find_listeners(listeners, count_of(listeners)) : 0;
    CHECK(rank == 0 || count >= 3);
    for (size_t i = 0; i < count; i++) {
        pattern_fill(noise, sizeof noise, test_seed() + i);
        close(call_at(listeners[i], http, sizeof http));
        close(call_at(listeners[i], noise, sizeof noise));
        close(call_at(listeners[i], huge, 5));
        close(call_at(listeners[i], huge, sizeof huge));
        for (size_t silent = 0; silent < 200 / count + 1; silent++)
            call_at(listeners[i], NULL, 0);
        census_of(0);
    }
    FAILS(parcel_store_connect(getenv("PARCEL_STORE"), "wrong", &store, PATIENCE_MS, &error),
          PARCEL_EREFUSED, "another access key");
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    OK(parcel_store_barrier(store, "scanned", rank, ranks, PATIENCE_MS, &error));
    census_of(1 - rank);
    CHECK(peers_lost == 0 && (is_slow_machine() || status_bytes("VmRSS:") < before + 10 * MIB));
}
