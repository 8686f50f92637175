/* An idle rank asks a few others for work, and each remembers the request until it has a task to
 * spare. A stolen task crosses as HPX's do: the body says what it is, and its argument is a chunk.
 * The thief queues the parcel itself; a worker later decodes the body, allocates, and fetches. */
#include "runtime.h"

#include <parcel/parcel.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum { STEAL, TASK, RESULT, FINISH };
enum { MAX_WORKERS = 64, PATIENCE_MS = 600000 };

struct task {
    TAILQ_ENTRY(task) in_queue;
    struct runtime *runtime;
    parcel *undecoded; /* a stolen task, until a worker fetches its argument */
    void *argument;
    size_t size;
    struct future *future; /* NULL if it was stolen, and so is owed to `owner` under `ticket` */
    parcel_peer owner;
    uint64_t ticket;
};

struct result {
    uint64_t ticket, value;
};

struct neighbour {
    bool wants_work, was_asked;
};

struct runtime {
    parcel_port *port;
    task_function *function;
    pthread_t workers[MAX_WORKERS];
    unsigned worker_count;
    atomic_size_t queued;
    atomic_bool is_finished;

    pthread_mutex_t lock;          /* for the rest */
    TAILQ_HEAD(queue, task) queue; /* workers take the newest, and thieves the oldest */
    struct neighbour *neighbours;  /* by rank */
    struct future **tickets;       /* ids cross the network, never pointers */
    size_t ticket_count;
    uint64_t stolen;
};

static void require(bool holds, const char *trouble)
{
    if (holds)
        return;
    fprintf(stderr, "runtime: %s\n", trouble);
    _Exit(1);
}

static void *must(void *memory)
{
    require(memory != NULL, "out of memory");
    return memory;
}

static void check(int status)
{
    require(status >= 0, parcel_strerror(status));
}

static void task_destroy(struct task *task)
{
    free(task->argument);
    free(task);
}

static void on_task_sent(const parcel_error *error, void *task)
{
    require(!error, error ? error->text : "");
    task_destroy(task);
}

/* ---- The queue; the lock is held ---- */

static void dequeue(struct runtime *runtime, struct task *task)
{
    TAILQ_REMOVE(&runtime->queue, task, in_queue);
    runtime->queued--;
}

/* Only a rank's own tasks are given away, and it keeps one for itself. */
static void share_work(struct runtime *runtime)
{
    for (parcel_peer thief = 0; thief < parcel_ranks(runtime->port) && runtime->queued > 1;
         thief++) {
        if (!runtime->neighbours[thief].wants_work)
            continue;
        struct task *task = TAILQ_FIRST(&runtime->queue);
        while (task && !task->future)
            task = TAILQ_NEXT(task, in_queue);
        if (!task)
            return;
        dequeue(runtime, task);
        runtime->neighbours[thief].wants_work = false;
        uint64_t ticket = runtime->ticket_count++;
        runtime->tickets =
            must(realloc(runtime->tickets, runtime->ticket_count * sizeof(struct future *)));
        runtime->tickets[ticket] = task->future;
        task->ticket = ticket;
        parcel_chunk argument = {.data = task->argument, .size = task->size};
        parcel_message message = {.to = thief,
                                  .action = TASK,
                                  .flags = PARCEL_NOW,
                                  .body = &task->ticket,
                                  .body_size = sizeof task->ticket,
                                  .chunks = &argument,
                                  .chunk_count = 1,
                                  .completion = {.done = on_task_sent, .arg = task}};
        check(parcel_post(runtime->port, &message, 0, NULL));
    }
}

/* The ranks 1, 2, 4, ... places away are asked, so work reaches everyone in a few steps. */
static void ask_for_work(struct runtime *runtime)
{
    size_t ranks = parcel_ranks(runtime->port);
    for (size_t distance = 1; distance < ranks; distance *= 2) {
        parcel_peer victim = (parcel_rank(runtime->port) + distance) % ranks;
        if (!runtime->neighbours[victim].was_asked)
            check(parcel_send(runtime->port, victim, STEAL, NULL, 0));
        runtime->neighbours[victim].was_asked = true;
    }
}

static void enqueue(struct task *task)
{
    struct runtime *runtime = task->runtime;
    pthread_mutex_lock(&runtime->lock);
    TAILQ_INSERT_TAIL(&runtime->queue, task, in_queue);
    runtime->queued++;
    share_work(runtime);
    pthread_mutex_unlock(&runtime->lock);
    parcel_wake(runtime->port);
}

static struct task *take_task(struct runtime *runtime)
{
    pthread_mutex_lock(&runtime->lock);
    struct task *task = TAILQ_LAST(&runtime->queue, queue);
    if (task)
        dequeue(runtime, task);
    else
        ask_for_work(runtime);
    pthread_mutex_unlock(&runtime->lock);
    return task;
}

/* ---- Handlers ---- */

static void fulfil(struct runtime *runtime, struct future *future, uint64_t value)
{
    future->value = value;
    future->is_ready = true;
    parcel_wake(runtime->port);
}

static void on_steal(parcel *p, void *arg)
{
    struct runtime *runtime = arg;
    pthread_mutex_lock(&runtime->lock);
    runtime->neighbours[parcel_source(p)].wants_work = true;
    share_work(runtime);
    pthread_mutex_unlock(&runtime->lock);
}

static void on_task(parcel *p, void *arg)
{
    struct runtime *runtime = arg;
    struct task *task = must(malloc(sizeof *task));
    *task = (struct task){.runtime = runtime, .undecoded = must(parcel_keep(p))};
    pthread_mutex_lock(&runtime->lock);
    runtime->neighbours[parcel_source(p)].was_asked = false;
    runtime->stolen++;
    pthread_mutex_unlock(&runtime->lock);
    enqueue(task);
}

static void on_result(parcel *p, void *arg)
{
    struct runtime *runtime = arg;
    const struct result *result = parcel_body(p);
    pthread_mutex_lock(&runtime->lock);
    require(parcel_body_size(p) == sizeof *result && result->ticket < runtime->ticket_count,
            "a result for no task");
    struct future *future = runtime->tickets[result->ticket];
    pthread_mutex_unlock(&runtime->lock);
    fulfil(runtime, future, result->value);
}

static void on_finish(parcel *p, void *runtime)
{
    (void)p;
    ((struct runtime *)runtime)->is_finished = true;
}

/* ---- Workers ---- */

static void on_decoded(const parcel_error *error, void *task)
{
    require(!error, error ? error->text : "");
    enqueue(task);
}

/* The second phase: only now is it known what to allocate. */
static void decode(struct task *task)
{
    parcel *p = task->undecoded;
    require(parcel_body_size(p) == sizeof task->ticket && parcel_chunk_count(p) == 1,
            "a malformed task");
    task->undecoded = NULL;
    task->owner = parcel_source(p);
    task->ticket = *(const uint64_t *)parcel_body(p);
    task->size = parcel_chunks(p)[0].size;
    task->argument = must(malloc(task->size + 1));
    parcel_chunk into = {.data = task->argument, .size = task->size};
    check(parcel_fetch(p, &into, 1, &(parcel_completion){.done = on_decoded, .arg = task}, NULL));
    parcel_release(p);
}

static void run(struct task *task)
{
    struct runtime *runtime = task->runtime;
    struct result result = {task->ticket, runtime->function(runtime, task->argument, task->size)};
    parcel_message message = {
        .to = task->owner, .action = RESULT, .body = &result, .body_size = sizeof result};
    if (task->future)
        fulfil(runtime, task->future, result.value);
    else
        check(parcel_post(runtime->port, &message, PATIENCE_MS, NULL));
    task_destroy(task);
}

struct goal {
    struct runtime *runtime;
    atomic_bool *flag;
};

static bool has_something_to_do(void *arg)
{
    const struct goal *goal = arg;
    return *goal->flag || goal->runtime->queued > 0;
}

static void work_until(struct runtime *runtime, atomic_bool *flag)
{
    while (!*flag) {
        struct task *task = take_task(runtime);
        if (!task)
            check(parcel_wait(runtime->port, has_something_to_do, &(struct goal){runtime, flag},
                              PATIENCE_MS, NULL));
        else if (task->undecoded)
            decode(task);
        else
            run(task);
        check(parcel_progress(runtime->port, 0));
    }
}

static void *work(void *arg)
{
    struct runtime *runtime = arg;
    work_until(runtime, &runtime->is_finished);
    return NULL;
}

/* ---- The interface ---- */

void runtime_spawn(struct runtime *runtime, struct future *future, const void *argument,
                   size_t size)
{
    struct task *task = must(malloc(sizeof *task));
    atomic_init(&future->is_ready, false);
    *task = (struct task){.runtime = runtime,
                          .argument = memcpy(must(malloc(size + 1)), argument, size),
                          .size = size,
                          .future = future};
    enqueue(task);
}

uint64_t runtime_get(struct runtime *runtime, struct future *future)
{
    work_until(runtime, &future->is_ready);
    return future->value;
}

struct runtime *runtime_start(task_function *function, unsigned workers)
{
    parcel_error error;
    struct runtime *runtime = must(malloc(sizeof *runtime));
    require(workers >= 1 && workers <= MAX_WORKERS, "there must be 1 to 64 workers");
    *runtime = (struct runtime){
        .port = must(parcel_create()), .function = function, .worker_count = workers};
    pthread_mutex_init(&runtime->lock, NULL);
    TAILQ_INIT(&runtime->queue);
    require(parcel_start(runtime->port, PATIENCE_MS, &error) == 0, error.text);
    runtime->neighbours = must(calloc(parcel_ranks(runtime->port), sizeof *runtime->neighbours));
    check(parcel_on(runtime->port, STEAL, on_steal, runtime));
    check(parcel_on_body(runtime->port, TASK, on_task, runtime));
    check(parcel_on(runtime->port, RESULT, on_result, runtime));
    check(parcel_on(runtime->port, FINISH, on_finish, runtime));
    require(parcel_barrier(runtime->port, PATIENCE_MS, &error) == 0, error.text);
    for (unsigned i = 1; i < workers; i++)
        require(pthread_create(&runtime->workers[i], NULL, work, runtime) == 0,
                "cannot start a worker");
    return runtime;
}

bool runtime_is_first_rank(const struct runtime *runtime)
{
    return parcel_rank(runtime->port) == 0;
}

uint64_t runtime_finish(struct runtime *runtime)
{
    parcel_error error;
    for (parcel_peer rank = 0; runtime_is_first_rank(runtime) && rank < parcel_ranks(runtime->port);
         rank++)
        check(parcel_send(runtime->port, rank, FINISH, NULL, 0));
    work(runtime);
    for (unsigned i = 1; i < runtime->worker_count; i++)
        pthread_join(runtime->workers[i], NULL);
    require(parcel_close(runtime->port, PATIENCE_MS, &error) == 0, error.text);
    uint64_t stolen = runtime->stolen;
    free(runtime->neighbours);
    free(runtime->tickets);
    free(runtime);
    return stolen;
}
