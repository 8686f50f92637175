/* Tries each of a store's addresses in turn. */
#include "job/store/connect.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/interfaces.h"
#include "job/store/protocol.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ADDRESSES = 16 };
#define FIRST_PAUSE MILLISECOND
#define LONGEST_PAUSE (100 * MILLISECOND)
/* For one of several addresses, which may be a black hole. */
#define FIRST_TURN (500 * MILLISECOND)
/* Thousands of ranks may be asking one name server. */
#define PAUSE_BETWEEN_LOOK_UPS (500 * MILLISECOND)
/* The connections of a job's last start may still be closing. */
#define TIME_TO_MAKE_ROOM SECOND

struct candidate {
    struct store_address address;
    bool is_known; /* or else its name has not resolved */
};

struct search {
    struct connect_request *request;
    struct secure_socket *socket;
    struct candidate candidates[MOST_ADDRESSES];
    size_t count;
    uint64_t next_look_up;
    uint64_t full_since; /* NEVER unless the store's last word was that it is full */
    parcel_error why;    /* its code is EAGAIN while it is worth trying again */
    int cause;           /* the errno behind that, or 0 */
};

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

/* A fault that will last is the best explanation, and then a full store. An attempt that the
 * deadline cut short is the worst. */
static void record_failure(struct search *search, const parcel_error *why, int cause)
{
    bool is_better = why->code != PARCEL_EAGAIN ||
                     (search->full_since == NEVER && wait_status(search->request->limit) == 0);
    if (search->why.code != 0 && (search->why.code != PARCEL_EAGAIN || !is_better))
        return;
    search->why = *why;
    search->cause = cause;
}

static void record_refusal(struct search *search, const char *what_it_does)
{
    parcel_error why;
    fail(&why, PARCEL_EREFUSED, "it %.300s", what_it_does);
    record_failure(search, &why, 0);
}

static bool is_accepted(struct search *search, enum store_parsing parsing,
                        const struct store_frame *answer)
{
    parcel_error why;
    bool is_refusal = parsing == STORE_WHOLE && answer->header.op == STORE_DISCONNECT;
    bool is_full = is_refusal && answer->header.status == PARCEL_EAGAIN;
    if (is_refusal)
        fail(&why, is_full ? PARCEL_EAGAIN : PARCEL_EREFUSED, "%.300s",
             (const char *)answer->value);
    else if (parsing != STORE_WHOLE || answer->header.number != STORE_MAGIC ||
             !secure_is_trusted(search->socket))
        fail(&why, PARCEL_EAGAIN, "something listens there, but %s",
             parsing == STORE_PARTIAL ? "says nothing" : "speaks another protocol");
    else
        return true;
    record_failure(search, &why, 0);
    if (is_full && search->full_since == NEVER) {
        search->full_since = clock_now();
        search->why = why;
    }
    return false;
}

static bool begin_greeting(struct search *search, int connection, int family, struct bytes *hello)
{
    const struct connect_request *request = search->request;
    struct store_frame frame = {.header = {.op = STORE_HELLO,
                                           .flags = request->is_of_server ? STORE_OF_SERVER : 0,
                                           .tag = STORE_VERSION,
                                           .number = STORE_MAGIC}};
    struct handshake_setup setup = store_handshake(request->credentials, family, true);
    return secure_begin(search->socket, connection, &setup) && store_write_frame(hello, &frame);
}

static bool greet(struct search *search, int connection, int family, struct wait_limit limit)
{
    struct secure_socket *socket = search->socket;
    struct bytes hello = {0};
    struct bytes answer = {0};
    struct store_frame frame = {0};
    enum store_parsing parsing = STORE_PARTIAL;
    parcel_error why;
    int status = begin_greeting(search, connection, family, &hello) ? 0 : PARCEL_ENOMEM;
    while ((status == 0 || status == PARCEL_EAGAIN) &&
           (parsing = store_parse_frame(&answer, KIB, &frame)) == STORE_PARTIAL) {
        secure_send(socket, &hello); /* if this fails, the store may still have said why */
        status = await_descriptor(socket->descriptor, POLLIN, limit) < 0
                     ? PARCEL_ETIMEDOUT
                     : secure_receive(socket, &answer, KIB, &why);
    }
    bool is_in = false;
    if (status == PARCEL_EREFUSED) {
        record_refusal(search, why.text);
    } else if (status == PARCEL_EJOB) {
        fail(&why, PARCEL_EAGAIN, "another job's store is there");
        record_failure(search, &why, 0);
    } else if (status == PARCEL_ESYSTEM) {
        fail_errno(&why, status, "cannot ask whose it is");
        record_failure(search, &why, 0);
    } else if (status == PARCEL_ENOMEM) {
        fail_plainly(&why, status);
        record_failure(search, &why, 0);
    } else {
        is_in = is_accepted(search, parsing, &frame);
    }
    if (!is_in)
        secure_end(socket);
    bytes_clear(&hello);
    bytes_clear(&answer);
    return is_in;
}

static void record_unreached(struct search *search, const struct store_address *address, int cause)
{
    char buffer[128];
    parcel_error why;
    bool is_absent = cause == ECONNREFUSED || cause == ENOENT;
    bool is_local = address->any.sa_family == AF_UNIX;
    if (!is_local && search->count == 1 && net_is_loopback(&address->ip) && net_loopback_is_down())
        fail(&why, PARCEL_ESYSTEM, "the loopback interface is down (ip link set lo up)");
    else
        fail(&why, is_absent && search->request->was_there ? PARCEL_ESTORE : PARCEL_EAGAIN, "%s",
             strerror_r(cause, buffer, sizeof buffer));
    if (is_absent && is_local && !store_address_is_file(address))
        error_append(&why, " (an abstract socket cannot be reached from another host, or from a "
                           "container with its own network)");
    if (is_absent && search->count == 1)
        search->full_since = NEVER;
    record_failure(search, &why, cause);
}

/* Returns a socket, or -1. */
static int attempt(struct search *search, const struct store_address *address,
                   struct wait_limit limit)
{
    parcel_error why;
    int connection = socket_closed_on_fork(address->any.sa_family, SOCK_STREAM);
    if (connection < 0) {
        fail_errno(&why, errno == EAFNOSUPPORT ? PARCEL_EAGAIN : PARCEL_ESYSTEM,
                   "cannot make a socket");
        record_failure(search, &why, 0);
        return -1;
    }
    net_keep_alive(connection);
    int cause = reach(connection, address, limit);
    if (cause == 0 && greet(search, connection, address->any.sa_family, limit))
        return connection;
    close_if_open(connection);
    if (cause != 0)
        record_unreached(search, address, cause);
    return -1;
}

/* A scheduler may publish a name, or correct it, after it has started the job. */
static int look_up_addresses(struct search *search, parcel_error *error)
{
    search->count = 0;
    for (const char *at = search->request->addresses; search->count == 0 || *at;) {
        char text[STORE_ADDRESS_SIZE];
        parcel_error why;
        size_t length = strcspn(at, ",");
        snprintf(text, sizeof text, "%.*s", (int)min_u64(length, sizeof text), at);
        at += length + strspn(at + length, ", \t\r\n");
        if (search->count == MOST_ADDRESSES)
            return fail(error, PARCEL_EINVAL, "a store may have %d addresses", MOST_ADDRESSES);
        struct candidate *candidate = &search->candidates[search->count++];
        int status = store_address_parse(text, &candidate->address, &why);
        candidate->is_known = status == 0;
        if (status == PARCEL_EAGAIN)
            record_failure(search, &why, 0);
        else if (status < 0)
            return fail(error, status, "%s", why.text);
        else if (candidate->address.any.sa_family != AF_UNIX &&
                 candidate->address.ip.v4.sin_port == 0)
            return fail(error, PARCEL_EINVAL, "\"%s\" lacks the port that the store took", text);
    }
    search->next_look_up = clock_now() + PAUSE_BETWEEN_LOOK_UPS;
    return 0;
}

/* Returns a socket, or -1. */
static int attempt_each(struct search *search, uint64_t turn, struct store_address *reached)
{
    struct wait_limit limit = search->request->limit;
    for (size_t i = 0; i < search->count && !wait_is_aborted(limit); i++) {
        if (!search->candidates[i].is_known)
            continue;
        *reached = search->candidates[i].address;
        uint64_t turn_end = search->count == 1 ? NEVER : clock_now() + turn;
        int connection = attempt(search, reached, wait_at_most_until(limit, turn_end));
        if (connection >= 0)
            return connection;
    }
    return -1;
}

static bool knows_any_address(const struct search *search)
{
    for (size_t i = 0; i < search->count; i++)
        if (search->candidates[i].is_known)
            return true;
    return false;
}

/* Returns 0 if another round is worth making. */
static int judge(const struct search *search, parcel_error *error)
{
    const struct connect_request *request = search->request;
    bool is_full = search->full_since != NEVER;
    int status = wait_status(request->limit);
    if (status == PARCEL_EABORTED)
        return fail_aborted(error);
    if (status < 0 && !knows_any_address(search))
        return fail(error, PARCEL_EINVAL, "%s", search->why.text);
    if (search->why.code != PARCEL_EAGAIN)
        status = search->why.code;
    else if (is_full && request->needs_room &&
             clock_now() - search->full_since >= TIME_TO_MAKE_ROOM)
        status = PARCEL_EREFUSED;
    if (status == 0)
        return 0;
    fail(error, status, "%s at %.200s: %s",
         status == PARCEL_ETIMEDOUT && !is_full ? "no store answered" : "cannot use the store",
         request->addresses, search->why.text);
    if (search->cause == ENETUNREACH || search->cause == EHOSTUNREACH ||
        search->cause == EADDRNOTAVAIL || search->cause == ETIMEDOUT)
        interfaces_append_down(error);
    return status;
}

int store_connect(struct connect_request *request, struct secure_socket *socket,
                  struct store_address *reached, parcel_error *error)
{
    struct search search = {.request = request, .socket = socket, .full_since = NEVER};
    uint64_t pause = FIRST_PAUSE;
    int status = 0;
    for (uint64_t round = 1; status == 0; round++) {
        if ((clock_now() >= search.next_look_up &&
             (status = look_up_addresses(&search, error)) < 0) ||
            (request->before_round && (status = request->before_round(request, error)) < 0))
            return status;
        int connection = attempt_each(&search, round * FIRST_TURN, reached);
        if (connection >= 0)
            return 0;
        if (search.why.code == PARCEL_EAGAIN)
            await_descriptor(-1, 0, wait_at_most_until(request->limit, clock_now() + pause));
        pause = min_u64(2 * pause, LONGEST_PAUSE);
        status = judge(&search, error);
    }
    return status;
}
