/* Flows: named outputs wired to named queues, and groups of queues that survive a lost worker.
 * Link with pkg-config's `parcel-flow`.
 *
 * The rules at the top of parcel.h hold here too, and these:
 *
 *  - Items move, and callbacks run, only as the flow's port makes progress.
 *  - A name is 1 to 63 bytes, with no space, comma, slash or control character.
 *  - A function with a time-out is blocking, and can fail with ETIMEDOUT, EINVAL, ESTATE, ENOMEM,
 *    ESTOPPED, or EABORTED with the reason. With a time-out of 0, those that send or take an item
 *    never block, and fail with EAGAIN instead.
 *  - Those that change the wiring also fail with ESTORE. They return once this member sees the
 *    change; parcel_flow_settle waits for the others. */
#ifndef PARCEL_FLOW_H
#define PARCEL_FLOW_H

#include <parcel/store.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* One member's attachment to a flow. */
typedef struct parcel_flow parcel_flow;
typedef struct parcel_queue parcel_queue;
typedef struct parcel_output parcel_output;

/* In a received item's flags: a member that was lost may have seen it. */
#define PARCEL_REDELIVERED (UINT64_C(1) << 16)

typedef struct parcel_item {
    uint64_t key;   /* for groups by key, and yours to use */
    uint64_t flags; /* PARCEL_REDELIVERED, which may be passed on; for sending, PARCEL_NOW */
    const void *body;
    size_t body_size;
    const parcel_chunk *chunks;
    size_t chunk_count;
    parcel_completion completion; /* for sending */
    const char *producer;         /* when received: the member that sent it last, */
    uint64_t hops;                /* and how often it has been forwarded */
    uint64_t reserved[4];
} parcel_item;

/* ---- Membership ---- */

/* Joins the flow `name` of a store, as `member`. The port must have started, and can join a flow of
 * one name only once. Members from outside its job can write to its queues only if it has the
 * `listen` option. The flow makes its own connection to the store, and has threads that follow
 * the wiring and run no callback. Fails with EEXIST if the member's name is taken. */
int parcel_flow_open(parcel_port *port, parcel_store *store, const char *name, const char *member,
                     parcel_flow **flow, int timeout_ms, parcel_error *error);

/* Retires the queues, flushes, fails what is left with ECLOSED, and ends the flow's handles
 * whatever the result, except for ESTATE. It must come before parcel_close. NULL is ignored. */
int parcel_flow_close(parcel_flow *flow, int timeout_ms, parcel_error *error);

/* Fails every member's items and waits with EABORTED and `reason`, now and from now on. Callbacks
 * may call it, though it waits up to a second for the store. After ETIMEDOUT or ESTORE, only this
 * member is sure to be aborted, and its producers take it for lost. */
int parcel_flow_abort(parcel_flow *flow, const char *reason, parcel_error *error);

/* ---- Queues ---- */

/* The item is yours until parcel_flow_finish. Those of one producer come one at a
 * time, in order. */
typedef void parcel_item_handler(parcel_item *item, void *arg);

typedef struct parcel_queue_spec {
    const char *name;
    size_t depth;        /* unfinished items, shared evenly by producers, with at least one each. A
                            producer keeps its old share until it has made progress */
    const char *writers; /* the members that may write, with commas between; NULL for all */
    parcel_item_handler *handler; /* or NULL, to take items by parcel_flow_pop */
    void *arg;
    uint64_t reserved[4];
} parcel_queue_spec;

/* Fails with EEXIST if a queue or a group has the name. */
int parcel_flow_declare(parcel_flow *flow, const parcel_queue_spec *spec, parcel_queue **queue,
                        int timeout_ms, parcel_error *error);

/* Withdraws a queue, and waits for the items taken from it to be finished. The others go back to be
 * routed afresh; after ETIMEDOUT, they fare as a lost member's do. Pops fail with ECLOSED. The
 * handle lasts until parcel_flow_remove or parcel_flow_close. */
int parcel_flow_retire(parcel_queue *queue, int timeout_ms, parcel_error *error);

/* Retires a queue, waits for its callbacks to return, and frees the handle. No other thread may be
 * using that: parcel_flow_retire is the way to end their pops first. After a failure the handle is
 * still yours, and this may be called again. */
int parcel_flow_remove(parcel_queue *queue, int timeout_ms, parcel_error *error);

/* Takes the next item, which is yours until parcel_flow_finish. See also parcel_flow_expect_end. */
int parcel_flow_pop(parcel_queue *queue, parcel_item **item, int timeout_ms, parcel_error *error);

/* Copies an answer's body and chunks to the producer of an unfinished item. Also fails as
 * parcel_post does. */
int parcel_flow_answer(const parcel_item *item, const parcel_item *answer, int timeout_ms,
                       parcel_error *error);

/* Ends a received item, before parcel_close. With a `failure`, its producer gets EREMOTE and that
 * text. In a quick handler, it may take effect only once the next few items have been handled. */
void parcel_flow_finish(parcel_item *item, const char *failure);

/* ---- Outputs ---- */

typedef struct parcel_candidate {
    const char *queue;
    size_t load; /* this output's unfinished items there */
    bool has_room;
    uint64_t reserved[2];
} parcel_candidate;

/* Returns the index of the candidate, which are in order of name, that should get the item. It may
 * be asked more than once, on any thread, with the flow locked: it must not call the flow. */
typedef size_t parcel_chooser(const parcel_item *item, const parcel_candidate *candidates,
                              size_t count, void *arg);

/* Gets an item that was sent, and either an answer to it or the error that it failed with: EPEER,
 * EREMOTE, EREFUSED, ENOENT, ETOOBIG, ECANCELED (cleared), ESTORE, EABORTED or ECLOSED. All three
 * last for the call. An answer has PARCEL_REDELIVERED if a lost member may have answered too. */
typedef void parcel_item_listener(const parcel_item *item, const parcel_item *answer,
                                  const parcel_error *error, void *arg);

typedef struct parcel_output_spec {
    const char *name;               /* any number of members may have outputs of one name */
    parcel_item_listener *listener; /* may be NULL */
    parcel_chooser *chooser;        /* for groups with PARCEL_BY_CHOOSER */
    void *arg;
    uint64_t max_hops; /* up to 255; 0 is 16 */
    uint64_t reserved[4];
} parcel_output_spec;

/* The handle lasts until parcel_flow_close. Fails with EEXIST or ESTORE. */
int parcel_flow_output(parcel_flow *flow, const parcel_output_spec *spec, parcel_output **output,
                       int timeout_ms, parcel_error *error);

/* Sends an item along every route from the output, or along none. The body is copied. So are the
 * chunks, unless there is a completion: they are then borrowed until it reports, which is when each
 * route's consumer has finished the item or it has failed.
 *
 * It waits for room, for paused routes, and for the wiring. If that is still lacking at the
 * time-out, it fails with ENOENT. Also fails with EREFUSED if a queue will not have this member,
 * and with ESTATE after parcel_flow_end. */
int parcel_flow_send(parcel_output *output, const parcel_item *item, int timeout_ms,
                     parcel_error *error);

/* Sends a received item on, with no copy of its chunks; the output may be another flow's. After
 * success the item is no longer yours, and goes as it is then, so you may change its key first; its
 * answers and outcome go back to its producer. If the flows have different ports, close the
 * output's flow before the item's port. Fails as parcel_flow_send does, with ELOOP past the
 * output's max_hops, or with ECANCELED if it was cleared. */
int parcel_flow_forward(parcel_output *output, parcel_item *item, int timeout_ms,
                        parcel_error *error);

typedef void parcel_room_handler(parcel_output *output, void *arg);

/* Has `handler` run once, after any number of sends or forwards with a time-out of 0 have failed
 * with EAGAIN or ENOENT, when it is worth trying again: there is room, the wiring has changed, or
 * the flow has failed. If the next try fails so too, it runs again. A NULL handler removes it; a
 * call under way on another thread may still finish. */
void parcel_flow_on_room(parcel_output *output, parcel_room_handler *handler, void *arg);

/* Returns once this member's earlier items have been finished or have failed. Fails with a
 * failure since the last flush that no completion or listener was there to hear of; a clear is
 * none. */
int parcel_flow_flush(parcel_flow *flow, int timeout_ms, parcel_error *error);

/* ---- End of input ----
 *
 * A clean end means that nothing is missing: every item that a source upstream had accepted has
 * reached its last queue, or its failure has been reported. Any other end names the member at
 * fault. Once the sources have ended or are lost, the end comes within about peer_timeout.
 *
 * The members that have an output of one name are its *producers*. One that is lost fails the end,
 * unless it only forwarded items, or finished them from the completions of its sends. */

/* Says that this member is one of `count` producers, so that consumers wait for those that start
 * late. Each must say so before it sends. Fails with ESTORE, or with ESTATE after parcel_flow_end.
 */
int parcel_flow_set_producers(parcel_output *output, size_t count, int timeout_ms,
                              parcel_error *error);

/* Says that `queue` feeds `output`, which may belong to another member of the same flow, as in a
 * gateway. Without this, an output is taken to be fed by all the queues of its own member.
 * Fails with EINVAL for two flows, or with ESTORE. */
int parcel_flow_feed(parcel_queue *queue, parcel_output *output, int timeout_ms,
                     parcel_error *error);

/* Waits until the output's items have been finished or have failed, and then tells its consumers
 * that this member sends no more. They get EREMOTE if there is a `failure`, if this member's own
 * input has failed, or if an item has failed and no completion, listener or flush was told; this
 * call then fails as that item did. Sends fail with ESTATE from the first call on. After ETIMEDOUT
 * it may be called again. Also fails with ESTORE. */
int parcel_flow_end(parcel_output *output, const char *failure, int timeout_ms,
                    parcel_error *error);

/* What parcel_flow_pop returns, with no item, at the end of a complete input. */
#define PARCEL_END_OF_INPUT 1

/* `failure` is NULL for a complete input, or else what a pop would fail with. It lasts for the
 * call. */
typedef void parcel_end_handler(const parcel_error *failure, void *arg);

/* Lets a queue's input end; without this it never does. At the end, `handler` runs once unless it
 * is NULL or the queue has been retired. From then on the queue takes no item, and pops return
 * PARCEL_END_OF_INPUT, or fail with EPEER, EREMOTE or ESTORE; or with ESTATE, if a queue of this
 * name has had this very end before.
 * Fails with ESTORE, or with ESTATE if the queue expects an end already or has been retired. */
int parcel_flow_expect_end(parcel_queue *queue, parcel_end_handler *handler, void *arg,
                           int timeout_ms, parcel_error *error);

/* ---- Wiring ---- */

/* In a route's flags: a lost member's unfinished items go to another, and do not fail. */
#define PARCEL_REDELIVER (UINT64_C(1) << 17)

typedef struct parcel_route {
    const char *name;
    const char *output;
    const char *target; /* a queue or a group. Neither it nor the output need exist yet */
    const char *set;    /* for parcel_flow_pause and its kin; or NULL */
    uint64_t flags;
    uint64_t reserved[4];
} parcel_route;

/* Adds a route, or replaces the one of that name in one step. It outlasts this member. */
int parcel_flow_bind(parcel_flow *flow, const parcel_route *route, int timeout_ms,
                     parcel_error *error);

/* Items that it has accepted still arrive. Fails with ENOENT. */
int parcel_flow_unbind(parcel_flow *flow, const char *route, int timeout_ms, parcel_error *error);

typedef enum parcel_policy {
    PARCEL_BY_KEY = 1, /* a key moves only to a member that joins, or from one that leaves */
    PARCEL_LEAST_LOADED,
    PARCEL_BY_CHOOSER
} parcel_policy;

/* Makes a group, unless there is one like it. Fails with EEXIST if the name is otherwise taken. */
int parcel_flow_group(parcel_flow *flow, const char *name, parcel_policy policy, int timeout_ms,
                      parcel_error *error);

/* The group need not exist yet. These fail with EEXIST and ENOENT if there is nothing to do. */
int parcel_flow_join(parcel_queue *queue, const char *group, int timeout_ms, parcel_error *error);
int parcel_flow_leave(parcel_queue *queue, const char *group, int timeout_ms, parcel_error *error);

/* Returns once every member that is not lost has seen all the changes so far, or else names those
 * that have not. */
int parcel_flow_settle(parcel_flow *flow, int timeout_ms, parcel_error *error);

/* ---- Pausing and clearing. Each acts on the routes of a set, and then settles. ---- */

/* Sends wait until parcel_flow_resume. Items that were accepted still arrive. */
int parcel_flow_pause(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error);
/* Fails with ECANCELED every item that has not been taken from its queue. */
int parcel_flow_clear(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error);
int parcel_flow_resume(parcel_flow *flow, const char *set, int timeout_ms, parcel_error *error);

/* ---- Counters and reports ---- */

/* Reads one of this member's counters: "queue/NAME/" and then received, finished, cleared or held;
 * or "route/NAME/" and then sent, finished, failed, redelivered or pending. Those of an unbound
 * route last until 64 more have been unbound from its output. Fails with EINVAL. */
int parcel_flow_counter(parcel_flow *flow, const char *name, uint64_t *value);

/* Prints a topic for people: "routes", with their queues and producers, or this member's
 * "counters". Fails with EINVAL or ENOMEM. */
int parcel_flow_report(parcel_flow *flow, const char *topic, FILE *out);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
