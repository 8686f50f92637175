/* Stands in for the store. Each request takes effect at some moment of its call, and each member
 * gets the changes in order, at its own pace and in batches of any size. */
#include "world.h"

#include "base/error.h"
#include "base/text.h"
#include "layers/flow/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct change {
    struct list node;
    char key[KEY_SIZE], value[2 * TEXT_SIZE];
    bool is_deletion;
};

struct parcel_store {
    parcel_port *port;
    struct list changes;
    struct table claims;
    size_t snapshot; /* the changes that a watch began with, which come together */
    bool watches, is_cut, is_aborted;
};

enum { BRIEF_MS = 100 };

static struct table values;

static void add_change(parcel_store *store, const char *key, const char *value)
{
    struct change *change = malloc(sizeof *change);
    REQUIRE(change, "out of memory");
    snprintf(change->key, sizeof change->key, "%s", key);
    snprintf(change->value, sizeof change->value, "%s", value ? value : "");
    change->is_deletion = !value;
    list_append(&store->changes, &change->node);
}

/* TEST_TRACE=1 shows each write, which is most of what a replay has to tell. */
static void write_value(const char *key, const char *value)
{
    if (world.traces)
        fprintf(stderr, "%" PRIu64 " ms: %s = %s\n", world.now / MILLISECOND, key,
                value ? value : "(gone)");
    for (parcel_port *port = world.ports; port < world.ports + MOST_PORTS; port++) {
        if (port->store && port->store->watches && !port->store->is_cut &&
            text_after(key, "flow/sim/"))
            add_change(port->store, key, value);
        if (port->store && !value)
            table_put(&port->store->claims, NULL, "%s", key);
    }
    table_put(&values, value, "%s", key);
}

void store_cut(parcel_store *store)
{
    store->is_cut = true;
    while (store->claims.count > 0 && world.store == STORE_IS_UP)
        table_each (claim, &store->claims, "%s", "")
            if (below(2))
                write_value(claim.key, NULL);
}

void store_clear(void)
{
    table_destroy(&values);
}

size_t store_count(const char *prefix)
{
    size_t count = 0;
    table_each (at, &values, "%s", prefix)
        count++;
    return count;
}

static bool has_failed(void *store)
{
    return ((parcel_store *)store)->is_cut || world.store == STORE_IS_DEAD;
}

static int explain(parcel_store *store, parcel_error *error)
{
    if (store->is_aborted)
        return fail_plainly(error, PARCEL_ECLOSED);
    return fail_plainly(error, has_failed(store) ? PARCEL_ESTORE : PARCEL_ETIMEDOUT);
}

/* A brief call is made with the flow's lock held, so no other thread can be let run. */
static int take_turn(parcel_store *store, int timeout_ms, parcel_error *error)
{
    bool is_brief = timeout_ms >= 0 && timeout_ms <= BRIEF_MS;
    if (!is_brief)
        threads_yield();
    if (!is_brief && world.store == STORE_IS_FROZEN)
        threads_wait(has_failed, store, deadline_after(timeout_ms));
    return store->is_cut || world.store != STORE_IS_UP ? explain(store, error) : 0;
}

/* The simulation passes a port where a store is expected. */
int parcel_store_duplicate(parcel_store *store, parcel_store **copy, int timeout_ms,
                           parcel_error *error)
{
    (void)timeout_ms, (void)error;
    parcel_port *port = (parcel_port *)store;
    *copy = port->store = calloc(1, sizeof **copy);
    REQUIRE(*copy, "out of memory");
    (*copy)->port = port;
    (*copy)->is_cut = port->is_dead;
    list_init(&(*copy)->changes);
    return 0;
}

void parcel_store_abort(parcel_store *store)
{
    store->is_aborted |= !has_failed(store);
    store_cut(store);
}

int parcel_store_close(parcel_store *store, int timeout_ms, parcel_error *error)
{
    (void)timeout_ms, (void)error;
    if (!store)
        return 0;
    store_cut(store);
    store->port->store = NULL;
    list_each (struct change, change, &store->changes, node)
        free(change);
    table_destroy(&store->claims);
    free(store);
    return 0;
}

int parcel_store_compare_set(parcel_store *store, const char *key, const void *expected,
                             size_t expected_size, const void *value, size_t size, int timeout_ms,
                             parcel_error *error)
{
    (void)expected_size, (void)size;
    int status = take_turn(store, timeout_ms, error);
    if (status < 0)
        return status;
    const char *now = table_get(&values, "%s", key);
    if (now && expected ? strcmp(now, expected) != 0 : now != expected)
        return fail_plainly(error, PARCEL_EDIFFERS);
    write_value(key, value);
    return 0;
}

int parcel_store_claim(parcel_store *store, const char *key, const void *value, size_t size,
                       int timeout_ms, parcel_error *error)
{
    int status = parcel_store_compare_set(store, key, NULL, 0, value, size, timeout_ms, error);
    if (status == 0)
        table_put(&store->claims, "", "%s", key);
    return status == PARCEL_EDIFFERS ? fail_plainly(error, PARCEL_EEXIST) : status;
}

int parcel_store_set(parcel_store *store, const char *key, const void *value, size_t size,
                     int timeout_ms, parcel_error *error)
{
    (void)size;
    int status = take_turn(store, timeout_ms, error);
    if (status == 0)
        write_value(key, value);
    return status;
}

int parcel_store_add(parcel_store *store, const char *key, int64_t amount, int64_t *sum,
                     int timeout_ms, parcel_error *error)
{
    char text[24];
    int status = take_turn(store, timeout_ms, error);
    if (status < 0)
        return status;
    int64_t total = (int64_t)table_number(&values, "%s", key) + amount;
    snprintf(text, sizeof text, "%" PRId64, total);
    write_value(key, text);
    if (sum)
        *sum = total;
    return 0;
}

int parcel_store_delete(parcel_store *store, const char *key, int timeout_ms, parcel_error *error)
{
    int status = take_turn(store, timeout_ms, error);
    if (status < 0)
        return status;
    if (!table_get(&values, "%s", key))
        return fail_plainly(error, PARCEL_ENOENT);
    write_value(key, NULL);
    return 0;
}

int parcel_store_get(parcel_store *store, const char *key, void **value, size_t *size,
                     int timeout_ms, parcel_error *error)
{
    int status = take_turn(store, timeout_ms, error);
    const char *found = status == 0 ? table_get(&values, "%s", key) : NULL;
    if (size)
        *size = found ? strlen(found) : 0;
    *value = found ? strdup(found) : NULL;
    return status == 0 && !found ? fail_plainly(error, PARCEL_ENOENT) : status;
}

int parcel_store_list(parcel_store *store, const char *prefix, parcel_store_visitor *visitor,
                      void *arg, int timeout_ms, parcel_error *error)
{
    int status = take_turn(store, timeout_ms, error);
    table_each (at, &values, "%s", prefix)
        if (status == 0)
            visitor(at.key, at.value, strlen(at.value), arg);
    return status;
}

int parcel_store_watch(parcel_store *store, const char *prefix, int timeout_ms, parcel_error *error)
{
    int status = take_turn(store, timeout_ms, error);
    store->watches = true;
    table_each (at, &values, "%s", prefix) {
        add_change(store, at.key, at.value);
        store->snapshot++;
    }
    return status;
}

static bool has_news(void *store)
{
    return has_failed(store) || !list_empty(&((parcel_store *)store)->changes);
}

int parcel_store_changes(parcel_store *store, parcel_store_visitor *visitor, void *arg,
                         int timeout_ms, parcel_error *error)
{
    threads_wait(has_news, store, deadline_after(timeout_ms));
    if (has_failed(store) || list_empty(&store->changes))
        return explain(store, error);
    /* What a frozen store had sent is all there already. */
    uint64_t count = world.store == STORE_IS_FROZEN ? NEVER : store->snapshot + 1 + below(6);
    for (; count > 0 && !list_empty(&store->changes); count--) {
        struct change *change = container_of(list_pop(&store->changes), struct change, node);
        visitor(change->key, change->is_deletion ? NULL : change->value, strlen(change->value),
                arg);
        free(change);
    }
    store->snapshot = 0;
    return 0;
}
