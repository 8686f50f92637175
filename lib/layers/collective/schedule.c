/* Adds steps to a schedule. */
#include "layers/collective/schedule.h"

#include "base/util.h"

#include <stdlib.h>

#define LARGEST_SCRATCH_KEPT (16 * MIB)

void schedule_clear(struct schedule *schedule)
{
    schedule->count = 0;
    schedule->is_short = false;
}

void schedule_trim(struct schedule *schedule)
{
    if (schedule->scratch_size <= LARGEST_SCRATCH_KEPT)
        return;
    free(schedule->scratch);
    schedule->scratch = NULL;
    schedule->scratch_size = schedule->count = 0;
}

unsigned char *schedule_scratch(struct schedule *schedule, size_t size)
{
    if (size >= schedule->scratch_size) {
        free(schedule->scratch);
        schedule->scratch = aligned_alloc(CACHE_LINE, round_up(size + 1, CACHE_LINE));
        schedule->scratch_size = schedule->scratch ? size + 1 : 0;
    }
    schedule->is_short |= !schedule->scratch;
    return schedule->scratch;
}

static void add(struct schedule *schedule, struct step step)
{
    if (unlikely(schedule->count == schedule->capacity)) {
        size_t capacity = 2 * schedule->capacity + 16;
        struct step *steps = realloc(schedule->steps, capacity * sizeof *steps);
        schedule->is_short |= !steps;
        if (!steps)
            return;
        schedule->steps = steps;
        schedule->capacity = capacity;
    }
    schedule->steps[schedule->count++] = step;
}

void schedule_send(struct schedule *schedule, size_t member, const void *from, size_t size)
{
    add(schedule, (struct step){STEP_SEND, .member = member, .from = from, .size = size});
}

void schedule_receive(struct schedule *schedule, size_t member, void *to, size_t size)
{
    add(schedule, (struct step){STEP_RECEIVE, .member = member, .to = to, .size = size});
}

void schedule_wait(struct schedule *schedule, enum step_kind kind)
{
    add(schedule, (struct step){.kind = kind});
}

void schedule_copy(struct schedule *schedule, void *to, const void *from, size_t size)
{
    if (size > 0 && to != from)
        add(schedule, (struct step){STEP_COPY, .to = to, .from = from, .size = size});
}

void schedule_combine(struct schedule *schedule, void *to, const void *left, const void *right,
                      size_t size)
{
    if (size > 0)
        add(schedule,
            (struct step){STEP_COMBINE, .to = to, .from = left, .right = right, .size = size});
}
