/* Posts reads, repeats those that fail, and checks the validity word behind them. */
#include "engine/reader.h"

#include "engine/stream.h"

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
    unsigned attempts;
    uint64_t validity_value;
};

static struct fetch *fetch_at(struct list *node)
{
    return container_of(node, struct fetch, in_reader);
}

void reader_init(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    for (int priority = 0; priority < FETCH_PRIORITIES; priority++)
        list_init(&reader->waiting[priority]);
    list_init(&reader->posted);
    list_init(&reader->failed);
    reader->piece_size = stream->endpoint->link->traits.read_size;
}

void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority)
{
    fetch->reads = 0;
    fetch->check_needed = 0;
    list_append(&stream->reader.waiting[priority], &fetch->in_reader);
    stream_schedule_transmit(stream);
}

/* Until the stream is torn down, a lost peer's fetches wait: teardown tells them that
 * they are doomed. */
static void end_if_finished(struct stream *stream, struct fetch *fetch)
{
    bool is_whole = fetch->range_count == 0 && fetch->check_needed <= stream->reader.checks_passed;
    if (fetch->reads == 0 && (stream->is_torn_down || is_whole)) {
        list_remove(&fetch->in_reader);
        fetch->ended(fetch, stream->is_torn_down ? stream->peer->status : 0);
    }
}

static void end_finished_fetches(struct stream *stream)
{
    list_each (node, &stream->reader.posted)
        end_if_finished(stream, fetch_at(node));
}

/* The fetch's bytes so far will be good once a validity read posted from now on has come back. */
static void require_check(struct reader *reader, struct fetch *fetch)
{
    fetch->check_needed = reader->checks_posted + 1;
    if (fetch->range_count == 0)
        reader->checks_wanted = fetch->check_needed;
}

static bool is_down_to_one_read(const struct reader *reader)
{
    return reader->reads == 1 && list_empty(&reader->waiting[FETCH_BLOCKING]) &&
           list_empty(&reader->waiting[FETCH_BACKGROUND]);
}

/* Only a lone read peeks: in a stream, one validity read serves many, and its pass lets other
 * streams in. A fetch that has needed a validity read waits for it, or that read could outlast the
 * peer's close. */
static bool is_found_valid(const struct stream *stream, const struct fetch *fetch)
{
    struct link *link = stream->endpoint->link;
    const struct wire_validity *validity = &stream->reader.validity;
    uint64_t value = 0;
    return link->methods->peek && fetch->check_needed == 0 &&
           is_down_to_one_read(&stream->reader) &&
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
    struct reader *reader = &read->stream->reader;
    lane_count_transfer(read->stream->lane, false);
    reader->reads--;
    reader->bytes -= read->range.from.size;
    if (read->fetch)
        read->fetch->reads--;
    read_destroy(read);
}

static void read_succeeded(struct read *read)
{
    struct stream *stream = read->stream;
    struct reader *reader = &stream->reader;
    watchdog_end_shortage(&stream->watchdog);
    stream->watchdog.has_read = true;
    if (!read->fetch && read->validity_value == reader->validity.value)
        reader->checks_passed++;
    else if (!read->fetch)
        peer_fail(stream->lane->engine, stream->peer,
                  "it took its buffers back while they were being read");
    else if (!stream->endpoint->link->traits.reads_in_order && !is_found_valid(stream, read->fetch))
        require_check(reader, read->fetch);
}

static void read_ended(struct posted *posted, int status)
{
    struct read *read = container_of(posted, struct read, posted);
    struct stream *stream = read->stream;
    if (status < 0)
        stream_count_link_error(stream, &read->attempts);
    if (status < 0 && !stream->is_torn_down) {
        lane_count(stream->lane, RETRIES, 1);
        list_append(&stream->reader.failed, &read->in_reader);
        stream_retry_later(stream);
    } else {
        struct fetch *fetch = read->fetch;
        if (!stream->is_torn_down)
            read_succeeded(read);
        read_retire(read);
        if (fetch)
            end_if_finished(stream, fetch);
        else
            end_finished_fetches(stream);
        stream_schedule_transmit(stream);
    }
    stream_drop(stream);
}

static bool post(struct read *read)
{
    struct stream *stream = read->stream;
    struct link *link = stream->endpoint->link;
    struct link_piece into = mr_piece(read->mr, read->range.into, read->range.from.size);
    int status = endpoint_has_room(stream->endpoint, stream->posted)
                     ? link->methods->read(link, stream->address, &into, read->range.from.address,
                                           read->range.from.key, &read->posted.op)
                     : PARCEL_EAGAIN;
    if (!stream_link_accepted(stream, status, &stream->reader.refusals))
        return false;
    endpoint_track(stream->endpoint, &read->posted, &stream->posted);
    watchdog_watch(stream);
    stream_hold(stream);
    lane_count_progress(stream->lane);
    if (read->fetch) {
        lane_count(stream->lane, READS, 1);
        lane_count(stream->lane, BYTES_READ, into.size);
    }
    return true;
}

/* With a NULL fetch, reads the validity word. */
static bool start_read(struct stream *stream, struct fetch *fetch, struct range range)
{
    struct reader *reader = &stream->reader;
    struct read *read = stream_take_memory(stream, sizeof *read);
    if (!read) {
        stream_lacks(stream, SHORT_OF_MEMORY);
        return false;
    }
    *read =
        (struct read){.posted.ended = read_ended, .stream = stream, .fetch = fetch, .range = range};
    if (!fetch)
        read->range.into = (unsigned char *)&read->validity_value;
    if (endpoint_register_local(stream->endpoint, read->range.into, range.from.size, LINK_TARGET,
                                &read->mr) < 0) {
        /* A low limit on locked memory may still allow smaller pieces. */
        if (reader->reads == 0 && reader->piece_size > SMALLEST_PIECE)
            reader->piece_size /= 2;
        stream_lacks(stream, SHORT_OF_MRS);
    } else if (post(read)) {
        lane_count_transfer(stream->lane, true);
        reader->reads++;
        reader->bytes += range.from.size;
        return true;
    }
    read_destroy(read);
    return false;
}

static bool post_next_piece(struct stream *stream, struct fetch *fetch)
{
    struct reader *reader = &stream->reader;
    struct range *range = fetch->ranges;
    struct range piece = *range;
    piece.from.size = min_u64(piece.from.size, reader->piece_size);
    if (!start_read(stream, fetch, piece))
        return false;
    fetch->reads++;
    range->into += piece.from.size;
    range->from.address += piece.from.size;
    range->from.size -= piece.from.size;
    if (range->from.size == 0) {
        fetch->ranges++;
        fetch->range_count--;
    }
    if (fetch->range_count == 0) {
        list_remove(&fetch->in_reader);
        list_append(&reader->posted, &fetch->in_reader);
    }
    if (stream->endpoint->link->traits.reads_in_order)
        require_check(reader, fetch);
    return true;
}

static bool post_failed_again(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    while (!list_empty(&reader->failed)) {
        struct read *read = container_of(reader->failed.next, struct read, in_reader);
        if (!post(read))
            return false;
        list_remove(&read->in_reader);
        if (read->fetch && stream->endpoint->link->traits.reads_in_order)
            require_check(reader, read->fetch);
    }
    return true;
}

void reader_pump(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    bool flows = post_failed_again(stream);
    for (struct list *waiting = reader->waiting; waiting < reader->waiting + FETCH_PRIORITIES;
         waiting++)
        while (flows && !list_empty(waiting) && reader->reads < MAX_READS &&
               reader->bytes < MAX_BYTES)
            flows = post_next_piece(stream, fetch_at(waiting->next));
    if (reader->checks_wanted > reader->checks_posted &&
        reader->checks_posted == reader->checks_passed) {
        struct range validity = {.from = {sizeof reader->validity.value, reader->validity.address,
                                          reader->validity.key}};
        reader->checks_posted += start_read(stream, NULL, validity);
    }
}

void reader_abandon(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    stream->endpoint->has_stale_reads |=
        reader->reads > 0 && stream->endpoint->link->traits.streams_reads;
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
