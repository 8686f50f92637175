/* Peers from outside the job. Each scenario is one rank, which starts servers and clients. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SERVERS = 4 };

static struct board {
    char addresses[SERVERS][64];
    atomic_bool must_stop, is_loaded;
    atomic_ulong turn, instances[SERVERS], seen[SERVERS][SERVERS];
} * board;
static const char *server_settings = "";
static const char *server_address = "127.0.0.1:0";

static void serve(void)
{
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){USUAL_DESCRIPTORS, USUAL_DESCRIPTORS});
    serve_at(board->addresses[0], server_settings);
}

static pid_t start_server(void)
{
    board = shared_memory(sizeof *board);
    snprintf(board->addresses[0], sizeof board->addresses[0], "%s", server_address);
    pid_t server = spawn(serve);
    await_outside("listening");
    return server;
}

static parcel_peer become_client(const char *settings)
{
    create_service(settings);
    start();
    return connect_to(board->addresses[0]);
}

static void ask_server_to_quit(void)
{
    ask_to_quit(board->addresses[0]);
}

static void stop_server(pid_t server)
{
    ask_server_to_quit();
    reap(server);
}

static void visit_twice(void)
{
    char by_name[80];
    struct load load = {.request_sizes = {8, MIB}, .reply_sizes = {MIB, 8}};
    load.to = become_client("lanes=2");
    load_start(&load, 4);
    load.must_stop = true;
    OK(parcel_peer_state(port, load.to, &error));
    OK(parcel_disconnect(port, load.to, PATIENCE_MS, &error));
    CHECK(load.succeeded == 4 && peers_joined == 1 && peers_left == 1);
    FAILS(parcel_peer_state(port, load.to, &error), PARCEL_EPEER, NULL);
    FAILS(parcel_peer_state(port, load.to + (UINT64_C(9) << 32), &error), PARCEL_EINVAL,
          "there is no peer");
    FAILS(parcel_disconnect(port, 0, 0, &error), PARCEL_EINVAL, "a rank of the job");
    snprintf(by_name, sizeof by_name, " localhost%s\n", strchr(board->addresses[0], ':'));
    parcel_peer again = connect_to(by_name);
    CHECK(again != load.to && census_of(again).pid != (uint64_t)getpid());
    FAILS(parcel_send(port, load.to, QUIT, NULL, 0), PARCEL_EPEER, NULL);
    CHECK_EQUAL(peers_lost, 0);
}

/* The first server only finds a free address, and the client starts before the second. */
SCENARIO(guests_come_and_go)
{
    pid_t server = start_server();
    reap(spawn(ask_server_to_quit));
    reap(server);
    pid_t client = spawn(visit_twice);
    compute_for(300);
    server = spawn(serve);
    reap(client);
    stop_server(server);
}

static void try_to_connect(const char *settings, int code, const char *words)
{
    parcel_peer server;
    create_service(settings);
    start();
    FAILS(parcel_connect(port, board->addresses[0], 0, &server,
                         code == PARCEL_ETIMEDOUT ? 300 : PATIENCE_MS, &error),
          code, words);
    finish();
}

static void say_and_expect(const void *bytes, size_t size, const char *words)
{
    char answer[600] = "";
    struct sockaddr_in address = {
        AF_INET,
        htons((uint16_t)strtol(strchr(board->addresses[0], ':') + 1, NULL, 10)),
        {htonl(INADDR_LOOPBACK)},
        {0}};
    int stranger = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(stranger, (struct sockaddr *)&address, sizeof address) == 0 &&
          write(stranger, bytes, size) > 0);
    ssize_t got = recv(stranger, answer, sizeof answer, MSG_WAITALL);
    CHECK(words ? got > 0 && memmem(answer, (size_t)got, words, strlen(words)) : got <= 0);
    close(stranger);
}

SCENARIO(refusals_name_their_cause)
{
    static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    static const uint32_t older[6] = {0x72687474, 2 | 2 << 16};
    static const uint32_t huge[6] = {0x72687474, 3 | 2 << 16, UINT32_MAX};
    server_settings = "access_key=open sesame";
    pid_t server = start_server();
    try_to_connect("", PARCEL_EREFUSED, "another access_key");
    try_to_connect(is_provider("shm") ? "access_key=open sesame,provider=tcp"
                                      : "access_key=open sesame,provider=shm",
                   PARCEL_EREFUSED, "uses provider");
    say_and_expect(older, sizeof older, "speaks wire version 2");
    say_and_expect(http, sizeof http, NULL);
    say_and_expect(huge, sizeof huge, NULL);
    create_service("listen=127.0.0.1:0");
    OK(parcel_set(port, "listen", board->addresses[0], &error));
    FAILS(parcel_start(port, PATIENCE_MS, &error), PARCEL_ESYSTEM, "cannot listen at 127.0.0.1:");
    finish();
    setenv("PARCEL_ACCESS_KEY", "open sesame", 1);
    stop_server(server);
    try_to_connect("", PARCEL_ETIMEDOUT, "Connection refused");
    strcpy(board->addresses[0], "::1:80");
    try_to_connect("", PARCEL_EINVAL, "is not an address");
}

/* ---- Clients that crash ---- */

/* To the listener, this is a client that was killed before it could say anything. */
static void call_and_hang_up(const struct sockaddr_in *address)
{
    int caller = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(caller, (const struct sockaddr *)address, sizeof *address) == 0 &&
          shutdown(caller, SHUT_WR) == 0);
    uint64_t deadline = deadline_after(PATIENCE_MS / 8);
    while (recv(caller, &(char){0}, 1, MSG_DONTWAIT) < 0) {
        CHECK(errno == EAGAIN && clock_now() < deadline);
        parcel_wait(port, NULL, NULL, 1, &error);
    }
    close(caller);
}

/* The port's own listener, and libfabric's, which must not take our last errno for its own. */
SCENARIO(silent_callers_are_hung_up_on)
{
    unsigned listeners = 0;
    create("listen=127.0.0.1:0");
    start();
    for (int descriptor = 0; descriptor < USUAL_DESCRIPTORS; descriptor++) {
        int is_listening = 0;
        struct sockaddr_in address = {0};
        getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &(socklen_t){sizeof(int)});
        getsockname(descriptor, (struct sockaddr *)&address, &(socklen_t){sizeof address});
        if (is_listening && address.sin_family == AF_INET) {
            call_and_hang_up(&address);
            listeners++;
        }
    }
    char provider[64];
    OK(parcel_get(port, "provider", provider, sizeof provider));
    CHECK_AT_MOST(strstr(provider, "tcp") ? 2 : 1, listeners);
}

static size_t victim_size;

/* Under test/hosts, every other pair of victims is on another host than the server. */
static void move_away(void)
{
    char path[256];
    snprintf(path, sizeof path, "%s/1", getenv("TEST_HOSTS"));
    CHECK(setns(open(path, O_RDONLY | O_CLOEXEC), CLONE_NEWNET) == 0);
}

static void be_a_victim(void)
{
    if (getenv("TEST_HOSTS") && board->turn / 2 % 2)
        move_away();
    struct load load = {.request_sizes = {victim_size, 64}, .reply_sizes = {64, victim_size}};
    load.to = become_client("");
    load_start(&load, 2);
    board->is_loaded = true;
    parcel_wait(port, NULL, NULL, PATIENCE_MS, &error);
}

static bool must_stop(void *arg)
{
    (void)arg;
    return board->must_stop;
}

/* The steady client's own calls may be what a census finds, so it is taken with none in flight. */
static void await_baseline(parcel_peer server, struct census baseline)
{
    for (uint64_t deadline = deadline_after(PATIENCE_MS / 8);;
         parcel_wait(port, NULL, NULL, 10, &error)) {
        struct census now = census_of(server);
        if (now.guests <= baseline.guests && now.descriptors <= baseline.descriptors &&
            now.held_bytes == 0 && now.backlog_bytes <= 1024 &&
            now.pool_used_bytes <= baseline.pool_used_bytes + 4096)
            return;
        if (clock_now() > deadline)
            fail_at(__FILE__, __LINE__,
                    "the server still has %d guests, %d descriptors (not %d) and %d pool bytes",
                    (int)now.guests, (int)now.descriptors, (int)baseline.descriptors,
                    (int)now.pool_used_bytes);
    }
}

static void be_steady(void)
{
    struct load load = {.request_sizes = {64, 100000}, .reply_sizes = {100000, 64}};
    load.to = become_client("");
    census_of(load.to); /* the first reply may open a connection */
    struct census baseline = census_of(load.to);
    load_start(&load, 4);
    signal_outside("steady");
    while (parcel_wait(port, must_stop, NULL, 20, &error) < 0)
        continue;
    load_stop(&load);
    CHECK(load.first_failure.code == 0 && load.succeeded == load.made && peers_lost == 0);
    await_baseline(load.to, baseline);
}

/* A victim is killed either at any moment of its life, or once its transfers are under way. */
static void kill_clients(uint64_t count, size_t size, bool at_any_moment)
{
    uint64_t state = test_seed();
    skip_on_shm();
    victim_size = size;
    if (getenv("TEST_HOSTS")) {
        server_address = "10.88.0.1:0";
        setenv("PARCEL_ACCESS_KEY", "test", 1);
    }
    pid_t server = start_server();
    pid_t steady = spawn(be_steady);
    await_outside("steady");
    for (uint64_t i = 0; i < count; i++) {
        board->is_loaded = false;
        board->turn = i;
        pid_t victim = spawn(be_a_victim);
        for (int waited = 0; !board->is_loaded && !(at_any_moment && i % 2);
             waited++, compute_for(1))
            CHECK(waited < PATIENCE_MS);
        compute_for(pattern_below(&state, 51));
        kill_and_reap(victim, at_any_moment || i % 2 ? SIGKILL : SIGTERM);
    }
    board->must_stop = true;
    reap(steady);
    stop_server(server);
}

SCENARIO(interrupted_clients_leave_the_server_whole)
{
    kill_clients(quick_or_thorough(6, 200), is_slow_machine() ? 4 * MIB : 64 * MIB, false);
}

SCENARIO(kills_at_random_moments_harm_no_survivor)
{
    kill_clients(quick_or_thorough(is_slow_machine() ? 10 : 30, 500), 300000, true);
}

static void call_once_and_go(void)
{
    census_of(become_client(""));
    if (board->turn % 10 == 0)
        raise(SIGKILL);
}

static void watch_the_server(void)
{
    struct load load = {.request_sizes = {8, 8}, .reply_sizes = {MIB, MIB}};
    load.to = become_client("");
    load_start(&load, 1);
    await_count(&load.succeeded, 20);
    load_stop(&load);
    struct census baseline = census_of(load.to);
    signal_outside("watching");
    await_outside("warm");
    baseline.resident_bytes = census_of(load.to).resident_bytes;
    await_outside("all gone");
    load.must_stop = false;
    load_start(&load, 1);
    await_count(&load.succeeded, quick_or_thorough(is_slow_machine() ? 30 : 300, 20000));
    load_stop(&load);
    await_baseline(load.to, baseline);
    if (!is_slow_machine())
        CHECK_AT_MOST(census_of(load.to).resident_bytes, baseline.resident_bytes + 5 * MIB);
}

SCENARIO(departed_clients_are_forgotten)
{
    skip_on_shm();
    pid_t server = start_server();
    pid_t watcher = spawn(watch_the_server);
    await_outside("watching");
    for (board->turn = 1; board->turn <= quick_or_thorough(is_slow_machine() ? 20 : 140, 2000);
         board->turn++) {
        int status;
        CHECK(waitpid(spawn(call_once_and_go), &status, 0) > 0 &&
              status == (board->turn % 10 == 0 ? SIGKILL : 0));
        if (board->turn == 10)
            signal_outside("warm");
    }
    signal_outside("all gone");
    reap(watcher);
    stop_server(server);
}

/* ---- Servers that restart ---- */

static size_t own_index;

/* It cannot wait long, since the other may have gone for good. But a time-out ends the handshake,
 * so it backs off until one fits, however slow the machine. */
static bool try_to_reach(size_t index, parcel_peer *peer)
{
    static int time_outs[SERVERS];
    int status =
        parcel_connect(port, board->addresses[index], 0, peer, 50 << time_outs[index], NULL);
    time_outs[index] = status == PARCEL_ETIMEDOUT ? time_outs[index] + 1 : 0;
    return status == 0;
}

/* A peer id must always reach the process that it reached first. */
static void call_the_other(size_t index, parcel_peer *peer, uint64_t *pid)
{
    parcel *reply = NULL;
    if (*peer == PARCEL_NO_PEER && !try_to_reach(index, peer))
        return;
    int status = parcel_call_wait(port, &(parcel_message){.to = *peer, .action = CENSUS}, &reply,
                                  PATIENCE_MS, &error);
    if (status < 0) {
        FAILS(status, PARCEL_EPEER, NULL);
        *peer = PARCEL_NO_PEER;
        *pid = 0;
        return;
    }
    uint64_t answered = ((const struct census *)parcel_body(reply))->pid;
    CHECK(*pid == 0 || *pid == answered);
    board->seen[own_index][index] = *pid = answered;
    parcel_release(reply);
}

static void serve_and_call(void)
{
    parcel_peer peers[SERVERS] = {PARCEL_NO_PEER, PARCEL_NO_PEER, PARCEL_NO_PEER, PARCEL_NO_PEER};
    uint64_t pids[SERVERS] = {0};
    bool is_first = board->instances[own_index] == 0;
    create_service("");
    OK(parcel_set(port, "listen", is_first ? "127.0.0.1:0" : board->addresses[own_index], &error));
    start();
    if (is_first)
        OK(parcel_get(port, "address", board->addresses[own_index], sizeof board->addresses[0]));
    board->instances[own_index] = (uint64_t)getpid();
    while (!board->must_stop) {
        for (size_t index = 0; index < SERVERS; index++)
            if (index != own_index && board->instances[index] != 0)
                call_the_other(index, &peers[index], &pids[index]);
        parcel_wait(port, NULL, NULL, 2, &error);
    }
    int status = parcel_close(port, PATIENCE_MS, &error);
    CHECK(status == 0 || status == PARCEL_EPEER);
    port = NULL;
}

static void await_seen_by_all(pid_t first_server)
{
    for (size_t index = 1; index < SERVERS; index++)
        for (int waited = 0; board->seen[index][0] != (uint64_t)first_server;
             waited++, compute_for(1))
            CHECK(waited < (int)quick_or_thorough((uint64_t)PATIENCE_MS / 4, timeout_ms()));
}

SCENARIO(restarted_server_is_a_new_peer)
{
    pid_t servers[SERVERS];
    uint64_t state = test_seed();
    skip_on_shm();
    board = shared_memory(sizeof *board);
    for (own_index = 0; own_index < SERVERS; own_index++)
        servers[own_index] = spawn(serve_and_call);
    own_index = 0;
    await_seen_by_all(servers[0]);
    for (uint64_t restart = 0; restart < quick_or_thorough(4, 20); restart++) {
        kill_and_reap(servers[0], SIGKILL);
        servers[0] = spawn(serve_and_call);
        if (restart % 2)
            await_seen_by_all(servers[0]);
        else
            compute_for(pattern_below(&state, 150)); /* so that it dies while others connect */
    }
    board->must_stop = true;
    for (size_t index = 0; index < SERVERS; index++)
        reap(servers[index]);
}
