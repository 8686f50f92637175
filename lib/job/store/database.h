/* What a store holds, and how it answers. It knows no sockets: a session is bytes in and bytes out.
 * database.c has the sessions, entries.c the memory, keys.c the values and watches, and waits.c the
 * waits and barriers. */
#pragma once

#include "base/list.h"
#include "job/store/protocol.h"

struct store_entry {
    const char *key;
    unsigned char *value; /* with a NUL after it; NULL while the key is only waited for */
    size_t size;
    struct list waiters;
    struct list in_claimant;
    size_t arrived; /* for a barrier, whose value has a byte for each rank */
};

struct table {
    void *root; /* for tsearch */
};

struct database {
    size_t capacity, size;
    size_t unread; /* output, of all the sessions */
    struct table keys, barriers;
    struct list watches;
    struct list due; /* sessions with output, or finished */
    bool is_closing;
};

struct session {
    struct database *database;
    struct bytes input, output;
    size_t unread; /* as last counted */
    struct list waits, claims, watches;
    struct list in_due;
    bool is_authenticated;         /* as its socket has found */
    bool is_trusted, is_of_server; /* once it has said HELLO */
    bool is_finished;              /* nothing more is read or queued */
};

void database_init(struct database *database, size_t capacity);
/* The sessions must have ended. */
void database_destroy(struct database *database);

void session_begin(struct session *session, struct database *database);
/* Answers the whole requests in its input, for as long as it wants input. */
void session_serve(struct session *session);
/* A client that does not read its answers is not listened to. */
bool session_wants_input(const struct session *session);
/* Tells the client why it is dropped. With a code of EAGAIN, it may come again. */
void session_disconnect(struct session *session, const parcel_error *why);
void session_end(struct session *session);

/* ---- Between the database's files ---- */

/* What a key, a wait or a watch is charged beyond its bytes. */
enum { DATABASE_OVERHEAD = 128 };

/* The entry with that key; the first after it; and whichever of those there is. Or NULL. */
struct store_entry *table_find(struct table *table, const char *key);
struct store_entry *table_after(struct table *table, const char *key);
struct store_entry *table_seek(struct table *table, const char *key);

/* These three give NULL if the store is full. The first gives zeroes, and charges `cost`. */
void *database_allocate(struct database *database, size_t size, size_t cost);
/* Finds or makes an entry, with no value if it is new. */
struct store_entry *database_entry(struct database *database, struct table *table, const char *key);
/* The same, and makes its value `size` zeroes. */
struct store_entry *database_put(struct database *database, struct table *table, const char *key,
                                 size_t size);
/* Removes an entry if it has no value and no waiters. */
void database_tidy(struct database *database, struct table *table, struct store_entry *entry);
void database_drop_value(struct database *database, struct store_entry *entry);
int database_explain_full(const struct database *database, parcel_error *error);

void session_send(struct session *session, struct store_frame frame);

struct request {
    struct session *session;
    struct store_frame frame, answer;
    parcel_error error;
};

/* Each returns 0 to have `answer` sent, a code with `error` filled, or ANSWERED_ELSEWHERE. */
enum { ANSWERED_ELSEWHERE = 1 };
typedef int request_handler(struct request *request);
request_handler keys_set, keys_get, keys_add, keys_compare_set, keys_delete, keys_list;
request_handler waits_for_keys, waits_at_barrier, waits_give_up;

void keys_forget_session(struct session *session);
void waits_forget_session(struct session *session);
void waits_note_key(struct store_entry *entry);
/* Ends the barriers that need the serving process, which is leaving. */
void waits_note_closing(struct database *database);
