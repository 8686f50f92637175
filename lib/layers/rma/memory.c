/* Takes it from a shared segment, from the heap, or from the kernel. */
#include "layers/rma/memory.h"

#include "base/error.h"
#include "layers/rma/segments.h"

#include <stdlib.h>
#include <sys/mman.h>

#define SMALLEST_SPARSE (64 * MIB) /* which may be larger than the heap would allow */

static void *map_sparse(size_t size)
{
    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return block == MAP_FAILED ? NULL : block;
}

/* Zeroed, and untouched until it is used. */
int window_allocate_memory(parcel_window *window, parcel_error *error)
{
    size_t size = window->key.size;
    if (window->key.access & PARCEL_RMA_SHARED && size > 0 && segments_place(window))
        return 0;
    size_t alignment = size < rma_page_size() ? CACHE_LINE : rma_page_size();
    unsigned char *block = size < SMALLEST_SPARSE ? calloc(1, size + alignment) : map_sparse(size);
    if (!block)
        return fail_errno(error, PARCEL_ENOMEM, "cannot allocate the window");
    window->allocation = block;
    window->memory = block + -(uintptr_t)block % alignment;
    return 0;
}

void window_free_memory(parcel_window *window)
{
    if (window->segment)
        segments_remove(window);
    else if (window->key.size < SMALLEST_SPARSE)
        free(window->allocation);
    else if (window->allocation)
        munmap(window->allocation, window->key.size);
}
