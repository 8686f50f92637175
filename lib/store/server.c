/* Keeps the store's values, and answers its clients from one event loop. */
#include "store/server.h"

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"
#include "store/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { BUCKETS = 4096, EVENTS_PER_ROUND = 64, READ_SIZE = 4096 };

struct bytes {
    unsigned char *data;
    size_t size;
};

struct client {
    struct list in_server;
    struct list waits;
    int socket;
    bool is_trusted, is_finished;
    struct bytes input, output;
};

struct entry {
    struct entry *next;
    struct list waits;
    struct bytes value;
    bool is_set;
    size_t key_size;
    unsigned char key[];
};

struct wait {
    struct list in_entry, in_client;
    struct client *client;
    uint32_t tag;
};

struct store_server {
    int epoll, listener;
    const char *job_key;
    struct list clients;
    struct entry *buckets[BUCKETS];
};

static bool append(struct bytes *bytes, const void *more, size_t size)
{
    unsigned char *data = realloc(bytes->data, bytes->size + size + 1);
    if (!data)
        return false;
    memcpy(data + bytes->size, more, size);
    *bytes = (struct bytes){data, bytes->size + size};
    return true;
}

static void consume(struct bytes *bytes, size_t size)
{
    bytes->size -= size;
    memmove(bytes->data, bytes->data + size, bytes->size);
}

/* The reply is written when the loop next finds the socket writable. */
static void reply(struct store_server *server, struct client *client, enum store_op op,
                  uint32_t tag, const void *value, size_t size)
{
    struct store_frame frame = {(uint16_t)op, 0, tag, (uint32_t)size};
    if (client->output.size == 0)
        epoll_ctl(server->epoll, EPOLL_CTL_MOD, client->socket,
                  &(struct epoll_event){EPOLLIN | EPOLLOUT, {.ptr = client}});
    if (!append(&client->output, &frame, sizeof frame) || !append(&client->output, value, size))
        client->is_finished = true;
}

static void refuse(struct store_server *server, struct client *client, const char *why)
{
    reply(server, client, STORE_REFUSAL, 0, why, strlen(why));
    client->is_finished = true;
}

static void forget(struct wait *wait)
{
    list_remove(&wait->in_entry);
    list_remove(&wait->in_client);
    free(wait);
}

static struct entry *entry_for(struct store_server *server, const unsigned char *key, size_t size)
{
    struct entry **bucket = &server->buckets[text_hash(key, size) % BUCKETS];
    struct entry *entry = *bucket;
    while (entry && !(entry->key_size == size && memcmp(entry->key, key, size) == 0))
        entry = entry->next;
    if (entry || (entry = malloc(sizeof *entry + size)) == NULL)
        return entry;
    *entry = (struct entry){.next = *bucket, .key_size = size};
    list_init(&entry->waits);
    memcpy(entry->key, key, size);
    return *bucket = entry;
}

static bool set(struct store_server *server, struct entry *entry, const void *value, size_t size)
{
    entry->value.size = 0;
    entry->is_set = append(&entry->value, value, size);
    if (!entry->is_set)
        return false;
    list_each (node, &entry->waits) {
        struct wait *wait = container_of(node, struct wait, in_entry);
        reply(server, wait->client, STORE_REPLY, wait->tag, value, size);
        forget(wait);
    }
    return true;
}

static bool await(struct store_server *server, struct client *client, struct entry *entry,
                  uint32_t tag)
{
    if (entry->is_set) {
        reply(server, client, STORE_REPLY, tag, entry->value.data, entry->value.size);
        return true;
    }
    struct wait *wait = malloc(sizeof *wait);
    if (!wait)
        return false;
    *wait = (struct wait){.client = client, .tag = tag};
    list_append(&entry->waits, &wait->in_entry);
    list_append(&client->waits, &wait->in_client);
    return true;
}

static bool count(struct store_server *server, struct client *client, struct entry *entry,
                  uint32_t tag)
{
    uint64_t total = 0;
    if (entry->value.size == sizeof total)
        memcpy(&total, entry->value.data, sizeof total);
    total++;
    reply(server, client, STORE_REPLY, tag, &total, sizeof total);
    return set(server, entry, &total, sizeof total);
}

/* Takes the same time wherever the first difference is. */
static bool is_job_key(const struct store_server *server, const unsigned char *offered, size_t size)
{
    unsigned differences = size != strlen(server->job_key);
    for (size_t i = 0; i < size && server->job_key[i]; i++)
        differences |= offered[i] ^ (unsigned char)server->job_key[i];
    return differences == 0;
}

static void greet(struct store_server *server, struct client *client,
                  const struct store_frame *frame, const unsigned char *value)
{
    client->is_trusted = frame->op == STORE_HELLO && frame->tag == STORE_VERSION &&
                         is_job_key(server, value, frame->value_size);
    if (client->is_trusted)
        reply(server, client, STORE_REPLY, 0, "", 0);
    else
        refuse(server, client,
               frame->tag == STORE_VERSION ? "refused PARCEL_KEY"
                                           : "speaks another version of the protocol");
}

static void obey(struct store_server *server, struct client *client,
                 const struct store_frame *frame, const unsigned char *key)
{
    const unsigned char *value = key + frame->key_size;
    if (!client->is_trusted) {
        greet(server, client, frame, value);
        return;
    }
    struct entry *entry = entry_for(server, key, frame->key_size);
    bool done =
        entry && ((frame->op == STORE_SET && set(server, entry, value, frame->value_size)) ||
                  (frame->op == STORE_WAIT && await(server, client, entry, frame->tag)) ||
                  (frame->op == STORE_COUNT && count(server, client, entry, frame->tag)));
    if (!done)
        refuse(server, client, "could not serve a request");
}

static void read_from(struct store_server *server, struct client *client)
{
    unsigned char buffer[READ_SIZE];
    ssize_t got = recv(client->socket, buffer, sizeof buffer, 0);
    if (got <= 0 || !append(&client->input, buffer, (size_t)got))
        client->is_finished |= got >= 0 || (errno != EAGAIN && errno != EINTR);
    struct store_frame frame;
    while (!client->is_finished && client->input.size >= sizeof frame) {
        memcpy(&frame, client->input.data, sizeof frame);
        size_t size = sizeof frame + frame.key_size + frame.value_size;
        if (frame.key_size > STORE_MAX_KEY ||
            frame.value_size > (client->is_trusted ? STORE_MAX_VALUE : STORE_MAX_KEY))
            refuse(server, client, "takes no key or value that large");
        if (client->is_finished || client->input.size < size)
            return;
        obey(server, client, &frame, client->input.data + sizeof frame);
        consume(&client->input, size);
    }
}

static void write_to(struct store_server *server, struct client *client)
{
    if (client->output.size == 0)
        return;
    ssize_t sent = send(client->socket, client->output.data, client->output.size, MSG_NOSIGNAL);
    if (sent > 0)
        consume(&client->output, (size_t)sent);
    else
        client->is_finished |= errno != EAGAIN && errno != EINTR;
    if (client->output.size == 0)
        epoll_ctl(server->epoll, EPOLL_CTL_MOD, client->socket,
                  &(struct epoll_event){EPOLLIN, {.ptr = client}});
}

static void dismiss(struct client *client)
{
    list_each (node, &client->waits)
        forget(container_of(node, struct wait, in_client));
    list_remove(&client->in_server);
    close(client->socket);
    free(client->input.data);
    free(client->output.data);
    free(client);
}

static void admit(struct store_server *server)
{
    for (int socket;
         (socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;) {
        struct client *client = malloc(sizeof *client);
        if (!client) {
            close(socket);
            return;
        }
        *client = (struct client){.socket = socket};
        list_init(&client->waits);
        list_append(&server->clients, &client->in_server);
        if (epoll_ctl(server->epoll, EPOLL_CTL_ADD, socket,
                      &(struct epoll_event){EPOLLIN, {.ptr = client}}) != 0)
            dismiss(client);
    }
}

void store_server_serve(struct store_server *server)
{
    struct epoll_event events[EVENTS_PER_ROUND];
    int count = epoll_wait(server->epoll, events, EVENTS_PER_ROUND, 0);
    for (int i = 0; i < count; i++) {
        struct client *client = events[i].data.ptr;
        if (!client) {
            admit(server);
            continue;
        }
        read_from(server, client);
        write_to(server, client);
        if (client->is_finished)
            dismiss(client);
    }
}

struct store_server *store_server_open(const char *address, const char *job_key,
                                       parcel_error *error)
{
    struct store_server *server = calloc(1, sizeof *server);
    if (!server) {
        fail_plainly(error, PARCEL_ENOMEM);
        return NULL;
    }
    struct sockaddr_un where;
    socklen_t length = store_parse_address(address, &where);
    list_init(&server->clients);
    server->job_key = job_key;
    server->epoll = epoll_create1(EPOLL_CLOEXEC);
    server->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (server->listener >= 0 && bind(server->listener, (struct sockaddr *)&where, length) == 0 &&
        listen(server->listener, SOMAXCONN) == 0 &&
        epoll_ctl(server->epoll, EPOLL_CTL_ADD, server->listener,
                  &(struct epoll_event){.events = EPOLLIN}) == 0)
        return server;
    fail_errno(error, PARCEL_ESYSTEM, "cannot serve the job's store");
    store_server_close(server);
    return NULL;
}

int store_server_descriptor(const struct store_server *server)
{
    return server->epoll;
}

void store_server_close(struct store_server *server)
{
    list_each (node, &server->clients)
        dismiss(container_of(node, struct client, in_server));
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        for (struct entry *next = server->buckets[bucket]; next;) {
            struct entry *entry = next;
            next = entry->next;
            free(entry->value.data);
            free(entry);
        }
    if (server->listener >= 0)
        close(server->listener);
    if (server->epoll >= 0)
        close(server->epoll);
    free(server);
}
