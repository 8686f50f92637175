/* Sends and receives the store's frames over a non-blocking socket. */
#include "store/client.h"

#include "base/clock.h"
#include "base/error.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int fail_store(const struct store_client *client, const char *what, parcel_error *error)
{
    return fail(error, PARCEL_EJOB, "the job's store at %s %s", client->address, what);
}

/* With no events, it only pauses. */
static int await(const struct store_client *client, short events, uint64_t at_most,
                 parcel_error *error)
{
    uint64_t left = time_until(client->deadline, clock_now());
    if (left == 0)
        return fail(error, PARCEL_ETIMEDOUT, "timed out waiting for the job's store at %s",
                    client->address);
    struct timespec timeout = timespec_of(min_u64(left, at_most));
    ppoll(&(struct pollfd){.fd = client->socket, .events = events}, events ? 1 : 0, &timeout, NULL);
    return 0;
}

static int transfer(struct store_client *client, short direction, void *bytes, size_t size,
                    parcel_error *error)
{
    for (unsigned char *at = bytes; size > 0;) {
        ssize_t moved = direction == POLLOUT ? send(client->socket, at, size, MSG_NOSIGNAL)
                                             : recv(client->socket, at, size, 0);
        if (moved > 0) {
            at += moved;
            size -= (size_t)moved;
        } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
            return fail_store(client, "has gone", error);
        } else if (await(client, direction, SECOND, error) < 0) {
            return PARCEL_ETIMEDOUT;
        }
    }
    return 0;
}

int store_request(struct store_client *client, enum store_op op, uint32_t tag, const char *key,
                  const void *value, size_t size, parcel_error *error)
{
    struct store_frame frame = {(uint16_t)op, (uint16_t)strlen(key), tag, (uint32_t)size};
    unsigned char head[sizeof frame + STORE_MAX_KEY];
    if (frame.key_size > STORE_MAX_KEY || size > STORE_MAX_VALUE)
        return fail_store(client, "takes no key or value that large", error);
    memcpy(head, &frame, sizeof frame);
    memcpy(head + sizeof frame, key, frame.key_size);
    int status = transfer(client, POLLOUT, head, sizeof frame + frame.key_size, error);
    return status < 0 ? status : transfer(client, POLLOUT, without_const(value), size, error);
}

int store_receive(struct store_client *client, struct store_reply *reply, parcel_error *error)
{
    struct store_frame frame;
    int status = transfer(client, POLLIN, &frame, sizeof frame, error);
    if (status < 0)
        return status;
    if (frame.key_size != 0 || frame.value_size > STORE_MAX_VALUE ||
        (frame.op != STORE_REPLY && frame.op != STORE_REFUSAL))
        return fail_store(client, "does not speak the store's protocol", error);
    reply->tag = frame.tag;
    reply->size = frame.value_size;
    reply->value[reply->size] = '\0';
    status = transfer(client, POLLIN, reply->value, reply->size, error);
    return status == 0 && frame.op == STORE_REFUSAL
               ? fail_store(client, (const char *)reply->value, error)
               : status;
}

static int greet(struct store_client *client, const char *job_key, parcel_error *error)
{
    struct store_reply *reply = malloc(sizeof *reply);
    if (!reply)
        return fail_plainly(error, PARCEL_ENOMEM);
    int status =
        store_request(client, STORE_HELLO, STORE_VERSION, "", job_key, strlen(job_key), error);
    if (status == 0)
        status = store_receive(client, reply, error);
    free(reply);
    return status;
}

int store_connect(struct store_client *client, const char *address, const char *job_key,
                  uint64_t deadline, parcel_error *error)
{
    *client = (struct store_client){.socket = -1, .deadline = deadline, .address = address};
    struct sockaddr_un where;
    socklen_t length = store_parse_address(address, &where);
    if (length == 0)
        return fail(error, PARCEL_EJOB,
                    "PARCEL_STORE is \"%s\", which is not an address that parcel-run gives",
                    address);
    client->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (client->socket < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make a socket");
    while (connect(client->socket, (struct sockaddr *)&where, length) != 0) {
        if (errno != EAGAIN && errno != EINTR)
            return fail_store(client, "does not answer: has its parcel-run ended?", error);
        if (await(client, 0, MILLISECOND, error) < 0) /* its backlog is full */
            return PARCEL_ETIMEDOUT;
    }
    return greet(client, job_key, error);
}

void store_disconnect(struct store_client *client)
{
    if (client->socket >= 0)
        close(client->socket);
    client->socket = -1;
}
