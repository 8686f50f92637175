/* What only the same-host link does. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { CHECKED };

static atomic_ulong handled, completed;

static void install(struct sock_filter *program, unsigned short length)
{
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, program}) != 0)
        skip("this needs seccomp filters");
}

/* The kernel answers the system call with `action` from now on. */
static void filter_call(unsigned call, unsigned action)
{
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    install(program, count_of(program));
}

static uint64_t seed_of(const parcel *p)
{
    return *(const uint64_t *)parcel_body(p);
}

static void check_chunk(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(parcel_chunks(p)->data, parcel_chunks(p)->size, seed_of(p)));
    handled++;
}

/* Each has a seed of its own, or what the last one left in the reader's buffer would pass. */
static void lend(parcel_action action, void *data, size_t size)
{
    uint64_t wanted = completed + 1;
    uint64_t seed = 2 * wanted + rank;
    pattern_fill(data, size, seed);
    post((parcel_message){.to = 1 - rank,
                          .action = action,
                          .body = &seed,
                          .body_size = sizeof seed,
                          .chunks = &(parcel_chunk){.data = data, .size = size},
                          .chunk_count = 1,
                          .completion = count_success(&completed)});
    await_count(&completed, wanted);
}

static void exchange_every_size(const char *settings)
{
    size_t largest = is_slow_machine() ? 4 * MIB : 64 * MIB;
    void *bytes = malloc(largest + 1);
    uint64_t count = 0;
    CHECK(bytes);
    create(settings);
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
    for (size_t size = 8; size <= largest; size *= 2, count++)
        lend(CHECKED, bytes, size + size / 8 % 3 % 2);
    drain();
    CHECK_EQUAL(handled, count);
    free(bytes);
}

static void exchange_pool_chunks(void)
{
    void *block = parcel_alloc(port, MIB);
    CHECK(block);
    for (size_t round = 0; round < 20; round++)
        lend(CHECKED, block, MIB - round);
    drain();
    parcel_free(port, block);
}

SCENARIO(forbidden_cross_copies_are_relayed)
{
    filter_call(SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM);
    filter_call(SYS_process_vm_writev, SECCOMP_RET_ERRNO | EPERM);
    exchange_every_size("");
    CHECK(counter("bytes_read_relayed") == counter("bytes_read") && counter("bytes_read") > 0);
    barrier();
    exchange_pool_chunks();
}

static void await_stop_of(pid_t pid)
{
    char path[64];
    char text[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    for (uint64_t end = deadline_after(PATIENCE_MS); !strstr(text, ") T "); compute_for(1)) {
        FILE *file = fopen(path, "r");
        CHECK(file && fgets(text, sizeof text, file) && clock_now() < end);
        fclose(file);
    }
}

/* Rank 0 lends a chunk, and is stopped until rank 1 has it. So nothing in rank 0 can help. */
static void lend_and_stop(void *data, size_t size)
{
    uint64_t wanted = (rank == 0 ? completed : handled) + 1;
    pid_t sender = pid_of_rank(0);
    barrier();
    if (rank == 0) {
        pattern_fill(data, size, wanted);
        await_outside("listening");
        post((parcel_message){1, CHECKED, 0, PARCEL_NOW, &wanted, sizeof wanted,
                              &(parcel_chunk){.data = data, .size = size}, 1,
                              .completion = count_success(&completed)});
        raise(SIGSTOP);
        await_count(&completed, wanted);
        return;
    }
    signal_outside("listening");
    await_stop_of(sender);
    await_count(&handled, wanted);
    CHECK(kill(sender, SIGCONT) == 0);
}

static void start_checking(void)
{
    create("");
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
}

SCENARIO(heap_chunk_of_a_stopped_sender_is_copied_across)
{
    static unsigned char bytes[3 * MIB];
    skip_unless_ranks_may_cross();
    start_checking();
    lend_and_stop(bytes, sizeof bytes);
    CHECK_EQUAL(counter("bytes_read_crossed"), rank * sizeof bytes);
}

SCENARIO(pool_chunk_of_a_stopped_sender_is_read_from_a_mapping)
{
    filter_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    publish_pid();
    start_checking();
    lend_and_stop(parcel_alloc(port, 3 * MIB), 3 * MIB);
    CHECK_EQUAL(counter("bytes_read_mapped"), rank * 3 * MIB);
}

static void send_copied_chunk(const char *settings, const char *way)
{
    static unsigned char bytes[2 * MIB];
    uint64_t seed = 1;
    create(settings);
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
    barrier();
    pattern_fill(bytes, sizeof bytes, seed);
    if (rank == 0)
        post((parcel_message){1, CHECKED, .body = &seed, .body_size = sizeof seed,
                              .chunks = &(parcel_chunk){.data = bytes, .size = sizeof bytes},
                              .chunk_count = 1});
    drain();
    CHECK_EQUAL(counter(way), rank * sizeof bytes);
}

/* Relaying it would be a third copy. */
SCENARIO(copied_chunk_is_read_in_place_though_its_sender_polls)
{
    send_copied_chunk("spin=1s", "bytes_read_mapped");
}

SCENARIO(copied_chunk_that_is_out_of_reach_is_relayed)
{
    send_copied_chunk("pool_max=1M,cross_memory=off", "bytes_read_relayed");
}

/* No process ever writes to another's memory, which could outlast the buffer's loan. */
SCENARIO(chunks_are_never_written_across)
{
    filter_call(SYS_process_vm_writev, SECCOMP_RET_KILL_PROCESS);
    exchange_every_size("spin=1s");
}

/* A read as short as these is always tried across first. */
SCENARIO(cross_copies_forbidden_later_are_relayed)
{
    static unsigned char bytes[16 * KIB];
    skip_unless_ranks_may_cross();
    create("packet_size=4k");
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
    lend(CHECKED, bytes, sizeof bytes);
    drain();
    CHECK(counter("bytes_read_crossed") == sizeof bytes && counter("cma_refusals") == 0);
    filter_call(SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM);
    barrier();
    lend(CHECKED, bytes, sizeof bytes);
    lend(CHECKED, bytes, sizeof bytes);
    drain();
    CHECK_EQUAL(counter("bytes_read_relayed"), 2 * sizeof bytes);
    CHECK_EQUAL(counter("cma_refusals"), 1);
}

static void *carry_on(void *arg)
{
    (void)arg;
    exchange_every_size("");
    finish();
    _exit(0);
}

SCENARIO(sender_whose_first_thread_has_ended_is_still_read)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, carry_on, NULL) == 0);
    pthread_exit(NULL);
}

SCENARIO(membarrier_can_be_switched_off)
{
    filter_call(SYS_membarrier, SECCOMP_RET_KILL_PROCESS);
    exchange_every_size("membarrier=off,pollers=1");
}

SCENARIO(cross_copies_can_be_switched_off)
{
    filter_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_process_vm_writev, SECCOMP_RET_KILL_PROCESS);
    exchange_every_size("cross_memory=off");
    barrier();
    exchange_pool_chunks();
}

static uint64_t shared_mappings_of(const char *path_start)
{
    char line[512];
    uint64_t count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        char sharing = 0;
        const char *path = strchr(line, '/');
        count += path && sscanf(line, "%*s %*3c%c", &sharing) == 1 && sharing == 's' &&
                 strncmp(path, path_start, strlen(path_start)) == 0;
    }
    fclose(maps);
    return count;
}

/* A named file would outlast a killed job. Each rank maps its own ring and pool, and its peer's. */
SCENARIO(rings_and_pools_have_no_name_in_dev_shm)
{
    create("");
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
    exchange_pool_chunks();
    CHECK_EQUAL(shared_mappings_of("/dev/shm/"), 0);
    CHECK_AT_MOST(2, shared_mappings_of("/memfd:parcel-ring"));
    CHECK_AT_MOST(2, shared_mappings_of("/memfd:parcel-pool"));
}

/* With more peers than are always polled, the quiet ones must ring. */
SCENARIO(quiet_peers_are_heard_by_a_busy_rank)
{
    create("");
    OK(parcel_on(port, CHECKED, count_parcel, &handled));
    start();
    for (uint64_t round = 1; round <= 10; round++) {
        if (rank != 0) {
            await_count(&handled, round);
            compute_for(15);
        }
        for (parcel_peer to = 0; to < ranks; to++)
            if ((rank == 0) != (to == 0))
                post((parcel_message){.to = to, .flags = PARCEL_NOW});
        for (uint64_t end = deadline_after(PATIENCE_MS);
             rank == 0 && handled < round * (ranks - 1);)
            CHECK(parcel_progress(port, 0) >= 0 && clock_now() < end);
    }
}
