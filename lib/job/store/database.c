/* Sessions: who gets in, and which handler a request goes to. */
#include "job/store/database.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

#define USUAL_CAPACITY GIB
#define MOST_UNREAD (256 * KIB)        /* before a client is no longer listened to */
#define MOST_UNREAD_IN_ALL (256 * MIB) /* before such clients are dropped */

void database_init(struct database *database, size_t capacity)
{
    *database = (struct database){.capacity = capacity ? capacity : USUAL_CAPACITY};
    list_init(&database->watches);
    list_init(&database->due);
}

void database_destroy(struct database *database)
{
    table_clear(&database->keys);
    table_clear(&database->barriers);
}

/* ---- Capacity ---- */

bool database_charge(struct database *database, size_t size)
{
    bool fits = size <= database->capacity - database->size;
    database->size += fits ? size : 0;
    return fits;
}

int database_explain_full(const struct database *database, parcel_error *error)
{
    return fail(error, PARCEL_ENOMEM, "the store is full: its capacity is %s",
                text_of_size(database->capacity).text);
}

struct entry *database_entry(struct database *database, struct table *table, const char *key)
{
    struct entry *entry = table_find(table, key);
    size_t cost = DATABASE_OVERHEAD + strlen(key);
    if (!entry && database_charge(database, cost) && (entry = table_add(table, key)) == NULL)
        database->size -= cost;
    return entry;
}

void database_drop_value(struct database *database, struct entry *entry)
{
    database->size -= entry->size;
    free(entry->value);
    entry->value = NULL;
    entry->size = 0;
}

void database_tidy(struct database *database, struct table *table, struct entry *entry)
{
    if (!entry || entry->value || !list_empty(&entry->waiters))
        return;
    database->size -= DATABASE_OVERHEAD + strlen(entry->key);
    table_remove(table, entry);
}

/* ---- Sessions ---- */

void session_begin(struct session *session, struct database *database)
{
    *session = (struct session){.database = database};
    list_init(&session->waits);
    list_init(&session->claims);
    list_init(&session->watches);
    list_init(&session->in_due);
}

static void count_unread(struct session *session)
{
    session->database->unread += session->output.size - session->unread;
    session->unread = session->output.size;
}

void session_end(struct session *session)
{
    session->is_finished = true;
    waits_forget_session(session);
    keys_forget_session(session);
    list_remove(&session->in_due);
    bytes_clear(&session->input);
    bytes_clear(&session->output);
    count_unread(session);
}

static void disconnect(struct session *session, const char *why)
{
    store_write_frame(
        &session->output,
        &(struct store_frame){{.op = STORE_DISCONNECT}, .value = why, .size = strlen(why)});
    session->is_finished = true;
    list_append_once(&session->database->due, &session->in_due);
}

void session_send(struct session *session, struct store_frame frame)
{
    if (session->is_finished)
        return;
    bool is_change = frame.header.op == STORE_ENTRY && frame.header.tag == 0;
    bool is_crowded = is_change && session->database->unread > MOST_UNREAD_IN_ALL;
    if (session->output.size > (is_crowded ? MOST_UNREAD + PARCEL_STORE_MAX_VALUE : STORE_MAX_LAG))
        disconnect(session, "this client fell too far behind");
    else if (!store_write_frame(&session->output, &frame))
        disconnect(session, "it is out of memory");
    count_unread(session);
    list_append_once(&session->database->due, &session->in_due);
}

void session_answer(struct session *session, uint32_t tag, const parcel_error *failure)
{
    struct store_frame answer = {.header = {.op = STORE_ANSWER, .tag = tag}};
    if (failure) {
        answer.header.status = failure->code;
        answer.value = failure->text;
        answer.size = strlen(failure->text);
    }
    session_send(session, answer);
}

static void greet(struct session *session, const struct store_frame *hello)
{
    parcel_error refusal;
    if (hello->header.op != STORE_HELLO || hello->header.number != STORE_MAGIC) {
        disconnect(session, "this is a libparcel store");
    } else if (hello->header.tag != STORE_VERSION) {
        fail(&refusal, 0, "it speaks protocol version %d, and not version %u", STORE_VERSION,
             hello->header.tag);
        disconnect(session, refusal.text);
    } else if (!session->is_authenticated) {
        disconnect(session, "it has another access key (PARCEL_KEY)");
    } else {
        session->is_trusted = true;
        session->is_of_server = hello->header.flags & STORE_OF_SERVER;
        session_send(session,
                     (struct store_frame){.header = {.op = STORE_ANSWER, .number = STORE_MAGIC}});
    }
}

static void dispatch(struct session *session, const struct store_frame *request)
{
    static request_handler *const handlers[STORE_OPS] = {
        [STORE_SET] = keys_set,          [STORE_GET] = keys_get,
        [STORE_ADD] = keys_add,          [STORE_COMPARE_SET] = keys_compare_set,
        [STORE_DELETE] = keys_delete,    [STORE_LIST] = keys_list,
        [STORE_WAIT] = waits_for_keys,   [STORE_BARRIER] = waits_at_barrier,
        [STORE_GIVE_UP] = waits_give_up,
    };
    struct store_frame answer = {.header = {.op = STORE_ANSWER, .tag = request->header.tag}};
    parcel_error error;
    if (!handlers[request->header.op]) {
        disconnect(session, "this client sent something that is not a request");
        return;
    }
    int status = handlers[request->header.op](session, request, &answer, &error);
    if (status == 0)
        session_send(session, answer);
    else if (status < 0)
        session_answer(session, request->header.tag, &error);
}

bool session_wants_input(const struct session *session)
{
    return !session->is_finished && session->output.size < MOST_UNREAD;
}

void session_serve(struct session *session)
{
    count_unread(session);
    while (session_wants_input(session)) {
        struct store_frame request;
        enum store_parsing parsing = store_parse_frame(
            &session->input, session->is_trusted ? STORE_MAX_PAYLOAD : MAX_ACCESS_KEY, &request);
        if (parsing == STORE_MALFORMED)
            disconnect(session, "this client sent a malformed frame");
        if (parsing != STORE_WHOLE)
            return;
        if (session->is_trusted)
            dispatch(session, &request);
        else
            greet(session, &request);
        bytes_consume(&session->input, store_frame_size(&request.header));
    }
}
