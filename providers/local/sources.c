/* Maps a peer's pool as far as it is read, and copies from there or across. */
#include "local/sources.h"

#include <string.h>
#include <sys/mman.h>

struct link_rma read_part_take(struct read_part *part, size_t most)
{
    for (; part->from >= part->segments->local.size; part->segments++, part->count--) {
        part->from -= part->segments->local.size;
        part->to -= part->segments->local.size;
    }
    struct link_rma taken = *part->segments;
    taken.local.data = (unsigned char *)taken.local.data + part->from;
    taken.local.size = min_u64(min_u64(taken.local.size, part->to) - part->from, most);
    taken.address += part->from;
    part->from += taken.local.size;
    return taken;
}

const unsigned char *sources_map_more(struct inbound *inbound, uint64_t address, size_t size)
{
    uint64_t offset = address - inbound->pool_address;
    if (size > inbound->pool_size - offset)
        return NULL;
    uint64_t wanted = min_u64(UINT64_C(1) << log2_ceil(offset + size), inbound->pool_size);
    void *moved = mremap(inbound->pool, inbound->pool_mapped, wanted, MREMAP_MAYMOVE);
    if (moved == MAP_FAILED)
        return NULL;
    inbound->pool = moved;
    inbound->pool_mapped = wanted;
    return inbound->pool + offset;
}

bool sources_are_mapped(struct inbound *inbound, const struct link_rma *segments, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!sources_mapping(inbound, segments[i].address, segments[i].local.size))
            return false;
    return true;
}

int sources_copy(struct inbound *inbound, struct read_part part)
{
    struct iovec targets[LINK_MAX_SEGMENTS];
    struct iovec sources[LINK_MAX_SEGMENTS];
    size_t count = 0;
    size_t size = 0;
    while (part.from < part.to) {
        struct link_rma next = read_part_take(&part, SIZE_MAX);
        const unsigned char *mapping = sources_mapping(inbound, next.address, next.local.size);
        if (mapping) {
            memcpy(next.local.data, mapping, next.local.size);
            continue;
        }
        targets[count] = (struct iovec){next.local.data, next.local.size};
        // NOLINTNEXTLINE(*-int-to-ptr): it is another process's
        sources[count++] = (struct iovec){(void *)(uintptr_t)next.address, next.local.size};
        size += next.local.size;
    }
    ssize_t got = count > 0 ? process_vm_readv(inbound->pid, targets, count, sources, count, 0) : 0;
    return got == (ssize_t)size ? 0 : got < 0 ? errno : EFAULT;
}
