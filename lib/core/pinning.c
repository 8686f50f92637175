/* Decides how a fetch's own memory is reached on a link that pins it: by a registration of all its
 * ranges, or of one, or by a copy through the pool. */
#include "core/receive.h"

/* Ranges are pinned together, gaps and all, if they fill this much of their span. */
enum { SPARSEST_SPAN = 8 };

static unsigned access_for(const struct fetch *fetch)
{
    return fetch->kind == LINK_PUT ? LINK_SOURCE : LINK_TARGET;
}

bool pinning_is_done(const struct fetch *fetch)
{
    return mr_covers(fetch->mr, fetch->ranges->into, fetch->ranges->from.size, access_for(fetch));
}

static bool lacks_mr(const struct stream *stream, const struct fetch *fetch)
{
    return !pinning_is_done(fetch) && !pool_contains(stream->lane->cache.pool, fetch->ranges->into);
}

/* Empty if the next range had better be copied. */
static struct span span_to_pin(const struct stream *stream, struct fetch *fetch)
{
    size_t least = endpoint_least_to_pin(stream->endpoint);
    struct span next = {fetch->ranges->into, fetch->ranges->from.size};
    unsigned char *start = next.base;
    uintptr_t end = 0;
    size_t size = 0;
    for (size_t i = 0; fetch->pins == PINS_SPANS && i < fetch_ranges_to_move(stream, fetch); i++) {
        const struct range *range = &fetch->ranges[i];
        start = (uintptr_t)range->into < (uintptr_t)start ? range->into : start;
        end = max_u64(end, (uintptr_t)range->into + range->from.size);
        size += range->from.size;
    }
    if (size >= least && size > next.size && (end - (uintptr_t)start) / SPARSEST_SPAN <= size)
        return (struct span){start, end - (uintptr_t)start};
    fetch->pins = fetch->pins == PINS_SPANS ? PINS_RANGES : fetch->pins;
    return fetch->pins == PINS_RANGES && next.size >= least ? next : (struct span){0};
}

static void replace_mr(struct stream *stream, struct fetch *fetch, struct mr *mr)
{
    endpoint_deregister(stream->endpoint, fetch->mr);
    fetch->mr = mr;
}

bool pinning_find(struct stream *stream, struct fetch *fetch)
{
    const struct range *next = fetch->ranges;
    if (!lacks_mr(stream, fetch) || fetch_ranges_to_move(stream, fetch) == 0)
        return true;
    replace_mr(stream, fetch,
               endpoint_find(stream->endpoint, next->into, next->from.size, access_for(fetch)));
    if (fetch->mr || span_to_pin(stream, fetch).size == 0)
        return true;
    if (!stream->reader.registering) {
        list_append_once(&stream->lane->to_register, &stream->in_register);
        stream->lane->work |= WORK_REGISTER;
    }
    return false;
}

void pinning_register(struct stream *stream, struct fetch *fetch)
{
    struct span span = lacks_mr(stream, fetch) ? span_to_pin(stream, fetch) : (struct span){0};
    unsigned access = access_for(fetch) | (fetch->pins == PINS_SPANS ? MR_HAS_GAPS : 0U);
    struct mr *mr = NULL;
    if (span.size == 0)
        return;
    if (endpoint_register(stream->endpoint, span.base, span.size, access, &mr) < 0)
        fetch->pins = fetch->pins == PINS_SPANS ? PINS_RANGES : PINS_NOTHING;
    replace_mr(stream, fetch, mr);
}

bool pinning_must_stage(const struct stream *stream, const struct fetch *fetch)
{
    return fetch && pinning_is_needed(stream) && lacks_mr(stream, fetch);
}
