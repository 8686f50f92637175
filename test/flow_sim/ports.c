/* Stands in for ports. Parcels keep their order between two of them, and take any time. A dead
 * port's last parcels may or may not arrive, and each other port hears of it when it does. */
#include "world.h"

#include "base/error.h"
#include "base/hash.h"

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

parcel_port *port_open(size_t index)
{
    parcel_port *port = &world.ports[index];
    *port = (parcel_port){.index = index};
    for (size_t from = 0; from < MOST_MEMBERS; from++)
        list_init(&port->arriving[from]);
    list_init(&port->loans);
    return port;
}

void port_kill(parcel_port *port)
{
    port->is_dead = true;
    if (port->store)
        store_cut(port->store);
    for (size_t other = 0; other < MOST_MEMBERS; other++)
        world.ports[other].owes_loss[port->index] = other != port->index;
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
    for (size_t from = 0; from < MOST_MEMBERS; from++)
        drop_all(&port->arriving[from]);
}

/* ---- Sending ---- */

int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                parcel_error *error)
{
    REQUIRE(timeout_ms == 0 && message->chunk_count <= 1, "the stand-in cannot post that");
    if (port->knows_loss[message->to] || (port->owes_loss[message->to] && below(4) == 0))
        return fail(error, PARCEL_EPEER, "it has died");
    if (below(1000) < world.refusal) {
        port->owes_room = true;
        return fail_plainly(error, PARCEL_EAGAIN);
    }
    size_t chunk_size = message->chunk_count ? message->chunks->size : 0;
    parcel *p = malloc(sizeof *p + message->body_size + chunk_size);
    struct loan *loan = message->completion.release ? malloc(sizeof *loan) : NULL;
    REQUIRE(p, "out of memory");
    *p = (parcel){.source = port->index,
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
    if (port->is_dead || world.ports[message->to].is_dead)
        free(p);
    else
        list_append(&world.ports[message->to].arriving[port->index], &p->node);
    return 0;
}

int parcel_send(parcel_port *port, parcel_peer to, parcel_action action, const void *body,
                size_t size)
{
    return parcel_post(port, &(parcel_message){to, action, .body = body, .body_size = size}, 0,
                       NULL);
}

/* ---- Progress ---- */

static void take_from(parcel_port *port, size_t from)
{
    if (port->owes_loss[from] && !port->knows_loss[from] && below(4) == 0) {
        parcel_error why;
        fail(&why, PARCEL_EPEER, "it has died");
        port->knows_loss[from] = true;
        drop_all(&port->arriving[from]);
        port->watcher(&(parcel_event){PARCEL_EVENT_PEER_LOST, from, 0, &why}, port->watcher_arg);
    }
    for (uint64_t count = below(4);
         count > 0 && !list_empty(&port->arriving[from]) && !port->is_dead; count--) {
        parcel *p = container_of(list_pop(&port->arriving[from]), parcel, node);
        for (size_t i = 0; i < MOST_ACTIONS; i++)
            if (port->actions[i].id == p->action)
                port->actions[i].handler(p, port->actions[i].arg);
        parcel_release(p);
    }
}

static void make_progress(parcel_port *port)
{
    if (!port->watcher || port->is_frozen)
        return;
    port->is_running_callback = true;
    for (size_t from = 0; from < MOST_MEMBERS; from++)
        take_from(port, from);
    if (!list_empty(&port->loans) && below(2))
        end_loan(port);
    if (port->owes_room && below(2)) {
        port->owes_room = false;
        port->watcher(&(parcel_event){.kind = PARCEL_EVENT_ROOM}, port->watcher_arg);
    }
    port->is_running_callback = false;
}

/* A time-out counts turns. */
int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error)
{
    if (port->is_running_callback)
        return fail_plainly(error, PARCEL_ESTATE);
    for (int turn = 0; !until || !until(arg); turn++) {
        if (port->is_dead)
            return fail_plainly(error, PARCEL_ESTOPPED);
        if (timeout_ms >= 0 && turn > timeout_ms)
            return fail_plainly(error, PARCEL_ETIMEDOUT);
        threads_yield();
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
    (void)name;
    snprintf(value, size, "%zu", port->index);
    return 0;
}

int parcel_connect(parcel_port *port, const char *address, uint64_t flags, parcel_peer *peer,
                   int timeout_ms, parcel_error *error)
{
    (void)port, (void)timeout_ms;
    REQUIRE(flags == PARCEL_NO_PROGRESS, "the flow's thread must run no callback");
    *peer = strtoul(address, NULL, 10);
    do
        threads_yield();
    while (world.ports[*peer].is_frozen);
    /* The world is too quick for the pause before another attempt, so none is refused in vain. */
    return world.ports[*peer].is_dead ? fail_plainly(error, PARCEL_ETIMEDOUT) : 0;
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
    (void)port;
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
