/* The service's handlers, its clients' load, and the plumbing for their processes. */
#include "service.h"

#include "pattern.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

atomic_ulong peers_joined, peers_left, peers_lost;
parcel_error last_loss;

struct request {
    uint64_t seed, reply_size;
};

uint64_t timeout_ms(void)
{
    return is_slow_machine() ? 4000 : 2000;
}

static struct cargo *one_chunk(uint64_t seed, size_t size)
{
    struct cargo *cargo =
        cargo_create((struct shape){.seed = seed, .chunk_count = 1, .chunk_size = size});
    cargo_fill(cargo);
    return cargo;
}

static bool has_one_chunk(const parcel *p, uint64_t seed)
{
    return parcel_chunk_count(p) == 1 &&
           shape_matches_chunks((struct shape){seed, 0, 1, parcel_chunks(p)->size, false},
                                parcel_chunks(p));
}

static void release_cargo(void *cargo)
{
    cargo_destroy(cargo);
}

static void on_exchange(parcel *p, void *arg)
{
    const struct request *request = parcel_body(p);
    (void)arg;
    CHECK(parcel_body_size(p) == sizeof *request && has_one_chunk(p, request->seed));
    struct cargo *cargo = one_chunk(~request->seed, request->reply_size);
    parcel_message reply = cargo_message(cargo);
    reply.completion = (parcel_completion){.release = release_cargo, .arg = cargo};
    int status = parcel_reply(p, &reply, NULL);
    CHECK(status == 0 || status == PARCEL_EPEER);
    if (status < 0)
        cargo_destroy(cargo);
}

uint64_t descriptors_but_eventfds(void)
{
    enum { FEW = 8 };
    uint64_t eventfds = 0;
    for (int descriptor = 0; descriptor < USUAL_DESCRIPTORS; descriptor++) {
        char path[32];
        char target[64] = "";
        snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
        eventfds += readlink(path, target, sizeof target - 1) > 0 && strstr(target, "eventfd");
    }
    return entries_in("/proc/self/fd", "") - min_u64(eventfds, FEW);
}

/* libfabric 1.17 can still keep the socket of a client that died before its first byte, as
 * docs/providers.md explains. silent_callers_are_hung_up_on covers what libparcel can help. */
static uint64_t count_descriptors(void)
{
    uint64_t count = descriptors_but_eventfds();
    for (int descriptor = 0; descriptor < USUAL_DESCRIPTORS; descriptor++) {
        struct tcp_info tcp = {0};
        count -=
            getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp}) == 0 &&
            tcp.tcpi_data_segs_in == 0 && tcp.tcpi_data_segs_out == 0 &&
            poll(&(struct pollfd){descriptor, POLLRDHUP, 0}, 1, 0) > 0;
    }
    return count;
}

static void on_census(parcel *p, void *arg)
{
    struct census census = {(uint64_t)getpid(),    count_descriptors(),
                            counter("guests"),     counter("pool_used_bytes"),
                            counter("held_bytes"), counter("backlog_bytes"),
                            status_bytes("VmRSS:")};
    (void)arg;
    parcel_reply(p, &(parcel_message){.body = &census, .body_size = sizeof census}, NULL);
}

static void on_quit(parcel *p, void *arg)
{
    (void)p, (void)arg;
    parcel_stop(port);
}

static void on_event(const parcel_event *event, void *arg)
{
    (void)arg;
    if (event->kind == PARCEL_EVENT_PEER_LOST)
        last_loss = *event->error;
    peers_joined += event->kind == PARCEL_EVENT_PEER_JOINED;
    peers_left += event->kind == PARCEL_EVENT_PEER_LEFT;
    peers_lost += event->kind == PARCEL_EVENT_PEER_LOST;
}

void create_service(const char *settings)
{
    char all[256];
    snprintf(all, sizeof all, "peer_timeout=%dms,%s", (int)timeout_ms(), settings);
    create(all);
    OK(parcel_on(port, EXCHANGE, on_exchange, NULL));
    OK(parcel_on(port, CENSUS, on_census, NULL));
    OK(parcel_on(port, QUIT, on_quit, NULL));
    OK(parcel_watch(port, on_event, NULL));
}

struct census census_of(parcel_peer server)
{
    parcel *reply = NULL;
    OK(parcel_call_wait(port, &(parcel_message){.to = server, .action = CENSUS}, &reply,
                        PATIENCE_MS, &error));
    struct census census = *(const struct census *)parcel_body(reply);
    parcel_release(reply);
    return census;
}

/* ---- Load ---- */

struct exchange {
    struct load *load;
    struct request request;
};

static void call_once(struct load *load);

static void end_exchange(struct exchange *exchange, const parcel_error *failure)
{
    struct load *load = exchange->load;
    free(exchange);
    if (failure && load->first_failure.code == 0)
        load->first_failure = *failure;
    if (failure)
        CHECK(failure->code != PARCEL_EPEER || failure->peer == load->to);
    load->succeeded += !failure;
    load->ended++;
}

static void on_exchanged(parcel *reply, const parcel_error *failure, void *arg)
{
    struct exchange *exchange = arg;
    struct load *load = exchange->load;
    CHECK(failure || (has_one_chunk(reply, ~exchange->request.seed) &&
                      parcel_chunks(reply)->size == exchange->request.reply_size));
    if (!failure && !load->must_stop)
        call_once(load);
    end_exchange(exchange, failure);
}

static void call_once(struct load *load)
{
    uint64_t turn = load->made++;
    struct exchange *exchange = malloc(sizeof *exchange);
    CHECK(exchange);
    *exchange = (struct exchange){
        load, {pattern_mix((uint64_t)getpid(), turn), load->reply_sizes[turn % 2]}};
    struct cargo *cargo = one_chunk(exchange->request.seed, load->request_sizes[turn % 2]);
    memcpy(cargo->spare, &exchange->request, sizeof exchange->request);
    parcel_message request = {.to = load->to,
                              .action = EXCHANGE,
                              .body = cargo->spare,
                              .body_size = sizeof exchange->request,
                              .chunks = cargo->chunks,
                              .chunk_count = 1,
                              .completion = {.release = release_cargo, .arg = cargo}};
    if (parcel_call(port, &request, PATIENCE_MS, on_exchanged, exchange, NULL, 0, &error) < 0) {
        cargo_destroy(cargo);
        end_exchange(exchange, &error);
    }
}

void load_start(struct load *load, unsigned depth)
{
    while (depth-- > 0)
        call_once(load);
}

static bool has_ended(void *arg)
{
    const struct load *load = arg;
    return load->ended == load->made;
}

void load_stop(struct load *load)
{
    load->must_stop = true;
    OK(parcel_wait(port, has_ended, load, PATIENCE_MS, &error));
}

/* ---- Processes ---- */

pid_t spawn(void (*run)(void))
{
    static bool has_loaded_libfabric;
    /* Once here, and not in each of hundreds of children; but they must open their own devices. */
    if (!has_loaded_libfabric && !is_provider("verbs")) {
        create("listen=127.0.0.1:0");
        start();
        finish();
        has_loaded_libfabric = true;
    }
    CHECK(!port);
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    peers_joined = peers_left = peers_lost = 0;
    run();
    finish();
    exit(0);
}

void reap(pid_t pid)
{
    int status = -1;
    CHECK(waitpid(pid, &status, 0) == pid && status == 0);
}

void kill_and_reap(pid_t pid, int signal)
{
    int status = -1;
    CHECK(kill(pid, signal) == 0 && waitpid(pid, &status, 0) == pid);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == signal);
}

void *shared_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void serve_at(char address[static 64], const char *settings)
{
    create_service(settings);
    OK(parcel_set(port, "listen", address, &error));
    start();
    OK(parcel_get(port, "address", address, 64));
    signal_outside("listening");
    FAILS(parcel_wait(port, NULL, NULL, PARCEL_FOREVER, &error), PARCEL_ESTOPPED, NULL);
}

parcel_peer connect_to(const char *address)
{
    parcel_peer server = PARCEL_NO_PEER;
    OK(parcel_connect(port, address, 0, &server, PATIENCE_MS, &error));
    return server;
}

void ask_to_quit(const char *address)
{
    uint64_t left = peers_left;
    create_service("");
    start();
    OK(parcel_send(port, connect_to(address), QUIT, NULL, 0));
    await_count(&peers_left, left + 1);
    finish();
}

static void path_of_pid(parcel_peer owner, char name[static 32])
{
    snprintf(name, 32, "pid of %d", (int)owner);
}

/* A link's target is written in one step, so a reader sees all of it or none. */
void publish_pid(void)
{
    char name[32];
    char path[4096];
    char pid[16];
    path_of_pid(rank, name);
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_DIRECTORY"), name);
    snprintf(pid, sizeof pid, "/proc/%d", (int)getpid());
    CHECK(symlink(pid, path) == 0);
}

pid_t pid_of_rank(parcel_peer other)
{
    char name[32];
    char path[4096];
    char pid[16] = "";
    path_of_pid(other, name);
    await_outside(name);
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_DIRECTORY"), name);
    CHECK(readlink(path, pid, sizeof pid - 1) > 0);
    return (pid_t)strtol(pid + strlen("/proc/"), NULL, 10);
}

void skip_on_shm(void)
{
    if (is_provider("shm"))
        skip("libfabric's shm can wedge the survivors of a killed or stopped peer");
}

void skip_unless_ranks_may_cross(void)
{
    struct iovec nowhere = {NULL, 1};
    publish_pid();
    if (process_vm_writev(pid_of_rank(1 - rank), &(struct iovec){&nowhere, 1}, 1, &nowhere, 1, 0) <
            0 &&
        errno != EFAULT)
        skip("the kernel forbids copies between processes");
}
