/* Shared windows lie in segments: files in memory, which peers on this host map. Each segment is as
 * large as all the others, so that any number of windows take only a few descriptors.
 *
 * A mapping cannot be taken away from a peer. So no place in a segment is ever used twice, and a
 * revocation that finds a writer moves the *target* to a copy at the same address. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "layers/rma/state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SMALLEST_SEGMENT (16 * MIB)
#define MOVED_AT_ONCE (4 * MIB)
#define TIME_TO_FINISH_WRITING (20 * MILLISECOND)

struct segment {
    unsigned char *base;
    size_t size, used;
    size_t windows;
    int file;
    uint32_t serial;
};

uint64_t segments_owner(parcel_port *port)
{
    struct lane *lane = port->context.lanes;
    lane_lock(lane);
    const struct link *link = lane->endpoints[TRANSPORT_LOCAL].link;
    uint64_t mark = link ? hash_bytes(link->name, link->name_size) : 0;
    lane_unlock(lane);
    return mark;
}

static size_t room_of(const parcel_window *window)
{
    return round_up(window->key.size, rma_page_size());
}

static void destroy_if_unused(struct rma *rma, struct segment *segment)
{
    if (!segment || segment->windows > 0 || segment == rma->newest_segment)
        return;
    rma->segment_bytes -= segment->size;
    munmap(segment->base, segment->size);
    close_if_open(segment->file);
    free(segment);
}

void segments_close(struct rma *rma)
{
    struct segment *newest = rma->newest_segment;
    rma->newest_segment = NULL;
    destroy_if_unused(rma, newest);
}

static bool add_segment(struct rma *rma, size_t room)
{
    size_t page = rma_page_size();
    segments_close(rma);
    size_t size = max_u64(max_u64(SMALLEST_SEGMENT, rma->segment_bytes),
                          round_up(room + room / 16, page) + 2 * page);
    struct segment *segment = malloc(sizeof *segment);
    if (!segment)
        return false;
    *segment = (struct segment){.size = size,
                                .used = round_up(size / page * sizeof(struct rma_header), page),
                                .serial = ++rma->segments_made};
    if ((segment->base = shared_file_create(RMA_FILE_LABEL, size, &segment->file)) == NULL) {
        free(segment);
        return false;
    }
    rma->newest_segment = segment;
    rma->segment_bytes += size;
    return true;
}

bool segments_place(parcel_window *window)
{
    struct rma *rma = window->rma;
    struct segment *segment = rma->newest_segment;
    if ((!segment || room_of(window) > segment->size - segment->used) &&
        !add_segment(rma, room_of(window)))
        return false;
    segment = window->segment = rma->newest_segment;
    window->key.pid = (uint64_t)getpid();
    window->key.file = (uint32_t)segment->file;
    window->key.serial = segment->serial;
    window->key.owner = segments_owner(rma->port);
    window->key.offset = segment->used;
    window->memory = segment->base + segment->used;
    window->header = rma_header_in(segment->base, segment->used);
    window->header->key = window->key;
    window->header->is_open = true;
    segment->used += room_of(window);
    segment->windows++;
    return true;
}

/* The peers' mappings would otherwise keep them for as long as they liked. */
static void free_pages(const struct segment *segment, size_t offset, size_t size)
{
    fallocate(segment->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset,
              (off_t)size);
}

/* A header of zeroes is closed too. */
static void free_header(const parcel_window *window)
{
    size_t page = rma_page_size();
    size_t count = page / sizeof *window->header;
    size_t first = window->key.offset / page / count * count;
    const struct rma_header *headers = rma_header_in(window->segment->base, first * page);
    window->header->is_open = false;
    window->header->key.id = 0;
    for (size_t i = 0; i < count; i++)
        if (headers[i].key.id != 0)
            return;
    if ((first + count) * page <= window->segment->used)
        free_pages(window->segment, first * sizeof *headers, page);
}

void segments_remove(parcel_window *window)
{
    free_header(window);
    free_pages(window->segment, window->key.offset, room_of(window));
    if (window->copy)
        madvise(window->memory, window->moved, MADV_DONTNEED);
    if (window->copy && window->moved < room_of(window))
        munmap(window->copy + window->moved, room_of(window) - window->moved);
    window->segment->windows--;
    destroy_if_unused(window->rma, window->segment);
}

/* ---- Revocation ---- */

/* A large window may be mostly holes, which must stay so. Returns how far the next data are. */
static size_t copy_what_was_touched(parcel_window *window, size_t end)
{
    off_t start = (off_t)window->key.offset;
    for (size_t at = window->moved;;) {
        off_t data = lseek(window->segment->file, start + (off_t)at, SEEK_DATA);
        at = data < 0 ? room_of(window) : min_u64((size_t)(data - start), room_of(window));
        if (at >= end)
            return at;
        memcpy(window->copy + at, window->memory + at, rma_page_size());
        at += rma_page_size();
    }
}

/* A store that the copy misses is reported to its origin as failed, since the window is closed. */
static int move_part(parcel_window *window, parcel_error *error)
{
    if (!window->copy) {
        void *copy = mmap(NULL, room_of(window), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (copy == MAP_FAILED)
            return fail_errno(error, PARCEL_ENOMEM,
                              "cannot copy the window out of its peers' reach");
        window->copy = copy;
    }
    size_t end =
        copy_what_was_touched(window, min_u64(window->moved + MOVED_AT_ONCE, room_of(window)));
    size_t size = end - window->moved;
    if (mremap(window->copy + window->moved, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
               window->memory + window->moved) == MAP_FAILED)
        return fail_errno(error, PARCEL_ENOMEM, "cannot move the window out of its peers' reach");
    free_pages(window->segment, window->key.offset + window->moved, size);
    window->moved = end;
    return 0;
}

static bool may_be_written(const struct rma_header *header)
{
    return header->writers > 0 || header->busy_remotes > 0;
}

int segments_withdraw(parcel_window *window, uint64_t deadline, parcel_error *error)
{
    uint64_t patience = min_u64(deadline, clock_now() + TIME_TO_FINISH_WRITING);
    while (!window->copy && window->header->writers > 0 && clock_now() < patience)
        nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    for (bool is_first = true; may_be_written(window->header) && window->moved < room_of(window);
         is_first = false) {
        if (!is_first && clock_now() >= deadline)
            return fail(error, PARCEL_ETIMEDOUT,
                        "timed out moving the window out of the reach of a peer that may be in the "
                        "middle of a write");
        if (move_part(window, error) < 0)
            return PARCEL_ENOMEM;
    }
    return 0;
}
