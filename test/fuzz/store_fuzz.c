/* libFuzzer on the store's parser and requests. The input is a script for three sessions: raw
 * bytes, well-formed frames with any contents, hang-ups, and the store's closing. */
#include "job/store/database.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

enum { SESSIONS = 3, CAPACITY = 4096 };

static void require(bool holds)
{
    if (!holds)
        abort();
}

static void greet(struct session *session)
{
    session->is_authenticated = true;
    store_write_frame(
        &session->input,
        &(struct store_frame){
            {.op = STORE_HELLO, .tag = STORE_VERSION, .number = STORE_MAGIC}, "", "", 0});
}

/* Keys are short and from few letters, so that requests meet. */
static void write_request(struct session *session, const uint8_t *at, size_t size)
{
    char key[] = {(char)(at[1] % 4 ? 'a' + at[1] % 4 : 0),
                  (char)(at[1] / 4 % 3 ? 'a' + at[1] / 4 % 3 : 0), 0};
    uint8_t op = at[0] % STORE_OPS;
    int64_t number = op == STORE_BARRIER ? (int64_t)(at[2] / 4 % 4) << 32 | at[2] % 4 : at[2] - 8;
    store_write_frame(
        &session->input,
        &(struct store_frame){{.op = op, .flags = at[0] >> 7, .tag = at[1] >> 6, .number = number},
                              key,
                              at + 3,
                              size - 3});
}

static void check_output(struct session *session)
{
    struct store_frame frame;
    while (session->output.size > 0) {
        require(store_parse_frame(&session->output, STORE_MAX_PAYLOAD, &frame) == STORE_WHOLE);
        require(session->is_authenticated || frame.header.op == STORE_DISCONNECT);
        bytes_consume(&session->output, store_frame_size(&frame.header));
    }
}

/* With no session left, all that is charged for is keys and remembered barriers. */
static void check_accounts(struct database *database)
{
    struct table *tables[] = {&database->keys, &database->barriers};
    size_t size = 0;
    for (size_t i = 0; i < count_of(tables); i++)
        for (const struct store_entry *entry = table_seek(tables[i], ""), *next; entry;
             entry = next) {
            next = table_after(tables[i], entry->key);
            require(entry->value && (!next || strcmp(entry->key, next->key) < 0));
            size += DATABASE_OVERHEAD + strlen(entry->key) + entry->size;
        }
    require(size == database->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size)
{
    struct database database;
    struct session sessions[SESSIONS];
    database_init(&database, CAPACITY);
    for (int i = 0; i < SESSIONS; i++)
        session_begin(&sessions[i], &database);
    greet(&sessions[0]);
    greet(&sessions[1]);
    for (const uint8_t *at = input, *end = input + size; end - at >= 2;) {
        struct session *session = &sessions[at[0] % SESSIONS];
        unsigned kind = at[0] / 4 % 16;
        size_t length = min_u64(at[1] % 64, (size_t)(end - at - 2));
        at += 2;
        if (kind == 0) {
            session_end(session);
            session_begin(session, &database);
            greet(session);
        } else if (kind == 1) {
            waits_note_closing(&database);
        } else if (kind < 4 || length < 3) {
            bytes_append(&session->input, at, length);
        } else {
            write_request(session, at, length);
        }
        at += length;
        session_serve(session);
        check_output(session);
        require(database.size <= CAPACITY);
    }
    for (int i = 0; i < SESSIONS; i++)
        session_end(&sessions[i]);
    check_accounts(&database);
    database_destroy(&database);
    return 0;
}
