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

enum { CHECKED, FETCHED, MARKER = 0xee };

static atomic_ulong handled, completed, released;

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

/* Several times, so that some reads find their sender free to help. */
static void exchange_pool_chunks(void)
{
    void *block = parcel_alloc(port, MIB);
    CHECK(block);
    for (size_t round = 0; round < 20; round++)
        lend(CHECKED, block, MIB - round);
    drain();
    parcel_free(port, block);
    CHECK(counter("bytes_read_mapped") >= 19 * MIB);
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

static void skip_unless_senders_can_help(void)
{
    skip_unless_ranks_may_cross();
    if (sysconf(_SC_NPROCESSORS_ONLN) < 2)
        skip("with one core, no sender copies beside its reader");
}

static atomic_ulong refusals;

/* Answers as SECCOMP_RET_ERRNO would, but leaves a sign that the call was made. */
static void refuse_call(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info, (void)context;
#if defined(__x86_64__)
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = -EPERM;
#elif defined(__aarch64__)
    ((ucontext_t *)context)->uc_mcontext.regs[0] = (uint64_t)-EPERM;
#else
    skip("this is written for x86-64 and AArch64");
#endif
    refusals++;
}

/* A sender helps only if it sees the offer in time, so each lends until it has been refused. */
SCENARIO(forbidden_help_leaves_the_reader_to_it)
{
    static unsigned char bytes[MIB];
    skip_unless_senders_can_help();
    CHECK(sigaction(SIGSYS,
                    &(struct sigaction){.sa_sigaction = refuse_call, .sa_flags = SA_SIGINFO},
                    NULL) == 0);
    filter_call(SYS_process_vm_writev, SECCOMP_RET_TRAP);
    exchange_every_size("spin=1s");
    barrier();
    for (uint64_t end = deadline_after(PATIENCE_MS / 2); refusals == 0 && clock_now() < end;)
        lend(CHECKED, bytes, sizeof bytes);
    CHECK(refusals > 0);
    lend(CHECKED, bytes, sizeof bytes);
    drain();
    CHECK_EQUAL(counter("bytes_read_shared"), 0);
}

/* The pipeline relays by choice, so only the chunk that is too short for it must be refused. */
SCENARIO(cross_copies_forbidden_later_are_relayed)
{
    static unsigned char bytes[MIB];
    skip_unless_ranks_may_cross();
    exchange_every_size("");
    uint64_t relayed = counter("bytes_read_relayed");
    CHECK(counter("bytes_read_crossed") > 0 && counter("cma_refusals") == 0);
    filter_call(SYS_process_vm_readv, SECCOMP_RET_ERRNO | EPERM);
    barrier();
    lend(CHECKED, bytes, MIB);
    lend(CHECKED, bytes, 128 * KIB);
    drain();
    CHECK_EQUAL(counter("bytes_read_relayed") - relayed, MIB + 128 * KIB);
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

SCENARIO(cross_copies_can_be_switched_off)
{
    filter_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    filter_call(SYS_process_vm_writev, SECCOMP_RET_KILL_PROCESS);
    exchange_every_size("cross_memory=off");
    barrier();
    exchange_pool_chunks();
}

SCENARIO(pool_chunks_are_read_from_a_mapping)
{
    create("");
    OK(parcel_on(port, CHECKED, check_chunk, NULL));
    start();
    exchange_pool_chunks();
    CHECK_EQUAL(counter("peers_local"), 1);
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

/* ---- A helper that stops with the offer in its hand ---- */

static unsigned char target[MIB];
static uint64_t target_seed;
static pid_t helper;

/* Stands for a stop just before the system call: on waking, it makes the call as it was meant. */
static void stop_then_write(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info;
#if defined(__x86_64__)
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    signal_outside("stopping");
    raise(SIGSTOP);
    /* The filter lets this pass, since its count of sources is not 1. */
    struct iovec sources[] = {*(struct iovec *)registers[REG_RSI], {0}}; // NOLINT(*-int-to-ptr)
    registers[REG_RAX] =
        syscall(SYS_process_vm_writev, registers[REG_RDI], sources, 2, registers[REG_R10], 1, 0);
    signal_outside("resumed");
#else
    (void)context;
#endif
}

static void trap_own_help(void)
{
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 1, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(sigaction(SIGSYS,
                    &(struct sigaction){.sa_sigaction = stop_then_write, .sa_flags = SA_SIGINFO},
                    NULL) == 0);
    install(program, count_of(program));
}

static void check_and_mark(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(!failure && pattern_holds(target, sizeof target, target_seed));
    memset(target, MARKER, sizeof target);
    released++;
    if (!was_signalled("stopping"))
        return;
    while (!was_signalled("resumed")) {
        CHECK(kill(helper, SIGCONT) == 0);
        compute_for(1);
    }
    CHECK(target[0] == MARKER && memcmp(target, target + 1, sizeof target - 1) == 0);
}

static void fetch_to_target(parcel *p, void *arg)
{
    (void)arg;
    target_seed = seed_of(p);
    OK(parcel_fetch(p, &(parcel_chunk){.data = target, .size = sizeof target}, 1,
                    &(parcel_completion){.done = check_and_mark}, NULL));
}

static void stop_a_helper(bool lends_from_pool)
{
#if !defined(__x86_64__)
    skip("this is written for x86-64");
#endif
    skip_unless_senders_can_help();
    helper = pid_of_rank(0);
    if (rank == 0)
        trap_own_help();
    create("spin=1s");
    OK(parcel_on_body(port, FETCHED, fetch_to_target, NULL));
    start();
    void *source = lends_from_pool ? parcel_alloc(port, sizeof target) : target;
    CHECK(source);
    for (uint64_t end = deadline_after(PATIENCE_MS);
         rank == 0 && !was_signalled("resumed") && clock_now() < end;)
        lend(FETCHED, source, sizeof target);
    drain();
    if (lends_from_pool)
        parcel_free(port, source);
    CHECK(was_signalled("resumed"));
    CHECK(rank == 0 || released > 0);
}

SCENARIO(stopped_helper_never_writes_to_a_returned_buffer)
{
    stop_a_helper(false);
}

SCENARIO(stopped_helper_with_a_pool_chunk_never_writes_either)
{
    stop_a_helper(true);
}
