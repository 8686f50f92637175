/* Tries each of a store's addresses in turn. */
#include "store/connect.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "store/protocol.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ADDRESSES = 16 };
#define FIRST_PAUSE MILLISECOND
#define LONGEST_PAUSE (100 * MILLISECOND)
/* For one of several addresses, which may be a black hole. */
#define FIRST_TURN (500 * MILLISECOND)

/* With nothing listening, the kernel may pick the very port that we connect to as our own. */
static bool is_talking_to_itself(int socket)
{
    struct store_address ends[2];
    memset(ends, 0, sizeof ends);
    getsockname(socket, &ends[0].any, &(socklen_t){sizeof ends[0].ip});
    getpeername(socket, &ends[1].any, &(socklen_t){sizeof ends[1].ip});
    return ends[0].any.sa_family != AF_UNIX && ends[0].ip.v4.sin_port == ends[1].ip.v4.sin_port &&
           net_same_host(&ends[0].any, &ends[1].any);
}

/* Returns 0 or an errno. */
static int reach(int socket, const struct store_address *address, struct wait_limit limit)
{
    int cause = connect(socket, &address->any, address->size) == 0 ? 0 : errno;
    if (cause == EINPROGRESS && await_descriptor(socket, POLLOUT, limit) < 0)
        return ETIMEDOUT;
    if (cause == EINPROGRESS)
        getsockopt(socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    if (cause != 0 || !is_talking_to_itself(socket))
        return cause;
    /* A reset frees the port at once for the store that is to come. */
    setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    return ECONNREFUSED;
}

/* Fails with EREFUSED, or with EAGAIN if it is worth trying again. */
static int greet(int socket, const struct connect_request *request, struct wait_limit limit,
                 parcel_error *why)
{
    struct bytes bytes = {0};
    struct store_frame frame = {{.op = STORE_HELLO,
                                 .flags = request->is_of_server ? STORE_OF_SERVER : 0,
                                 .tag = STORE_VERSION,
                                 .number = STORE_MAGIC},
                                .value = request->access_key,
                                .size = strlen(request->access_key)};
    bool goes_on = store_write_frame(&bytes, &frame) && store_send_some(socket, &bytes);
    enum store_parsing parsing = STORE_PARTIAL;
    bytes_clear(&bytes);
    while (goes_on && (parsing = store_parse_frame(&bytes, KIB, &frame)) == STORE_PARTIAL)
        goes_on =
            await_descriptor(socket, POLLIN, limit) == 0 && store_receive_some(socket, &bytes, KIB);
    int status = 0;
    if (parsing == STORE_WHOLE && frame.header.op == STORE_DISCONNECT)
        status = fail(why, PARCEL_EREFUSED, "%.300s", (const char *)frame.value);
    else if (parsing != STORE_WHOLE || frame.header.number != STORE_MAGIC)
        status = fail(why, PARCEL_EAGAIN, "something listens there, but %s",
                      parsing == STORE_PARTIAL ? "says nothing" : "speaks another protocol");
    bytes_clear(&bytes);
    return status;
}

static int attempt(const struct connect_request *request, const struct store_address *address,
                   struct wait_limit limit, parcel_error *why)
{
    char buffer[128];
    int connection = socket_closed_on_fork(address->any.sa_family, SOCK_STREAM);
    if (connection < 0)
        return fail_errno(why, errno == EAFNOSUPPORT ? PARCEL_EAGAIN : PARCEL_ESYSTEM,
                          "cannot make a socket");
    net_keep_alive(connection);
    int cause = reach(connection, address, limit);
    bool has_gone = request->was_there && (cause == ECONNREFUSED || cause == ENOENT);
    int status = cause ? fail(why, has_gone ? PARCEL_ESTORE : PARCEL_EAGAIN, "%s",
                              strerror_r(cause, buffer, sizeof buffer))
                       : greet(connection, request, limit, why);
    if (status < 0)
        close_if_open(connection);
    return status < 0 ? status : connection;
}

/* Returns how many there are. */
static int parse_addresses(const char *list, struct store_address *addresses, parcel_error *error)
{
    int count = 0;
    for (const char *at = list; count == 0 || *at; count++) {
        char text[STORE_ADDRESS_SIZE];
        size_t length = strcspn(at, ",");
        snprintf(text, sizeof text, "%.*s", (int)min_u64(length, sizeof text), at);
        at += length + strspn(at + length, ", \t\r\n");
        if (count == MOST_ADDRESSES)
            return fail(error, PARCEL_EINVAL, "a store may have %d addresses", MOST_ADDRESSES);
        if (store_address_parse(text, &addresses[count], error) < 0)
            return PARCEL_EINVAL;
        if (addresses[count].any.sa_family != AF_UNIX && addresses[count].ip.v4.sin_port == 0)
            return fail(error, PARCEL_EINVAL, "\"%s\" lacks the port that the store took", text);
    }
    return count;
}

int store_connect(const struct connect_request *request, struct store_address *reached,
                  parcel_error *error)
{
    struct store_address addresses[MOST_ADDRESSES];
    int count = parse_addresses(request->addresses, addresses, error);
    if (count < 0)
        return count;
    parcel_error why = {0};
    for (uint64_t round = 1, pause = FIRST_PAUSE;;
         round++, pause = min_u64(2 * pause, LONGEST_PAUSE)) {
        for (int i = 0; i < count; i++) {
            parcel_error latest;
            uint64_t turn_end = count == 1 ? NEVER : clock_now() + round * FIRST_TURN;
            int result = attempt(request, &addresses[i],
                                 wait_at_most_until(request->limit, turn_end), &latest);
            *reached = addresses[i];
            if (result >= 0)
                return result;
            if (wait_is_aborted(request->limit))
                return fail_aborted(error);
            if (why.code == 0 ||
                (why.code == PARCEL_EAGAIN && clock_now() < request->limit.deadline))
                why = latest;
        }
        if (why.code != PARCEL_EAGAIN)
            return fail(error, why.code, "cannot use the store at %.200s: %s", request->addresses,
                        why.text);
        if (await_descriptor(-1, 0, wait_at_most_until(request->limit, clock_now() + pause)) ==
            PARCEL_EABORTED)
            return fail_aborted(error);
        if (clock_now() >= request->limit.deadline)
            return fail(error, PARCEL_ETIMEDOUT, "no store answered at %.200s: %s",
                        request->addresses, why.text);
    }
}
