/* Programs and hosts as they really are: forks, signals, limits and odd memory. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <fcntl.h>
#include <locale.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHECKED };

static atomic_ulong handled;

static void check_chunk(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(parcel_chunks(p)->data, parcel_chunks(p)->size, 1));
    handled++;
}

static void start_checking(const char *settings)
{
    create_service(settings);
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
}

static void exchange(void *bytes, size_t size)
{
    atomic_ulong returned = 0;
    uint64_t before = handled;
    pattern_fill(bytes, size, 1);
    barrier();
    post((parcel_message){(rank + 1) % ranks, CHECKED,
                          .chunks = &(parcel_chunk){.data = bytes, .size = size}, .chunk_count = 1,
                          .completion = count_success(&returned)});
    drain();
    CHECK(handled == before + 1 && peers_lost == 0);
}

/* For the tests that make a host odd from outside. */
SCENARIO(large_chunk_crosses)
{
    size_t size = setting("TEST_SIZE", MIB);
    void *bytes = malloc(size);
    CHECK(setlocale(LC_ALL, ""));
    start_checking("");
    exchange(bytes, size);
    free(bytes);
}

/* ---- Forks and core dumps ---- */

static bool is_never(void *arg)
{
    (void)arg;
    return false;
}

/* The two never exchange a parcel, and rank 1's child outlives it. */
SCENARIO(child_does_not_hide_its_parents_death)
{
    skip_on_shm();
    start_checking("peer_timeout=off");
    if (rank == 1) {
        await_outside("waiting");
        if (fork() == 0) {
            await_outside("noticed");
            _exit(0);
        }
        raise(SIGKILL);
    }
    FAILS(parcel_wait_on(port, &(parcel_peer){7}, 1, is_never, NULL, 0, &error), PARCEL_EINVAL,
          "no peer 7");
    signal_outside("waiting");
    FAILS(parcel_wait_on(port, &(parcel_peer){1}, 1, is_never, NULL, PATIENCE_MS, &error),
          PARCEL_EPEER, "peer 1 is lost");
    signal_outside("noticed");
    FAILS(parcel_close(port, PATIENCE_MS, &error), PARCEL_EPEER, NULL);
    port = NULL;
    printf("survived\n");
}

SCENARIO(child_cannot_disturb_its_parents_port)
{
    int status = -1;
    start_checking("");
    unsigned char *bytes = parcel_alloc(port, MIB);
    exchange(bytes, MIB);
    pid_t child = fork();
    if (child == 0) { /* as an exit handler would */
        FAILS(parcel_send(port, 0, CHECKED, NULL, 0), PARCEL_ESTATE, NULL);
        FAILS(parcel_close(port, 0, &error), PARCEL_ESTATE, "forked");
        FAILS(parcel_cancel(port, 1), PARCEL_ESTATE, NULL);
        parcel_abort(port, "by a child");
        parcel_free(port, bytes);
        int zeroes = open("/dev/zero", O_RDONLY);
        _exit(read(zeroes, bytes, MIB) == 0); /* which writes there, or fails with EFAULT */
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0 && pattern_holds(bytes, MIB, 1));
    exchange(bytes, MIB);
}

static void start_on_inherited_devices(void)
{
    char provider[64];
    create("provider=verbs");
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EFABRIC, "opened before a fork");
    finish();
    create("provider=auto,interface=dummy0,listen=127.0.0.1:0");
    start();
    OK(parcel_get(port, "provider", provider, sizeof provider));
    CHECK(strstr(provider, "tcp"));
}

SCENARIO(child_is_refused_its_parents_devices)
{
    for (int turn = 0; turn < 2; turn++) {
        create("provider=verbs");
        start();
        finish();
        reap(spawn(start_on_inherited_devices));
    }
}

SCENARIO(core_dump_leaves_out_pools_and_rings)
{
    char line[512];
    bool is_ours = false;
    unsigned found = 0;
    start_checking("provider=local");
    exchange(parcel_alloc(port, MIB), MIB);
    FILE *maps = fopen("/proc/self/smaps", "r");
    while (maps && fgets(line, sizeof line, maps)) {
        is_ours |= strstr(line, "memfd:parcel-") != NULL;
        if (strncmp(line, "VmFlags:", 8) != 0)
            continue;
        CHECK(!is_ours || (strstr(line, " dd") && strstr(line, " dc")));
        found += is_ours;
        is_ours = false;
    }
    CHECK(maps && fclose(maps) == 0 && found >= 4);
}

/* ---- Limits ---- */

/* Twice peer_timeout passes before rank 1 has a descriptor for its first contact. */
SCENARIO(lack_of_descriptors_loses_nobody)
{
    enum { LIMIT = 128 };
    int files[LIMIT];
    int count = 0;
    static unsigned char bytes[64];
    pattern_fill(bytes, sizeof bytes, 1);
    skip_on_shm();
    start_checking("peer_timeout=1s");
    if (rank == 1) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0);
        signal_outside("short");
        while (count < LIMIT && (files[count] = dup(0)) >= 0)
            count++;
    }
    await_outside("short");
    post((parcel_message){(rank + 1) % ranks, CHECKED,
                          .chunks = &(parcel_chunk){.data = bytes, .size = sizeof bytes},
                          .chunk_count = 1});
    FAILS(parcel_wait(port, NULL, NULL, 2000, &error), PARCEL_ETIMEDOUT, NULL);
    while (count > 0)
        close(files[--count]);
    drain();
    CHECK(handled == 1 && peers_lost == 0);
}

/* Rank 1 cannot accept the connection that rank 0 makes for its second lane; except on verbs, where
 * that takes no descriptor. */
SCENARIO(receiver_without_descriptors_names_its_limit)
{
    static unsigned char bytes[64];
    pattern_fill(bytes, sizeof bytes, 1);
    skip_on_shm();
    start_checking("lanes=2,stall_timeout=1s,peer_timeout=off");
    barrier();
    if (rank == 1) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0);
        while (dup(0) >= 0)
            continue;
        OK(parcel_send(port, 0, QUIT, NULL, 0));
    } else {
        FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTOPPED, NULL);
        post((parcel_message){1, CHECKED, 1,
                              .chunks = &(parcel_chunk){.data = bytes, .size = sizeof bytes},
                              .chunk_count = 1});
    }
    int status = parcel_drain(port, PATIENCE_MS, &error);
    if (is_provider("verbs"))
        CHECK(status == 0 && handled == rank);
    else
        FAILS(status, PARCEL_EPEER, "the limit on open files is 128");
    parcel_close(port, 0, NULL);
    for (int file = 100; file < 128; file++)
        close(file);
    port = NULL;
}

static char *address;

static void serve_with_few_descriptors(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}) == 0);
    serve_at(address, "provider=local");
}

SCENARIO(full_server_names_its_limit)
{
    parcel_peer peer = 0;
    int status = 0;
    address = shared_memory(64);
    snprintf(address, 64, "127.0.0.1:0");
    pid_t server = spawn(serve_with_few_descriptors);
    await_outside("listening");
    start_checking("provider=local");
    for (int guests = 0; guests < 32 && status == 0; guests++)
        status = parcel_connect(port, address, 0, &peer, is_slow_machine() ? 10000 : 2000, &error);
    FAILS(status, PARCEL_ETIMEDOUT, "the limit on open files is 32");
    kill_and_reap(server, SIGKILL);
    parcel_close(port, 0, NULL);
    port = NULL;
}

/* Secret memory stands for a device's, which the kernel will not copy for another process. */
SCENARIO(memory_that_cannot_be_pinned_is_sent)
{
    enum { MEMFD_SECRET = 447 };
    int file = (int)syscall(MEMFD_SECRET, 0);
    void *bytes = file >= 0 && ftruncate(file, MIB) == 0
                      ? mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
    if (bytes == MAP_FAILED)
        skip("this kernel has no memfd_secret");
    void *ordinary = malloc(MIB);
    start_checking("provider=local");
    exchange(ordinary, MIB);
    exchange(bytes, MIB);
    CHECK_AT_MOST(MIB, counter("bytes_read_relayed"));
    free(ordinary);
}

SCENARIO(listeners_keep_to_the_port_range)
{
    unsigned listeners = 0;
    start_checking("port_range= 23000 - 23999,provider=tcp,lanes=2");
    for (int socket = 0; socket < USUAL_DESCRIPTORS; socket++) {
        struct sockaddr_in6 own = {0};
        int listens = 0;
        if (getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ==
                0 &&
            listens &&
            getsockname(socket, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0 &&
            own.sin6_family != AF_UNIX) {
            CHECK(ntohs(own.sin6_port) / 1000 == 23);
            listeners++;
        }
    }
    CHECK_EQUAL(listeners, 3);
}

/* ---- While the port starts ---- */

static int read_option_and_abort(const void *mine, void *all, size_t size, void *arg)
{
    (void)mine, (void)all, (void)size, (void)arg;
    CHECK_EQUAL(size_option("backlog"), 4 * MIB);
    parcel_abort(port, "from the gather");
    return -1;
}

static void *abort_once_starting(void *arg)
{
    (void)arg;
    while (parcel_set(port, "lanes", "1", NULL) == 0)
        sched_yield();
    parcel_abort(port, "the user gave up");
    return NULL;
}

/* Rank 1 never starts. */
SCENARIO(port_can_be_used_and_aborted_while_it_starts)
{
    pthread_t thread;
    if (rank == 1) {
        await_outside("aborted");
        return;
    }
    create("");
    OK(parcel_set_job(port, 1, 2, read_option_and_abort, NULL, &error));
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_EABORTED, "from the gather");
    finish();
    create("");
    CHECK(pthread_create(&thread, NULL, abort_once_starting, NULL) == 0);
    FAILS(parcel_start(port, PARCEL_FOREVER, &error), PARCEL_EABORTED, "the user gave up");
    CHECK(pthread_join(thread, NULL) == 0);
    signal_outside("aborted");
}

static void leave_in_good_order(int number)
{
    _exit(number);
}

/* The signal comes at ever later moments of a start that loads libfabric. */
SCENARIO(signal_during_a_start_finds_the_programs_handler)
{
    atomic_bool *has_started = shared_memory(sizeof *has_started);
    signal(SIGTERM, leave_in_good_order);
    for (uint64_t delay_ms = 1; !*has_started; delay_ms += 1 + delay_ms / 2) {
        int status = 0;
        pid_t child = fork();
        if (child == 0) {
            start_checking("provider=tcp");
            for (*has_started = true;;)
                pause();
        }
        compute_for(delay_ms);
        CHECK(kill(child, SIGTERM) == 0 && waitpid(child, &status, 0) == child);
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == SIGTERM);
    }
}
