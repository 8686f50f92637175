/* Posts reads, repeats those that fail, and checks the seal behind them. */
#include "engine/reader.h"

#include "engine/stream.h"

enum { MAX_READS = 32, SMALLEST_PIECE = 4096 };
/* Enough to keep a link busy, and little enough that one stream does not delay the others long. */
#define MAX_BYTES (4 * MIB)

struct read {
    struct posted posted;
    struct list in_reader;
    struct stream *stream;
    struct fetch *fetch; /* NULL when it reads the seal */
    struct range range;
    struct pin *pin;
    unsigned attempts;
    uint64_t seal_value;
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
    reader->piece_size = stream->rail->link->traits.read_size;
}

void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority)
{
    fetch->reads = 0;
    fetch->seal_needed = 0;
    list_append(&stream->reader.waiting[priority], &fetch->in_reader);
    stream_schedule_transmit(stream);
}

/* Until the stream is buried, a lost peer's fetches wait: burial tells them that
 * they are doomed. */
static void end_if_finished(struct stream *stream, struct fetch *fetch)
{
    bool is_whole = fetch->range_count == 0 && fetch->seal_needed <= stream->reader.seals_confirmed;
    if (fetch->reads == 0 && (stream->buried || is_whole)) {
        list_remove(&fetch->in_reader);
        fetch->ended(fetch, stream->buried ? stream->peer->status : 0);
    }
}

static void end_finished_fetches(struct stream *stream)
{
    list_each (node, &stream->reader.posted)
        end_if_finished(stream, fetch_at(node));
}

/* The fetch's bytes so far will be good once a seal read posted from now on has come back. */
static void require_seal(struct reader *reader, struct fetch *fetch)
{
    fetch->seal_needed = reader->seals_posted + 1;
    if (fetch->range_count == 0)
        reader->seals_wanted = fetch->seal_needed;
}

static bool is_down_to_one_read(const struct reader *reader)
{
    return reader->reads == 1 && list_empty(&reader->waiting[FETCH_BLOCKING]) &&
           list_empty(&reader->waiting[FETCH_BACKGROUND]);
}

/* Only a lone read peeks: in a stream, one seal read serves many, and its pass lets other streams
 * in. A fetch that has needed a seal read waits for it, or that read could outlast the peer's
 * close. */
static bool is_vouched_for(const struct stream *stream, const struct fetch *fetch)
{
    struct link *link = stream->rail->link;
    const struct wire_seal *seal = &stream->reader.seal;
    uint64_t value = 0;
    return link->methods->peek && fetch->seal_needed == 0 && is_down_to_one_read(&stream->reader) &&
           link->methods->peek(link, stream->address, seal->address, seal->key, &value) &&
           value == seal->value;
}

static void read_destroy(struct read *read)
{
    struct stream *stream = read->stream;
    rail_unpin(stream->rail, read->pin);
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
    watchdog_note_supply(&stream->watchdog);
    stream->watchdog.has_read = true;
    if (!read->fetch && read->seal_value == reader->seal.value)
        reader->seals_confirmed++;
    else if (!read->fetch)
        peer_fail(stream->lane->engine, stream->peer,
                  "it took its buffers back while they were being read");
    else if (!stream->rail->link->traits.reads_in_order && !is_vouched_for(stream, read->fetch))
        require_seal(reader, read->fetch);
}

static void read_ended(struct posted *posted, int status)
{
    struct read *read = container_of(posted, struct read, posted);
    struct stream *stream = read->stream;
    if (status < 0)
        stream_note_link_error(stream, &read->attempts);
    if (status < 0 && !stream->buried) {
        lane_count(stream->lane, RETRIES, 1);
        list_append(&stream->reader.failed, &read->in_reader);
        stream_retry_later(stream);
    } else {
        struct fetch *fetch = read->fetch;
        if (!stream->buried)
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
    struct link *link = stream->rail->link;
    struct link_piece into = pin_piece(read->pin, read->range.into, read->range.from.size);
    int status = rail_has_room(stream->rail, stream->posted)
                     ? link->methods->read(link, stream->address, &into, read->range.from.address,
                                           read->range.from.key, &read->posted.op)
                     : PARCEL_EAGAIN;
    if (!stream_link_accepted(stream, status, &stream->reader.refusals))
        return false;
    rail_track(stream->rail, &read->posted, &stream->posted);
    watchdog_watch(stream);
    stream_hold(stream);
    lane_note_progress(stream->lane);
    if (read->fetch) {
        lane_count(stream->lane, READS, 1);
        lane_count(stream->lane, BYTES_READ, into.size);
    }
    return true;
}

/* With a NULL fetch, reads the seal. */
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
        read->range.into = (unsigned char *)&read->seal_value;
    if (rail_pin_locally(stream->rail, read->range.into, range.from.size, LINK_TARGET, &read->pin) <
        0) {
        /* A low limit on locked memory may still allow smaller pieces. */
        if (reader->reads == 0 && reader->piece_size > SMALLEST_PIECE)
            reader->piece_size /= 2;
        stream_lacks(stream, SHORT_OF_PINS);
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
    if (stream->rail->link->traits.reads_in_order)
        require_seal(reader, fetch);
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
        if (read->fetch && stream->rail->link->traits.reads_in_order)
            require_seal(reader, read->fetch);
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
    if (reader->seals_wanted > reader->seals_posted &&
        reader->seals_posted == reader->seals_confirmed) {
        struct range seal = {
            .from = {sizeof reader->seal.value, reader->seal.address, reader->seal.key}};
        reader->seals_posted += start_read(stream, NULL, seal);
    }
}

void reader_abandon(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    stream->rail->has_stale_reads |= reader->reads > 0 && stream->rail->link->traits.streams_reads;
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
