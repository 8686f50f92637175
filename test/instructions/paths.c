/* Takes the library's hot paths a known number of times, for callgrind to count (see check.sh).
 * Two ports in one thread take turns over the local link, so every run does the same work. */
#include "steady.h"

#include <stdlib.h>
#include <string.h>

enum { COUNTED, CALLED, FETCHED };
enum { OPERATIONS = 10240, BATCH = 256, BURST = 32, PATIENCE_MS = 60000 };

static parcel_port *sender, *receiver;
static parcel_peer peer;
static unsigned long handled, completed;
static unsigned char source[16 << 10], target[sizeof source];
static void count_parcel(parcel *p, void *arg)
{
    (void)p, (void)arg;
    handled++;
}

static void count_completion(const parcel_error *error, void *count)
{
    must(error ? error->code : 0);
    ++*(unsigned long *)count;
}

static void answer(parcel *p, void *arg)
{
    (void)arg;
    must(parcel_reply(p, &(parcel_message){.body = source, .body_size = 8}, NULL));
    handled++;
}

static void take_reply(parcel *reply, const parcel_error *error, void *arg)
{
    (void)reply;
    count_completion(error, arg);
}

static void fetch(parcel *p, void *arg)
{
    (void)arg;
    must(parcel_fetch(p, &(parcel_chunk){.data = target, .size = sizeof target}, 1,
                      &(parcel_completion){.done = count_completion, .arg = &handled}, NULL));
}

/* Each end makes progress only until its own part is done. */
static void finish(unsigned long handled_goal, unsigned long completed_goal)
{
    for (int turn = 1; handled < handled_goal || completed < completed_goal; turn++) {
        must(parcel_progress(handled < handled_goal && turn % 8 ? receiver : sender, 0));
        if (turn % 8 == 0)
            must(parcel_progress(receiver, 0));
    }
}

static unsigned batched(void)
{
    for (int i = 0; i < BATCH; i++)
        must(parcel_send(sender, peer, COUNTED, source, 8));
    must(parcel_progress(sender, 0));
    finish(handled + BATCH, 0);
    return BATCH;
}

static unsigned unbatched(void)
{
    must(parcel_send(sender, peer, COUNTED, source, 8));
    finish(handled + 1, 0);
    must(parcel_progress(sender, 0));
    return 1;
}

/* Each parcel is a packet of its own, as in a stream with batching off. */
static unsigned batching_off(void)
{
    for (int i = 0; i < BURST; i++)
        must(parcel_send(sender, peer, COUNTED, source, 8));
    finish(handled + BURST, 0);
    must(parcel_progress(sender, 0));
    return BURST;
}

static unsigned empty_pass(void)
{
    must(parcel_progress(receiver, 0));
    return 1;
}

static unsigned call(void)
{
    parcel_message request = {.to = peer, .action = CALLED, .body = source, .body_size = 8};
    must(parcel_call(sender, &request, PARCEL_FOREVER, take_reply, &completed, NULL, 0, NULL));
    finish(handled + 1, completed + 1);
    return 1;
}

static unsigned lend_chunk(size_t size)
{
    parcel_message message = {.to = peer,
                              .action = FETCHED,
                              .chunks = &(parcel_chunk){.data = source, .size = size},
                              .chunk_count = 1,
                              .completion = {.done = count_completion, .arg = &completed}};
    must(parcel_post(sender, &message, 0, NULL));
    finish(handled + 1, completed + 1);
    return 1;
}

static unsigned eager_chunk(void)
{
    return lend_chunk(1024);
}

static unsigned rendezvous_chunk(void)
{
    return lend_chunk(sizeof source);
}

static void repeat(unsigned (*path)(void))
{
    for (unsigned done = 0; done < OPERATIONS;)
        done += path();
}

/* Callgrind counts only within this. */
__attribute__((noinline)) static void measured(unsigned (*path)(void))
{
    clock_stands = true;
    repeat(path);
    clock_stands = false;
}

/* The packet size makes a chunk of 16 KiB go by rendezvous. The pusher would count by the clock. */
static parcel_port *start_port(const char *listen)
{
    parcel_port *port = parcel_create();
    must(parcel_set(port, "provider", "local", NULL));
    must(parcel_set(port, "packet_size", "8k", NULL));
    must(parcel_set(port, "auto_push", "off", NULL));
    must(parcel_set(port, "listen", listen, NULL));
    must(parcel_on(port, COUNTED, count_parcel, NULL));
    must(parcel_on(port, CALLED, answer, NULL));
    must(parcel_on_body(port, FETCHED, fetch, NULL));
    must(parcel_start(port, PATIENCE_MS, NULL));
    return port;
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        unsigned (*take)(void);
    } paths[] = {{"empty_pass", empty_pass},
                 {"batched", batched},
                 {"unbatched", unbatched},
                 {"batching_off", batching_off},
                 {"call", call},
                 {"eager_chunk", eager_chunk},
                 {"rendezvous_chunk", rendezvous_chunk}};
    char address[128];
    if (count == 2 && strcmp(arguments[1], "batching_off") == 0)
        setenv("PARCEL_BATCHING", "off", 1);
    sender = start_port("none");
    receiver = start_port("127.0.0.1:0");
    must(parcel_get(receiver, "address", address, sizeof address));
    must(parcel_connect(sender, address, 0, &peer, PATIENCE_MS, NULL));
    for (size_t i = 0; count == 2 && i < sizeof paths / sizeof *paths; i++)
        if (strcmp(paths[i].name, arguments[1]) == 0) {
            repeat(unbatched); /* which makes the lanes' locks this thread's */
            repeat(paths[i].take);
            measured(paths[i].take);
            printf("%d\n", OPERATIONS);
            return 0;
        }
    return 2;
}
