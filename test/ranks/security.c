/* What an eavesdropper or a relay gets to work on, and what refuses whom. */
#include "service.h"

#include "pattern.h"

#include <errno.h>
#include <parcel/collective.h>
#include <parcel/flow.h>
#include <parcel/rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ECHO };
#define LARGE MIB

static unsigned char sent[LARGE], received[LARGE];

/* ---- A job that uses every feature ---- */

/* Fills `sent` with a text that jobs/network.py looks for. */
static void *planted(const char *feature)
{
    char text[32];
    snprintf(text, sizeof text, "PLANTED-%-23s", feature);
    for (size_t at = 0; at < LARGE; at += sizeof text)
        memcpy(sent + at, text, sizeof text);
    return sent;
}

static void reply_with_planted(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_reply(p, &(parcel_message){.body = planted("reply"), .body_size = 64}, &error));
}

static void plant_in_parcels(void)
{
    parcel_message calls[] = {{.body_size = 64},
                              {.chunks = &(parcel_chunk){sent, .size = 16 * KIB}, .chunk_count = 1},
                              {.chunks = &(parcel_chunk){sent, .size = LARGE}, .chunk_count = 1}};
    for (size_t i = 0; rank == 1 && i < count_of(calls); i++) {
        calls[i].body = planted((const char *[]){"body", "eager", "rendezvous"}[i]);
        OK(parcel_call_wait(port, &calls[i], NULL, PATIENCE_MS, &error));
    }
    barrier();
}

static void plant_in_windows_and_teams(void)
{
    parcel_team *team = NULL;
    parcel_window *window = NULL;
    parcel_remote *remote = NULL;
    OK(parcel_team_of_job(port, &team, PATIENCE_MS, &error));
    OK(parcel_broadcast(team, planted("broadcast"), 64 * KIB, 0, NULL, PATIENCE_MS, &error));
    parcel_window_spec spec = {memcpy(received, planted("get"), LARGE), LARGE,
                               .access = PARCEL_RMA_READ | PARCEL_RMA_WRITE};
    OK(parcel_window_expose(port, &spec, &window, &error));
    parcel_rkey rkey = parcel_window_rkey(window);
    OK(parcel_broadcast(team, &rkey, sizeof rkey, 0, NULL, PATIENCE_MS, &error));
    if (rank == 1) {
        OK(parcel_remote_open(port, 0, 0, &rkey, &remote, &error));
        OK(parcel_rma_get(remote, 0, sent, LARGE, PATIENCE_MS, &error));
        OK(parcel_remote_flush(remote, PATIENCE_MS, &error));
        OK(parcel_rma_put(remote, 0, planted("put"), LARGE, PATIENCE_MS, &error));
        OK(parcel_remote_flush(remote, PATIENCE_MS, &error));
        parcel_remote_close(remote);
    }
    barrier();
    CHECK(rank == 1 || memcmp(received, planted("put"), LARGE) == 0);
    OK(parcel_window_free(window, PATIENCE_MS, &error));
}

static void pass_one_item(parcel_flow *flow)
{
    parcel_output *output = NULL;
    parcel_queue *queue = NULL;
    parcel_item *item = NULL;
    if (rank == 0) {
        OK(parcel_flow_declare(flow, &(parcel_queue_spec){"in", .depth = 1}, &queue, PATIENCE_MS,
                               &error));
        OK(parcel_flow_pop(queue, &item, PATIENCE_MS, &error));
        CHECK(memcmp(item->body, planted("flow"), 64) == 0);
        parcel_flow_finish(item, NULL);
        return;
    }
    OK(parcel_flow_bind(flow, &(parcel_route){"route", "out", "in", .flags = 0}, PATIENCE_MS,
                        &error));
    OK(parcel_flow_output(flow, &(parcel_output_spec){.name = "out"}, &output, PATIENCE_MS,
                          &error));
    OK(parcel_flow_send(output, &(parcel_item){.body = planted("flow"), .body_size = 64},
                        PATIENCE_MS, &error));
    OK(parcel_flow_flush(flow, PATIENCE_MS, &error));
}

/* Each rank has a second port, which is of no job, so the item goes between guests. */
static void plant_in_flow(parcel_store *store)
{
    parcel_port *of_job = port;
    parcel_flow *flow = NULL;
    create(rank == 0 ? "listen=10.88.0.1:0,pollers=1" : "listen=10.88.0.2:0,pollers=1");
    OK(parcel_set_job(port, 0, 1, NULL, NULL, &error));
    OK(parcel_start(port, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", rank == 0 ? "consumer" : "producer", &flow,
                        PATIENCE_MS, &error));
    pass_one_item(flow);
    OK(parcel_barrier(of_job, PATIENCE_MS, &error));
    OK(parcel_flow_close(flow, PATIENCE_MS, &error));
    finish();
    port = of_job;
}

SCENARIO(every_feature_carries_a_planted_payload)
{
    parcel_store *store = NULL;
    create("");
    OK(parcel_on(port, ECHO, reply_with_planted, NULL));
    start();
    plant_in_parcels();
    plant_in_windows_and_teams();
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    OK(parcel_store_set(store, "value", planted("store"), 64, PATIENCE_MS, &error));
    plant_in_flow(store);
}

/* ---- A guest beyond loopback ---- */

static rlim_t core_limit(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_CORE, &limit) == 0);
    return limit.rlim_cur;
}

static unsigned guests_joined;

static void count_guests(const parcel_event *event, void *arg)
{
    (void)arg;
    guests_joined += event->kind == PARCEL_EVENT_PEER_JOINED;
}

/* It makes no progress until its guest has connected. */
SCENARIO(serve_planted_calls)
{
    create("listen=10.88.0.1:7000");
    OK(parcel_on(port, ECHO, reply_with_planted, NULL));
    OK(parcel_watch(port, count_guests, NULL));
    start();
    signal_outside("listening");
    await_outside("connected");
    await_inside("over");
    CHECK(guests_joined <= 1);
    printf("server's core limit: %lu\n", core_limit());
    OK(parcel_close(port, PATIENCE_MS, &error));
    port = NULL;
}

static void call_with_planted(parcel_peer server)
{
    parcel_message call = {server, .chunks = &(parcel_chunk){sent, .size = LARGE},
                           .chunk_count = 1};
    planted("rendezvous");
    for (int i = 0; i < 4; i++)
        OK(parcel_call_wait(port, &call, NULL, PATIENCE_MS, &error));
}

SCENARIO(make_planted_calls)
{
    parcel_peer server;
    const char *address = setting("TEST_TUNNEL", 0) ? "127.0.0.1:7000" : "10.88.0.1:7000";
    create("");
    OK(parcel_watch(port, count_guests, NULL));
    start();
    await_outside("listening");
    int status = parcel_connect(port, address, setting("TEST_ASIDE", 0) ? PARCEL_NO_PROGRESS : 0,
                                &server, PATIENCE_MS, &error);
    signal_outside("connected");
    if (status == 0) {
        call_with_planted(server);
        OK(parcel_report(port, "peers", stdout));
        OK(parcel_disconnect(port, server, PATIENCE_MS, &error));
    }
    CHECK_EQUAL(guests_joined, status == 0);
    printf("guest's core limit: %lu; %s\n", core_limit(), status == 0 ? "served" : error.text);
    signal_outside("over");
}

/* The first port has no fabric, since its guests have a link of their own. */
SCENARIO(service_beyond_loopback_calls_one_on_loopback)
{
    parcel_peer peer;
    create("provider=tcp,listen=127.0.0.1:7001,pollers=1");
    OK(parcel_on(port, ECHO, reply_with_planted, NULL));
    start();
    parcel_port *near = port;
    create("provider=tcp,listen=10.88.0.1:7000");
    start();
    OK(parcel_connect(port, "127.0.0.1:7001", 0, &peer, PATIENCE_MS, &error));
    call_with_planted(peer);
    OK(parcel_disconnect(port, peer, PATIENCE_MS, &error));
    OK(parcel_close(near, PATIENCE_MS, &error));
}

/* ---- Two ends, between which a relay may sit ---- */

static size_t chunk_size(void)
{
    return (size_t)setting("TEST_CHUNK", 64);
}

static void check_chunk(const parcel *p, uint64_t number)
{
    if (parcel_chunk_count(p) != 1 || parcel_chunks(p)->size != chunk_size() ||
        !pattern_holds(parcel_chunks(p)->data, chunk_size(), number))
        fail_at(__FILE__, __LINE__, "WRONG BYTES were delivered");
}

static void echo_in_order(parcel *p, void *count)
{
    check_chunk(p, (*(uint64_t *)count)++);
    parcel_reply(p, &(parcel_message){.chunks = parcel_chunks(p), .chunk_count = 1}, NULL);
}

SCENARIO(serve_checked_calls)
{
    uint64_t count = 0;
    create("");
    OK(parcel_on(port, ECHO, echo_in_order, &count));
    start();
    signal_outside("listening");
    while (!was_signalled("over"))
        parcel_wait(port, NULL, NULL, BRIEF_MS, &error);
    parcel_abort(port, "the test is over");
    parcel_close(port, 0, NULL);
    port = NULL;
}

/* A time-out is neither a recovery nor a named error. */
SCENARIO(make_checked_calls)
{
    parcel_message call = {.chunks = &(parcel_chunk){sent, .size = chunk_size()}, .chunk_count = 1};
    create("");
    start();
    await_outside("listening");
    int status = parcel_connect(port, getenv("TEST_SERVER"), 0, &call.to, PATIENCE_MS, &error);
    for (uint64_t number = 0; status == 0 && number < 20; number++) {
        parcel *reply = NULL;
        pattern_fill(sent, chunk_size(), number);
        if ((status = parcel_call_wait(port, &call, &reply, PATIENCE_MS, &error)) == 0) {
            check_chunk(reply, number);
            parcel_release(reply);
        }
    }
    CHECK(status != PARCEL_ETIMEDOUT);
    printf("%s\n", status == 0 ? "all were answered" : error.text);
    parcel_close(port, PATIENCE_MS, NULL);
    port = NULL;
}

/* The first text shows that the core holds the heap. */
SCENARIO(dump_core_after_showing_all)
{
    parcel_store *store = NULL;
    create("listen=127.0.0.1:0,log=debug");
    start();
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    OK(parcel_report(port, "state", stdout));
    OK(parcel_report(port, "options", stdout));
    planted("core");
    barrier();
    CHECK(fflush(stdout) == 0);
    if (rank == 0)
        abort();
    parcel_close(port, PATIENCE_MS, NULL);
    port = NULL;
}

static parcel_port *port_with_certificate(const char *name, const char *listen)
{
    char settings[256];
    snprintf(settings, sizeof settings,
             "encrypt=on,certificate_file=%s.pem,private_key_file=%s.key,ca_file=ca.pem,listen=%s",
             name, name, listen);
    create(settings);
    start();
    return port;
}

/* The server begins with the stranger's. Its files are replaced one at a time, after a chdir. */
SCENARIO(renew_a_certificate)
{
    char address[64];
    parcel_peer peer;
    parcel_port *server = port_with_certificate("stranger", "127.0.0.1:0");
    OK(parcel_get(server, "address", address, sizeof address));
    port_with_certificate("client", "none");
    CHECK(mkdir("elsewhere", 0700) == 0 && chdir("elsewhere") == 0);
    FAILS(parcel_connect(port, address, 0, &peer, PATIENCE_MS, &error), PARCEL_EREFUSED,
          "not accepted");
    CHECK(rename("../server.pem", "../stranger.pem") == 0);
    FAILS(parcel_connect(port, address, 0, &peer, PATIENCE_MS, &error), PARCEL_EREFUSED,
          "not accepted");
    CHECK(rename("../server.key", "../stranger.key") == 0);
    OK(parcel_connect(port, address, 0, &peer, PATIENCE_MS, &error));
    OK(parcel_close(server, PATIENCE_MS, &error));
}

/* Every path is relative, and the store is asked for only after the chdir. */
SCENARIO(change_directory_after_the_start)
{
    parcel_store *store = NULL;
    create("trace=trace.json");
    start();
    CHECK((mkdir("elsewhere", 0700) == 0 || errno == EEXIST) && chdir("elsewhere") == 0);
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    CHECK(access("store", F_OK) != 0);
    barrier();
}
