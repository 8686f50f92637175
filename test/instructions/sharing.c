/* Two threads take turns to send, call and lend chunks between two ports, each on a channel of its
 * own. sharing.sh traces their memory accesses. The argument is the number of lanes. */
#include "steady.h"

#include <pthread.h>
#include <semaphore.h>

enum {
    COUNTED,
    CALLED,
    FETCHED,
    THREADS = 2,
    WARM_TURNS = 100,
    TRACED_TURNS = 4,
    PATIENCE_MS = 600000
};

static parcel_port *sender, *receiver;
static parcel_peer peer;

static struct worker {
    _Alignas(128) pthread_t thread;
    sem_t turn;
    _Alignas(128) unsigned long done;
    unsigned char source[1024], target[1024];
} workers[THREADS];

/* A store to one tells the script that a thread's turn begins, or with the last that it ends. */
static struct {
    _Alignas(128) volatile int word;
} marks[THREADS + 1];

static void count(const parcel_error *error, void *worker)
{
    must(error ? error->code : 0);
    ((struct worker *)worker)->done++;
}

static void take_reply(parcel *reply, const parcel_error *error, void *worker)
{
    (void)reply;
    count(error, worker);
}

static void handle(parcel *p, void *arg)
{
    struct worker *worker = &workers[parcel_channel(p)];
    (void)arg;
    if (parcel_action_of(p) == CALLED)
        must(parcel_reply(p, &(parcel_message){0}, NULL));
    else if (parcel_action_of(p) == FETCHED)
        must(parcel_fetch(p, &(parcel_chunk){.data = worker->target, .size = sizeof worker->target},
                          1, &(parcel_completion){.done = count, .arg = worker}, NULL));
    else
        worker->done++;
}

/* The sender has the plain parcel_progress, and the receiver the one for a channel. */
static void take_turn(struct worker *worker)
{
    uint32_t channel = (uint32_t)(worker - workers);
    parcel_chunk chunk = parcel_chunk_of(worker->source, sizeof worker->source);
    parcel_message message = {peer, COUNTED, channel, .body = worker->source, .body_size = 8};
    unsigned long goal = worker->done + 6;
    for (int i = 0; i < 3; i++)
        must(parcel_post(sender, &message, 0, NULL));
    message.action = CALLED;
    must(parcel_call(sender, &message, PARCEL_FOREVER, take_reply, worker, NULL, 0, NULL));
    message = (parcel_message){peer,
                               FETCHED,
                               channel,
                               .chunks = &chunk,
                               .chunk_count = 1,
                               .completion = {.done = count, .arg = worker}};
    must(parcel_post(sender, &message, 0, NULL));
    while (worker->done < goal) {
        must(parcel_progress(sender, 0));
        must(parcel_progress_channel(receiver, channel, 0));
    }
}

static void *work(void *arg)
{
    struct worker *worker = arg;
    for (int turn = 0; turn < WARM_TURNS + TRACED_TURNS; turn++) {
        while (sem_wait(&worker->turn) != 0)
            continue;
        clock_stands = turn >= WARM_TURNS / 2;
        if (turn >= WARM_TURNS)
            marks[worker - workers].word = 1;
        take_turn(worker);
        marks[THREADS].word = 1;
        sem_post(&workers[(worker - workers + 1) % THREADS].turn);
    }
    return NULL;
}

static parcel_port *start_port(const char *listen, const char *lanes)
{
    parcel_port *port = parcel_create();
    must(parcel_set(port, "provider", "local", NULL));
    must(parcel_set(port, "lanes", lanes, NULL));
    must(parcel_set(port, "peer_timeout", "0", NULL));
    must(parcel_set(port, "listen", listen, NULL));
    must(parcel_on(port, COUNTED, handle, NULL));
    must(parcel_on(port, CALLED, handle, NULL));
    must(parcel_on_body(port, FETCHED, handle, NULL));
    must(parcel_start(port, PATIENCE_MS, NULL));
    return port;
}

int main(int argc, char **argv)
{
    char address[128];
    if (argc != 2)
        return 2;
    for (int i = 0; i <= THREADS; i++)
        printf("mark %d %08lx\n", i < THREADS ? i + 1 : 0, (unsigned long)&marks[i].word);
    fflush(stdout);
    sender = start_port("none", argv[1]);
    receiver = start_port("127.0.0.1:0", argv[1]);
    must(parcel_get(receiver, "address", address, sizeof address));
    must(parcel_connect(sender, address, 0, &peer, PATIENCE_MS, NULL));
    for (int i = 0; i < THREADS; i++)
        sem_init(&workers[i].turn, 0, i == 0);
    for (int i = 0; i < THREADS; i++)
        must(-pthread_create(&workers[i].thread, NULL, work, &workers[i]));
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    return 0;
}
