/* Keeps the list of sleepers, and rings their bells. */
#include "port/sleepers.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

void sleepers_init(struct sleepers *sleepers, atomic_uint *interested)
{
    *sleepers = (struct sleepers){0};
    sleepers->interested = interested;
    list_init(&sleepers->asleep);
    list_init(&sleepers->spare);
}

void sleepers_destroy(struct sleepers *sleepers)
{
    list_each (struct sleeper, sleeper, &sleepers->spare, node) {
        close(sleeper->bell);
        free(sleeper);
    }
}

static struct sleeper *sleeper_create(void)
{
    struct sleeper *sleeper = calloc(1, sizeof *sleeper);
    if (!sleeper)
        return NULL;
    list_init(&sleeper->node);
    sleeper->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (sleeper->bell >= 0)
        return sleeper;
    free(sleeper);
    return NULL;
}

void sleepers_stock(struct sleepers *sleepers, size_t count)
{
    for (struct sleeper *sleeper; count > 0 && (sleeper = sleeper_create()) != NULL; count--)
        sleepers_give(sleepers, sleeper);
}

struct sleeper *sleepers_take(struct sleepers *sleepers)
{
    lock_acquire(&sleepers->lock);
    struct sleeper *sleeper = list_empty(&sleepers->spare)
                                  ? NULL
                                  : container_of(list_pop(&sleepers->spare), struct sleeper, node);
    lock_release(&sleepers->lock);
    return sleeper ? sleeper : sleeper_create();
}

void sleepers_give(struct sleepers *sleepers, struct sleeper *sleeper)
{
    sleepers_dismiss(sleepers, sleeper);
    lock_acquire(&sleepers->lock);
    list_append(&sleepers->spare, &sleeper->node);
    lock_release(&sleepers->lock);
}

bool sleepers_enlist(struct sleepers *sleepers, struct sleeper *sleeper, struct interest interest,
                     bool may_follow)
{
    lock_acquire(&sleepers->lock);
    sleeper->interest = interest;
    sleeper->may_follow = may_follow;
    list_append(&sleepers->asleep, &sleeper->node);
    sleepers->count++;
    *sleepers->interested += interest.in_callbacks;
    if (may_follow && !sleepers->leader)
        sleepers->leader = sleeper;
    bool follows = may_follow && sleepers->leader != sleeper;
    lock_release(&sleepers->lock);
    return follows;
}

static void strike_off(struct sleepers *sleepers, struct sleeper *sleeper)
{
    list_remove(&sleeper->node);
    sleepers->count--;
    *sleepers->interested -= sleeper->interest.in_callbacks;
}

static void ring(struct sleeper *sleeper)
{
    if (!sleeper->was_rung)
        eventfd_write(sleeper->bell, 1);
    sleeper->was_rung = true;
}

static void silence(struct sleeper *sleeper)
{
    eventfd_t rings;
    if (sleeper->was_rung)
        eventfd_read(sleeper->bell, &rings);
    sleeper->was_rung = sleeper->was_promoted = false;
}

bool sleepers_take_promotion(struct sleepers *sleepers, struct sleeper *sleeper)
{
    lock_acquire(&sleepers->lock);
    bool is_only_that = sleeper->was_promoted && list_linked(&sleeper->node);
    if (is_only_that)
        silence(sleeper);
    lock_release(&sleepers->lock);
    return is_only_that;
}

/* The old leader may be about to run a long handler, and the links must not go unwatched. */
static void pass_the_lead(struct sleepers *sleepers)
{
    sleepers->leader = NULL;
    list_each (struct sleeper, sleeper, &sleepers->asleep, node)
        if (!sleepers->leader && sleeper->may_follow)
            sleepers->leader = sleeper;
    if (!sleepers->leader)
        return;
    sleepers->leader->was_promoted = true;
    ring(sleepers->leader);
}

void sleepers_dismiss(struct sleepers *sleepers, struct sleeper *sleeper)
{
    lock_acquire(&sleepers->lock);
    if (list_linked(&sleeper->node))
        strike_off(sleepers, sleeper);
    if (sleepers->leader == sleeper)
        pass_the_lead(sleepers);
    silence(sleeper);
    lock_release(&sleepers->lock);
}

static bool is_news(const struct sleepers *sleepers, const struct sleeper *sleeper,
                    enum ringing ringing)
{
    const struct interest *interest = &sleeper->interest;
    if (ringing == RING_FOR_CALLBACKS)
        return interest->in_callbacks && (!interest->count || *interest->count >= interest->goal);
    return ringing == RING_ALL || !sleeper->may_follow || sleeper == sleepers->leader;
}

void sleepers_ring_slowly(struct sleepers *sleepers, enum ringing ringing)
{
    lock_acquire(&sleepers->lock);
    list_each (struct sleeper, sleeper, &sleepers->asleep, node)
        if (is_news(sleepers, sleeper, ringing)) {
            strike_off(sleepers, sleeper);
            ring(sleeper);
        }
    lock_release(&sleepers->lock);
}
