/* The public functions of the store. */
#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "job/store/client.h"
#include "job/store/server.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define TIME_TO_REACH_OWN_STORE (30 * SECOND)

/* ---- Connections ---- */

static int check_arguments(const void *address, parcel_store **store, parcel_error *error)
{
    if (store)
        *store = NULL;
    if (address && store)
        return 0;
    return fail(error, PARCEL_EINVAL, "a store needs an address, and a place for its handle");
}

/* A store needs no port, so it has no options, and takes a few from their variables. */
static int read_port_range(struct port_range *ports, parcel_error *error)
{
    const char *text = text_variable("PARCEL_PORT_RANGE");
    if (!text || net_parse_port_range(text, ports))
        return 0;
    return fail(error, PARCEL_EINVAL,
                "PARCEL_PORT_RANGE cannot be \"%.80s\": it takes ports such as 20000-20099", text);
}

static int make_credentials(const char *address, const char *access_key,
                            struct credentials **credentials, parcel_error *error)
{
    const char *encrypt = text_variable("PARCEL_ENCRYPT");
    const char *file = access_key ? NULL : text_variable("PARCEL_KEY_FILE");
    char path[PATH_MAX];
    char word[8];
    struct credentials_request request = {
        .key = access_key ? access_key : "",
        .key_file = file && text_trim(file, path, sizeof path) ? path : NULL};
    if (encrypt && !(text_trim(encrypt, word, sizeof word) && text_is_word(word, "auto")) &&
        !text_parse_switch(encrypt, &request.encrypts))
        return fail(error, PARCEL_EINVAL,
                    "PARCEL_ENCRYPT cannot be \"%.80s\": it takes on, off or auto", encrypt);
    request.encrypts |= strcasestr(address, STORE_TLS_SCHEME) != NULL;
    int status = credentials_create(&request, credentials, error);
    return status == 0 && !credentials_are_secret(*credentials)
               ? fail(error, PARCEL_EINVAL, "a store needs an access key of 1 to %d characters",
                      MAX_ACCESS_KEY)
               : status;
}

int parcel_store_connect(const char *address, const char *access_key, parcel_store **store,
                         int timeout_ms, parcel_error *error)
{
    struct connect_request request = {.addresses = address,
                                      .limit.deadline = deadline_after(timeout_ms)};
    if (check_arguments(address, store, error) < 0)
        return PARCEL_EINVAL;
    int status = make_credentials(address, access_key, &request.credentials, error);
    if (status == 0)
        status = store_open(&request, store, error);
    credentials_drop(request.credentials);
    return status;
}

/* Only a job's start tells apart the ways in which an address can fail to be ours. */
static int open_server(const struct server_request *request, struct store_server **server,
                       parcel_error *error)
{
    int status = store_server_open(request, server, error);
    if (status == PARCEL_EAGAIN || status == PARCEL_EREFUSED)
        status = status == PARCEL_EAGAIN ? PARCEL_EINVAL : PARCEL_ESYSTEM;
    if (status < 0 && error)
        error->code = status;
    return status;
}

int parcel_store_serve(const char *address, const char *access_key, size_t capacity,
                       parcel_store **store, parcel_error *error)
{
    struct store_server *server = NULL;
    struct server_request request = {.address = address, .capacity = capacity, .has_thread = true};
    int status = check_arguments(address, store, error);
    if (status == 0 && (status = read_port_range(&request.ports, error)) == 0 &&
        (status = make_credentials(address, access_key, &request.credentials, error)) == 0 &&
        (status = open_server(&request, &server, error)) == 0)
        status = store_open(
            &(struct connect_request){.addresses = store_server_address(server),
                                      .credentials = request.credentials,
                                      .is_of_server = true,
                                      .limit.deadline = clock_now() + TIME_TO_REACH_OWN_STORE,
                                      .was_there = true},
            store, error);
    if (status == 0)
        (*store)->server = server;
    else
        store_server_close(server, 0);
    credentials_drop(request.credentials);
    return status;
}

int parcel_store_duplicate(parcel_store *store, parcel_store **copy, int timeout_ms,
                           parcel_error *error)
{
    if (check_arguments(store, copy, error) < 0)
        return PARCEL_EINVAL;
    return store_open(
        &(struct connect_request){.addresses = store->address,
                                  .credentials = store->credentials,
                                  .is_of_server = store->is_of_server && !store_is_inherited(store),
                                  .limit.deadline = deadline_after(timeout_ms),
                                  .was_there = true},
        copy, error);
}

const char *parcel_store_address(const parcel_store *store)
{
    return store->address;
}

int parcel_store_close(parcel_store *store, int timeout_ms, parcel_error *error)
{
    if (!store || store->hook.run)
        return 0;
    struct store_server *server = store->server;
    store_free(store);
    size_t cut_off = store_server_close(server, deadline_after(timeout_ms));
    return cut_off == 0 ? 0
                        : fail(error, PARCEL_ETIMEDOUT,
                               "timed out waiting for %zu clients to leave the store", cut_off);
}

/* ---- Keys ---- */

static int check_key(const char *key, bool may_be_empty, parcel_error *error)
{
    if (!key || (key[0] == '\0' && !may_be_empty))
        return fail(error, PARCEL_EINVAL, "a key cannot be empty");
    if (strnlen(key, PARCEL_STORE_MAX_KEY + 1) > PARCEL_STORE_MAX_KEY)
        return fail(error, PARCEL_ETOOBIG, "key \"%.40s...\" is longer than the limit of %d bytes",
                    key, PARCEL_STORE_MAX_KEY);
    return 0;
}

static int check_value(const void *value, size_t size, parcel_error *error)
{
    if (!value && size > 0)
        return fail(error, PARCEL_EINVAL, "the value has a size but no data");
    if (size > PARCEL_STORE_MAX_VALUE)
        return fail(error, PARCEL_ETOOBIG, "the value is larger than the store's limit of %zu MiB",
                    PARCEL_STORE_MAX_VALUE / MIB);
    return 0;
}

/* For a request whose answer has no value. `number` may be NULL. */
static int ask(parcel_store *store, struct store_frame request, int64_t *number, uint64_t deadline,
               parcel_error *error)
{
    struct store_call call = {.request = request, .deadline = deadline};
    int status = request.header.op == STORE_WAIT ? 0 : check_key(request.key, false, error);
    if (status == 0 && (status = store_call(store, &call, error)) == 0 && number)
        *number = call.number;
    store_call_end(&call);
    return status;
}

static int write_key(parcel_store *store, struct store_frame request, int timeout_ms,
                     parcel_error *error)
{
    int status = check_value(request.value, request.size, error);
    return status < 0 ? status : ask(store, request, NULL, deadline_after(timeout_ms), error);
}

int parcel_store_set(parcel_store *store, const char *key, const void *value, size_t size,
                     int timeout_ms, parcel_error *error)
{
    return write_key(store, (struct store_frame){{.op = STORE_SET}, key, value, size}, timeout_ms,
                     error);
}

int parcel_store_claim(parcel_store *store, const char *key, const void *value, size_t size,
                       int timeout_ms, parcel_error *error)
{
    struct store_frame request = {{.op = STORE_SET, .flags = STORE_CLAIMS}, key, value, size};
    return write_key(store, request, timeout_ms, error);
}

int parcel_store_get(parcel_store *store, const char *key, void **value, size_t *size,
                     int timeout_ms, parcel_error *error)
{
    struct store_call call = {.request = {{.op = STORE_GET}, .key = key},
                              .deadline = deadline_after(timeout_ms)};
    if (!value)
        return fail(error, PARCEL_EINVAL, "there is no place for the value");
    int status = check_key(key, false, error);
    if (status == 0)
        status = store_call(store, &call, error);
    *value = status == 0 ? call.value : NULL;
    if (size)
        *size = status == 0 ? call.size : 0;
    if (status == 0)
        call.value = NULL;
    store_call_end(&call);
    return status;
}

int parcel_store_add(parcel_store *store, const char *key, int64_t amount, int64_t *sum,
                     int timeout_ms, parcel_error *error)
{
    return ask(store, (struct store_frame){{.op = STORE_ADD, .number = amount}, .key = key}, sum,
               deadline_after(timeout_ms), error);
}

int parcel_store_compare_set(parcel_store *store, const char *key, const void *expected,
                             size_t expected_size, const void *value, size_t size, int timeout_ms,
                             parcel_error *error)
{
    struct bytes both = {0};
    struct store_header header = {.op = STORE_COMPARE_SET,
                                  .number = expected ? (int64_t)expected_size : -1};
    int status = check_value(expected, expected_size, error);
    if (status < 0 || (status = check_value(value, size, error)) < 0)
        return status;
    status = bytes_append(&both, expected, expected_size) && bytes_append(&both, value, size)
                 ? ask(store, (struct store_frame){header, key, both.data, both.size}, NULL,
                       deadline_after(timeout_ms), error)
                 : fail_plainly(error, PARCEL_ENOMEM);
    bytes_clear(&both);
    return status;
}

int parcel_store_delete(parcel_store *store, const char *key, int timeout_ms, parcel_error *error)
{
    return ask(store, (struct store_frame){{.op = STORE_DELETE}, .key = key}, NULL,
               deadline_after(timeout_ms), error);
}

static void visit_all(struct bytes *entries, parcel_store_visitor *visitor, void *arg)
{
    struct store_frame entry;
    while (store_parse_frame(entries, STORE_MAX_PAYLOAD, &entry) == STORE_WHOLE) {
        visitor(entry.key, entry.header.flags & STORE_DELETED ? NULL : entry.value, entry.size,
                arg);
        bytes_consume(entries, store_frame_size(&entry.header));
    }
}

/* With no visitor, it starts a watch. */
static int list_by_pages(parcel_store *store, const char *prefix, parcel_store_visitor *visitor,
                         void *arg, int timeout_ms, parcel_error *error)
{
    uint64_t deadline = deadline_after(timeout_ms);
    char after[PARCEL_STORE_MAX_KEY + 1] = "";
    int status = check_key(prefix, true, error);
    for (bool is_first = true; status == 0 && (is_first || after[0]); is_first = false) {
        struct store_call call = {
            .request = {{.op = STORE_LIST, .flags = visitor ? 0 : STORE_WATCHES},
                        prefix,
                        after,
                        strlen(after)},
            .deadline = deadline};
        status = store_call(store, &call, error);
        if (status == 0)
            snprintf(after, sizeof after, "%s", call.value);
        if (status == 0 && visitor)
            visit_all(&call.entries, visitor, arg);
        store_call_end(&call);
    }
    return status;
}

static int check_visitor(parcel_store_visitor *visitor, parcel_error *error)
{
    return visitor ? 0 : fail(error, PARCEL_EINVAL, "the visitor cannot be NULL");
}

int parcel_store_list(parcel_store *store, const char *prefix, parcel_store_visitor *visitor,
                      void *arg, int timeout_ms, parcel_error *error)
{
    int status = check_visitor(visitor, error);
    return status < 0 ? status : list_by_pages(store, prefix, visitor, arg, timeout_ms, error);
}

/* ---- Waiting ---- */

int parcel_store_wait(parcel_store *store, const char *const *keys, size_t count, int timeout_ms,
                      parcel_error *error)
{
    struct bytes joined = {0};
    int status = 0;
    for (size_t i = 0; status == 0 && i < count; i++)
        if ((status = check_key(keys ? keys[i] : NULL, false, error)) == 0 && keys &&
            !bytes_append(&joined, keys[i], strlen(keys[i]) + 1))
            status = fail_plainly(error, PARCEL_ENOMEM);
    if (status == 0 && joined.size > PARCEL_STORE_MAX_VALUE)
        status = fail(error, PARCEL_ETOOBIG, "the keys of one wait may come to %zu MiB in all",
                      PARCEL_STORE_MAX_VALUE / MIB);
    if (status == 0)
        status =
            ask(store, (struct store_frame){{.op = STORE_WAIT}, NULL, joined.data, joined.size},
                NULL, deadline_after(timeout_ms), error);
    bytes_clear(&joined);
    return status;
}

int store_barrier(parcel_store *store, const char *name, parcel_peer rank, size_t ranks,
                  unsigned flags, uint64_t deadline, parcel_error *error)
{
    uint64_t both = min_u64(ranks, INT32_MAX) << 32 | min_u64(rank, UINT32_MAX);
    struct store_header header = {
        .op = STORE_BARRIER, .flags = (uint8_t)flags, .number = (int64_t)both};
    return ask(store, (struct store_frame){header, .key = name}, NULL, deadline, error);
}

int parcel_store_barrier(parcel_store *store, const char *name, parcel_peer rank, size_t ranks,
                         int timeout_ms, parcel_error *error)
{
    return store_barrier(store, name, rank, ranks, 0, deadline_after(timeout_ms), error);
}

int parcel_store_watch(parcel_store *store, const char *prefix, int timeout_ms, parcel_error *error)
{
    return list_by_pages(store, prefix, NULL, NULL, timeout_ms, error);
}

int parcel_store_changes(parcel_store *store, parcel_store_visitor *visitor, void *arg,
                         int timeout_ms, parcel_error *error)
{
    struct bytes changes = {0};
    int status = check_visitor(visitor, error);
    if (status == 0 &&
        (status = store_take_changes(store, deadline_after(timeout_ms), &changes, error)) == 0)
        visit_all(&changes, visitor, arg);
    return status;
}
