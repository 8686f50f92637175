/* The thread that looks addresses up. */
#include "port/lookup.h"

#include "base/error.h"
#include "base/thread.h"

#include <parcel/store.h>
#include <stdlib.h>

static void look_up(struct lookup *lookup, uint32_t rank)
{
    parcel_error error;
    struct peer *peer = peers_hold_slot(lookup->peers, rank);
    int status =
        job_look_up(lookup->job, rank, PARCEL_FOREVER, lookup->receive, lookup->arg, &error);
    if (status < 0 && lookup->is_running)
        peer_fail(peer, "its address cannot be looked up (see lazy_ranks): %.400s", error.text);
    peer_drop(peer);
}

static void *run(void *arg)
{
    struct lookup *lookup = arg;
    for (size_t done = 0; lookup->is_running;)
        if (sem_wait(&lookup->waiting) == 0 && lookup->is_running)
            look_up(lookup, lookup->ranks[done++]);
    return NULL;
}

int lookup_start(struct lookup *lookup, parcel_error *error)
{
    if ((lookup->ranks = calloc(lookup->job->info.ranks, sizeof *lookup->ranks)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    sem_init(&lookup->waiting, 0, 0);
    lookup->is_running = true;
    int status = thread_start(&lookup->thread, "parcel-lookup", run, lookup, error);
    lookup->is_running = status == 0;
    return status;
}

void lookup_request(struct lookup *lookup, uint32_t rank)
{
    lock_acquire(&lookup->lock);
    if (lookup->is_running) {
        lookup->ranks[lookup->count++] = rank;
        sem_post(&lookup->waiting);
    }
    lock_release(&lookup->lock);
}

void lookup_stop(struct lookup *lookup)
{
    lock_acquire(&lookup->lock);
    bool was_running = atomic_exchange(&lookup->is_running, false);
    lock_release(&lookup->lock);
    if (was_running) {
        parcel_store_abort(lookup->job->store);
        sem_post(&lookup->waiting);
        pthread_join(lookup->thread, NULL);
    }
    free(lookup->ranks);
    lookup->ranks = NULL;
}
