/* A key-value service for clients that come, go and crash. It prints its address, and serves until
 * a client says "quit".
 *
 *     kv-server 127.0.0.1:7000 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): tdestroy
#endif
#include "protocol.h"

#include <parcel/parcel.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* The table holds the PUT parcels themselves, so a value is never copied on its way in. */
static void *table;

static int by_key(const void *a, const void *b)
{
    size_t size = parcel_body_size(a);
    if (size != parcel_body_size(b))
        return size < parcel_body_size(b) ? -1 : 1;
    return memcmp(parcel_body(a), parcel_body(b), size);
}

static void put(parcel *request, void *arg)
{
    parcel *kept = parcel_chunk_count(request) == 1 ? parcel_keep(request) : NULL;
    void **place = kept ? tsearch(kept, &table, by_key) : NULL;
    (void)arg;
    if (!place) {
        parcel_reply_error(request, kept ? "out of memory" : "a put needs one value");
        parcel_release(kept);
        return;
    }
    if (*place != kept)
        parcel_release(*place);
    *place = kept;
    parcel_reply(kept, &(parcel_message){0}, NULL);
    parcel_detach(kept); /* so that it holds none of the client's credit */
}

static void release_value(void *value)
{
    parcel_release(value);
}

/* The value is lent under a handle of its own, so a put may replace it meanwhile. */
static void get(parcel *request, void *arg)
{
    void **place = tfind(request, &table, by_key);
    parcel *value = place ? parcel_keep(*place) : NULL;
    (void)arg;
    if (!value) {
        parcel_reply_error(request, "no such key");
        return;
    }
    parcel_message reply = {.chunks = parcel_chunks(value),
                            .chunk_count = 1,
                            .completion = {.release = release_value, .arg = value}};
    if (parcel_reply(request, &reply, NULL) < 0)
        parcel_release(value);
}

static void quit(parcel *request, void *port)
{
    parcel_reply(request, &(parcel_message){0}, NULL);
    parcel_stop(port);
}

int main(int argc, char **argv)
{
    parcel_error error = {.text = "usage: kv-server HOST:PORT"};
    char address[128];
    parcel_port *port = parcel_create();
    parcel_on(port, KV_PUT, put, NULL);
    parcel_on(port, KV_GET, get, NULL);
    parcel_on(port, KV_QUIT, quit, port);
    bool is_up = argc == 2 && parcel_set(port, "listen", argv[1], &error) == 0 &&
                 parcel_start(port, KV_PATIENCE_MS, &error) == 0 &&
                 parcel_get(port, "address", address, sizeof address) == 0;
    if (is_up) {
        puts(address);
        fflush(stdout);
        parcel_wait(port, NULL, NULL, PARCEL_FOREVER, NULL);
    } else {
        fprintf(stderr, "%s\n", error.text);
    }
    parcel_close(port, KV_PATIENCE_MS, NULL);
    tdestroy(table, release_value);
    return !is_up;
}
