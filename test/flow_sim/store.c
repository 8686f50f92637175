/* Stands in for the store. Each request takes effect at some moment of its call, and each member
 * gets the changes in order, at its own pace and in batches of any size. */
#include "world.h"

#include "base/error.h"
#include "layers/flow/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct change {
    struct list node;
    char key[128], value[128];
    bool is_deletion;
};

struct parcel_store {
    parcel_port *port;
    struct list changes;
    struct table claims;
    size_t snapshot; /* the changes that a watch began with, which come together */
    bool watches, is_cut;
};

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

static void write_value(const char *key, const char *value)
{
    for (parcel_port *port = world.ports; port < world.ports + MOST_MEMBERS; port++) {
        if (port->store && port->store->watches && !port->store->is_cut)
            add_change(port->store, key, value);
        if (port->store && !value)
            table_put(&port->store->claims, key, NULL);
    }
    REQUIRE(table_put(&values, key, value), "out of memory");
}

void store_cut(parcel_store *store)
{
    store->is_cut = true;
    while (store->claims.count > 0) {
        char key[128];
        snprintf(key, sizeof key, "%s", store->claims.all[below(store->claims.count)].key);
        write_value(key, NULL);
    }
}

void store_clear(void)
{
    table_destroy(&values);
}

static int take_turn(const parcel_store *store, parcel_error *error)
{
    threads_yield();
    return store->is_cut ? fail_plainly(error, PARCEL_ESTORE) : 0;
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
    (void)timeout_ms, (void)expected_size, (void)size;
    if (take_turn(store, error) < 0)
        return PARCEL_ESTORE;
    const char *now = table_get(&values, key, "");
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
        table_put(&store->claims, key, "");
    return status == PARCEL_EDIFFERS ? fail_plainly(error, PARCEL_EEXIST) : status;
}

int parcel_store_set(parcel_store *store, const char *key, const void *value, size_t size,
                     int timeout_ms, parcel_error *error)
{
    (void)size, (void)timeout_ms;
    int status = take_turn(store, error);
    if (status == 0)
        write_value(key, value);
    return status;
}

int parcel_store_add(parcel_store *store, const char *key, int64_t amount, int64_t *sum,
                     int timeout_ms, parcel_error *error)
{
    (void)timeout_ms;
    char text[24];
    if (take_turn(store, error) < 0)
        return PARCEL_ESTORE;
    int64_t total = (int64_t)table_number(&values, key, "") + amount;
    snprintf(text, sizeof text, "%" PRId64, total);
    write_value(key, text);
    if (sum)
        *sum = total;
    return 0;
}

int parcel_store_delete(parcel_store *store, const char *key, int timeout_ms, parcel_error *error)
{
    (void)timeout_ms;
    if (take_turn(store, error) < 0)
        return PARCEL_ESTORE;
    if (!table_get(&values, key, ""))
        return fail_plainly(error, PARCEL_ENOENT);
    write_value(key, NULL);
    return 0;
}

int parcel_store_watch(parcel_store *store, const char *prefix, int timeout_ms, parcel_error *error)
{
    (void)timeout_ms;
    int status = take_turn(store, error);
    store->watches = true;
    for (const struct record *record = NULL; (record = table_next(&values, prefix, record)) != NULL;
         store->snapshot++)
        add_change(store, record->key, record->value);
    return status;
}

int parcel_store_changes(parcel_store *store, parcel_store_visitor *visitor, void *arg,
                         int timeout_ms, parcel_error *error)
{
    do {
        if (take_turn(store, error) < 0)
            return PARCEL_ESTORE;
        if (list_empty(&store->changes) && timeout_ms != PARCEL_FOREVER)
            return fail_plainly(error, PARCEL_ETIMEDOUT);
    } while (list_empty(&store->changes));
    for (uint64_t count = store->snapshot + 1 + below(6); count > 0 && !list_empty(&store->changes);
         count--) {
        struct change *change = container_of(list_pop(&store->changes), struct change, node);
        visitor(change->key, change->is_deletion ? NULL : change->value, strlen(change->value),
                arg);
        free(change);
    }
    store->snapshot = 0;
    return 0;
}
