/* What a store holds, and how it answers. It knows no sockets: a session is bytes in and bytes out.
 * database.c has the sessions, keys.c the values and watches, and waits.c the waits and barriers.
 */
#pragma once

#include "job/store/protocol.h"
#include "job/store/table.h"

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
void session_end(struct session *session);

/* ---- Between the database's files ---- */

/* What a key, a wait or a watch is charged beyond its bytes. */
enum { DATABASE_OVERHEAD = 128 };

bool database_charge(struct database *database, size_t size);
/* Finds or makes an entry, with no value if it is new. NULL if the store is full. */
struct entry *database_entry(struct database *database, struct table *table, const char *key);
/* Removes an entry if it has no value and no waiters. */
void database_tidy(struct database *database, struct table *table, struct entry *entry);
void database_drop_value(struct database *database, struct entry *entry);
int database_explain_full(const struct database *database, parcel_error *error);

void session_send(struct session *session, struct store_frame frame);
/* `failure` may be NULL. */
void session_answer(struct session *session, uint32_t tag, const parcel_error *failure);

/* Each returns 0 to have `answer` sent, a code with `error` filled, or ANSWERED_ELSEWHERE. */
enum { ANSWERED_ELSEWHERE = 1 };
typedef int request_handler(struct session *session, const struct store_frame *request,
                            struct store_frame *answer, parcel_error *error);
request_handler keys_set, keys_get, keys_add, keys_compare_set, keys_delete, keys_list;
request_handler waits_for_keys, waits_at_barrier, waits_give_up;

void keys_forget_session(struct session *session);
void waits_forget_session(struct session *session);
void waits_note_key(struct entry *entry);
/* Ends the barriers that need the serving process, which is leaving. */
void waits_note_closing(struct database *database);
