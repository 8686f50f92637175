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

static void send_entry(struct session *session, uint32_t tag, const struct store_entry *entry)
{
    session_send(session,
                 (struct store_frame){
                     {.op = STORE_ENTRY, .flags = entry->value ? 0 : STORE_DELETED, .tag = tag},
                     entry->key,
                     entry->value,
                     entry->size});
}

static void tell_watchers(struct database *database, const struct store_entry *entry)
{
    list_each (const struct watch, watch, &database->watches, in_database)
        if (starts_with(entry->key, watch->prefix))
            send_entry(watch->session, 0, entry);
}

/* NULL if the key has no value. */
static struct store_entry *look_up(const struct request *request)
{
    struct store_entry *entry = table_find(&request->session->database->keys, request->frame.key);
    return entry && entry->value ? entry : NULL;
}

static int write_value(struct request *request, const void *value, size_t size)
{
    struct database *database = request->session->database;
    if (size > PARCEL_STORE_MAX_VALUE || request->frame.key[0] == '\0')
        return fail(&request->error, PARCEL_EINVAL, "the key is empty, or the value too large");
    struct store_entry *entry = database_put(database, &database->keys, request->frame.key, size);
    if (!entry)
        return database_explain_full(database, &request->error);
    memcpy(entry->value, value, size);
    tell_watchers(database, entry);
    waits_note_key(entry);
    return 0;
}

static void erase(struct database *database, struct store_entry *entry)
{
    list_remove(&entry->in_claimant);
    database_drop_value(database, entry);
    tell_watchers(database, entry);
    database_tidy(database, &database->keys, entry);
}

static int explain_absence(struct request *request)
{
    return fail(&request->error, PARCEL_ENOENT, "the store has no key \"%.400s\"",
                request->frame.key);
}

int keys_set(struct request *request)
{
    bool claims = request->frame.header.flags & STORE_CLAIMS;
    if (claims && look_up(request))
        return fail(&request->error, PARCEL_EEXIST, "the store has a key \"%.400s\" already",
                    request->frame.key);
    int status = write_value(request, request->frame.value, request->frame.size);
    if (status == 0 && claims)
        list_append(&request->session->claims, &look_up(request)->in_claimant);
    return status;
}

int keys_get(struct request *request)
{
    const struct store_entry *entry = look_up(request);
    if (!entry)
        return explain_absence(request);
    request->answer.value = entry->value;
    request->answer.size = entry->size;
    return 0;
}

static bool read_number(const struct store_entry *entry, int64_t *number)
{
    const char *text = (const char *)entry->value;
    char *end = NULL;
    errno = 0;
    *number = strtoll(text, &end, 10);
    return errno == 0 && end != text && end + strspn(end, " \t\r\n") == text + entry->size;
}

int keys_add(struct request *request)
{
    const struct store_entry *entry = look_up(request);
    int64_t *sum = &request->answer.header.number;
    char text[24];
    if (entry && !read_number(entry, sum))
        return fail(&request->error, PARCEL_EINVAL, "key \"%.400s\" does not hold a whole number",
                    request->frame.key);
    if (__builtin_add_overflow(*sum, request->frame.header.number, sum))
        return fail(&request->error, PARCEL_EINVAL,
                    "the sum in key \"%.400s\" would overflow 64 bits", request->frame.key);
    size_t size = (size_t)snprintf(text, sizeof text, "%" PRId64, *sum);
    return write_value(request, text, size);
}

int keys_compare_set(struct request *request)
{
    const struct store_frame *frame = &request->frame;
    const struct store_entry *entry = look_up(request);
    bool expects_one = frame->header.number >= 0;
    size_t expected = expects_one ? (size_t)frame->header.number : 0;
    if (expected > frame->size)
        return fail(&request->error, PARCEL_EINVAL, "the request contradicts itself");
    if (entry ? !expects_one || entry->size != expected ||
                    memcmp(entry->value, frame->value, expected) != 0
              : expects_one)
        return fail(&request->error, PARCEL_EDIFFERS, "key \"%.400s\" %s", frame->key,
                    entry ? "holds another value" : "is absent");
    return write_value(request, (const char *)frame->value + expected, frame->size - expected);
}

int keys_delete(struct request *request)
{
    struct store_entry *entry = look_up(request);
    if (!entry)
        return explain_absence(request);
    erase(request->session->database, entry);
    return 0;
}

static bool add_watch(struct session *session, const char *prefix)
{
    list_each (struct watch, watch, &session->watches, in_session)
        if (strcmp(watch->prefix, prefix) == 0)
            return true;
    size_t size = strlen(prefix) + 1;
    struct watch *watch =
        database_allocate(session->database, sizeof *watch + size, DATABASE_OVERHEAD + size);
    if (!watch)
        return false;
    watch->session = session;
    memcpy(watch->prefix, prefix, size);
    list_append(&session->database->watches, &watch->in_database);
    list_append(&session->watches, &watch->in_session);
    return true;
}

int keys_list(struct request *request)
{
    const char *prefix = request->frame.key;
    const char *after = request->frame.value;
    struct table *keys = &request->session->database->keys;
    bool watches = request->frame.header.flags & STORE_WATCHES;
    if (watches && !add_watch(request->session, prefix))
        return database_explain_full(request->session->database, &request->error);
    size_t sent = 0;
    for (const struct store_entry *entry = *after ? table_after(keys, after)
                                                  : table_seek(keys, prefix);
         entry && starts_with(entry->key, prefix); entry = table_after(keys, entry->key)) {
        if (!entry->value)
            continue;
        send_entry(request->session, watches ? 0 : request->frame.header.tag, entry);
        sent += sizeof(struct store_header) + strlen(entry->key) + entry->size;
        if (sent >= PAGE) {
            request->answer.value = entry->key;
            request->answer.size = strlen(entry->key);
            break;
        }
    }
    return 0;
}

void keys_forget_session(struct session *session)
{
    list_each (struct watch, watch, &session->watches, in_session) {
        session->database->size -= DATABASE_OVERHEAD + strlen(watch->prefix) + 1;
        list_remove(&watch->in_database);
        free(watch);
    }
    list_each (struct store_entry, entry, &session->claims, in_claimant)
        erase(session->database, entry);
}
