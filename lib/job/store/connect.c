/* Reaches a store and greets it, trying each of its addresses in turn until a deadline. */
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/interfaces.h"
#include "base/socket_user.h"
#include "job/store/client.h"

#include <errno.h>
#include <poll.h>
#include <string.h>

enum { MOST_ADDRESSES = 16 };
#define FIRST_PAUSE MILLISECOND
#define LONGEST_PAUSE (100 * MILLISECOND)
/* For one of several addresses, which may be a black hole. */
#define FIRST_TURN (500 * MILLISECOND)
/* Thousands of ranks may be asking one name server. */
#define PAUSE_BETWEEN_LOOK_UPS (500 * MILLISECOND)
/* The connections of a job's last start may still be closing. */
#define TIME_TO_MAKE_ROOM SECOND

struct search {
    struct connect_request *request;
    struct secure_socket *socket;
    struct store_address addresses[MOST_ADDRESSES];
    size_t named, count; /* `count` leaves out the names that have not resolved */
    uint64_t next_look_up;
    uint64_t full_since; /* NEVER unless the store's last word was that it is full */
    parcel_error why;    /* its code is EAGAIN while it is worth trying again */
    int cause;           /* the errno behind that, or 0 */
};

/* With nothing listening, the kernel may pick the very port that we connect to as our own. */
static bool is_talking_to_itself(int socket)
{
    uint64_t near = socket_end_id(socket, false);
    return near != 0 && near == socket_end_id(socket, true);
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

/* `status` is that of the handshake, which may have put a sentence in `why`. Returns 0 if the store
 * has let us in, or else a code with the whole reason in `why`. */
static int judge_answer(const struct secure_socket *socket, int status, enum store_parsing parsing,
                        const struct store_frame *answer, parcel_error *why)
{
    parcel_error what_it_does = *why;
    if (status == PARCEL_EREFUSED)
        return fail(why, status, "it %.300s", what_it_does.text);
    if (status == PARCEL_EJOB)
        return fail(why, PARCEL_EAGAIN, "another job's store is there");
    if (status == PARCEL_ESYSTEM)
        return fail_errno(why, status, "cannot ask whose it is");
    if (status == PARCEL_ENOMEM)
        return fail_plainly(why, status);
    if (parsing == STORE_WHOLE && answer->header.op == STORE_DISCONNECT)
        return fail(why, answer->header.status == PARCEL_EAGAIN ? PARCEL_EAGAIN : PARCEL_EREFUSED,
                    "%.300s", (const char *)answer->value);
    if (parsing != STORE_WHOLE || answer->header.number != STORE_MAGIC ||
        !secure_is_trusted(socket))
        return fail(why, PARCEL_EAGAIN, "something listens there, but %s",
                    parsing == STORE_PARTIAL ? "says nothing" : "speaks another protocol");
    return 0;
}

static bool greet(struct search *search, int connection, int family, struct wait_limit limit)
{
    struct secure_socket *socket = search->socket;
    struct handshake_setup setup = store_handshake(search->request->credentials, family, true);
    struct store_frame greeting = {
        .header = {.op = STORE_HELLO,
                   .flags = search->request->is_of_server ? STORE_OF_SERVER : 0,
                   .tag = STORE_VERSION,
                   .number = STORE_MAGIC}};
    struct bytes output = {0};
    struct bytes input = {0};
    struct store_frame answer = {0};
    enum store_parsing parsing = STORE_PARTIAL;
    parcel_error why = {0};
    bool has_begun =
        secure_begin(socket, connection, &setup) && store_write_frame(&output, &greeting);
    int status = has_begun ? 0 : PARCEL_ENOMEM;
    while ((status == 0 || status == PARCEL_EAGAIN) &&
           (parsing = store_parse_frame(&input, KIB, &answer)) == STORE_PARTIAL) {
        secure_send(socket, &output); /* if this fails, the store may still have said why */
        status = await_descriptor(socket->descriptor, POLLIN, limit) < 0
                     ? PARCEL_ETIMEDOUT
                     : secure_receive(socket, &input, KIB, &why);
    }
    if ((status = judge_answer(socket, status, parsing, &answer, &why)) < 0) {
        record_failure(search, &why, 0);
        secure_end(socket);
    }
    bool is_full =
        parsing == STORE_WHOLE && answer.header.op == STORE_DISCONNECT && status == PARCEL_EAGAIN;
    if (is_full && search->full_since == NEVER) {
        search->full_since = clock_now();
        search->why = why;
    }
    bytes_clear(&output);
    bytes_clear(&input);
    return status == 0;
}

static void record_unreached(struct search *search, const struct store_address *address, int cause)
{
    char buffer[128];
    parcel_error why;
    bool is_absent = cause == ECONNREFUSED || cause == ENOENT;
    bool is_local = address->any.sa_family == AF_UNIX;
    if (!is_local && search->named == 1 && net_is_loopback(&address->ip) && net_loopback_is_down())
        fail(&why, PARCEL_ESYSTEM, "the loopback interface is down (ip link set lo up)");
    else
        fail(&why, is_absent && search->request->was_there ? PARCEL_ESTORE : PARCEL_EAGAIN, "%s",
             strerror_r(cause, buffer, sizeof buffer));
    if (is_absent && is_local && !store_address_is_file(address))
        error_append(&why, " (an abstract socket cannot be reached from another host, or from a "
                           "container with its own network)");
    if (is_absent && search->named == 1)
        search->full_since = NEVER;
    record_failure(search, &why, cause);
}

static bool attempt(struct search *search, const struct store_address *address,
                    struct wait_limit limit)
{
    parcel_error why;
    int connection = socket_closed_on_fork(address->any.sa_family, SOCK_STREAM);
    if (connection < 0) {
        fail_errno(&why, errno == EAFNOSUPPORT ? PARCEL_EAGAIN : PARCEL_ESYSTEM,
                   "cannot make a socket");
        record_failure(search, &why, 0);
        return false;
    }
    net_keep_alive(connection);
    int cause = reach(connection, address, limit);
    if (cause == 0 && greet(search, connection, address->any.sa_family, limit))
        return true;
    close_if_open(connection);
    if (cause != 0)
        record_unreached(search, address, cause);
    return false;
}

/* A scheduler may publish a name, or correct it, after it has started the job. */
static int look_up_addresses(struct search *search, parcel_error *error)
{
    search->named = search->count = 0;
    for (const char *at = search->request->addresses; search->named == 0 || *at;) {
        char text[STORE_ADDRESS_SIZE];
        parcel_error why;
        size_t length = strcspn(at, ",");
        snprintf(text, sizeof text, "%.*s", (int)min_u64(length, sizeof text), at);
        at += length + strspn(at + length, ", \t\r\n");
        if (search->named++ == MOST_ADDRESSES)
            return fail(error, PARCEL_EINVAL, "a store may have %d addresses", MOST_ADDRESSES);
        struct store_address *address = &search->addresses[search->count];
        int status = store_address_parse(text, address, &why);
        search->count += status == 0;
        if (status == PARCEL_EAGAIN)
            record_failure(search, &why, 0);
        else if (status < 0)
            return fail(error, status, "%s", why.text);
        else if (address->any.sa_family != AF_UNIX && address->ip.v4.sin_port == 0)
            return fail(error, PARCEL_EINVAL, "\"%s\" lacks the port that the store took", text);
    }
    search->next_look_up = clock_now() + PAUSE_BETWEEN_LOOK_UPS;
    return 0;
}

static bool attempt_each(struct search *search, uint64_t turn, struct store_address *reached)
{
    struct wait_limit limit = search->request->limit;
    for (size_t i = 0; i < search->count && !wait_is_aborted(limit); i++) {
        *reached = search->addresses[i];
        uint64_t turn_end = search->named == 1 ? NEVER : clock_now() + turn;
        if (attempt(search, reached, wait_at_most_until(limit, turn_end)))
            return true;
    }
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
    if (status < 0 && search->count == 0)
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

int store_connect(struct connect_request *request, parcel_store *store, parcel_error *error)
{
    struct search search = {.request = request, .socket = &store->socket, .full_since = NEVER};
    uint64_t pause = FIRST_PAUSE;
    int status = 0;
    for (uint64_t round = 1; status == 0; round++) {
        if ((clock_now() >= search.next_look_up &&
             (status = look_up_addresses(&search, error)) < 0) ||
            (request->before_round && (status = request->before_round(request, error)) < 0))
            return status;
        if (attempt_each(&search, round * FIRST_TURN, &store->reached))
            return 0;
        if (search.why.code == PARCEL_EAGAIN)
            await_descriptor(-1, 0, wait_at_most_until(request->limit, clock_now() + pause));
        pause = min_u64(2 * pause, LONGEST_PAUSE);
        status = judge(&search, error);
    }
    return status;
}
