/* Counts allocations, and fails some. The linker sends the program's calls here (--wrap). */
#include "sim.h"

#include <malloc.h>
#include <stdlib.h>

struct allocations allocations;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker chooses these names
void *__real_malloc(size_t size);
void *__real_calloc(size_t number, size_t size);
void *__real_realloc(void *block, size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);
void __real_free(void *block);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t number, size_t size);
void *__wrap_realloc(void *block, size_t size);
void *__wrap_aligned_alloc(size_t alignment, size_t size);
char *__wrap_strdup(const char *text);
void __wrap_free(void *block);

static bool is_refused(void)
{
    bool refused = allocations.is_fallible && chance(world.weather.allocation_failure);
    allocations.calls++;
    world.allocations_failed += refused;
    return refused;
}

static void *count(void *block, int change)
{
    if (block) {
        allocations.blocks += change;
        allocations.bytes += change * (int64_t)malloc_usable_size(block);
    }
    return block;
}

void *__wrap_malloc(size_t size)
{
    return is_refused() ? NULL : count(__real_malloc(size), 1);
}

void *__wrap_calloc(size_t number, size_t size)
{
    return is_refused() ? NULL : count(__real_calloc(number, size), 1);
}

void *__wrap_realloc(void *block, size_t size)
{
    return is_refused() ? NULL : count(__real_realloc(count(block, -1), size), 1);
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    return is_refused() ? NULL : count(__real_aligned_alloc(alignment, size), 1);
}

char *__wrap_strdup(const char *text)
{
    char *copy = __wrap_malloc(strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

void __wrap_free(void *block)
{
    __real_free(count(block, -1));
}

void *sim_allocate(size_t size)
{
    void *block = count(__real_calloc(1, size), 1);
    REQUIRE(block, "the simulator is out of memory");
    return block;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*)
