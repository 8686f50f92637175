/* The store: a small key-value service in which processes find each other.
 *
 * The rules at the top of parcel.h hold here too, and these:
 *
 *  - A key is text of 1 to PARCEL_STORE_MAX_KEY bytes. A value is any bytes, up to
 *    PARCEL_STORE_MAX_VALUE. Beyond those a call fails with ETOOBIG, and beyond the store's
 *    capacity with ENOMEM.
 *  - Every function with a time-out is blocking, and can fail with ETIMEDOUT, after which the
 *    handle still works and a write may or may not have happened; and with ESTORE or ECLOSED,
 *    which are for good.
 *  - An address is "host:port", "[IPv6]:port", the path of a UNIX socket (from "/" or "."), or
 *    "@name" for an abstract one. "tcp://", "tls://" or "unix:" may come first; other schemes are
 *    reserved. A client may give several, with commas between, to be tried in turn.
 *  - With "tls://" or PARCEL_ENCRYPT=on, a connection over IP is encrypted, and an end that does
 *    not encrypt is refused. A NULL access key is read from the file that PARCEL_KEY_FILE names. */
#ifndef PARCEL_STORE_H
#define PARCEL_STORE_H

#include <parcel/parcel.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A connection to a store. */
typedef struct parcel_store parcel_store;

#define PARCEL_STORE_MAX_KEY 1024
#define PARCEL_STORE_MAX_VALUE 4194304

/* ---- Connections ---- */

/* The store of a started port's job, whichever launcher started it. The handle is the port's, lasts
 * until parcel_close, and keeps the port moving while it waits. Fails as parcel_store_connect. */
int parcel_store_of(parcel_port *port, parcel_store **store, int timeout_ms, parcel_error *error);

/* Connects to a store. While none answers, it keeps trying.
 * Fails with EINVAL, EREFUSED (another access key, version or encryption), ENOMEM or ESYSTEM. */
int parcel_store_connect(const char *address, const char *access_key, parcel_store **store,
                         int timeout_ms, parcel_error *error);

/* Serves a new store on a thread of its own, until the handle is closed. Port 0 takes a free one.
 * `capacity` bounds its keys, values and waits; 0 is 1 GiB. Fails with EINVAL, EEXIST (the address
 * is in use), ENOMEM or ESYSTEM. */
int parcel_store_serve(const char *address, const char *access_key, size_t capacity,
                       parcel_store **store, parcel_error *error);

/* Makes another connection to the same store, with claims and watches of its own and no port to
 * keep moving. Fails as parcel_store_connect does. */
int parcel_store_duplicate(parcel_store *store, parcel_store **copy, int timeout_ms,
                           parcel_error *error);

/* Where the store was reached. It lasts as long as the handle. */
const char *parcel_store_address(const parcel_store *store);

/* Ends the connection, so that calls under way on other threads fail with ECLOSED. */
void parcel_store_abort(parcel_store *store);

/* Frees the handle, which it needs to itself. One that serves the store first waits for the other
 * clients to leave, and fails with ETIMEDOUT if it had to cut them off. NULL and a port's own
 * handle are ignored. */
int parcel_store_close(parcel_store *store, int timeout_ms, parcel_error *error);

/* ---- Keys ---- */

int parcel_store_set(parcel_store *store, const char *key, const void *value, size_t size,
                     int timeout_ms, parcel_error *error);

/* Sets a key that is deleted when this connection ends. Fails with EEXIST if it
 * is there already. */
int parcel_store_claim(parcel_store *store, const char *key, const void *value, size_t size,
                       int timeout_ms, parcel_error *error);

/* Gives a copy of the value, with a NUL after it, for you to free(). `size` may be NULL.
 * Fails with ENOENT; it does not wait for the key. */
int parcel_store_get(parcel_store *store, const char *key, void **value, size_t *size,
                     int timeout_ms, parcel_error *error);

/* Adds to a value that is a number in decimal, or absent for 0. `sum` may be NULL.
 * Fails with EINVAL for another value, or an overflow. */
int parcel_store_add(parcel_store *store, const char *key, int64_t amount, int64_t *sum,
                     int timeout_ms, parcel_error *error);

/* Sets the key only if it holds `expected` or, for a NULL `expected`, is absent.
 * Fails with EDIFFERS if not. */
int parcel_store_compare_set(parcel_store *store, const char *key, const void *expected,
                             size_t expected_size, const void *value, size_t size, int timeout_ms,
                             parcel_error *error);

/* Fails with ENOENT. */
int parcel_store_delete(parcel_store *store, const char *key, int timeout_ms, parcel_error *error);

/* The key and the value, which has a NUL after it, last for the call. A NULL value is a deletion.
 * It may call the store. */
typedef void parcel_store_visitor(const char *key, const void *value, size_t size, void *arg);

/* Visits the keys that start with `prefix`, in byte order. A key that is written meanwhile may or
 * may not be seen. */
int parcel_store_list(parcel_store *store, const char *prefix, parcel_store_visitor *visitor,
                      void *arg, int timeout_ms, parcel_error *error);

/* ---- Waiting ---- */

/* Returns once each of the keys has been set. At the time-out it names those that have not, which
 * can take a quarter of a second more. */
int parcel_store_wait(parcel_store *store, const char *const *keys, size_t count, int timeout_ms,
                      parcel_error *error);

/* Returns once ranks 0 to `ranks` - 1 are all waiting under this name, which may then be used
 * again. At the time-out it leaves, and names the missing ranks as parcel_store_wait names keys.
 * Fails with EINVAL if the callers disagree on `ranks`, or share a rank. */
int parcel_store_barrier(parcel_store *store, const char *name, parcel_peer rank, size_t ranks,
                         int timeout_ms, parcel_error *error);

/* From now on, queues every change under `prefix` for parcel_store_changes, beginning with the keys
 * that are there. A connection that falls 64 MiB behind fails with ESTORE. */
int parcel_store_watch(parcel_store *store, const char *prefix, int timeout_ms,
                       parcel_error *error);

/* Waits for a change, and visits all that are queued, in the order in which they happened. */
int parcel_store_changes(parcel_store *store, parcel_store_visitor *visitor, void *arg,
                         int timeout_ms, parcel_error *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
