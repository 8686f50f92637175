/* The requests that are answered later: waits for keys, and barriers. */
#include "base/error.h"
#include "job/store/database.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED = 16 };
enum presence { ABSENT, PRESENT, GAVE_UP };

struct waiter {
    struct list in_entry;
    struct store_entry *entry; /* NULL once it is satisfied */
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
    struct wait *wait = database_allocate(
        session->database, sizeof *wait + count * sizeof(struct waiter), cost_of(count));
    if (!wait)
        return NULL;
    *wait = (struct wait){.session = session, .tag = tag, .count = count};
    list_append(&session->waits, &wait->in_session);
    return wait;
}

static void enlist(struct wait *wait, struct store_entry *entry)
{
    struct waiter *waiter = &wait->waiters[wait->pending++];
    *waiter = (struct waiter){.entry = entry, .wait = wait};
    list_append(&entry->waiters, &waiter->in_entry);
}

static void wait_destroy(struct wait *wait)
{
    struct database *database = wait->session->database;
    for (struct waiter *waiter = wait->waiters; waiter < wait->waiters + wait->count; waiter++) {
        struct store_entry *entry = waiter->entry;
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

static const parcel_error satisfied = {0};

static void wait_end(struct wait *wait, const parcel_error *result)
{
    session_send(wait->session, store_error_frame(STORE_ANSWER, wait->tag, result));
    wait_destroy(wait);
}

void waits_note_key(struct store_entry *entry)
{
    while (!list_empty(&entry->waiters)) {
        struct waiter *waiter = container_of(list_pop(&entry->waiters), struct waiter, in_entry);
        waiter->entry = NULL;
        if (--waiter->wait->pending == 0)
            wait_end(waiter->wait, &satisfied);
    }
}

void waits_forget_session(struct session *session)
{
    list_each (struct wait, wait, &session->waits, in_session)
        wait_destroy(wait);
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

static void name_ranks(const struct store_entry *barrier, enum presence presence,
                       const char *heading, parcel_error *error)
{
    size_t count = 0;
    for (size_t rank = 0; rank < barrier->size; rank++)
        if (barrier->value[rank] == presence && count++ < MOST_NAMED)
            error_append(error, "%s%zu", count == 1 ? heading : ", ", rank);
    if (count > MOST_NAMED)
        error_append(error, " and %zu more", count - MOST_NAMED);
}

static void name_missing(const struct store_entry *barrier, parcel_error *error)
{
    name_ranks(barrier, ABSENT, "; these ranks are missing: ", error);
    name_ranks(barrier, GAVE_UP, "; these came, and gave up: ", error);
}

/* ---- Requests ---- */

int waits_for_keys(struct request *request)
{
    struct database *database = request->session->database;
    const char *end = (const char *)request->frame.value + request->frame.size;
    size_t count = 0;
    for (const char *key = request->frame.value; key < end; key += strlen(key) + 1)
        count++;
    struct wait *wait = wait_create(request->session, request->frame.header.tag, count);
    if (!wait)
        return database_explain_full(database, &request->error);
    for (const char *key = request->frame.value; key < end; key += strlen(key) + 1) {
        struct store_entry *entry = database_entry(database, &database->keys, key);
        if (!entry) {
            wait_destroy(wait);
            return database_explain_full(database, &request->error);
        }
        if (!entry->value)
            enlist(wait, entry);
    }
    if (wait->pending == 0)
        wait_end(wait, &satisfied);
    return ANSWERED_ELSEWHERE;
}

/* If rank 0 never came, it is on its way to serve the next store at this address. */
static void end_for_closing(struct wait *wait)
{
    const struct store_entry *barrier = wait->waiters->entry;
    parcel_error error;
    fail(&error, barrier->value[0] == ABSENT ? PARCEL_EAGAIN : PARCEL_ESTORE,
         "the store closed at barrier \"%.100s\"", barrier->key);
    name_missing(barrier, &error);
    wait_end(wait, &error);
}

void waits_note_closing(struct database *database)
{
    database->is_closing = true;
    for (struct store_entry *barrier = table_seek(&database->barriers, ""); barrier;
         barrier = table_after(&database->barriers, barrier->key))
        list_each (struct waiter, waiter, &barrier->waiters, in_entry)
            if (waiter->wait->needs_server)
                end_for_closing(waiter->wait);
}

static int check_entrant(const struct store_entry *barrier, size_t rank, size_t ranks,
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

int waits_at_barrier(struct request *request)
{
    struct database *database = request->session->database;
    size_t rank = (uint32_t)request->frame.header.number;
    size_t ranks = (uint64_t)request->frame.header.number >> 32;
    struct store_entry *barrier = table_find(&database->barriers, request->frame.key);
    if (check_entrant(barrier, rank, ranks, &request->error) < 0)
        return PARCEL_EINVAL;
    struct wait *wait = wait_create(request->session, request->frame.header.tag, 1);
    /* One that all have left is kept until it is passed, to remember who gave up. */
    if (wait && (!barrier || barrier->size != ranks))
        barrier = database_put(database, &database->barriers, request->frame.key, ranks);
    if (!wait || !barrier) {
        if (wait)
            wait_destroy(wait);
        return database_explain_full(database, &request->error);
    }
    wait->is_barrier = true;
    wait->needs_server = request->frame.header.flags & STORE_NEEDS_SERVER;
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

int waits_give_up(struct request *request)
{
    list_each (struct wait, wait, &request->session->waits, in_session) {
        if (wait->tag != request->frame.header.tag)
            continue;
        if (wait->is_barrier) {
            fail(&request->error, PARCEL_ETIMEDOUT, "timed out at barrier \"%.100s\"",
                 wait->waiters->entry->key);
            name_missing(wait->waiters->entry, &request->error);
        } else {
            name_keys(wait, &request->error);
        }
        wait_end(wait, &request->error);
    }
    return ANSWERED_ELSEWHERE;
}
