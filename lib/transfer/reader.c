/* Posts reads, repeats those that fail, and checks the validity word behind them. */
#include "transfer/reader.h"

#include "reliable/stream.h"
#include "reliable/watchdog.h"
#include "transfer/state.h"

enum { MAX_READS = 32, SMALLEST_PIECE = 4096 };
/* Enough to keep a link busy, and little enough that one stream does not delay the others long. */
#define MAX_BYTES (4 * MIB)

struct read {
    struct posted posted;
    struct list in_reader;
    struct stream *stream;
    struct fetch *fetch; /* NULL when it reads the validity word */
    struct range range;
    struct mr *mr;
    struct link_rma rma;
    unsigned attempts;
    uint64_t validity_value;
};

static struct fetch *fetch_at(struct list *node)
{
    return container_of(node, struct fetch, in_reader);
}

void reader_set_validity(struct stream *stream, struct wire_validity validity)
{
    stream->transfer->reader.validity = validity;
}

void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority)
{
    fetch->reads = 0;
    fetch->check_needed = 0;
    list_append(&stream->transfer->reader.waiting[priority], &fetch->in_reader);
    stream_schedule_transmit(stream);
}

/* Until the stream is torn down, a lost peer's fetches wait: teardown tells them that
 * they are doomed. */
static void end_if_finished(struct stream *stream, struct fetch *fetch)
{
    bool is_whole =
        fetch->range_count == 0 && fetch->check_needed <= stream->transfer->reader.checks_passed;
    if (fetch->reads == 0 && (stream_is_torn_down(stream) || is_whole)) {
        list_remove(&fetch->in_reader);
        fetch->ended(fetch, stream_is_torn_down(stream) ? stream->peer->status : 0);
    }
}

static void end_finished_fetches(struct stream *stream)
{
    list_each (node, &stream->transfer->reader.posted)
        end_if_finished(stream, fetch_at(node));
}

/* The fetch's bytes so far will be good once a validity read posted from now on has come back. */
static void require_check(struct reader *reader, struct fetch *fetch)
{
    fetch->check_needed = reader->checks_posted + 1;
    if (fetch->range_count == 0)
        reader->checks_wanted = fetch->check_needed;
}

/* A fetch that has needed a validity read waits for it, or that read could outlast the peer's
 * close. */
static bool is_found_valid(const struct stream *stream, const struct fetch *fetch)
{
    struct link *link = stream->link;
    const struct wire_validity *validity = &stream->transfer->reader.validity;
    uint64_t value = 0;
    return link->methods->peek && fetch->check_needed == 0 &&
           link->methods->peek(link, stream->address, validity->address, validity->key, &value) &&
           value == validity->value;
}

static void read_destroy(struct read *read)
{
    struct stream *stream = read->stream;
    endpoint_deregister(stream->endpoint, read->mr);
    stream_give_memory(stream, read);
}

static void read_retire(struct read *read)
{
    struct reader *reader = &read->stream->transfer->reader;
    lane_count_transfer(read->stream->lane, false);
    watchdog_expect_reads(read->stream, --reader->reads);
    reader->bytes -= read->range.from.size;
    if (read->fetch)
        read->fetch->reads--;
    read_destroy(read);
}

static void read_succeeded(struct read *read)
{
    struct stream *stream = read->stream;
    struct reader *reader = &stream->transfer->reader;
    watchdog_count_read(stream);
    if (!read->fetch && read->validity_value == reader->validity.value)
        reader->checks_passed++;
    else if (!read->fetch)
        peer_fail(stream->peer, "it took its buffers back while they were being read");
    else if (!stream->link->traits.reads_in_order && !is_found_valid(stream, read->fetch))
        require_check(reader, read->fetch);
}

static void read_finish(struct read *read)
{
    struct stream *stream = read->stream;
    struct fetch *fetch = read->fetch;
    if (!stream_is_torn_down(stream))
        read_succeeded(read);
    read_retire(read);
    if (fetch)
        end_if_finished(stream, fetch);
    else
        end_finished_fetches(stream);
}

static void read_ended(struct posted *posted, int status)
{
    struct read *read = container_of(posted, struct read, posted);
    struct stream *stream = read->stream;
    if (status < 0)
        stream_count_link_error(stream, &read->attempts);
    if (status < 0 && !stream_is_torn_down(stream)) {
        lane_count(stream->lane, RETRIES, 1);
        list_append(&stream->transfer->reader.failed, &read->in_reader);
        stream_retry_later(stream);
    } else {
        read_finish(read);
        stream_schedule_transmit(stream);
    }
    stream_drop(stream);
}

/* Returns the link's status. After LINK_DONE, the caller must finish the read. */
static int post(struct read *read)
{
    struct stream *stream = read->stream;
    const struct range *range = &read->range;
    struct link_rma rma = read->rma = (struct link_rma){
        mr_piece(read->mr, range->into, range->from.size), range->from.address, range->from.key};
    int status = stream_has_link_room(stream)
                     ? stream->link->methods->read(stream->link, stream->address, &read->rma, 1,
                                                   &read->posted.op)
                     : PARCEL_EAGAIN;
    if (!stream_link_accepted(stream, status, &stream->transfer->reader.refusals))
        return status;
    if (status != LINK_DONE) {
        stream_track(stream, &read->posted);
        stream_hold(stream);
    }
    lane_count_progress(stream->lane);
    if (read->fetch) {
        lane_count(stream->lane, READS, 1);
        lane_count(stream->lane, BYTES_READ, rma.local.size);
    }
    return status;
}

static void use_up_range(struct stream *stream, struct fetch *fetch, size_t size)
{
    struct reader *reader = &stream->transfer->reader;
    struct range *range = fetch->ranges;
    fetch->reads++;
    range->into += size;
    range->from.address += size;
    range->from.size -= size;
    if (range->from.size == 0) {
        fetch->ranges++;
        fetch->range_count--;
    }
    if (fetch->range_count == 0) {
        list_remove(&fetch->in_reader);
        list_append(&reader->posted, &fetch->in_reader);
    }
    if (stream->link->traits.reads_in_order)
        require_check(reader, fetch);
}

/* With a NULL fetch, it reads the validity word. Returns false if the read was put off. */
static bool start_read(struct stream *stream, struct fetch *fetch, struct range range)
{
    struct reader *reader = &stream->transfer->reader;
    struct read *read = stream_take_memory(stream, sizeof *read);
    if (!read) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return false;
    }
    read->posted.ended = read_ended;
    read->stream = stream;
    read->fetch = fetch;
    read->range = fetch ? range : (struct range){(void *)&read->validity_value, range.from};
    read->attempts = 0;
    int status = endpoint_register_local(stream->endpoint, read->range.into, range.from.size,
                                         LINK_TARGET, &read->mr);
    if (status < 0) {
        /* A low limit on locked memory may still allow smaller pieces. */
        if (reader->reads == 0 && reader->piece_size > SMALLEST_PIECE)
            reader->piece_size /= 2;
        stream_lacks(stream, SHORT_IN_LINK);
    }
    if (status < 0 || (status = post(read)) < 0) {
        read_destroy(read);
        return false;
    }
    lane_count_transfer(stream->lane, true);
    reader->reads++;
    reader->bytes += range.from.size;
    if (fetch)
        use_up_range(stream, fetch, range.from.size);
    else
        reader->checks_posted++;
    if (status == LINK_DONE)
        read_finish(read);
    else
        watchdog_expect_reads(stream, reader->reads);
    return true;
}

static bool post_failed_again(struct stream *stream)
{
    struct reader *reader = &stream->transfer->reader;
    while (!list_empty(&reader->failed)) {
        struct read *read = container_of(reader->failed.next, struct read, in_reader);
        int status = post(read);
        if (status < 0)
            return false;
        list_remove(&read->in_reader);
        if (read->fetch && stream->link->traits.reads_in_order)
            require_check(reader, read->fetch);
        if (status == LINK_DONE)
            read_finish(read);
    }
    return true;
}

static struct fetch *first_waiting(struct reader *reader)
{
    for (int priority = 0; priority < FETCH_PRIORITIES; priority++)
        if (!list_empty(&reader->waiting[priority]))
            return fetch_at(reader->waiting[priority].next);
    return NULL;
}

static bool is_check_due(const struct reader *reader)
{
    return reader->checks_wanted > reader->checks_posted &&
           reader->checks_posted == reader->checks_passed;
}

/* Reads that are done at once are never in flight, so each turn has the same limits too. */
__attribute__((noinline)) static void pump(struct stream *stream)
{
    struct reader *reader = &stream->transfer->reader;
    bool flows = post_failed_again(stream);
    size_t reads = reader->reads;
    size_t bytes = reader->bytes;
    struct fetch *fetch = NULL;
    for (; flows && (fetch = first_waiting(reader)) && reads < MAX_READS && bytes < MAX_BYTES;
         reads++) {
        struct range piece = *fetch->ranges;
        piece.from.size = min_u64(piece.from.size, reader->piece_size);
        bytes += piece.from.size;
        flows = start_read(stream, fetch, piece);
    }
    if (is_check_due(reader))
        start_read(stream, NULL,
                   (struct range){.from = {sizeof reader->validity.value, reader->validity.address,
                                           reader->validity.key}});
    if (flows && fetch && reader->reads == 0)
        stream_schedule_transmit(stream);
}

void reader_pump(struct stream *stream)
{
    struct reader *reader = &stream->transfer->reader;
    if (unlikely(first_waiting(reader) || !list_empty(&reader->failed) || is_check_due(reader)))
        pump(stream);
}

void reader_abandon(struct stream *stream)
{
    struct reader *reader = &stream->transfer->reader;

    while (!list_empty(&reader->failed))
        read_retire(container_of(list_pop(&reader->failed), struct read, in_reader));
    for (int priority = 0; priority < FETCH_PRIORITIES; priority++)
        while (!list_empty(&reader->waiting[priority]))
            list_append(&reader->posted, list_pop(&reader->waiting[priority]));
    list_each (node, &reader->posted)
        if (fetch_at(node)->doomed)
            fetch_at(node)->doomed(fetch_at(node));
    end_finished_fetches(stream);
}
