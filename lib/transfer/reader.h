/* Reads what a peer left in its own memory, in pieces that the link can take.
 *
 * A sender that gives up on us hands its buffers back, and no provider can be relied on to stop our
 * reads then. So bytes count only once a later read has found the sender's validity word unbroken.
 * One such read vouches for every fetch before it. */
#pragma once

#include "reliable/types.h"

struct range {
    unsigned char *into;
    struct wire_iov from; /* never empty */
};

struct fetch {
    struct range *ranges; /* used up as they are posted */
    size_t range_count;
    /* The peer is lost. Called first, and perhaps long before `ended`. May be NULL. */
    void (*failed_early)(struct fetch *fetch);
    /* Nothing more will be written. The status is 0 or the peer's. */
    void (*ended)(struct fetch *fetch, int status);

    struct list in_reader;
    size_t reads; /* in flight */
    uint64_t check_needed;
};

/* Parcels that are holding up their stream go ahead of the chunks that handlers asked for. */
enum fetch_priority { FETCH_BLOCKING, FETCH_BACKGROUND };

struct reader;

/* Sets the size of its reads, and their window, as for a network of unknown speed. */
void reader_start_slowly(struct reader *reader, const struct link_traits *traits);
/* Where the sender keeps its validity word, as its latest record says. */
void reader_set_validity(struct stream *stream, struct wire_validity validity);
/* Reads a short range within the call, if the link can. If not, it has to be fetched. */
bool reader_read_now(struct stream *stream, const struct range *range);
/* The peer must be alive. The reads go out when the stream next transmits. */
void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority);
/* Posts the reads that can go now. A fetch may end within this call. */
void reader_pump(struct stream *stream);
void reader_abandon(struct stream *stream);

/* `ranges` must have room for one more. It joins the last if both ends follow on from it. */
static inline void fetch_add_range(struct fetch *fetch, struct range range)
{
    struct range *last = fetch->range_count > 0 ? &fetch->ranges[fetch->range_count - 1] : NULL;
    if (last && last->into + last->from.size == range.into && last->from.key == range.from.key &&
        last->from.address + last->from.size == range.from.address)
        last->from.size += range.from.size;
    else
        fetch->ranges[fetch->range_count++] = range; // NOLINT(*NullDereference): see above
}
