/* Posts receive buffers, and keeps the spares. */
#include "base/error.h"
#include "ofi/state.h"

#include <sys/mman.h>

/* Spares are posted once the core holds more than this many of the receives wanted. */
enum { RECEIVES_OF_SLACK = 2 };

/* The extra line keeps the buffers' headers out of one set of the processor's cache. */
static size_t stride_of(const struct ofi_link *ofi)
{
    return round_up(ofi->link.traits.packet_size, CACHE_LINE) + CACHE_LINE;
}

static void *map(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, size, MADV_DONTDUMP);
    return memory;
}

static struct receive_buffer *receive_at(struct list *node)
{
    return container_of(node, struct receive_buffer, packet.node);
}

void receives_post_again(struct ofi_link *ofi, struct receive_buffer *receive)
{
    long result = fi_recv(ofi->ep, receive->packet.data, ofi->link.traits.packet_size,
                          ofi->buffers_mr.descriptor, FI_ADDR_UNSPEC, &receive->context);
    if (unlikely(result == -FI_EAGAIN || result == -FI_ENOMEM))
        list_append(&ofi->unposted, &receive->packet.node);
    else if (unlikely(result < 0))
        ofi_break(ofi, "fi_recv", result);
}

void receives_post_those_put_off(struct ofi_link *ofi)
{
    struct list waiting;
    list_move(&waiting, &ofi->unposted);
    while (!list_empty(&waiting))
        receives_post_again(ofi, receive_at(list_pop(&waiting)));
}

/* NULL if the core has them all. */
static struct receive_buffer *take_spare(struct ofi_link *ofi)
{
    if (!list_empty(&ofi->spares))
        return receive_at(list_pop(&ofi->spares));
    if (ofi->receives_used == ofi->receive_count)
        return NULL;
    struct receive_buffer *receive = &ofi->receives[ofi->receives_used];
    receive->packet.data = ofi->buffers + ofi->receives_used++ * stride_of(ofi);
    return receive;
}

static void post_spares(struct ofi_link *ofi)
{
    for (struct receive_buffer *spare;
         ofi->receives_posted < ofi->receives_wanted && (spare = take_spare(ofi)) != NULL;
         ofi->receives_posted++)
        receives_post_again(ofi, spare);
}

void receives_count_filled(struct ofi_link *ofi, size_t count)
{
    ofi->receives_posted -= count;
    if (unlikely(ofi->receives_posted + RECEIVES_OF_SLACK < ofi->receives_wanted))
        post_spares(ofi);
}

void receives_recycle(struct ofi_link *ofi, struct receive_buffer *receive)
{
    if (ofi->receives_posted >= ofi->receives_wanted) {
        list_prepend(&ofi->spares, &receive->packet.node);
        return;
    }
    ofi->receives_posted++;
    receives_post_again(ofi, receive);
}

/* Posted buffers are filled in turn, so a few stay in the cache where many would not. */
void ofi_expect_peers(struct ofi_link *ofi, size_t count)
{
    ofi->receives_wanted = ofi->profile->is_connected && !ofi->profile->is_hardware
                               ? min_u64(2 * (size_t)RECEIVES_OF_SLACK + count, ofi->receive_count)
                               : ofi->receive_count;
    post_spares(ofi);
}

int receives_open(struct ofi_link *ofi)
{
    ofi->buffers = map(ofi->receive_count * stride_of(ofi));
    ofi->receives = map(ofi->receive_count * sizeof *ofi->receives);
    if (!ofi->buffers || !ofi->receives)
        return fail_errno(&ofi->link.trouble, PARCEL_ENOMEM, "cannot map receive buffers");
    int status = ofi->link.traits.needs_local_mr
                     ? ofi_register_for(ofi, ofi->buffers, ofi->receive_count * stride_of(ofi),
                                        FI_RECV, &ofi->buffers_mr, &ofi->link.trouble)
                     : 0;
    if (status == 0)
        ofi_expect_peers(ofi, 0);
    return ofi->is_broken ? ofi->link.trouble.code : status;
}

void receives_close(struct ofi_link *ofi)
{
    if (ofi->buffers)
        munmap(ofi->buffers, ofi->receive_count * stride_of(ofi));
    if (ofi->receives)
        munmap(ofi->receives, ofi->receive_count * sizeof *ofi->receives);
}
