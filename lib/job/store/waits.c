/* The requests that are answered later: waits for keys, and barriers. */
#include "base/error.h"
#include "job/store/database.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED = 16 };
enum presence { ABSENT, PRESENT, GAVE_UP };

struct waiter {
    struct list in_entry;
    struct entry *entry; /* NULL once it is satisfied */
    struct wait *wait;
};

struct wait {
    struct list in_session;
    struct session *session;
    uint32_t tag;
    bool is_barrier, needs_server;
    size_t rank;
    size_t count, pending;
    struct waiter waiters[];
};

static size_t cost_of(size_t count)
{
    return DATABASE_OVERHEAD + count * sizeof(struct waiter);
}

static struct wait *wait_create(struct session *session, uint32_t tag, size_t count)
{
    if (!database_charge(session->database, cost_of(count)))
        return NULL;
    struct wait *wait = calloc(1, sizeof *wait + count * sizeof(struct waiter));
    if (!wait) {
        session->database->size -= cost_of(count);
        return NULL;
    }
    *wait = (struct wait){.session = session, .tag = tag, .count = count};
    list_append(&session->waits, &wait->in_session);
    return wait;
}

static void enlist(struct wait *wait, struct entry *entry)
{
    struct waiter *waiter = &wait->waiters[wait->pending++];
    *waiter = (struct waiter){.entry = entry, .wait = wait};
    list_append(&entry->waiters, &waiter->in_entry);
}

static void wait_destroy(struct wait *wait)
{
    struct database *database = wait->session->database;
    for (struct waiter *waiter = wait->waiters; waiter < wait->waiters + wait->count; waiter++) {
        struct entry *entry = waiter->entry;
        if (!entry)
            continue;
        list_remove(&waiter->in_entry);
        if (wait->is_barrier) {
            entry->value[wait->rank] = GAVE_UP;
            entry->arrived--;
        }
        database_tidy(database, wait->is_barrier ? &database->barriers : &database->keys, entry);
    }
    database->size -= cost_of(wait->count);
    list_remove(&wait->in_session);
    free(wait);
}

static void wait_end(struct wait *wait, const parcel_error *failure)
{
    session_answer(wait->session, wait->tag, failure);
    wait_destroy(wait);
}

void waits_note_key(struct entry *entry)
{
    while (!list_empty(&entry->waiters)) {
        struct waiter *waiter = container_of(list_pop(&entry->waiters), struct waiter, in_entry);
        waiter->entry = NULL;
        if (--waiter->wait->pending == 0)
            wait_end(waiter->wait, NULL);
    }
}

void waits_forget_session(struct session *session)
{
    list_each (node, &session->waits)
        wait_destroy(container_of(node, struct wait, in_session));
}

/* ---- Naming who is missing ---- */

static void name_keys(const struct wait *wait, parcel_error *error)
{
    size_t named = 0;
    fail(error, PARCEL_ETIMEDOUT, "timed out waiting for these keys: ");
    for (const struct waiter *at = wait->waiters; at < wait->waiters + wait->count; at++)
        if (at->entry && strlen(error->text) < sizeof error->text - 130)
            error_append(error, "%s\"%.100s\"", named++ ? ", " : "", at->entry->key);
    if (named < wait->pending)
        error_append(error, " and %zu more", wait->pending - named);
}

static void name_ranks(const struct entry *barrier, enum presence presence, const char *heading,
                       parcel_error *error)
{
    size_t count = 0;
    for (size_t rank = 0; rank < barrier->size; rank++)
        if (barrier->value[rank] == presence && count++ < MOST_NAMED)
            error_append(error, "%s%zu", count == 1 ? heading : ", ", rank);
    if (count > MOST_NAMED)
        error_append(error, " and %zu more", count - MOST_NAMED);
}

static void name_missing(const struct entry *barrier, parcel_error *error)
{
    name_ranks(barrier, ABSENT, "; these ranks are missing: ", error);
    name_ranks(barrier, GAVE_UP, "; these came, and gave up: ", error);
}

/* ---- Requests ---- */

int waits_for_keys(struct session *session, const struct store_frame *request,
                   struct store_frame *answer, parcel_error *error)
{
    (void)answer;
    struct database *database = session->database;
    const char *end = (const char *)request->value + request->size;
    size_t count = 0;
    for (const char *key = request->value; key < end; key += strlen(key) + 1)
        count++;
    struct wait *wait = wait_create(session, request->header.tag, count);
    if (!wait)
        return database_explain_full(database, error);
    for (const char *key = request->value; key < end; key += strlen(key) + 1) {
        struct entry *entry = database_entry(database, &database->keys, key);
        if (!entry) {
            wait_destroy(wait);
            return database_explain_full(database, error);
        }
        if (!entry->value)
            enlist(wait, entry);
    }
    if (wait->pending == 0)
        wait_end(wait, NULL);
    return ANSWERED_ELSEWHERE;
}

/* If rank 0 never came, it is on its way to serve the next store at this address. */
static void end_for_closing(struct wait *wait)
{
    const struct entry *barrier = wait->waiters->entry;
    parcel_error error;
    fail(&error, barrier->value[0] == ABSENT ? PARCEL_EAGAIN : PARCEL_ESTORE,
         "the store closed at barrier \"%.100s\"", barrier->key);
    name_missing(barrier, &error);
    wait_end(wait, &error);
}

void waits_note_closing(struct database *database)
{
    database->is_closing = true;
    for (struct entry *barrier = database->barriers.first[0]; barrier; barrier = barrier->next[0])
        list_each (node, &barrier->waiters)
            if (container_of(node, struct waiter, in_entry)->wait->needs_server)
                end_for_closing(container_of(node, struct waiter, in_entry)->wait);
}

/* One that all have left is kept until it is passed, to remember who gave up. */
static struct entry *barrier_for(struct database *database, const char *name, size_t ranks)
{
    struct entry *barrier = database_entry(database, &database->barriers, name);
    if (!barrier || barrier->size == ranks)
        return barrier;
    database_drop_value(database, barrier);
    if (database_charge(database, ranks)) {
        barrier->size = ranks;
        barrier->value = calloc(ranks, 1);
    }
    if (barrier->value)
        return barrier;
    database_drop_value(database, barrier);
    database_tidy(database, &database->barriers, barrier);
    return NULL;
}

static int check_entrant(const struct entry *barrier, size_t rank, size_t ranks,
                         parcel_error *error)
{
    if (rank >= ranks || ranks > STORE_MAX_RANKS)
        return fail(error, PARCEL_EINVAL, "a barrier takes up to %d ranks, numbered from 0",
                    STORE_MAX_RANKS);
    if (!barrier || barrier->arrived == 0)
        return 0;
    if (barrier->size != ranks)
        return fail(error, PARCEL_EINVAL, "barrier \"%.100s\" is for %zu ranks, and not %zu",
                    barrier->key, barrier->size, ranks);
    if (barrier->value[rank] == PRESENT)
        return fail(error, PARCEL_EINVAL, "another rank %zu is at barrier \"%.100s\" already", rank,
                    barrier->key);
    return 0;
}

int waits_at_barrier(struct session *session, const struct store_frame *request,
                     struct store_frame *answer, parcel_error *error)
{
    (void)answer;
    struct database *database = session->database;
    size_t rank = (uint32_t)request->header.number;
    size_t ranks = (uint64_t)request->header.number >> 32;
    if (check_entrant(table_find(&database->barriers, request->key), rank, ranks, error) < 0)
        return PARCEL_EINVAL;
    struct wait *wait = wait_create(session, request->header.tag, 1);
    struct entry *barrier = wait ? barrier_for(database, request->key, ranks) : NULL;
    if (!barrier) {
        if (wait)
            wait_destroy(wait);
        return database_explain_full(database, error);
    }
    wait->is_barrier = true;
    wait->needs_server = request->header.flags & STORE_NEEDS_SERVER;
    wait->rank = rank;
    enlist(wait, barrier);
    barrier->value[rank] = PRESENT;
    if (++barrier->arrived == ranks) {
        barrier->arrived = 0;
        waits_note_key(barrier);
        database_drop_value(database, barrier);
        database_tidy(database, &database->barriers, barrier);
    } else if (database->is_closing && wait->needs_server) {
        end_for_closing(wait);
    }
    return ANSWERED_ELSEWHERE;
}

int waits_give_up(struct session *session, const struct store_frame *request,
                  struct store_frame *answer, parcel_error *error)
{
    (void)answer;
    list_each (node, &session->waits) {
        struct wait *wait = container_of(node, struct wait, in_session);
        if (wait->tag != request->header.tag)
            continue;
        if (wait->is_barrier) {
            fail(error, PARCEL_ETIMEDOUT, "timed out at barrier \"%.100s\"",
                 wait->waiters->entry->key);
            name_missing(wait->waiters->entry, error);
        } else {
            name_keys(wait, error);
        }
        wait_end(wait, error);
    }
    return ANSWERED_ELSEWHERE;
}
