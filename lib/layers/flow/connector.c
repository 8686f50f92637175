/* parcel_connect blocks, and a frozen member takes its whole time-out. So each attempt has a thread
 * of its own, and holds up neither the others nor the watcher. */
#include "base/error.h"
#include "base/thread.h"
#include "layers/flow/producer.h"

#define LONGEST_ATTEMPT SECOND
#define TIME_TO_RETRY (500 * MILLISECOND)

static void give_up(struct connection *connection, const char *why)
{
    fail(&connection->error, PARCEL_EPEER, "member \"%s\" was never reached: %s", connection->name,
         why);
    connection->is_lost = connection->flow->has_lost_a_connection = true;
}

/* One that was lost stays out of its groups until it has been reached again. */
static void note_attempt(struct connection *connection, int status, const char *why)
{
    if (status == 0) {
        fail(&connection->error, 0, "its port has no room");
    } else if (status == PARCEL_ETIMEDOUT && connection->error.code != PARCEL_EPEER &&
               clock_now() >= connection->give_up_at) {
        give_up(connection, why);
    } else if (connection->error.code != PARCEL_EPEER) {
        fail(&connection->error, status == PARCEL_ETIMEDOUT ? PARCEL_EAGAIN : PARCEL_EREFUSED, "%s",
             why);
    }
}

static void *run_attempt(void *arg)
{
    struct connection *connection = arg;
    parcel_flow *flow = connection->flow;
    parcel_peer peer = PARCEL_NO_PEER;
    parcel_error error;
    uint64_t deadline = clock_now() + LONGEST_ATTEMPT;
    if (connection->give_up_at > clock_now())
        deadline = min_u64(deadline, connection->give_up_at);
    int status = parcel_connect(flow->port, connection->record.address, PARCEL_NO_PROGRESS, &peer,
                                milliseconds_until(deadline), &error);
    flow_lock(flow);
    connection->is_connecting = false;
    connection->peer = status == 0 ? peer : PARCEL_NO_PEER;
    connection->retry_at = clock_now() + TIME_TO_RETRY;
    note_attempt(connection, status, error.text);
    if (status != PARCEL_ETIMEDOUT)
        room_note_change(flow);
    senders_review(flow);
    flow_unlock(flow);
    flow_wake(flow);
    return NULL;
}

/* With no thread to spare, it is left for later. */
static void start_attempt(parcel_flow *flow, struct connection *connection)
{
    parcel_error error;
    connection->retry_at = clock_now() + TIME_TO_RETRY;
    if (connection->give_up_at == 0)
        connection->give_up_at = flow->peer_timeout ? clock_now() + flow->peer_timeout : NEVER;
    if (thread_start(&connection->thread, "parcel-connect", run_attempt, connection, &error) == 0) {
        connection->users++;
        connection->is_connecting = true;
        list_append(&flow->attempts, &connection->in_attempts);
    } else if (connection->error.code == PARCEL_EAGAIN) {
        fail(&connection->error, PARCEL_EAGAIN, "%s", error.text);
    }
}

static void join_attempts(parcel_flow *flow, bool waits)
{
    flow_lock(flow);
    list_each (struct connection, connection, &flow->attempts, in_attempts) {
        if (connection->is_connecting && !waits)
            continue;
        flow_unlock(flow);
        pthread_join(connection->thread, NULL);
        flow_lock(flow);
        list_remove(&connection->in_attempts);
        connection->users--;
        senders_collect(flow);
    }
    flow_unlock(flow);
}

uint64_t connector_poll(parcel_flow *flow)
{
    join_attempts(flow, false);
    flow_lock(flow);
    uint64_t now = clock_now();
    uint64_t due = NEVER;
    list_each (struct connection, connection, &flow->connections, in_flow) {
        if (connection->peer != PARCEL_NO_PEER || connection->users == 0 ||
            list_linked(&connection->in_attempts) || flow->error.code != 0)
            continue;
        if (connection->retry_at <= now)
            start_attempt(flow, connection);
        due = min_u64(due, connection->retry_at);
    }
    flow_unlock(flow);
    return list_empty(&flow->attempts) ? due : min_u64(due, now + TIME_TO_RETRY);
}

void connector_stop(parcel_flow *flow)
{
    join_attempts(flow, true);
    flow_lock(flow);
    list_each (struct connection, connection, &flow->connections, in_flow)
        if (connection->error.code == PARCEL_EAGAIN && connection->peer == PARCEL_NO_PEER)
            give_up(connection, "it had not been reached when the store was lost");
    senders_review(flow);
    flow_unlock(flow);
    flow_wake(flow);
}
