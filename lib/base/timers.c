/* Keeps the heap in order. */
#include "base/timers.h"

#include <stdlib.h>

bool timers_reserve(struct timers *timers, size_t count)
{
    if (count < timers->capacity)
        return true;
    struct timer **heap = realloc(timers->heap, 2 * (count + 1) * sizeof(struct timer *));
    if (!heap)
        return false;
    timers->heap = heap;
    timers->capacity = 2 * (count + 1);
    return true;
}

static void put(struct timers *timers, struct timer *timer, size_t place)
{
    timers->heap[place] = timer;
    timer->place = place;
}

/* Puts the timer in the hole at `place`, or wherever above or below it belongs. */
static void settle(struct timers *timers, struct timer *timer, size_t place)
{
    struct timer **heap = timers->heap;
    for (; place > 1 && heap[place / 2]->due > timer->due; place /= 2)
        put(timers, heap[place / 2], place);
    for (size_t child; (child = 2 * place) <= timers->count; place = child) {
        child += child < timers->count && heap[child + 1]->due < heap[child]->due;
        if (heap[child]->due >= timer->due)
            break;
        put(timers, heap[child], place);
    }
    put(timers, timer, place);
}

void timers_set(struct timers *timers, struct timer *timer, uint64_t due)
{
    timer->due = due;
    settle(timers, timer, ++timers->count);
}

void timers_clear(struct timers *timers, struct timer *timer)
{
    if (timer->place == 0)
        return;
    struct timer *last = timers->heap[timers->count--];
    if (last != timer)
        settle(timers, last, timer->place);
    timer->place = 0;
}

void timers_destroy(struct timers *timers)
{
    free(timers->heap);
}
