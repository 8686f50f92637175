/* Which guests a port lets in, how many, and with how large a parcel. */
#include "service.h"

#include <netinet/in.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NOBODY = 65534 };

static char *address;
static const char *settings;

static void serve(void)
{
    serve_at(address, settings);
}

static pid_t start_server(void (*run)(void), const char *server_settings)
{
    address = shared_memory(64);
    snprintf(address, 64, "127.0.0.1:0");
    settings = server_settings;
    pid_t server = spawn(run);
    await_outside("listening");
    return server;
}

static void start_as_nobody(const char *own_settings)
{
    CHECK(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    create_service(own_settings);
    start();
}

static void be_refused_as_nobody(void)
{
    start_as_nobody("");
    FAILS(parcel_connect(port, address, 0, &(parcel_peer){0}, PATIENCE_MS, &error), PARCEL_EREFUSED,
          "is another user's, so both ends need an access_key");
    finish();
    _exit(0); /* a sanitizer could no longer look for leaks */
}

static void call_as_nobody(void)
{
    start_as_nobody(settings);
    CHECK_EQUAL(census_of(connect_to(address)).guests, 1);
    finish();
    _exit(0);
}

static void skip_unless_root(void)
{
    if (seteuid(NOBODY) != 0 || seteuid(0) != 0)
        skip("only root can be another user");
}

SCENARIO(another_user_needs_a_key)
{
    skip_unless_root();
    pid_t server = start_server(serve, "");
    reap(spawn(be_refused_as_nobody));
    ask_to_quit(address);
    reap(server);
}

SCENARIO(another_user_gets_in_with_a_key)
{
    skip_unless_root();
    if (!is_provider("tcp"))
        skip("only a network joins two users");
    setenv("PARCEL_ACCESS_KEY", "key", 1);
    pid_t server = start_server(serve, "");
    reap(spawn(call_as_nobody));
    ask_to_quit(address);
    reap(server);
}

SCENARIO(guests_beyond_a_limit_are_refused_by_name)
{
    static char body[64 * KIB + 1];
    pid_t server = start_server(serve, "max_guests=2,max_guest_parcel=64k");
    create_service("");
    start();
    parcel_peer first = connect_to(address);
    parcel_peer second = connect_to(address);
    FAILS(parcel_connect(port, address, 0, &(parcel_peer){0}, PATIENCE_MS, &error), PARCEL_EREFUSED,
          "max_guests is 2");
    FAILS(parcel_send_wait(port, first, CENSUS, body, sizeof body, 0, &error), PARCEL_ETOOBIG,
          "max_guest_parcel or max_parcel is 64 KiB");
    OK(parcel_call_wait(port, &(parcel_message){first, CENSUS, .body = body, .body_size = 64 * KIB},
                        NULL, PATIENCE_MS, &error));
    OK(parcel_disconnect(port, first, PATIENCE_MS, &error));
    for (int turn = 0; census_of(second).guests > 1; turn++)
        CHECK(turn < 1000 * PATIENCE_MS);
    OK(parcel_send(port, connect_to(address), QUIT, NULL, 0));
    await_count(&peers_left, 3);
    reap(server);
}

static void serve_with_few_descriptors(void)
{
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){USUAL_DESCRIPTORS, USUAL_DESCRIPTORS}) == 0);
    serve();
}

SCENARIO(silent_strangers_take_few_descriptors)
{
    pid_t server = start_server(serve_with_few_descriptors, "");
    struct sockaddr_in place = {AF_INET,
                                htons((uint16_t)strtol(strchr(address, ':') + 1, NULL, 10)),
                                {htonl(INADDR_LOOPBACK)},
                                {0}};
    for (int i = 0; i < USUAL_DESCRIPTORS; i++)
        CHECK(connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&place, sizeof place) ==
              0);
    create_service("");
    start();
    parcel_peer peer = PARCEL_NO_PEER;
    OK(parcel_connect(port, address, 0, &peer, (int)min_u64((uint64_t)PATIENCE_MS, 20000), &error));
    CHECK_AT_MOST(census_of(peer).descriptors, USUAL_DESCRIPTORS / 2);
    OK(parcel_send(port, peer, QUIT, NULL, 0));
    await_count(&peers_left, 1);
    reap(server);
}
