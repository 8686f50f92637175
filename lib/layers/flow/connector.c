/* parcel_connect blocks, and a frozen member takes its whole time-out. So each attempt has a thread
 * of its own, and holds up neither the others nor the watcher. */
#include "base/error.h"
#include "base/thread.h"
#include "layers/flow/producer.h"

#include <stdlib.h>

enum { CONNECT_MS = 1000, MOST_TIME_OUTS = 10 };
#define TIME_TO_RETRY (500 * MILLISECOND)

struct attempt {
    struct list in_flow;
    parcel_flow *flow;
    struct connection *connection; /* NULL once it is over */
    pthread_t thread;
};

/* One that was lost stays out of its groups until it has been reached again. */
static void note_attempt(parcel_flow *flow, struct connection *connection, int status,
                         const char *why)
{
    connection->time_outs = status == PARCEL_ETIMEDOUT ? connection->time_outs + 1 : 0;
    if (status == 0) {
        fail(&connection->error, 0, "its port has no room");
    } else if (connection->time_outs == MOST_TIME_OUTS) {
        fail(&connection->error, PARCEL_EPEER, "%s", why);
        connection->is_lost = flow->has_lost_a_connection = true;
    } else if (connection->error.code != PARCEL_EPEER) {
        fail(&connection->error, status == PARCEL_ETIMEDOUT ? PARCEL_EAGAIN : PARCEL_EREFUSED, "%s",
             why);
    }
}

static void *run_attempt(void *arg)
{
    struct attempt *attempt = arg;
    struct connection *connection = attempt->connection;
    parcel_flow *flow = attempt->flow;
    parcel_peer peer = PARCEL_NO_PEER;
    parcel_error error;
    int status = parcel_connect(flow->port, connection->record.address, PARCEL_NO_PROGRESS, &peer,
                                CONNECT_MS, &error);
    flow_lock(flow);
    attempt->connection = NULL;
    connection->users--;
    connection->is_connecting = false;
    connection->peer = status == 0 ? peer : PARCEL_NO_PEER;
    connection->retry_at = clock_now() + TIME_TO_RETRY;
    note_attempt(flow, connection, status, error.text);
    if (status != PARCEL_ETIMEDOUT)
        room_note_change(flow);
    senders_review(flow);
    flow_unlock(flow);
    parcel_push(flow->port);
    parcel_wake(flow->port);
    return NULL;
}

/* With no memory or thread to spare, it is left for later. */
static void start_attempt(parcel_flow *flow, struct connection *connection)
{
    struct attempt *attempt = malloc(sizeof *attempt);
    parcel_error error = {.text = "out of memory"};
    connection->retry_at = clock_now() + TIME_TO_RETRY;
    if (attempt)
        *attempt = (struct attempt){.flow = flow, .connection = connection};
    if (!attempt ||
        thread_start(&attempt->thread, "parcel-connect", run_attempt, attempt, &error) < 0) {
        if (connection->error.code == PARCEL_EAGAIN)
            fail(&connection->error, PARCEL_EAGAIN, "%s", error.text);
        free(attempt);
        return;
    }
    connection->users++;
    connection->is_connecting = true;
    list_append(&flow->attempts, &attempt->in_flow);
}

static void join_attempts(parcel_flow *flow, bool waits)
{
    list_each (node, &flow->attempts) {
        struct attempt *attempt = container_of(node, struct attempt, in_flow);
        flow_lock(flow);
        bool is_over = !attempt->connection;
        flow_unlock(flow);
        if (is_over || waits) {
            pthread_join(attempt->thread, NULL);
            list_remove(node);
            free(attempt);
        }
    }
}

uint64_t connector_poll(parcel_flow *flow)
{
    join_attempts(flow, false);
    flow_lock(flow);
    uint64_t now = clock_now();
    uint64_t due = NEVER;
    list_each (node, &flow->connections) {
        struct connection *connection = container_of(node, struct connection, in_flow);
        if (connection->peer != PARCEL_NO_PEER || connection->users == 0 ||
            connection->is_connecting || flow->error.code != 0)
            continue;
        if (connection->retry_at <= now)
            start_attempt(flow, connection);
        due = min_u64(due, connection->retry_at);
    }
    flow_unlock(flow);
    return list_empty(&flow->attempts) ? due : min_u64(due, now + TIME_TO_RETRY);
}

void connector_join_all(parcel_flow *flow)
{
    join_attempts(flow, true);
}
