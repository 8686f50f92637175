/* A member of a flow: its lock, its copy of the wiring, and the waiting and posting that producers
 * and consumers share. Unless it says otherwise, every function in lib/layers/flow needs the lock.
 *
 * An item goes   outputs.c -> senders.c -> the port -> items.c -> queues.c -> its consumer.
 * Its producer keeps it in requests.c or ring.c meanwhile. routing.c turns the wiring into senders,
 * and watcher.c is the thread that follows the store. */
#pragma once

#include "base/biased_lock.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/hash_table.h"
#include "base/list.h"
#include "layers/flow/messages.h"
#include "layers/flow/table.h"

#include <parcel/flow.h>
#include <pthread.h>

enum { BLOCK_SIZE = 304, CLEANUP_TIMEOUT_MS = 1000, TICKS_PER_TIMEOUT = 8 };

/* What the store keeps of a member, so that its consumers can judge its loss. */
enum fact {
    FACT_QUEUE = 1,    /* it has declared a queue */
    FACT_FORWARDS = 2, /* it has forwarded an item, so those that it finishes itself are dropped */
    FACT_CONSUMES = 4, /* it has finished an item outside a completion, and may have kept a copy */
    FACT_OWNS = 8,     /* it has sent an item that no other member would send again */
    FACT_SOURCE = 16,  /* and did so before it had taken any */
    FACT_CLOSED = 32,  /* its value is empty, or says why that failed */
    FACT_SILENT = 64   /* another member says so, and it has not answered since */
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): there are few, so it goes by topic
struct parcel_flow {
    struct biased_lock lock;
    parcel_port *port;
    parcel_action actions[FLOW_ACTIONS];
    bool is_scheduled;
    unsigned callbacks; /* that are running, apart from those of queues */
    parcel_error error; /* its code is 0 until the flow is aborted or closed */
    void *free_blocks;  /* blocks of BLOCK_SIZE */

    struct table table;
    uint64_t table_time; /* it has all the changes that had come by then */
    struct list sets, backlog;

    struct list outputs, connections, senders;
    struct hash_table outputs_by_name, senders_by_id;
    struct list stale_routes;
    uint32_t last_stream;
    struct list requests;  /* unreported, the oldest first */
    struct list completed; /* requests with a callback to run */
    struct list writable;  /* outputs whose room handler is due */
    uint64_t last_request;
    size_t pending_sends; /* the unreported requests that are not forwards */
    unsigned facts;

    struct list batching;         /* senders whose small items wait to share a parcel */
    _Atomic uint64_t batch_round; /* changes whenever that list fills or empties */
    pthread_t pusher;
    bool has_pusher, is_pusher_running;
    atomic_bool stops_batching;

    struct list queues;
    struct hash_table queues_by_serial, receivers;
    struct receiver *last_receiver; /* to be found there, or NULL */
    struct list unacked;            /* receivers with ACKs to send */
    size_t taken;                   /* items, of all the queues, that are unfinished */
    struct hash_table awaiting;     /* queues, by what their end waits for */
    struct list unreviewed, ended;  /* queues whose end may have come; whose handler is due */
    enum { NO_INPUT_IS_OVER, AN_INPUT_HAS_ENDED, AN_INPUT_WAS_LEFT } last_input;
    size_t expected_ends;       /* of queues that have not been retired */
    parcel_error input_failure; /* the last that an input has ended with, */
    size_t failed_outputs;      /* and how many outputs had been opened by then */

    parcel_store *store;
    parcel_error store_error;
    uint64_t peer_timeout, rewired_at; /* the revision, when a route last led elsewhere */
    _Atomic unsigned unanswered;       /* requests to the store, in a row */
    size_t litter;                     /* how much may have been left there, by a rough count */
    pthread_t watcher;
    struct list attempts; /* connections with a thread to join; only the watcher uses the list */
    bool has_watcher, has_lost_a_connection, is_closed;
    char name[NAME_SIZE], member[NAME_SIZE], id[ID_SIZE], job[NAME_SIZE];
};

/* A set of routes. It lasts while a route, a sender or a receiver refers to it. */
struct set {
    struct list in_flow;
    size_t references;
    _Atomic uint16_t epoch; /* readable with no lock */
    char name[NAME_SIZE];
};

static IN_LINE void flow_lock(parcel_flow *flow)
{
    biased_lock_acquire(&flow->lock);
}

static IN_LINE void flow_unlock(parcel_flow *flow)
{
    biased_lock_release(&flow->lock);
}

/* These leave the lock for the application's code, and take it again. */
static inline void flow_enter_callback(parcel_flow *flow)
{
    flow->callbacks++;
    flow_unlock(flow);
}

static inline void flow_leave_callback(parcel_flow *flow)
{
    flow_lock(flow);
    flow->callbacks--;
}

/* A block of BLOCK_SIZE comes from a free list. These are NULL if memory is short. */
void *flow_alloc(parcel_flow *flow, size_t size);
void flow_free(parcel_flow *flow, void *block, size_t size);
struct set *set_acquire(parcel_flow *flow, const char *name);
/* NULL is ignored. */
void set_release(struct set *set);

static inline bool has_completion(const parcel_completion *completion)
{
    return completion->done || completion->release;
}

static inline bool set_has_cleared(const struct set *set, uint16_t epoch)
{
    return (int16_t)(uint16_t)(atomic_load_explicit(&set->epoch, memory_order_relaxed) - epoch) > 0;
}

/* Has the next progress do what cannot be done here: run callbacks, and send batched ACKs. */
void flow_schedule(parcel_flow *flow);

static inline uint64_t name_key(const char *name)
{
    return hash_bytes(name, strlen(name));
}

static inline bool member_has(const struct table *table, const char *id, enum fact fact)
{
    return table_get(table, "facts/%s/%d", id, fact) != NULL;
}

static inline bool member_is_live(const struct table *table, const char *id)
{
    return table_get(table, "seen/%s", id) && !member_has(table, id, FACT_SILENT);
}

/* For a write that is made with the lock held, and so comes before whatever follows it. After this
 * time-out it is still on its way. */
static inline int flow_brief_timeout(const parcel_flow *flow)
{
    return flow->unanswered > 0 ? 0 : 100;
}

/* Such a write. Only the first of each fact costs anything. */
void flow_record(parcel_flow *flow, const char *value, const char *key, ...) PRINTF_LIKE(3, 4);
void flow_note(parcel_flow *flow, enum fact fact);

/* Sends a control message now or, if there is no room, as soon as there is. */
void flow_send_control(parcel_flow *flow, parcel_peer to, const struct control *control,
                       uint64_t flags);
void flow_retry_backlog(parcel_flow *flow);

/* Fails all the flow's work, now and from now on. */
void flow_fail(parcel_flow *flow, int code, const char *why);

/* The rest take the lock themselves, or need none. */

/* For a thread of the flow's own, whose parcels would otherwise wait in their batch. */
static inline void flow_wake(parcel_flow *flow)
{
    parcel_push(flow->port);
    parcel_wake(flow->port);
}

/* Fills `error` and returns 0, or a code other than EAGAIN, to end the wait. `error`
 * may be NULL. */
typedef int flow_attempt(void *arg, parcel_error *error);
/* Tries under the lock until the time-out, and then once more for the reason. That is EAGAIN, which
 * becomes ETIMEDOUT unless the time-out was 0; or ENOENT, which is waited on too. */
int flow_await(parcel_flow *flow, flow_attempt *attempt, void *arg, int timeout_ms,
               parcel_error *error);
/* The same, but it blocks even if the deadline has passed. */
int flow_await_until(parcel_flow *flow, flow_attempt *attempt, void *arg, uint64_t deadline,
                     parcel_error *error);

/* Fails with ESTATE inside a callback, or with the flow's error. */
int flow_check_may_block(parcel_flow *flow, parcel_error *error);

/* Copies a name without its outer space. Fails with EINVAL. */
int flow_parse_name(const char *what, const char *given, char name[NAME_SIZE], parcel_error *error);

static inline bool flow_is_zeroed(const uint64_t reserved[4])
{
    return !(reserved[0] | reserved[1] | reserved[2] | reserved[3]);
}

/* Fails with EINVAL if a struct's reserved words are not zero. */
int flow_check_zeroed(const uint64_t reserved[4], parcel_error *error);

struct store_key {
    char text[KEY_SIZE];
};
struct store_key flow_key(const parcel_flow *flow, const char *format, ...) PRINTF_LIKE(2, 3);
/* The watcher aborts the connection to a silent store. This makes ESTORE of what a call then says.
 */
int flow_blame_store(const parcel_flow *flow, int status, parcel_error *error);
/* Sets a key to a text, or deletes it for NULL. */
int flow_write(parcel_flow *flow, struct store_key key, const char *value, uint64_t deadline,
               parcel_error *error);
/* Adds 1 to a number in the store, if it is still `from`. */
int flow_raise(parcel_flow *flow, const char *key, uint64_t from, int timeout_ms,
               parcel_error *error);
/* Waits until this member's copy has all that the store has now. */
int flow_sync(parcel_flow *flow, uint64_t deadline, parcel_error *error);

/* Deletes what finished runs have left in the store. `output` is about to be opened, or is "". */
int runs_sweep(parcel_flow *flow, const char *output, uint64_t deadline, parcel_error *error);

/* Only the watcher thread uses this. */
struct pulse {
    uint64_t tick, next_tick_at;
};
/* Answers the last tick, and makes the next if it is due. Fails if the store is lost or silent. */
int pulse_poll(parcel_flow *flow, struct pulse *pulse, parcel_error *error);
int pulse_begin(parcel_flow *flow, uint64_t deadline, parcel_error *error);
/* For the watcher's requests: their time-out, and their result with a time-out forgiven. */
int pulse_timeout(const parcel_flow *flow);
int pulse_note_answer(parcel_flow *flow, int status, parcel_error *error);

/* The first reads the wiring as it is now. */
int watcher_start(parcel_flow *flow, uint64_t deadline, parcel_error *error);
void watcher_stop(parcel_flow *flow);
