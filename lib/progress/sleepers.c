/* Keeps the list of sleepers, and rings their bells. */
#include "progress/sleepers.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static struct sleeper *sleeper_at(struct list *node)
{
    return container_of(node, struct sleeper, node);
}

void sleepers_init(struct sleepers *sleepers)
{
    *sleepers = (struct sleepers){0};
    list_init(&sleepers->asleep);
    list_init(&sleepers->spare);
}

void sleepers_destroy(struct sleepers *sleepers)
{
    list_each (node, &sleepers->spare) {
        close(sleeper_at(node)->bell);
        free(sleeper_at(node));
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
    struct sleeper *sleeper =
        list_empty(&sleepers->spare) ? NULL : sleeper_at(list_pop(&sleepers->spare));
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

void sleepers_enlist(struct sleepers *sleepers, struct sleeper *sleeper, bool has_condition)
{
    lock_acquire(&sleepers->lock);
    if (!list_linked(&sleeper->node)) {
        sleeper->has_condition = has_condition;
        list_append(&sleepers->asleep, &sleeper->node);
        sleepers->count++;
        sleepers->with_conditions += has_condition;
    }
    lock_release(&sleepers->lock);
}

static void strike_off(struct sleepers *sleepers, struct sleeper *sleeper)
{
    list_remove(&sleeper->node);
    sleepers->count--;
    sleepers->with_conditions -= sleeper->has_condition;
}

void sleepers_dismiss(struct sleepers *sleepers, struct sleeper *sleeper)
{
    eventfd_t rings;
    lock_acquire(&sleepers->lock);
    if (list_linked(&sleeper->node))
        strike_off(sleepers, sleeper);
    if (sleeper->was_rung)
        eventfd_read(sleeper->bell, &rings);
    sleeper->was_rung = false;
    lock_release(&sleepers->lock);
}

void sleepers_ring_slowly(struct sleepers *sleepers, bool all)
{
    lock_acquire(&sleepers->lock);
    list_each (node, &sleepers->asleep) {
        struct sleeper *sleeper = sleeper_at(node);
        if (!all && !sleeper->has_condition)
            continue;
        strike_off(sleepers, sleeper);
        sleeper->was_rung = true;
        eventfd_write(sleeper->bell, 1);
    }
    lock_release(&sleepers->lock);
}
