/* A NIC holds a region's pages, and not its addresses. So does a pipe that they are spliced into.
 */
#include "strict.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define LARGEST (256 * KIB)

static void open_pipe(int ends[2])
{
    strict_require(pipe2(ends, O_CLOEXEC) == 0 && fcntl(ends[1], F_SETPIPE_SZ, 2 * LARGEST) > 0,
                   "a pipe must hold a region");
}

static void look(const struct region *region)
{
    int copy[2];
    open_pipe(copy);
    strict_require(tee(region->pages[0], copy[1], region->size, 0) == (ssize_t)region->size &&
                       read(copy[0], region->view, region->size) == (ssize_t)region->size,
                   "a region's pages must be readable");
    close(copy[0]);
    close(copy[1]);
}

void strict_hold_pages(struct region *region)
{
    if (!getenv("STRICT_HOLDS_PAGES") || region->size > LARGEST || region->size < 32 * KIB ||
        region->access & (FI_SEND | FI_RECV))
        return;
    strict_require(!(persona->mr_mode & FI_MR_VIRT_ADDR), "a view needs offsets for addresses");
    /* Pinning gives each address a page of its own. */
    uintptr_t offset = (uintptr_t)region->base % (uintptr_t)sysconf(_SC_PAGESIZE);
    madvise(without_const(region->base - offset), region->size + offset, MADV_POPULATE_WRITE);
    open_pipe(region->pages);
    region->view = malloc(region->size);
    strict_require(region->view &&
                       vmsplice(region->pages[1],
                                &(struct iovec){without_const(region->base), region->size}, 1,
                                0) == (ssize_t)region->size,
                   "a region must be mapped");
}

void strict_look_at_pages(struct domain *domain)
{
    list_each (const struct region, region, &domain->regions, in_domain)
        if (region->view && region->access & FI_REMOTE_READ)
            look(region);
}

void strict_check_target(const struct region *region, unsigned char *target, size_t size)
{
    if (!region || !region->view)
        return;
    unsigned char *last = &target[size - 1];
    look(region);
    *last = (unsigned char)~region->view[last - region->base];
    look(region);
    strict_require(region->view[last - region->base] == *last,
                   "a read would go to pages that are no longer mapped there");
}

void strict_free_pages(struct region *region)
{
    if (!region->view)
        return;
    close(region->pages[0]);
    close(region->pages[1]);
    free(region->view);
}
