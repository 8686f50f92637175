/* Stands in for ports. Parcels keep their order on a connection, and take any number of turns. When
 * it breaks, its last parcels may or may not arrive, and each end hears of that when it does. */
#include "world.h"

#include "base/error.h"
#include "base/hash.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct parcel {
    struct list node;
    parcel_peer source;
    parcel_action action;
    unsigned handles;
    parcel_chunk chunk; /* the simulation sends one at most */
    size_t chunk_count, body_size;
    _Alignas(PARCEL_ALIGNMENT) unsigned char body[];
};

struct loan {
    struct list node;
    parcel_completion completion;
};

/* One port's end of a connection. */
struct end {
    struct list node, arriving;
    parcel_port *port;
    struct end *other;
    parcel_peer peer; /* as its port knows the other */
    bool is_cut, knows_loss;
};

static struct end *add_end(parcel_port *port)
{
    struct end *end = malloc(sizeof *end);
    REQUIRE(end, "out of memory");
    *end = (struct end){.port = port, .other = end, .peer = port->index + list_length(&port->ends)};
    list_init(&end->arriving);
    list_append(&port->ends, &end->node);
    return end;
}

static bool is_silent(const parcel_port *port)
{
    return port->stopped_at != NEVER && world.now >= port->stopped_at + world.peer_timeout;
}

static bool is_broken(const struct end *end)
{
    return end->other != end &&
           (end->is_cut || end->other->port->is_dead || is_silent(end->other->port));
}

parcel_port *port_open(size_t index)
{
    parcel_port *port = &world.ports[index];
    *port = (parcel_port){.index = index, .stopped_at = NEVER};
    list_init(&port->ends);
    list_init(&port->loans);
    add_end(port);
    return port;
}

void port_resume(parcel_port *port)
{
    list_each (struct end, end, &port->ends, node)
        end->is_cut = end->other->is_cut = end->is_cut || is_silent(port);
    port->stopped_at = NEVER;
}

void port_kill(parcel_port *port)
{
    port_resume(port);
    port->is_dead = true;
    if (port->store)
        store_cut(port->store);
}

static void drop_all(struct list *parcels)
{
    list_each (parcel, p, parcels, node)
        free(p);
    list_init(parcels);
}

static void end_loan(parcel_port *port)
{
    struct loan *loan = container_of(list_pop(&port->loans), struct loan, node);
    loan->completion.release(loan->completion.arg);
    free(loan);
}

void port_close(parcel_port *port)
{
    port_kill(port);
    while (!list_empty(&port->loans))
        end_loan(port);
    if (port->watcher)
        port->watcher(&(parcel_event){.kind = PARCEL_EVENT_CLOSED}, port->watcher_arg);
    list_each (struct end, end, &port->ends, node) {
        end->other->other = end->other;
        drop_all(&end->arriving);
        free(end);
    }
    list_init(&port->ends);
}

/* ---- Sending ---- */

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    REQUIRE(timeout_ms == 0 && message->chunk_count <= 1, "the stand-in cannot post that");
    struct end *end = NULL;
    list_each (struct end, each, &port->ends, node)
        end = each->peer == message->to ? each : end;
    REQUIRE(end, "there is no such peer");
    if (end->knows_loss || (is_broken(end) && below(4) == 0))
        return fail(error, PARCEL_EPEER, "it has gone");
    if (below(1000) < world.refusal) {
        port->owes_room = true;
        return fail_plainly(error, PARCEL_EAGAIN);
    }
    size_t chunk_size = message->chunk_count ? message->chunks->size : 0;
    parcel *p = malloc(sizeof *p + message->body_size + chunk_size);
    struct loan *loan = message->completion.release ? malloc(sizeof *loan) : NULL;
    REQUIRE(p, "out of memory");
    *p = (parcel){.source = end->other->peer,
                  .action = message->action,
                  .handles = 1,
                  .chunk = {.data = p->body + message->body_size, .size = chunk_size},
                  .chunk_count = message->chunk_count,
                  .body_size = message->body_size};
    if (message->body_size > 0)
        memcpy(p->body, message->body, message->body_size);
    if (chunk_size > 0)
        memcpy(p->chunk.data, message->chunks->data, chunk_size);
    if (loan) {
        loan->completion = message->completion;
        list_append(&port->loans, &loan->node);
    }
    if (port->is_dead || is_broken(end))
        free(p);
    else
        list_append(&end->other->arriving, &p->node);
    return 0;
}

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    return parcel_post(port, &(parcel_message){to, action, .body = body, .body_size = size}, 0,
                       NULL);
}

/* ---- Progress ---- */

static void take_from(parcel_port *port, struct end *end)
{
    if (is_broken(end) && !end->knows_loss && below(4) == 0) {
        parcel_error why;
        fail(&why, PARCEL_EPEER, "it has gone");
        end->knows_loss = true;
        drop_all(&end->arriving);
        port->watcher(&(parcel_event){PARCEL_EVENT_PEER_LOST, end->peer, 0, &why},
                      port->watcher_arg);
    }
    for (uint64_t count = below(4); count > 0 && !list_empty(&end->arriving) && !port->is_dead;
         count--) {
        parcel *p = container_of(list_pop(&end->arriving), parcel, node);
        for (size_t i = 0; i < MOST_ACTIONS; i++)
            if (port->actions[i].id == p->action)
                port->actions[i].handler(p, port->actions[i].arg);
        parcel_release(p);
    }
}

static bool has_work(const parcel_port *port)
{
    if (!port->watcher || port->is_frozen)
        return false;
    list_each (const struct end, end, &port->ends, node)
        if (!list_empty(&end->arriving) || (is_broken(end) && !end->knows_loss))
            return true;
    return port->owes_room || !list_empty(&port->loans);
}

static void make_progress(parcel_port *port)
{
    if (!has_work(port))
        return;
    port->wakes++;
    port->is_running_callback = true;
    list_each (struct end, end, &port->ends, node)
        take_from(port, end);
    if (!list_empty(&port->loans) && below(2))
        end_loan(port);
    if (port->owes_room && below(2)) {
        port->owes_room = false;
        port->watcher(&(parcel_event){.kind = PARCEL_EVENT_ROOM}, port->watcher_arg);
    }
    port->is_running_callback = false;
}

void port_spin(parcel_port *port, uint64_t turns)
{
    for (uint64_t turn = 0; turn <= turns && !port->is_dead; turn++) {
        threads_yield();
        make_progress(port);
    }
}

struct sleep {
    const parcel_port *port;
    uint64_t wakes;
};

static bool is_woken(void *arg)
{
    const struct sleep *sleep = arg;
    return sleep->port->is_dead || sleep->port->wakes != sleep->wakes || has_work(sleep->port);
}

int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    if (port->is_running_callback)
        return fail_plainly(error, PARCEL_ESTATE);
    for (uint64_t deadline = deadline_after(timeout_ms); !until || !until(arg);) {
        if (port->is_dead)
            return fail_plainly(error, PARCEL_ESTOPPED);
        if (world.now > deadline)
            return fail_plainly(error, PARCEL_ETIMEDOUT);
        threads_wait(is_woken, &(struct sleep){port, port->wakes}, deadline);
        make_progress(port);
    }
    return 0;
}

/* ---- The rest ---- */

int parcel_on(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg)
{
    size_t place = 0;
    while (port->actions[place].handler)
        place++;
    port->actions[place].id = action;
    port->actions[place].handler = handler;
    port->actions[place].arg = arg;
    return 0;
}

int parcel_watch(parcel_port *port, parcel_watcher *watcher, void *arg)
{
    port->watcher = watcher;
    port->watcher_arg = arg;
    return 0;
}

/* Each port is a job of its own, whose rank and address are its index. */
int parcel_get(parcel_port *port, const char *name, char *value, size_t size)
{
    if (strcmp(name, "peer_timeout") == 0)
        snprintf(value, size, "%" PRIu64 " ms", world.peer_timeout / MILLISECOND);
    else
        snprintf(value, size, "%zu", port->index);
    return 0;
}

static bool can_answer(void *arg)
{
    const parcel_port *port = arg;
    return !port->is_dead && !port->is_frozen && port->stopped_at == NEVER;
}

int parcel_connect(parcel_port *port, const char *address, uint64_t flags, parcel_peer *peer,
                   int timeout_ms, parcel_error *error)
{
    parcel_port *other = &world.ports[strtoul(address, NULL, 10)];
    REQUIRE(flags == PARCEL_NO_PROGRESS, "the flow's thread must run no callback");
    threads_wait(can_answer, other, deadline_after(timeout_ms));
    if (!can_answer(other) || port->is_dead)
        return fail_plainly(error, PARCEL_ETIMEDOUT);
    struct end *end = add_end(port);
    end->other = add_end(other);
    end->other->other = end;
    *peer = end->peer;
    return 0;
}

void parcel_abort(parcel_port *port, const char *reason)
{
    fail_with_replay(world.seed, "port %zu was aborted: %s", port->index, reason);
}

parcel_peer parcel_rank(const parcel_port *port)
{
    return port->index;
}

parcel_action parcel_action_named(const char *name)
{
    return (parcel_action)hash_bytes(name, strlen(name));
}

void parcel_push(parcel_port *port)
{
    (void)port;
}

void parcel_wake(parcel_port *port)
{
    port->wakes++;
}

parcel_peer parcel_source(const parcel *p)
{
    return p->source;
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
    return p->chunk_count;
}

const parcel_chunk *parcel_chunks(const parcel *p)
{
    return &p->chunk;
}

parcel *parcel_keep(parcel *p)
{
    p->handles++;
    return p;
}

void parcel_detach(parcel *kept)
{
    (void)kept;
}

void parcel_release(parcel *kept)
{
    if (--kept->handles == 0)
        free(kept);
}
