/* As much of <parcel/parcel.h> as the collectives use. */
#include "ports.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/host.h"
#include "base/list.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

struct world world;

struct parcel {
    struct list in_all;
    parcel_peer from, to;
    parcel_chunk chunk, seen; /* a handler sees no data in one that is lent */
    uint64_t hash;            /* of a lent chunk, when it was sent */
    void *into;
    parcel_completion sent, fetched;
    enum { FLYING, DELIVERED, FETCHING, LET_GO } state;
    unsigned holds;
    size_t body_size;
    _Alignas(16) unsigned char body[];
};

static struct parcel_port {
    pthread_t thread;
    sem_t turn;
    parcel_handler *handler;
    parcel_watcher *watcher;
    void *arg;
    bool is_dead, has_ended, was_refused, is_in_callback;
    bool has_lost[MOST_MEMBERS];
    struct list parcels; /* that were sent to it, in order */
} ports[MOST_MEMBERS];

static _Thread_local parcel_port *self;
static void (*run)(parcel_port *port);
static sem_t all_ended;
static size_t idle_turns, ended;

bool world_has_died(parcel_peer rank)
{
    return rank < world.ranks && ports[rank].is_dead;
}

/* ---- Turns ---- */

static void pass_turn(void)
{
    size_t next = idle_turns > 0 ? parcel_rank(self) + 1 : below(world.ranks);
    while (ended < world.ranks && ports[next % world.ranks].is_dead)
        next++;
    sem_post(ended < world.ranks ? &ports[next % world.ranks].turn : &all_ended);
    while (sem_wait(&self->turn) != 0)
        continue;
}

static void complete(parcel_completion *completion, parcel_peer other, bool has_failed)
{
    parcel_error error;
    parcel_completion callbacks = *completion;
    completion->done = NULL;
    fail_peer(&error, PARCEL_EPEER, other, "it is lost");
    callbacks.done(has_failed ? &error : NULL, callbacks.arg);
}

/* Does this port's next part for a parcel, if there is one. */
static bool advance(parcel *p, bool is_first_flying)
{
    parcel_peer own = parcel_rank(self);
    if (p->from == own && p->sent.done && (p->state == LET_GO || self->has_lost[p->to])) {
        REQUIRE(hash_bytes(p->chunk.data, min_u64(p->chunk.size, 256)) == p->hash,
                "a lent buffer has changed");
        complete(&p->sent, p->to, p->state != LET_GO);
    } else if (p->to == own && p->state == FETCHING &&
               (self->has_lost[p->from] || !ports[p->from].is_dead)) {
        if (!self->has_lost[p->from])
            memcpy(p->into, p->chunk.data, p->chunk.size);
        p->state = LET_GO;
        complete(&p->fetched, p->from, self->has_lost[p->from]);
    } else if (p->to == own && p->state == FLYING && is_first_flying && !self->has_lost[p->from] &&
               self->handler) {
        p->state = DELIVERED;
        p->holds = 1;
        self->handler(p, self->arg);
        parcel_release(p);
    } else {
        return false;
    }
    return true;
}

static bool advance_with(parcel_peer other)
{
    parcel_peer own = parcel_rank(self);
    bool is_first_flying = true;
    list_each (parcel, p, &self->parcels, in_all) {
        if (p->from == other && advance(p, is_first_flying))
            return true;
        is_first_flying &= p->from != other || p->state != FLYING;
        if (p->state == LET_GO && !p->sent.done && p->holds == 0) {
            list_remove(&p->in_all);
            free(p);
        }
    }
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed had left the list
    list_each (parcel, p, &ports[other].parcels, in_all)
        if (p->from == own && advance(p, false))
            return true;
    if (!ports[other].is_dead || self->has_lost[other] || !self->watcher)
        return false;
    parcel_error error;
    self->has_lost[other] = true;
    fail_peer(&error, PARCEL_EPEER, other, "it is lost");
    self->watcher(&(parcel_event){PARCEL_EVENT_PEER_LOST, other, 0, &error}, self->arg);
    return true;
}

static void take_turn(void)
{
    bool got_on = self->was_refused && below(2);
    self->is_in_callback = true;
    for (size_t i = 0, first = below(world.ranks); i < world.ranks && !got_on; i++)
        if (advance_with((first + i) % world.ranks)) {
            idle_turns = 0;
            self->is_in_callback = false;
            return;
        }
    if (self->was_refused) {
        self->was_refused = false;
        idle_turns = 0;
        self->watcher(&(parcel_event){PARCEL_EVENT_ROOM, 0, 0, NULL}, self->arg);
    }
    self->is_in_callback = false;
    REQUIRE(++idle_turns < 3 * world.ranks + 3, "deadlock: rank %zu waits",
            (size_t)parcel_rank(self));
}

/* A dead rank's thread stays as it is until the world ends, and then unwinds with ECLOSED. */
int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    (void)timeout_ms;
    if (port->is_in_callback)
        return fail_plainly(error, PARCEL_ESTATE);
    while (ended < world.ranks && !until(arg)) {
        if (world.deaths_left > 0 && !port->has_ended && below(40 * world.ranks) == 0) {
            world.deaths_left--;
            world.deaths++;
            idle_turns = 0;
            port->is_dead = port->has_ended = true;
            ended++;
        } else {
            take_turn();
        }
        pass_turn();
    }
    return port->is_dead ? fail_plainly(error, PARCEL_ECLOSED) : 0;
}

static bool has_reached_ranks(void *count)
{
    return *(size_t *)count == world.ranks;
}

static void *run_rank(void *port)
{
    self = port;
    while (sem_wait(&self->turn) != 0)
        continue;
    run(self);
    if (self->is_dead)
        return NULL;
    self->has_ended = true;
    idle_turns = 0;
    if (++ended == world.ranks)
        pass_turn();
    parcel_wait(self, has_reached_ranks, &ended, 0, NULL);
    return NULL;
}

static void close_port(parcel_port *port)
{
    self = port;
    for (size_t other = 0; other < world.ranks; other++)
        port->has_lost[other] = true;
    for (size_t other = 0; other < world.ranks; other++)
        while (advance_with(other))
            continue;
    port->watcher(&(parcel_event){PARCEL_EVENT_CLOSED, PARCEL_NO_PEER, 0, NULL}, port->arg);
}

void world_run(void (*program)(parcel_port *port))
{
    run = program;
    idle_turns = ended = world.deaths = 0;
    for (parcel_port *port = ports; port < ports + world.ranks; port++) {
        *port = (parcel_port){0};
        list_init(&port->parcels);
        sem_init(&port->turn, 0, 0);
        pthread_create(&port->thread, NULL, run_rank, port);
    }
    sem_init(&all_ended, 0, 0);
    sem_post(&ports->turn);
    while (sem_wait(&all_ended) != 0)
        continue;
    for (parcel_port *port = ports; port < ports + world.ranks; port++) {
        sem_post(&port->turn);
        pthread_join(port->thread, NULL);
    }
    for (parcel_port *port = ports; port < ports + world.ranks; port++)
        close_port(port);
    for (parcel_port *port = ports; port < ports + world.ranks; port++)
        list_each (parcel, p, &port->parcels, in_all) {
            REQUIRE(p->holds == 0, "a parcel was never released");
            free(p);
        }
}

/* ---- Parcels ---- */

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    (void)timeout_ms;
    if (parcel_peer_state(port, message->to, error) < 0)
        return PARCEL_EPEER;
    /* They are refused only for want of a registration, which the smallest never need. */
    if ((message->body_size > 24 || message->chunk_count > 0) && below(1000) < world.refusal) {
        world.refusals++;
        port->was_refused = true;
        return fail_plainly(error, PARCEL_EAGAIN);
    }
    size_t copied =
        message->chunk_count > 0 && !message->completion.done ? message->chunks->size : 0;
    parcel *p = calloc(1, sizeof *p + message->body_size + copied);
    *p = (parcel){.from = parcel_rank(port),
                  .to = message->to,
                  .sent = message->completion,
                  .body_size = message->body_size};
    if (message->chunk_count > 0)
        p->chunk = *message->chunks;
    if (copied > 0)
        p->chunk.data = memcpy(p->body + p->body_size, p->chunk.data, copied);
    p->seen = parcel_chunk_of(copied ? p->chunk.data : NULL, p->chunk.size);
    p->hash = hash_bytes(p->chunk.data, min_u64(p->chunk.size, 256));
    if (p->body_size > 0)
        memcpy(p->body, message->body, p->body_size);
    world.bytes_between_hosts += world.hosts[p->from] != world.hosts[p->to] ? p->chunk.size : 0;
    list_append(&ports[p->to].parcels, &p->in_all);
    idle_turns = 0;
    return 0;
}

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    return parcel_post(port, &(parcel_message){to, action, .body = body, .body_size = size}, 0,
                       NULL);
}

int parcel_fetch(parcel *p, const parcel_chunk *into, size_t count,
                 const parcel_completion *completion, parcel_error *error)
{
    REQUIRE(count == 1 && p->state == DELIVERED && into->size == p->chunk.size, "a bad fetch");
    if (parcel_peer_state(self, p->from, error) < 0)
        return PARCEL_EPEER;
    p->state = FETCHING;
    p->into = into->data;
    p->fetched = *completion;
    idle_turns = 0;
    return 0;
}

parcel *parcel_keep(parcel *p)
{
    p->holds++;
    return p;
}

void parcel_detach(parcel *kept)
{
    kept->state = LET_GO;
}

void parcel_release(parcel *kept)
{
    idle_turns = 0;
    if (--kept->holds == 0 && kept->state == DELIVERED)
        kept->state = LET_GO;
}

parcel_peer parcel_source(const parcel *p)
{
    return p->from;
}

const void *parcel_body(const parcel *p)
{
    return p->body;
}

size_t parcel_body_size(const parcel *p)
{
    return p->body_size;
}

size_t parcel_chunk_count(const parcel *p)
{
    return p->chunk.size > 0;
}

const parcel_chunk *parcel_chunks(const parcel *p)
{
    return &p->seen;
}

/* ---- The port ---- */

int parcel_on_body(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    (void)action, (void)arg;
    port->handler = handler;
    idle_turns = 0;
    return 0;
}

int parcel_on(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    return parcel_on_body(port, action, handler, arg);
}

int parcel_watch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    port->watcher = watcher;
    port->arg = arg;
    return 0;
}

int parcel_unwatch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    (void)watcher, (void)arg;
    return parcel_watch(port, NULL, NULL);
}

int parcel_peer_state(parcel_port *port, parcel_peer peer, parcel_error *error)
{
    return port->has_lost[peer] ? fail_peer(error, PARCEL_EPEER, peer, "it is lost") : 0;
}

int parcel_get(parcel_port *port, const char *name, char *value, size_t size)
{
    (void)port, (void)name;
    return snprintf(value, size, "local") < 0;
}

void parcel_wake(parcel_port *port)
{
    (void)port;
}

parcel_action parcel_action_named(const char *name)
{
    return (parcel_action)strlen(name);
}

parcel_peer parcel_rank(const parcel_port *port)
{
    return (parcel_peer)(port - ports);
}

size_t parcel_ranks(const parcel_port *port)
{
    return port ? world.ranks : 0;
}

uint64_t host_id(void)
{
    return world.hosts[parcel_rank(self)] + 1;
}
