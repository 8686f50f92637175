/* Handshakes over sockets of which one end is held by another user than its offer names, as when
 * that user relays it. */
#include "base/net.h"
#include "job/security/socket.h"
#include "job/store/address.h"
#include "job/store/protocol.h"

#include <criterion/criterion.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { CLIENT, SERVER, NEITHER, RELAYING_USER = 1 };

static void hold_as(bool is_relay)
{
    cr_assert_eq(seteuid(is_relay ? RELAYING_USER : getuid()), 0);
}

/* A socket that is bound to a device is hidden from the kernel's quick look-up. */
static int make_socket(int family, bool hides)
{
    int made = socket(family, SOCK_STREAM, 0);
    cr_assert(made >= 0 && (!hides || setsockopt(made, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3) == 0));
    return made;
}

static int connect_pair(const char *listens_at, int relay, bool hides, int sockets[2])
{
    struct store_address address;
    cr_assert_eq(store_address_parse(listens_at, &address, NULL), 0);
    int family = address.any.sa_family;
    hold_as(relay == SERVER);
    int listener = make_socket(family, hides && relay == SERVER);
    cr_assert(bind(listener, &address.any, address.size) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, &address.any, &address.size) == 0);
    if (family == AF_INET6) { /* its client is of IPv4 */
        address.ip.v4 =
            (struct sockaddr_in){AF_INET, address.ip.v6.sin6_port, {htonl(INADDR_LOOPBACK)}, {0}};
        address.size = sizeof address.ip.v4;
    }
    hold_as(false);
    hold_as(relay == CLIENT);
    sockets[CLIENT] = make_socket(address.any.sa_family, hides && relay == CLIENT);
    cr_assert_eq(connect(sockets[CLIENT], &address.any, address.size), 0);
    hold_as(false);
    hold_as(relay == SERVER);
    sockets[SERVER] = accept(listener, NULL, NULL);
    hold_as(false);
    close(listener);
    return family;
}

/* Returns the end that refused the other. */
static int shake_hands(const char *listens_at, int relay, bool hides)
{
    int sockets[2];
    struct secure_socket ends[2];
    struct credentials *credentials = NULL;
    struct bytes nothing = {0};
    parcel_error why;
    int family = connect_pair(listens_at, relay, hides, sockets);
    int refuser = NEITHER;
    cr_assert_eq(
        credentials_create(&(struct credentials_request){.key = "key"}, &credentials, NULL), 0);
    for (int end = CLIENT; end <= SERVER; end++) {
        struct handshake_setup setup = store_handshake(credentials, family, end == CLIENT);
        cr_assert(secure_begin(&ends[end], sockets[end], &setup) &&
                  secure_send(&ends[end], &nothing));
    }
    for (int end = SERVER; refuser == NEITHER && !secure_is_trusted(&ends[CLIENT]); end = !end) {
        cr_assert_eq(poll(&(struct pollfd){sockets[end], POLLIN, 0}, 1, 60000), 1);
        if (secure_receive(&ends[end], &nothing, KIB, &why) < 0)
            refuser = end;
    }
    cr_assert(refuser == NEITHER || strstr(why.text, "relayed by a process of user 1"), "%s",
              why.text);
    for (int end = CLIENT; end <= SERVER; end++) {
        secure_end(&ends[end]);
        close(sockets[end]);
    }
    credentials_drop(credentials);
    return refuser;
}

static void expect_relays_to_be_refused(const char *listens_at, bool hides)
{
    if (seteuid(RELAYING_USER) != 0 || seteuid(0) != 0)
        cr_skip_test("only root can hold a socket as another user");
    cr_assert_eq(shake_hands(listens_at, NEITHER, hides), NEITHER);
    cr_assert_eq(shake_hands(listens_at, CLIENT, hides), SERVER);
    cr_assert_eq(shake_hands(listens_at, SERVER, hides), CLIENT);
}

Test(users, cannot_relay_a_handshake_over_a_unix_socket)
{
    char name[64];
    snprintf(name, sizeof name, "@users-test-%d", (int)getpid());
    expect_relays_to_be_refused(name, false);
}

Test(users, cannot_relay_a_handshake_over_tcp)
{
    expect_relays_to_be_refused("127.0.0.1:0", false);
    expect_relays_to_be_refused("127.0.0.1:0", true);
}

/* The test itself carries the client's offer from one connection to another. */
Test(users, cannot_relay_a_handshake_to_the_store_of_a_launcher)
{
    int legs[2][2];
    struct secure_socket ends[2];
    struct credentials *credentials = NULL;
    struct bytes nothing = {0};
    parcel_error why;
    cr_assert_eq(credentials_create(&(struct credentials_request){.key = "key", .job = 1},
                                    &credentials, NULL),
                 0);
    for (int end = CLIENT; end <= SERVER; end++) {
        struct handshake_setup setup = store_handshake(
            credentials, connect_pair("127.0.0.1:0", NEITHER, false, legs[end]), end == CLIENT);
        cr_assert(secure_begin(&ends[end], legs[end][end], &setup));
    }
    cr_assert(write(legs[SERVER][CLIENT], ends[CLIENT].outgoing.data, ends[CLIENT].outgoing.size) >
              0);
    cr_assert_eq(poll(&(struct pollfd){legs[SERVER][SERVER], POLLIN, 0}, 1, 60000), 1);
    cr_assert(secure_receive(&ends[SERVER], &nothing, KIB, &why) == PARCEL_EREFUSED &&
              strstr(why.text, "through a relay"));
    secure_end(&ends[CLIENT]);
    secure_end(&ends[SERVER]);
    credentials_drop(credentials);
}

Test(users, cannot_relay_a_handshake_between_ipv4_and_ipv6)
{
    int probe = socket(AF_INET6, SOCK_STREAM, 0);
    if (probe < 0)
        cr_skip_test("this kernel has no IPv6");
    close(probe);
    expect_relays_to_be_refused("[::ffff:127.0.0.1]:0", false);
    expect_relays_to_be_refused("[::ffff:127.0.0.1]:0", true);
}
