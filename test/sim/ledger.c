/* Remembers every parcel accepted, and checks each thing that the core says of it. */
#include "ledger.h"

#include "core/core.h"
#include "support/cargo.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WHOLE, TWO_PHASE, UNKNOWN };
enum { MOST_KEPT = 6, MOST_NESTING = 3 };

struct entry {
    struct list in_line;
    struct shape shape;
    parcel_action action;
    uint64_t place; /* in its line */
    unsigned hops;
    bool is_handled;
    bool was_withdrawn; /* so it may never reach its handler */

    /* For a call. */
    bool is_call, fetches_reply, has_outcome, was_cancelled;
    enum { UNANSWERED, ANSWERED, ANSWERED_WITH_ERROR } answer;
    struct sim_port *caller;
    struct shape reply;
    uint64_t expires_at;
    parcel_call_id id;
};

/* The parcels from one port to another on one channel. */
struct line {
    struct list entries;
    struct list *next; /* the last whose handler has started */
    uint64_t accepted;
    bool is_in_handler;
};

/* A send that lends its buffers, or a fetch. */
struct operation {
    struct sim_port *port;
    struct cargo *cargo;
    struct entry *entry; /* NULL for a reply or a fetch */
    bool is_fetch, has_release, has_outcome;
};

struct keepsake {
    parcel *p;
    struct entry *entry;
    bool is_detached, wants_fetch;
};

static struct line lines[MOST_PORTS][MOST_PORTS][CHANNELS];
static struct keepsake kept[MOST_PORTS][MOST_KEPT];
static size_t kept_count[MOST_PORTS];
static parcel_peer ids[MOST_PORTS][MOST_PORTS];
static struct entry *latest_call[MOST_PORTS];
static struct operation *latest_send[MOST_PORTS]; /* that lends its buffers */
static uint64_t open_operations;
static unsigned nesting;

static size_t rank_of(const struct sim_port *port)
{
    return (size_t)(port - world.ports);
}

static bool peers_may_be_lost(void)
{
    return world.weather.loss || world.weather.death;
}

parcel_peer ledger_id(const struct sim_port *port, size_t other)
{
    return ids[rank_of(port)][other];
}

size_t ledger_rank_of(const struct sim_port *port, parcel_peer id)
{
    size_t rank = 0;
    while (rank < world.port_count && rank != id && ledger_id(port, rank) != id)
        rank++;
    REQUIRE(rank < world.port_count, "a peer that never joined");
    return rank;
}

static struct entry *entry_at(struct list *node)
{
    return container_of(node, struct entry, in_line);
}

static struct cargo *make_cargo(struct shape shape)
{
    bool was_fallible = allocations.is_fallible;
    allocations.is_fallible = false;
    struct cargo *cargo = cargo_create(shape);
    allocations.is_fallible = was_fallible;
    return cargo;
}

/* While a callback runs, other threads may do anything with the port, and time goes on. */
static void act_as_another_thread(struct sim_port *port)
{
    if (nesting == MOST_NESTING || !port->is_open || !chance(100))
        return;
    nesting++;
    world.now += below(world.weather.packet_delay + 1);
    if (below(4) == 0)
        ledger_use_kept(port);
    else
        port_pass(port, (unsigned)below(port->context.lane_count));
    nesting--;
}

/* ---- Completions ---- */

static void on_release(void *arg)
{
    struct operation *operation = arg;
    REQUIRE(operation->has_outcome, "buffers were released before the outcome");
    sim_links_must_not_hold(operation->port, operation->cargo->body, operation->cargo->total);
    if (latest_send[rank_of(operation->port)] == operation)
        latest_send[rank_of(operation->port)] = NULL;
    cargo_destroy(operation->cargo);
    free(operation);
    open_operations--;
}

static void on_done(const parcel_error *error, void *arg)
{
    struct operation *operation = arg;
    const struct entry *entry = operation->entry;
    REQUIRE(!operation->has_outcome, "an operation had two outcomes");
    operation->has_outcome = true;
    if (error && error->code == PARCEL_ENOACTION)
        REQUIRE(entry && entry->action == UNKNOWN, "a parcel with a handler was sent back");
    else if (error && error->code == PARCEL_ECANCELED) {
        REQUIRE(entry && entry->was_withdrawn, "a send was cancelled unasked");
        world.withdrawals++;
    } else if (error)
        REQUIRE(peers_may_be_lost() && error->text[0],
                "an operation failed between living peers: %s", error->text);
    else if (operation->is_fetch)
        REQUIRE(shape_matches_chunks(operation->cargo->shape, operation->cargo->chunks),
                "a fetch succeeded with the wrong bytes");
    else
        REQUIRE(!entry || entry->action != UNKNOWN, "a parcel with no handler succeeded");
    act_as_another_thread(operation->port);
    if (!operation->has_release)
        on_release(operation);
}

static parcel_completion begin_operation(struct sim_port *port, struct cargo *cargo,
                                         struct entry *entry, bool is_fetch)
{
    struct operation *operation = sim_allocate(sizeof *operation);
    *operation = (struct operation){port, cargo, entry, is_fetch, below(2), false};
    open_operations++;
    return (parcel_completion){on_done, operation->has_release ? on_release : NULL, operation};
}

/* A refused operation has no effect, so its buffers are free at once. */
static void forget_operation(parcel_completion completion)
{
    ((struct operation *)completion.arg)->has_outcome = true;
    on_release(completion.arg);
}

/* After a send: a copied or refused cargo is free. */
static void take_back(struct cargo *cargo, parcel_completion completion, int status)
{
    if (!completion.done)
        cargo_destroy(cargo);
    else if (status < 0)
        forget_operation(completion);
}

static bool is_excused(int status)
{
    if (status == PARCEL_ENOMEM)
        return world.weather.allocation_failure || world.weather.mr_failure;
    return (status == PARCEL_EPEER || status == PARCEL_ECLOSED) && peers_may_be_lost();
}

/* ---- Sending ---- */

static struct shape random_shape(void)
{
    uint64_t kind = below(20);
    unsigned bits = kind < 8 ? 6 : kind < 18 ? 12 : 16;
    size_t chunk_count = below(2) ? below(2) : below(10) == 0 ? below(120) : below(4);
    return (struct shape){
        below(UINT64_MAX), pattern_size(&world.random, chunk_count == 1 && below(2) ? 6 : bits),
        chunk_count, pattern_size(&world.random, chunk_count > 4 ? 9 : bits), below(2)};
}

static void on_reply(parcel *reply, const parcel_error *error, void *arg);

static int call(struct sim_port *port, struct entry *entry, parcel_message *message)
{
    int deadline_ms = below(3) == 0 ? (int)below(4) : below(2) ? 60000 : PARCEL_FOREVER;
    entry->is_call = true;
    entry->caller = port;
    entry->reply = random_shape();
    entry->fetches_reply = below(2);
    entry->expires_at = deadline_ms < 0 ? NEVER : world.now + (uint64_t)deadline_ms * MILLISECOND;
    message->flags |= entry->fetches_reply ? PARCEL_FETCH_REPLY : 0;
    int status =
        call_start(&port->context, message,
                   &(struct call_terms){deadline_ms, on_reply, .arg = entry}, &entry->id, NULL);
    open_operations += status == 0;
    if (status == 0)
        latest_call[rank_of(port)] = entry;
    return status;
}

void ledger_cancel(struct sim_port *port)
{
    struct entry *entry = latest_call[rank_of(port)];
    if (!entry || call_cancel(&port->context, entry->id) < 0)
        return;
    REQUIRE(!entry->has_outcome && !entry->was_cancelled,
            "a call was cancelled after it had ended");
    entry->was_cancelled = true;
}

/* Only a parcel that its body tells from the next is withdrawn, since it may or may not arrive. */
void ledger_withdraw(struct sim_port *port)
{
    struct operation *operation = latest_send[rank_of(port)];
    if (!operation || operation->entry->shape.body_size < sizeof(uint64_t))
        return;
    int grace_ms = world.weather.loss && below(2) ? (int)below(500) : PARCEL_FOREVER;
    operation->entry->was_withdrawn |=
        withdraw_sends(&port->context, PARCEL_ALL_PEERS, operation, grace_ms) > 0;
}

int ledger_send(struct sim_port *port, size_t to, uint32_t channel, unsigned hops)
{
    struct line *line = &lines[rank_of(port)][to][channel];
    struct entry *entry = sim_allocate(sizeof *entry);
    *entry = (struct entry){.shape = random_shape(),
                            .action = chance(20) ? UNKNOWN : (parcel_action)below(2),
                            .place = line->accepted + 1,
                            .hops = hops};
    struct cargo *cargo = make_cargo(entry->shape);
    parcel_message message = cargo_message(cargo);
    cargo_fill(cargo);
    message.to = ledger_id(port, to);
    message.channel = channel;
    message.action = entry->action;
    message.flags = chance(100) ? PARCEL_NOW : 0;
    if (below(2))
        message.completion = begin_operation(port, cargo, entry, false);

    int status =
        chance(300) ? call(port, entry, &message) : send_message(&port->context, &message, NULL);
    REQUIRE(status == 0 || status == PARCEL_EAGAIN || is_excused(status), "a send was refused: %s",
            parcel_strerror(status));
    take_back(cargo, message.completion, status);
    if (status < 0) {
        free(entry);
        return status;
    }
    if (message.completion.done)
        latest_send[rank_of(port)] = message.completion.arg;
    line->accepted++;
    list_append(&line->entries, &entry->in_line);
    return 0;
}

/* ---- Receiving ---- */

/* The same places, cut up anew. The cargo's chunks lie one after another. */
static int fetch_by_range(parcel *p, const struct cargo *cargo, const parcel_completion *completion)
{
    parcel_chunk pieces[5] = {0};
    size_t count = 1 + below(count_of(pieces));
    unsigned char *at = cargo->body + cargo->shape.body_size;
    size_t left = cargo->total - cargo->shape.body_size;
    for (size_t i = 0; i < count; at += pieces[i].size, left -= pieces[i++].size)
        pieces[i] = (parcel_chunk){.data = at, .size = i + 1 == count ? left : below(left + 1)};
    world.range_fetches++;
    return parcel_fetch_range(p, 0, pieces, count, completion, NULL);
}

static void fetch(struct sim_port *port, parcel *p, struct shape shape, bool may_be_withdrawn)
{
    for (uint64_t ranges = below(3) == 0 ? 1 + below(2) : 0, turn = 0; turn < max_u64(ranges, 1);
         turn++) {
        struct cargo *cargo = make_cargo(shape);
        for (size_t i = 0; i < shape.chunk_count && !ranges; i++)
            if (chance(100))
                cargo->chunks[i].data = NULL;
        parcel_completion completion = begin_operation(port, cargo, NULL, true);
        int status = ranges
                         ? fetch_by_range(p, cargo, &completion)
                         : parcel_fetch(p, cargo->chunks, parcel_chunk_count(p), &completion, NULL);
        REQUIRE(status == 0 || (status == PARCEL_ENOMEM && world.weather.allocation_failure) ||
                    (status == PARCEL_EPEER && peers_may_be_lost()) ||
                    (status == PARCEL_ECANCELED && may_be_withdrawn),
                "a fetch was refused: %s", parcel_strerror(status));
        if (status < 0)
            forget_operation(completion);
    }
}

static void answer(struct sim_port *port, parcel *request, struct entry *entry)
{
    if (chance(100)) {
        entry->answer = parcel_reply_error(request, "no") == 0 ? ANSWERED_WITH_ERROR : UNANSWERED;
        return;
    }
    struct cargo *cargo = make_cargo(entry->reply);
    parcel_message reply = cargo_message(cargo);
    cargo_fill(cargo);
    if (below(2))
        reply.completion = begin_operation(port, cargo, NULL, false);
    int status = parcel_reply(request, &reply, NULL);
    REQUIRE(status == 0 || is_excused(status), "a reply was refused: %s", parcel_strerror(status));
    entry->answer = status == 0 ? ANSWERED : UNANSWERED;
    take_back(cargo, reply.completion, status);
}

static bool is_right_outcome(const struct entry *entry, int code)
{
    switch (code) {
    case 0:
        return entry->answer == ANSWERED;
    case PARCEL_EREMOTE:
        return entry->answer == ANSWERED_WITH_ERROR;
    case PARCEL_ENOREPLY:
        return entry->answer == UNANSWERED && (entry->action != UNKNOWN || entry->was_withdrawn);
    case PARCEL_ENOACTION:
        return entry->action == UNKNOWN;
    case PARCEL_ETIMEDOUT:
        return world.now >= entry->expires_at;
    case PARCEL_ECANCELED:
        return true;
    default:
        return peers_may_be_lost();
    }
}

static void on_reply(parcel *reply, const parcel_error *error, void *arg)
{
    struct entry *entry = arg;
    int code = error ? error->code : 0;
    REQUIRE(!entry->has_outcome, "a call had two outcomes");
    REQUIRE(is_right_outcome(entry, code) && entry->was_cancelled == (code == PARCEL_ECANCELED),
            "a call ended wrongly: %s", parcel_strerror(code));
    REQUIRE(error || shape_matches(entry->reply, reply),
            "a reply was damaged, or was another call's");
    entry->has_outcome = true;
    world.call_outcomes[-code]++;
    if (!error && entry->fetches_reply)
        fetch(entry->caller, reply, entry->reply, false);
    act_as_another_thread(entry->caller);
    open_operations--;
}

bool ledger_use_kept(struct sim_port *port)
{
    size_t *count = &kept_count[rank_of(port)];
    if (*count == 0)
        return false;
    struct keepsake *keepsake = &kept[rank_of(port)][below(*count)];
    REQUIRE(shape_matches(keepsake->entry->shape, keepsake->p), "a kept parcel has changed");
    if (keepsake->wants_fetch && port->is_open) {
        fetch(port, keepsake->p, keepsake->entry->shape, keepsake->entry->was_withdrawn);
        keepsake->wants_fetch = false;
    } else if (port->is_open && parcel_wants_reply(keepsake->p) && below(2)) {
        answer(port, keepsake->p, keepsake->entry);
    } else if (!keepsake->is_detached && below(4) == 0) {
        parcel_detach(keepsake->p);
        keepsake->is_detached = true;
    } else {
        parcel_release(keepsake->p);
        *keepsake = kept[rank_of(port)][--*count];
    }
    return true;
}

static bool was_skipped(const struct entry *entry, const parcel *p)
{
    return entry->action == UNKNOWN || (entry->was_withdrawn && !shape_matches(entry->shape, p));
}

static struct entry *next_with_a_handler(struct line *line, const parcel *p)
{
    do {
        line->next = line->next->next;
        REQUIRE(line->next != &line->entries,
                "a parcel arrived that was not sent, or arrived twice");
    } while (was_skipped(entry_at(line->next), p));
    return entry_at(line->next);
}

static void on_parcel(parcel *p, void *arg)
{
    struct sim_port *port = arg;
    size_t rank = rank_of(port);
    struct line *line = &lines[ledger_rank_of(port, parcel_source(p))][rank][parcel_channel(p)];
    struct entry *entry = next_with_a_handler(line, p);
    REQUIRE(!line->is_in_handler, "two handlers of one channel ran at once");
    REQUIRE(parcel_action_of(p) == entry->action && shape_matches(entry->shape, p),
            "a parcel arrived damaged or out of order");
    for (size_t i = 0; i < parcel_chunk_count(p); i++)
        REQUIRE((parcel_chunks(p)[i].data != NULL) == (entry->action == WHOLE),
                "a chunk came in the wrong phase");
    line->is_in_handler = true;
    bool wants_fetch = entry->action == TWO_PHASE && !chance(100);
    parcel *handle = kept_count[rank] < MOST_KEPT && chance(250) ? parcel_keep(p) : NULL;
    if (handle)
        kept[rank][kept_count[rank]++] = (struct keepsake){handle, entry, false, wants_fetch};
    else if (wants_fetch)
        fetch(port, p, entry->shape, entry->was_withdrawn);
    REQUIRE(parcel_wants_reply(p) == entry->is_call,
            "a call was taken for a parcel, or a parcel for a call");
    if (entry->is_call && chance(handle ? 300 : 900))
        answer(port, p, entry);
    if (entry->hops > 0)
        ledger_send(port, below(world.port_count), (uint32_t)below(CHANNELS), entry->hops - 1);
    act_as_another_thread(port);
    REQUIRE(shape_matches(entry->shape, p), "a parcel changed while its handler ran");
    line->is_in_handler = false;
    entry->is_handled = true;
}

void ledger_attach(struct sim_port *port)
{
    actions_set(&port->context, WHOLE, on_parcel, port, false);
    actions_set(&port->context, TWO_PHASE, on_parcel, port, true);
}

/* Returns the new guest, held. */
static struct peer *admit(struct sim_port *port, struct sim_port *other, uint64_t token)
{
    struct peer *guest = NULL;
    struct bytes record = {0};
    struct wire_address own = port->context.address;
    own.host_id = 0;
    REQUIRE(lanes_write_address(&other->context, &record) &&
                peers_admit(port->context.peers, (struct wire_name){record.data, record.size}, &own,
                            TRANSPORT_FABRIC, token, &guest, NULL) == 0,
            "a guest was refused");
    bytes_clear(&record);
    ids[rank_of(port)][rank_of(other)] = guest->id;
    for (size_t channel = 0; channel < CHANNELS; channel++) {
        struct line *line = &lines[rank_of(port)][rank_of(other)][channel];
        line->next = line->entries.previous;
        list_each (struct entry, entry, &line->entries, in_line)
            entry->is_handled = true;
    }
    return guest;
}

void ledger_rejoin(struct sim_port *a, struct sim_port *b)
{
    uint64_t token = below(UINT64_MAX);
    allocations.is_fallible = false;
    struct peer *b_at_a = admit(a, b, token);
    struct peer *a_at_b = admit(b, a, token);
    allocations.is_fallible = true;
    peer_welcome(b_at_a, (uint32_t)a_at_b->id);
    peer_welcome(a_at_b, (uint32_t)b_at_a->id);
    peer_drop(b_at_a);
    peer_drop(a_at_b);
    world.rejoins++;
}

/* ---- Checks ---- */

struct marks ledger_marks(const struct sim_port *port)
{
    struct marks marks = {0};
    for (size_t to = 0; to < world.port_count; to++)
        for (size_t channel = 0; channel < CHANNELS; channel++)
            marks.of[to][channel] = lines[rank_of(port)][to][channel].accepted;
    return marks;
}

static bool is_handled_up_to(struct line *line, uint64_t place)
{
    list_each (struct entry, entry, &line->entries, in_line)
        if (entry->place <= place && entry->action != UNKNOWN && !entry->is_handled &&
            !entry->was_withdrawn)
            return false;
    return true;
}

void ledger_check_flushed(const struct sim_port *port, parcel_peer peer, const struct marks *marks)
{
    for (size_t to = 0; to < world.port_count; to++)
        for (size_t channel = 0; channel < CHANNELS && (peer == to || peer == PARCEL_ALL_PEERS);
             channel++)
            REQUIRE(is_handled_up_to(&lines[rank_of(port)][to][channel], marks->of[to][channel]),
                    "a flush returned before a parcel was handled");
}

void ledger_check_drained(void)
{
    for (size_t from = 0; from < world.port_count; from++) {
        struct marks marks = ledger_marks(&world.ports[from]);
        ledger_check_flushed(&world.ports[from], PARCEL_ALL_PEERS, &marks);
        for (size_t i = 0; i < kept_count[from]; i++)
            REQUIRE(kept[from][i].is_detached, "a drain returned while a parcel was kept");
    }
    REQUIRE(open_operations == 0, "a drain returned before every completion had run");
}

static struct line *line_number(size_t number)
{
    return &lines[number / CHANNELS / MOST_PORTS][number / CHANNELS % MOST_PORTS]
                 [number % CHANNELS];
}

void ledger_open(void)
{
    for (size_t rank = 0; rank < MOST_PORTS; rank++) {
        latest_call[rank] = NULL;
        latest_send[rank] = NULL;
        for (size_t other = 0; other < MOST_PORTS; other++)
            ids[rank][other] = other;
    }
    for (size_t number = 0; number < sizeof lines / sizeof(struct line); number++) {
        struct line *line = line_number(number);
        *line = (struct line){.next = &line->entries};
        list_init(&line->entries);
    }
}

void ledger_close(void)
{
    REQUIRE(open_operations == 0, "%" PRIu64 " operations never handed their buffers back",
            open_operations);
    for (size_t rank = 0; rank < world.port_count; rank++)
        while (ledger_use_kept(&world.ports[rank]))
            continue;
    for (size_t number = 0; number < sizeof lines / sizeof(struct line); number++)
        list_each (struct entry, entry, &line_number(number)->entries, in_line)
            free(entry);
}
