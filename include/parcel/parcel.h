/* libparcel: active messages with zero-copy chunks between the processes of an HPC runtime.
 *
 * A first program needs parcel_create, parcel_on, parcel_start, parcel_send, parcel_body and
 * parcel_close. These rules hold for every function:
 *
 *  - Any thread may call it. Only parcel_close needs the port to itself.
 *  - A *callback* is any function of yours that the library runs. It runs with no lock held, inside
 *    a blocking function or on a polling thread, and must return on the thread that entered it:
 *    no exception or longjmp may pass through the library. A function of yours that only answers
 *    a question (`until`, `gather`, a flow's chooser) has the rules that are stated with it.
 *  - A *blocking* function takes `timeout_ms` and keeps the port moving while it waits. Inside a
 *    callback it fails at once with PARCEL_ESTATE. Callbacks may call everything else, and may send
 *    with a time-out of 0.
 *  - Between start and close, a call needs at most 8 KiB of stack beside your callbacks' own, or
 *    20 KiB if it enters libfabric. Tasks may move between threads while outside the library.
 *  - A negative result is a PARCEL_E* code. Where there is an `error` argument, a failure also
 *    fills it with a sentence. It may be NULL.
 *  - After parcel_abort, whatever needs a peer fails with PARCEL_EABORTED.
 *  - Zero every struct that you pass in before setting its fields. Unknown flags and reserved
 *    fields that are not zero fail with PARCEL_EINVAL.
 *  - After a failure, a handle that was to be returned is NULL.
 */
#ifndef PARCEL_PARCEL_H
#define PARCEL_PARCEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* One process's attachment to the fabric. A process may hold several. */
typedef struct parcel_port parcel_port;
/* A received parcel: an action, a body and any number of chunks. */
typedef struct parcel parcel;
/* Memory registered with parcel_register. */
typedef struct parcel_region parcel_region;
/* Another port, or this one. The ranks of a job are peers 0 to parcel_ranks() - 1. Ports
 * that connect from outside the job are *guests*, with larger ids that are never reused. */
typedef uint64_t parcel_peer;
/* Names a call, for parcel_cancel. Never 0. */
typedef uint64_t parcel_call_id;
/* Names a handler. Ids below 2^31 are the application's; parcel_action_named makes the rest. */
typedef uint32_t parcel_action;

/* 10000 * major + 100 * minor + patch: of these headers, and of the library that is loaded. */
#define PARCEL_VERSION 200
int parcel_version(void);

#define PARCEL_FOREVER (-1)         /* a time-out that never expires */
#define PARCEL_ALL_PEERS UINT64_MAX /* for parcel_flush */
#define PARCEL_NO_PEER (UINT64_MAX - 1)
#define PARCEL_ALIGNMENT 16 /* of every body and chunk in the library's memory */

/* Marks a result that is never safe to ignore. Define it as nothing first to have no warnings. */
#ifndef PARCEL_MUST_CHECK
#define PARCEL_MUST_CHECK __attribute__((warn_unused_result))
#endif

/* ---- Errors ---- */

enum {
    PARCEL_EAGAIN = -1,     /* the backlog is full: make progress, then try again */
    PARCEL_ETIMEDOUT = -2,  /* the time-out expired */
    PARCEL_EINVAL = -3,     /* a bad argument, option or environment variable */
    PARCEL_ESTATE = -4,     /* not allowed now: before start, after it, or inside a callback */
    PARCEL_ENOMEM = -5,     /* out of memory, or of memory that may be pinned */
    PARCEL_ETOOBIG = -6,    /* larger than the receiver accepts, or than a buffer */
    PARCEL_EEXIST = -7,     /* the action or the memory is already registered */
    PARCEL_ENOACTION = -8,  /* the receiver has no handler for the action */
    PARCEL_EPEER = -9,      /* the peer is lost, or has left */
    PARCEL_EFABRIC = -10,   /* the provider is missing or has failed */
    PARCEL_EJOB = -11,      /* the job's ranks could not be found, or do not match */
    PARCEL_ECLOSED = -12,   /* the port closed first */
    PARCEL_ESTOPPED = -13,  /* parcel_stop was called */
    PARCEL_ESYSTEM = -14,   /* the operating system refused a thread or a descriptor */
    PARCEL_EREMOTE = -15,   /* the call's handler answered with an error of its own */
    PARCEL_ENOREPLY = -16,  /* the call's handler let it go without an answer */
    PARCEL_ECANCELED = -17, /* parcel_cancel or parcel_withdraw was called */
    PARCEL_EABORTED = -18,  /* parcel_abort was called on this port */
    PARCEL_EREFUSED = -19,  /* the other end would not connect: another key, version or provider */
    PARCEL_ENOENT = -20,    /* there is nothing of that name */
    PARCEL_EDIFFERS = -21,  /* a key of the store does not hold what was expected */
    PARCEL_ESTORE = -22,    /* the connection to the store is lost */
    PARCEL_ELOOP = -23      /* an item of a flow has been forwarded too often */
};

typedef struct parcel_error {
    int code;
    parcel_peer peer; /* the peer concerned, or PARCEL_NO_PEER */
    char text[496];   /* one sentence, with no newline */
} parcel_error;

/* A static description of a code. */
const char *parcel_strerror(int code);

/* ---- A port's life ---- */

/* Makes a port that has read its options from PARCEL_* variables. NULL if memory is short. */
parcel_port *parcel_create(void);

/* Sets an option, overriding its variable. `parcel-info` lists them.
 * Fails with EINVAL, or with ESTATE once the port has started. */
int parcel_set(parcel_port *port, const char *name, const char *value, parcel_error *error);

/* Writes an option's value as text. After start, "provider" and the options that default to "auto",
 * but for "encrypt", give what is really in use, "fabric" describes it in libfabric's terms,
 * "address" is what guests give to parcel_connect, and "job" is an id that only the job's ranks
 * share. "nic" is where the first lane's packets come in, "launcher" is the variable that gave the
 * job, and "fallback" says why tcp stands in for a faster fabric, or is "none". Fails with EINVAL
 * for an unknown name, or ETOOBIG if the value needs a larger buffer. */
int parcel_get(parcel_port *port, const char *name, char *value, size_t size);

/* Gives `size` bytes to every rank, and fills `all` with every rank's in order, as MPI_Allgather
 * does. Returns 0 on success. */
typedef int parcel_gather(const void *mine, void *all, size_t size, void *arg);

/* Says which job the port is of, instead of its launcher: for a program that has MPI, or a start-up
 * of its own. parcel_start calls `gather` twice, and cannot time it out. It may be NULL for a job
 * of one. Fails with EINVAL or ESTATE. */
int parcel_set_job(parcel_port *port, parcel_peer rank, size_t ranks, parcel_gather *gather,
                   void *arg, parcel_error *error);

/* Blocking, and optional. The first half of parcel_start: it meets the job's other ranks, so that
 * parcel_rank and parcel_ranks answer while options can still be set. Those that lead to the store
 * (port_range, lazy_ranks, key_file and encrypt) are already in force. Fails as parcel_start does.
 */
PARCEL_MUST_CHECK int parcel_join(parcel_port *port, int timeout_ms, parcel_error *error);

/* Blocking. Opens the fabric and finds the job's other ranks; a program started alone is a job of
 * one. No handler runs before this. After a failure, close the port.
 * Fails with EINVAL, ESTATE, EFABRIC, EJOB, EREFUSED, ESTORE, ENOMEM, ESYSTEM, EABORTED or
 * ETIMEDOUT. */
PARCEL_MUST_CHECK int parcel_start(parcel_port *port, int timeout_ms, parcel_error *error);

/* Blocking and collective. Drains the job, disconnects the guests, fails whatever is left with
 * ECLOSED, detaches kept parcels, and frees the port with its pool memory and regions. The port is
 * freed whatever the result, except for ESTATE inside a callback or a forked child. Fails as
 * parcel_drain does. NULL is ignored. */
int parcel_close(parcel_port *port, int timeout_ms, parcel_error *error);

/* Fails all of this port's work with EABORTED, now and from now on, wakes every waiter, and tells
 * the peers `reason`. Completions run in the next progress, or in parcel_close,
 * which must follow. */
void parcel_abort(parcel_port *port, const char *reason);

/* This port's rank, and the number of ranks. Both are 0 before parcel_join or start. */
parcel_peer parcel_rank(const parcel_port *port);
size_t parcel_ranks(const parcel_port *port);

/* ---- Guests ---- */

/* Wait without moving the port, and so run no callback. */
#define PARCEL_NO_PROGRESS (UINT64_C(1) << 8)

/* Blocking. Connects to a port that has the `listen` option, at its "address" or any "host:port"
 * for it. While nothing listens there, it keeps trying. Each port becomes a guest of the other.
 * Fails with ETIMEDOUT, EREFUSED, EINVAL, ESTATE, ENOMEM or ESYSTEM. */
PARCEL_MUST_CHECK int parcel_connect(parcel_port *port, const char *address, uint64_t flags,
                                     parcel_peer *peer, int timeout_ms, parcel_error *error);

/* Blocking. Flushes a guest, waits for this port's calls and transfers with it, and then leaves it.
 * It is left even after ETIMEDOUT. Also fails as parcel_flush does. */
int parcel_disconnect(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error);

/* Returns 0 for a peer that is not known to have gone, EPEER for one that is lost or has left, and
 * EINVAL for an id that never was one. */
int parcel_peer_state(parcel_port *port, parcel_peer peer, parcel_error *error);

/* Declares a peer lost, and tells it `reason`. All that it holds comes back with the next progress.
 * Never blocks. Fails with EINVAL, ESTATE or EPEER. */
int parcel_evict(parcel_port *port, parcel_peer peer, const char *reason, parcel_error *error);

/* ---- Sending ---- */

typedef struct parcel_chunk {
    void *data;
    size_t size;
    uint64_t reserved[2];
} parcel_chunk;

/* A chunk to send. Sending only reads it, so the memory may be const. */
static inline parcel_chunk parcel_chunk_of(const void *data, size_t size)
{
    union {
        const void *given;
        void *kept;
    } pointer = {data};
    parcel_chunk chunk = {pointer.kept, size, {0, 0}};
    return chunk;
}

/* How an operation that borrows your buffers ends. Each callback runs exactly once.
 *
 * `done` reports the outcome; `error` is NULL on success and lasts for the call. With no `release`,
 * the buffers are yours again when `done` runs. A failure can be known while the fabric still holds
 * a buffer: give a `release` to have `done` report it at once, and the buffers follow later. */
typedef struct parcel_completion {
    void (*done)(const parcel_error *error, void *arg);
    void (*release)(void *arg);
    void *arg;
} parcel_completion;

/* Leave at once instead of waiting to share a packet. */
#define PARCEL_NOW (UINT64_C(1) << 0)
/* The body and chunks each came from parcel_alloc. The library frees them, unless it refuses. */
#define PARCEL_GIVE (UINT64_C(1) << 1)
/* For a call: its reply comes as under parcel_on_body. */
#define PARCEL_FETCH_REPLY (UINT64_C(1) << 2)

typedef struct parcel_message {
    parcel_peer to;
    parcel_action action;
    uint32_t channel; /* order and credit are per peer and channel */
    uint64_t flags;
    const void *body;
    size_t body_size;
    const parcel_chunk *chunks; /* the array itself is always free on return */
    size_t chunk_count;
    parcel_completion completion;
    uint64_t reserved; /* only one word, since GCC is slow to zero more than 80 bytes */
} parcel_message;

/* Copies `body` and sends it on channel 0. Never blocks and runs no callback.
 * Fails as parcel_post does with a time-out of 0. */
PARCEL_MUST_CHECK int parcel_send(parcel_port *port, parcel_peer to, parcel_action action,
                                  const void *body, size_t size);

/* Blocking. As parcel_send, but waits for room in the backlog. Fails as parcel_post does. */
PARCEL_MUST_CHECK int parcel_send_wait(parcel_port *port, parcel_peer to, parcel_action action,
                                       const void *body, size_t size, int timeout_ms,
                                       parcel_error *error);

/* Sends a parcel. With a time-out of 0 it never blocks and runs no callback; with any other it is
 * blocking, and waits for room in the backlog.
 *
 * With no completion callback the body and chunks are copied, and free on return. With one they are
 * borrowed, and must stay unchanged until handed back. Success then means that the parcel reached
 * its handler; a receiver that puts off its fetch may put off the completion too.
 *
 * A refused parcel has no effect and no callback. Fails with EAGAIN (a PARCEL_EVENT_ROOM follows),
 * ETIMEDOUT, EINVAL, ESTATE, ETOOBIG, ENOMEM, EFABRIC or EPEER. */
PARCEL_MUST_CHECK int parcel_post(parcel_port *port, const parcel_message *message, int timeout_ms,
                                  parcel_error *error);

/* Asks for the buffers of every pending send to `peer`, or to PARCEL_ALL_PEERS, whose completion
 * has `arg`. Each then ends with ECANCELED, unless its receiver finishes first; it may or may not
 * have reached its handler. A peer that still holds one after `grace_ms` is evicted, within
 * the next half second of progress. Never blocks.
 * Returns how many there were, or fails with ESTATE or ENOMEM. */
int parcel_withdraw(parcel_port *port, parcel_peer peer, const void *arg, int grace_ms);

/* A channel on a lane of the calling thread's own, as far as the lanes go round (see lanes=auto).
 * It never changes for a thread, and every rank has it. */
uint32_t parcel_thread_channel(parcel_port *port);

/* Sends batched parcels on their way, as far as credit allows. Runs no callback. */
void parcel_push(parcel_port *port);

/* ---- Receiving ---- */

/* `p` and the memory it points to last until the handler returns, unless it is kept. Handlers for
 * one peer and channel run one at a time, in the order sent. */
typedef void parcel_handler(parcel *p, void *arg);

/* Runs `handler` for each parcel of `action` once its body and chunks have arrived. A NULL handler
 * removes the action; a call under way on another thread may still finish.
 * Fails with EEXIST or ENOMEM. */
int parcel_on(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg);

/* As parcel_on, but `handler` runs as soon as the body has arrived. It sees the chunks' sizes, and
 * gets their bytes with parcel_fetch. A parcel released with no fetch declines them all. */
int parcel_on_body(parcel_port *port, parcel_action action, parcel_handler *handler, void *arg);

/* An action id for a library that shares a port: the same in every process, and never below 2^31.
 * Should two names collide, parcel_on says EEXIST. Those that begin with "parcel/" are taken. */
parcel_action parcel_action_named(const char *name);

parcel_peer parcel_source(const parcel *p);
parcel_action parcel_action_of(const parcel *p);
uint32_t parcel_channel(const parcel *p);
const void *parcel_body(const parcel *p);
size_t parcel_body_size(const parcel *p);
size_t parcel_chunk_count(const parcel *p);
/* Under parcel_on_body, each chunk's `data` is NULL. */
const parcel_chunk *parcel_chunks(const parcel *p);

/* Brings the chunks of a parcel_on_body parcel into your memory: once, from its handler or later
 * from a kept handle. `into` has one entry for each chunk, at least as large as the chunk, or with
 * NULL `data` to decline it. The array and `completion` are free on return, and `p` may be released
 * at once; the memory is borrowed until `completion` hands it back. No two places may overlap. Runs
 * no callback. Fails with EINVAL, ESTATE (fetched before, or detached), ENOMEM, ECANCELED
 * (withdrawn) or EPEER. A later failure goes to `done`, or if there is none becomes a
 * PARCEL_EVENT_FETCH_FAILED. */
PARCEL_MUST_CHECK int parcel_fetch(parcel *p, const parcel_chunk *into, size_t count,
                                   const parcel_completion *completion, parcel_error *error);

/* As parcel_fetch, but takes the chunks as one run of bytes, and fills the pieces of `into` in turn
 * from `offset` on. A piece with NULL `data` skips its size. It may be called many times, so the
 * sender's buffers are held until the parcel has been released too. */
PARCEL_MUST_CHECK int parcel_fetch_range(parcel *p, size_t offset, const parcel_chunk *into,
                                         size_t count, const parcel_completion *completion,
                                         parcel_error *error);

/* Returns a handle that lasts until parcel_release; read the body and chunks through it, since they
 * may have moved. A kept parcel counts against receive_budget, and holds up a drain.
 * NULL if memory is short. */
PARCEL_MUST_CHECK parcel *parcel_keep(parcel *p);

/* Gives back a kept parcel's budget, declines its unfetched chunks, and fails its caller if it is
 * an unanswered call. Its memory stays yours until parcel_release, even after the
 * port has closed. */
void parcel_detach(parcel *kept);

/* Ends a handle from parcel_keep. NULL is ignored. */
void parcel_release(parcel *kept);

/* ---- Calls ---- */

/* Runs exactly once for each call, with either a reply or an error. The reply is like a handler's
 * parcel, and may be kept. The error is ETIMEDOUT, ECANCELED, ENOACTION, ENOREPLY, EREMOTE, EPEER,
 * EABORTED or ECLOSED. */
typedef void parcel_reply_handler(parcel *reply, const parcel_error *error, void *arg);

/* Sends `request` as parcel_post does, and has `handler` run when the reply comes, or
 * `reply_timeout_ms` after it was accepted. The request's own completion, if any, hands its buffers
 * back, which can be later. `id` may be NULL. Fails as parcel_post does. */
PARCEL_MUST_CHECK int parcel_call(parcel_port *port, const parcel_message *request,
                                  int reply_timeout_ms, parcel_reply_handler *handler, void *arg,
                                  parcel_call_id *id, int timeout_ms, parcel_error *error);

/* Blocking. Waits for room, calls, and waits for the reply, which is kept: release it. `reply` may
 * be NULL. Borrowed buffers may still be held on return.
 * Fails as parcel_post does, or with a reply handler's errors. */
PARCEL_MUST_CHECK int parcel_call_wait(parcel_port *port, const parcel_message *request,
                                       parcel **reply, int timeout_ms, parcel_error *error);

/* Ends a call with ECANCELED. The peer may still run it; its reply is then dropped.
 * Fails with ESTATE if the call's outcome is already decided. */
int parcel_cancel(parcel_port *port, parcel_call_id id);

/* Whether `p` is a call that has not been answered yet. */
bool parcel_wants_reply(parcel *p);

/* Answers a call: once, from its handler or later from a kept handle. The reply's `to`, `action`
 * and `channel` are ignored, and it never meets a full backlog. Never blocks. Fails with ESTATE (no
 * reply is wanted), EINVAL, ETOOBIG, ENOMEM, EFABRIC or EPEER. */
int parcel_reply(parcel *request, const parcel_message *reply, parcel_error *error);

/* Answers a call with EREMOTE and `text`, of which the caller sees about 400 bytes. */
int parcel_reply_error(parcel *request, const char *text);

/* ---- Memory ---- */

/* Takes memory from the port's pinned pool, which is sent from and fetched into with no
 * registration. NULL before start, and when the pool has reached its pool_max option. */
PARCEL_MUST_CHECK void *parcel_alloc(parcel_port *port, size_t size);
void parcel_free(parcel_port *port, void *memory);

/* The region is only ever sent from. */
#define PARCEL_READ_ONLY (UINT64_C(1) << 12)

/* Registers long-lived memory, so that transfers within it skip registration, unless they are to a
 * guest. It must stay mapped until deregistered. Fails with EINVAL, ESTATE, EEXIST (an overlap),
 * ENOMEM or EFABRIC. */
PARCEL_MUST_CHECK int parcel_register(parcel_port *port, void *memory, size_t size, uint64_t flags,
                                      parcel_region **region, parcel_error *error);

/* Ends a registration, without waiting: buffers that are borrowed from it must stay mapped until
 * they are handed back. NULL is ignored. */
void parcel_deregister(parcel_port *port, parcel_region *region);

/* ---- Progress and waiting ---- */

/* Blocking. Moves the port along and runs callbacks. Returns a positive number once any thread has
 * got something done or parcel_wake is called, and 0 at the time-out. A time-out of 0 polls once.
 * It leaves a lane to another thread for as long as that thread keeps serving it.
 * Fails with ESTOPPED or ESTATE. */
int parcel_progress(parcel_port *port, int timeout_ms);

/* Blocking. The same for the lane of one channel alone. */
int parcel_progress_channel(parcel_port *port, uint32_t channel, int timeout_ms);

/* Blocking. Makes progress until `until(arg)` is true. That is tested again after callbacks run on
 * any thread, and after parcel_wake. With a NULL `until`, serves until parcel_stop. Batched
 * parcels leave even if it is true at once.
 * Fails with ETIMEDOUT, ESTOPPED or ESTATE. */
int parcel_wait(parcel_port *port, bool (*until)(void *arg), void *arg, int timeout_ms,
                parcel_error *error);

/* Blocking. As parcel_wait, for a condition that depends on `peers`, or with NULL on every rank.
 * Also fails with EPEER as soon as one of them has gone, or with EINVAL. */
PARCEL_MUST_CHECK int parcel_wait_on(parcel_port *port, const parcel_peer *peers, size_t count,
                                     bool (*until)(void *arg), void *arg, int timeout_ms,
                                     parcel_error *error);

/* Wakes the threads in parcel_progress and parcel_wait, and an armed descriptor. */
void parcel_wake(parcel_port *port);

/* Requests shutdown: from now on parcel_progress and parcel_wait poll once and say ESTOPPED. The
 * port goes on working, so that it can be drained and closed. */
void parcel_stop(parcel_port *port);

/* A descriptor for your own epoll, owned by the port. Call parcel_arm before each wait on it, and
 * parcel_progress when it is readable. Fails with ESTATE or ESYSTEM. */
int parcel_descriptor(parcel_port *port);

/* Returns 0 if you may now sleep on the descriptor, or EAGAIN if progress is due first. */
int parcel_arm(parcel_port *port);

/* Blocking. Returns once the handlers of this port's earlier parcels to `peer`, or to
 * PARCEL_ALL_PEERS, have returned. Fails with ETIMEDOUT, EINVAL, ESTATE or ENOMEM; with EPEER; or
 * with ENOACTION if a parcel without a completion has met no handler since the last flush. */
int parcel_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error);

/* Blocking. A flush does not wait for the fetches that handlers start. This one does, and also for
 * kept parcels whose chunks are still in this port's memory to be fetched or released. */
PARCEL_MUST_CHECK int parcel_flush_fetches(parcel_port *port, parcel_peer peer, int timeout_ms,
                                           parcel_error *error);

/* Blocking and collective. Returns once every rank has entered it; it says nothing of parcels.
 * After ETIMEDOUT, the next call goes on with the same barrier.
 * Also fails with EPEER, ENOMEM or ESTATE (another thread is in it). */
int parcel_barrier(parcel_port *port, int timeout_ms, parcel_error *error);

/* Blocking and collective. Returns once no parcel between ranks is in flight or kept, those
 * sent by callbacks included, and every completion has run. Fails as parcel_barrier does; a drain
 * that goes on after ETIMEDOUT may leave out what was sent since the first call. */
int parcel_drain(parcel_port *port, int timeout_ms, parcel_error *error);

/* ---- Events, counters and reports ---- */

/* Later releases may add kinds: ignore those you do not know. */
typedef enum parcel_event_kind {
    PARCEL_EVENT_ROOM = 1,    /* a peer and channel that said EAGAIN has room again */
    PARCEL_EVENT_NO_ACTION,   /* the peer had no handler for parcels sent without a completion */
    PARCEL_EVENT_PEER_LOST,   /* the peer has failed, and parcels to it may not have been handled */
    PARCEL_EVENT_PEER_JOINED, /* a guest has connected, or been connected to */
    PARCEL_EVENT_PEER_LEFT,   /* a guest has disconnected or closed, or been disconnected */
    PARCEL_EVENT_CLOSED, /* the port's last callback: a library that shares it can free its state */
    PARCEL_EVENT_FETCH_FAILED, /* a fetch from the peer that had no `done` */
    PARCEL_EVENT_CLOSING, /* parcel_close has begun, and will go on running callbacks for a while */
    PARCEL_EVENT_RANK_LEFT /* a rank has closed its port in good order, as it may after a loss */
} parcel_event_kind;

/* Only the library makes one, and later releases may add fields. */
typedef struct parcel_event {
    parcel_event_kind kind;
    parcel_peer peer;
    uint32_t channel;
    const parcel_error *error; /* for the kinds that are failures, or else NULL */
} parcel_event;

typedef void parcel_watcher(const parcel_event *event, void *arg);

/* Adds a subscriber to the port's events. Fails with ENOMEM. */
int parcel_watch(parcel_port *port, parcel_watcher *watcher, void *arg);

/* Removes a subscriber; a call under way on another thread may still finish. Fails with EINVAL. */
int parcel_unwatch(parcel_port *port, parcel_watcher *watcher, void *arg);

/* Reads a counter. Fails with EINVAL for a name that parcel_report does not list. */
int parcel_counter(parcel_port *port, const char *name, uint64_t *value);

/* Prints a topic for people: "providers", "topology", "options", "counters", "peers" with their
 * links, or "advice" on what slows the port. For a stuck job there is "causes", with the likeliest
 * first, and "state", which adds credits and pending operations. "json" is the counters for
 * programs, and "trace" writes out the trace option's events so far. Fails with EINVAL. */
int parcel_report(parcel_port *port, const char *topic, FILE *out);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
