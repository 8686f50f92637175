/* A server and a client in two network namespaces of their own, joined by a link that goes bad. */
#include "service.h"

#include "base/clock.h"
#include "pattern.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

enum { SWALLOW, MARKER = 0xee };
#define BIG (64 * MIB)

static char address[64] = "10.77.0.1:7000";
static const char *settings = "access_key=test";
static atomic_ulong done, released;

PRINTF_LIKE(1, 2) static bool shell(const char *format, ...)
{
    char command[512] = "PATH=$PATH:/usr/sbin:/sbin; ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command + strlen(command), sizeof command - strlen(command), format, arguments);
    va_end(arguments);
    return system(command) == 0; // NOLINT(cert-env33-c): these tools are the interface
}

static void swallow(parcel *p, void *arg)
{
    (void)arg;
    CHECK(pattern_holds(parcel_chunks(p)->data, parcel_chunks(p)->size, 1));
    OK(parcel_reply(p, &(parcel_message){0}, &error));
    signal_outside("swallowed");
}

static void serve_far_away(void)
{
    CHECK(unshare(CLONE_NEWNET) == 0);
    signal_outside("apart");
    await_outside("wired");
    CHECK(shell("ip link set lo up && ip address add 10.77.0.1/24 dev far && ip link set far up"));
    CHECK(shell("until ip link show far | grep -q 'state UP'; do sleep 0.05; done"));
    create_service(settings);
    OK(parcel_on(port, SWALLOW, swallow, NULL));
    OK(parcel_set(port, "listen", address, &error));
    start();
    signal_outside("listening");
    FAILS(parcel_wait(port, NULL, NULL, PATIENCE_MS, &error), PARCEL_ESTOPPED, NULL);
}

/* This process becomes the client. Neither namespace has a route to anywhere else. */
static pid_t start_both_ends(void)
{
    if (!is_provider("tcp"))
        skip("this is a test of tcp");
    if (unshare(CLONE_NEWNET) != 0 ||
        !shell("ip link set lo up && nft list ruleset && tc qdisc show >/dev/null"))
        skip("this needs the right to make network namespaces, and ip, tc and nft");
    pid_t server = spawn(serve_far_away);
    await_outside("apart");
    CHECK(shell("ip link add name near type veth peer name far netns %d && ip address add "
                "10.77.0.2/24 dev near && ip link set near up",
                (int)server));
    signal_outside("wired");
    await_outside("listening");
    CHECK(shell("until ip link show near | grep -q 'state UP'; do sleep 0.05; done"));
    create_service(settings);
    OK(parcel_set(port, "interface", "near", &error));
    start();
    return server;
}

static void stop_far_server(pid_t server)
{
    uint64_t left = peers_left;
    OK(parcel_send(port, connect_to(address), QUIT, NULL, 0));
    await_count(&peers_left, left + 1);
    reap(server);
}

/* `spared` is nft rules for what still gets through. */
static void drop(const char *spared)
{
    CHECK(shell("nft 'table inet cut { chain in { type filter hook input priority 0; %s drop; }; "
                "chain out { type filter hook output priority 0; %s drop; }; }'",
                spared, spared));
}

static void restore(void)
{
    CHECK(shell("nft delete table inet cut"));
}

SCENARIO(silent_link_loses_the_peer_and_a_gap_does_not)
{
    pid_t server = start_both_ends();
    for (unsigned depth = 0; depth <= 2; depth += 2) {
        struct load load = {.to = connect_to(address),
                            .request_sizes = {16 * MIB, 8},
                            .reply_sizes = {8, 16 * MIB}};
        uint64_t lost = peers_lost;
        census_of(load.to);
        load_start(&load, depth);
        await_count(&load.succeeded, depth);
        drop("");
        parcel_wait(port, NULL, NULL, 500, &error);
        restore();
        census_of(load.to);
        await_count(&load.succeeded, load.succeeded + depth);
        CHECK(peers_lost == lost && load.first_failure.code == 0);

        drop("");
        uint64_t cut_at = clock_now();
        FAILS(parcel_call_wait(port, &(parcel_message){.to = load.to, .action = CENSUS}, NULL,
                               PATIENCE_MS, &error),
              PARCEL_EPEER, "silent");
        load_stop(&load);
        CHECK_AT_MOST(clock_now() - cut_at,
                      quick_or_thorough(60000, timeout_ms() + 1000) * MILLISECOND);
        parcel_wait(port, NULL, NULL, (int)quick_or_thorough(0, 28000), &error);
        restore();
        parcel_peer again = connect_to(address);
        census_of(again);
        OK(parcel_disconnect(port, again, PATIENCE_MS, &error));
    }
    stop_far_server(server);
}

/* Only the liveness connection gets through, so each end knows that the other lives and polls. */
SCENARIO(broken_data_path_fails_the_peer)
{
    settings = "access_key=test,stall_timeout=1500ms";
    pid_t server = start_both_ends();
    parcel_peer peer = connect_to(address);
    census_of(peer);
    drop("tcp sport 7000 accept; tcp dport 7000 accept;");
    FAILS(parcel_call_wait(port, &(parcel_message){.to = peer, .action = CENSUS}, NULL, PATIENCE_MS,
                           &error),
          PARCEL_EPEER, "nothing has got through");
    kill_and_reap(server, SIGKILL);
}

static void mark(void *bytes)
{
    memset(bytes, MARKER, BIG);
    released++;
}

static void expect_time_out(parcel *reply, const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(!reply && failure->code == PARCEL_ETIMEDOUT && released == 0);
    done++;
}

static void expect_loss(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(failure && failure->code == PARCEL_EPEER);
    done++;
}

static void limit_rate(pid_t server, const char *verb, const char *limit)
{
    CHECK(shell("tc qdisc %s dev near root %s && nsenter -t %d -n tc qdisc %s dev far root %s",
                verb, limit, (int)server, verb, limit));
}

/* First a source whose call times out, and then a target whose peer is given up. */
SCENARIO(buffers_of_failed_transfers_are_left_alone)
{
    static const char limit[] = "tbf rate 8mbit burst 32k latency 100ms";
    pid_t server = start_both_ends();
    parcel_peer peer = connect_to(address);
    parcel_chunk chunk = {.data = malloc(BIG), .size = BIG};
    CHECK(chunk.data);
    pattern_fill(chunk.data, BIG, 1);
    limit_rate(server, "add", limit);
    parcel_message request = {.to = peer,
                              .action = SWALLOW,
                              .chunks = &chunk,
                              .chunk_count = 1,
                              .completion = {.release = mark, .arg = chunk.data}};
    OK(parcel_call(port, &request, 100, expect_time_out, NULL, NULL, 0, &error));
    await_count(&done, 1);
    limit_rate(server, "del", "");
    await_count(&released, 1);
    census_of(peer);
    CHECK(was_signalled("swallowed") && counter("late_replies") == 1);

    parcel *reply = NULL;
    struct cargo *empty = cargo_create((struct shape){.chunk_count = 1});
    request = (parcel_message){.to = peer,
                               .action = EXCHANGE,
                               .flags = PARCEL_FETCH_REPLY,
                               .body = (uint64_t[]){0, BIG},
                               .body_size = 16,
                               .chunks = empty->chunks,
                               .chunk_count = 1};
    OK(parcel_call_wait(port, &request, &reply, PATIENCE_MS, &error));
    limit_rate(server, "add", limit);
    OK(parcel_fetch(reply, &chunk, 1, &(parcel_completion){expect_loss, mark, chunk.data}, NULL));
    parcel_release(reply);
    FAILS(parcel_disconnect(port, peer, 100, &error), PARCEL_ETIMEDOUT, NULL);
    await_count(&done, 2);
    limit_rate(server, "del", "");
    await_count(&released, 2);
    parcel_wait(port, NULL, NULL, (int)quick_or_thorough(300, 5000), &error);
    CHECK(*(unsigned char *)chunk.data == MARKER &&
          memcmp(chunk.data, (char *)chunk.data + 1, BIG - 1) == 0);
    stop_far_server(server);
    cargo_destroy(empty);
    free(chunk.data);
}
