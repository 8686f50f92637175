/* The watch on unmapped memory. */
#include "base/unmaps.h"
#include "base/util.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE (256 * KIB)

static struct unmaps *unmaps;
static uint64_t seen;

static void open_or_skip(void)
{
    if ((unmaps = unmaps_open()) == NULL)
        cr_skip_test("this kernel gives no userfaultfd that tells of every change");
}

static char *map(void *at, int flags, int file)
{
    char *memory = mmap(at, SIZE, PROT_READ | PROT_WRITE, flags | (at ? MAP_FIXED : 0), file, 0);
    cr_assert(memory != MAP_FAILED);
    return memory;
}

static char *map_and_watch(void *at)
{
    char *memory = map(at, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    cr_assert(unmaps_watch(unmaps, (uintptr_t)memory + 1, SIZE - 1));
    return memory;
}

static void clear_if_changed(void *arg, uintptr_t start, uintptr_t end)
{
    uintptr_t *address = arg;
    *address = *address >= start && *address < end ? 0 : *address;
}

static bool may_be_trusted(const char *memory)
{
    uintptr_t address = (uintptr_t)memory;
    return unmaps_catch_up(unmaps, &seen, clear_if_changed, &address) && address != 0;
}

/* The same as in the other suites: Criterion leaks when unequal time-outs run side by side. */
TestSuite(unmaps, .timeout = 120);

Test(unmaps, tells_of_every_way_to_lose_pages)
{
    open_or_skip();
    char *memory = map_and_watch(NULL);
    char *other = map_and_watch(NULL);
    memory[0] = 1;
    cr_assert(madvise(other, SIZE, MADV_DONTNEED) == 0 && may_be_trusted(memory));
    cr_assert(!unmaps_may_be_dropping(unmaps, (uintptr_t)memory, SIZE));
    cr_assert(madvise(memory, SIZE, MADV_DONTNEED) == 0 && !may_be_trusted(memory));
    cr_assert(unmaps_may_be_dropping(unmaps, (uintptr_t)memory, SIZE));
    cr_assert(may_be_trusted(memory) && !may_be_trusted(map_and_watch(memory)));
    cr_assert(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, other) == other);
    cr_assert(!may_be_trusted(memory));
    cr_assert(munmap(other, SIZE) == 0 && !may_be_trusted(other));
    memory = map_and_watch(NULL);
    other = map_and_watch(NULL);
    madvise(memory, SIZE, MADV_DONTNEED);
    for (int count = 0; count < 5000; count++)
        madvise(other, SIZE, MADV_DONTNEED);
    cr_assert(!may_be_trusted(memory), "it forgot a change that it had no room for");
    unmaps_close(unmaps);
    cr_assert(munmap(memory, SIZE) == 0, "which would wait for ever for a reader");
}

Test(unmaps, refuses_memory_that_a_file_could_take_back)
{
    open_or_skip();
    int file = memfd_create("test", MFD_CLOEXEC);
    cr_assert(ftruncate(file, SIZE) == 0);
    cr_assert(!unmaps_watch(unmaps, (uintptr_t)map(NULL, MAP_SHARED, file), SIZE));
    cr_assert(!unmaps_watch(unmaps, (uintptr_t)map(NULL, MAP_PRIVATE, file), SIZE));
    cr_assert(!unmaps_watch(unmaps, (uintptr_t)map(NULL, MAP_SHARED | MAP_ANONYMOUS, -1), SIZE));
    char *holed = map(NULL, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    munmap(holed + SIZE / 4, SIZE / 4);
    cr_assert(!unmaps_watch(unmaps, (uintptr_t)holed, SIZE));
    unmaps_close(unmaps);
}

static char *_Atomic to_drop;

static void *drop_pages(void *count)
{
    for (int left = *(int *)count; left > 0; left--) {
        char *memory;
        while ((memory = atomic_exchange(&to_drop, NULL)) == NULL)
            sched_yield();
        map(memory, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    }
    return NULL;
}

/* The new pages can be seen before the thread that mapped them has told of it. */
Test(unmaps, is_not_trusted_while_another_thread_is_unmapping)
{
    int count = 300;
    pthread_t thread;
    open_or_skip();
    char *memory = map_and_watch(NULL);
    cr_assert(pthread_create(&thread, NULL, drop_pages, &count) == 0);
    for (int turn = 0; turn < count; turn++) {
        cr_assert(unmaps_watch(unmaps, (uintptr_t)memory, SIZE));
        while (!may_be_trusted(memory))
            sched_yield();
        *(volatile char *)memory = 1;
        to_drop = memory;
        while (*(volatile char *)memory == 1)
            sched_yield();
        cr_assert(!may_be_trusted(memory));
    }
    pthread_join(thread, NULL);
    unmaps_close(unmaps);
}
