/* The requests that read and write values, and the watches that hear of it. */
#include "base/error.h"
#include "job/store/database.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define PAGE (256 * KIB) /* of a list */

struct watch {
    struct list in_database, in_session;
    struct session *session;
    char prefix[];
};

static bool starts_with(const char *key, const char *prefix)
{
    return strncmp(key, prefix, strlen(prefix)) == 0;
}

static void send_entry(struct session *session, uint32_t tag, const struct entry *entry)
{
    session_send(session,
                 (struct store_frame){
                     {.op = STORE_ENTRY, .flags = entry->value ? 0 : STORE_DELETED, .tag = tag},
                     entry->key,
                     entry->value,
                     entry->size});
}

static void tell_watchers(struct database *database, const struct entry *entry)
{
    list_each (node, &database->watches) {
        const struct watch *watch = container_of(node, struct watch, in_database);
        if (starts_with(entry->key, watch->prefix))
            send_entry(watch->session, 0, entry);
    }
}

/* NULL if the key has no value. */
static struct entry *look_up(const struct session *session, const char *key)
{
    struct entry *entry = table_find(&session->database->keys, key);
    return entry && entry->value ? entry : NULL;
}

static int write_value(struct database *database, const char *key, const void *value, size_t size,
                       parcel_error *error)
{
    if (size > PARCEL_STORE_MAX_VALUE || key[0] == '\0')
        return fail(error, PARCEL_EINVAL, "the key is empty, or the value too large");
    struct entry *entry = database_entry(database, &database->keys, key);
    bool fits = entry && size <= database->capacity - database->size + entry->size;
    unsigned char *copy = fits ? malloc(size + 1) : NULL;
    if (!copy) {
        database_tidy(database, &database->keys, entry);
        return database_explain_full(database, error);
    }
    database_drop_value(database, entry);
    database_charge(database, size);
    entry->value = memcpy(copy, value, size);
    entry->value[size] = '\0';
    entry->size = size;
    tell_watchers(database, entry);
    waits_note_key(entry);
    return 0;
}

static void erase(struct database *database, struct entry *entry)
{
    list_remove(&entry->in_claimant);
    database_drop_value(database, entry);
    tell_watchers(database, entry);
    database_tidy(database, &database->keys, entry);
}

static int explain_absence(const char *key, parcel_error *error)
{
    return fail(error, PARCEL_ENOENT, "the store has no key \"%.400s\"", key);
}

int keys_set(struct session *session, const struct store_frame *request, struct store_frame *answer,
             parcel_error *error)
{
    (void)answer;
    bool claims = request->header.flags & STORE_CLAIMS;
    if (claims && look_up(session, request->key))
        return fail(error, PARCEL_EEXIST, "the store has a key \"%.400s\" already", request->key);
    int status = write_value(session->database, request->key, request->value, request->size, error);
    if (status == 0 && claims)
        list_append(&session->claims, &look_up(session, request->key)->in_claimant);
    return status;
}

int keys_get(struct session *session, const struct store_frame *request, struct store_frame *answer,
             parcel_error *error)
{
    const struct entry *entry = look_up(session, request->key);
    if (!entry)
        return explain_absence(request->key, error);
    answer->value = entry->value;
    answer->size = entry->size;
    return 0;
}

static bool read_number(const struct entry *entry, int64_t *number)
{
    const char *text = (const char *)entry->value;
    char *end = NULL;
    errno = 0;
    *number = strtoll(text, &end, 10);
    return errno == 0 && end != text && end + strspn(end, " \t\r\n") == text + entry->size;
}

int keys_add(struct session *session, const struct store_frame *request, struct store_frame *answer,
             parcel_error *error)
{
    const struct entry *entry = look_up(session, request->key);
    int64_t *sum = &answer->header.number;
    char text[24];
    if (entry && !read_number(entry, sum))
        return fail(error, PARCEL_EINVAL, "key \"%.400s\" does not hold a whole number",
                    request->key);
    if (__builtin_add_overflow(*sum, request->header.number, sum))
        return fail(error, PARCEL_EINVAL, "the sum in key \"%.400s\" would overflow 64 bits",
                    request->key);
    size_t size = (size_t)snprintf(text, sizeof text, "%" PRId64, *sum);
    return write_value(session->database, request->key, text, size, error);
}

int keys_compare_set(struct session *session, const struct store_frame *request,
                     struct store_frame *answer, parcel_error *error)
{
    (void)answer;
    const struct entry *entry = look_up(session, request->key);
    bool expects_one = request->header.number >= 0;
    size_t expected = expects_one ? (size_t)request->header.number : 0;
    if (expected > request->size)
        return fail(error, PARCEL_EINVAL, "the request contradicts itself");
    if (entry ? !expects_one || entry->size != expected ||
                    memcmp(entry->value, request->value, expected) != 0
              : expects_one)
        return fail(error, PARCEL_EDIFFERS, "key \"%.400s\" %s", request->key,
                    entry ? "holds another value" : "is absent");
    return write_value(session->database, request->key, (const char *)request->value + expected,
                       request->size - expected, error);
}

int keys_delete(struct session *session, const struct store_frame *request,
                struct store_frame *answer, parcel_error *error)
{
    (void)answer;
    struct entry *entry = look_up(session, request->key);
    if (!entry)
        return explain_absence(request->key, error);
    erase(session->database, entry);
    return 0;
}

static bool add_watch(struct session *session, const char *prefix)
{
    list_each (node, &session->watches)
        if (strcmp(container_of(node, struct watch, in_session)->prefix, prefix) == 0)
            return true;
    size_t size = strlen(prefix) + 1;
    struct watch *watch = malloc(sizeof *watch + size);
    if (!watch || !database_charge(session->database, DATABASE_OVERHEAD + size)) {
        free(watch);
        return false;
    }
    watch->session = session;
    memcpy(watch->prefix, prefix, size);
    list_append(&session->database->watches, &watch->in_database);
    list_append(&session->watches, &watch->in_session);
    return true;
}

int keys_list(struct session *session, const struct store_frame *request,
              struct store_frame *answer, parcel_error *error)
{
    const char *prefix = request->key;
    const char *after = request->value;
    bool watches = request->header.flags & STORE_WATCHES;
    if (watches && !add_watch(session, prefix))
        return database_explain_full(session->database, error);
    size_t sent = 0;
    for (const struct entry *entry = table_seek(&session->database->keys, *after ? after : prefix);
         entry && starts_with(entry->key, prefix); entry = entry->next[0]) {
        if (!entry->value || strcmp(entry->key, after) == 0)
            continue;
        send_entry(session, watches ? 0 : request->header.tag, entry);
        sent += sizeof request->header + strlen(entry->key) + entry->size;
        if (sent >= PAGE) {
            answer->value = entry->key;
            answer->size = strlen(entry->key);
            break;
        }
    }
    return 0;
}

void keys_forget_session(struct session *session)
{
    list_each (node, &session->watches) {
        struct watch *watch = container_of(node, struct watch, in_session);
        session->database->size -= DATABASE_OVERHEAD + strlen(watch->prefix) + 1;
        list_remove(&watch->in_database);
        free(watch);
    }
    list_each (node, &session->claims)
        erase(session->database, container_of(node, struct entry, in_claimant));
}
