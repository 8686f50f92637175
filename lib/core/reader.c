/* Reads what a peer left in its own memory, in pieces that the link can take.
 *
 * A sender that gives up on us hands its buffers back, and few providers can be relied on to stop
 * our reads then. So bytes count only once a later read has found the sender's validity word
 * unbroken. One such read vouches for every fetch before it. On a link that reads in order, it is
 * the last segment of a fetch's last read. None is needed on a link that does stop them.
 *
 * Puts and gets are paced in the same way. They need no such word, and may fail harmlessly. */
#include "core/receive.h"

#include "base/clock.h"
#include "base/error.h"

/* 64 reads of one page each keep 400 Gbit/s busy across a round trip of 5 microseconds. */
enum { MAX_READS = 64, FIRST_READS = 4, SMALLEST_PIECE = 4096 };

/* Its sender could be refilling the buffer while our callback uses the bytes. */
#define WORTH_A_PROMPT_ACK (256 * KIB)
#define LONGEST_STAGED (64 * KIB)

struct read {
    struct posted posted;
    struct stream *stream;
    struct fetch *fetch; /* NULL when it reads only the validity word */
    struct mr *mr;
    /* If its bytes go by way of a block of the pool, these are their places. */
    const struct range *staged_for;
    size_t staged_count;
    struct range only_staged;
    unsigned mark;
    uint64_t validity_value;
    uint64_t began; /* if it is traced */
    bool has_check; /* the validity word follows its fetch's segments */
    size_t size, segment_count;
    struct link_rma segments[];
};

/* As for a network of unknown speed. */
static void start_slowly(struct reader *reader, const struct link_traits *traits)
{
    reader->piece_size = traits->first_read_size ? traits->first_read_size : traits->read_size;
    reader->window =
        traits->first_read_size ? FIRST_READS * traits->first_read_size : traits->read_window;
}

void reader_init(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    start_slowly(reader, &stream->link->traits);
    list_init(&reader->waiting[FETCH_BLOCKING]);
    list_init(&reader->waiting[FETCH_BACKGROUND]);
    list_init(&reader->posted);
}

void fetch_add_range(struct fetch *fetch, struct range range)
{
    struct range *last = &fetch->ranges[fetch->range_count - (fetch->range_count > 0)];
    if (fetch->range_count > 0 && last->into + last->from.size == range.into &&
        last->from.key == range.from.key &&
        last->from.address + last->from.size == range.from.address)
        last->from.size += range.from.size;
    else
        fetch->ranges[fetch->range_count++] = range;
}

static void begin_fetch(struct fetch *fetch)
{
    fetch->reads = 0;
    fetch->check_needed = 0;
    fetch->was_retried = fetch->has_failed = false;
    fetch->mr = NULL;
    fetch->pins = PINS_SPANS;
}

static void queue_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority)
{
    stream->reader.has_work = true;
    list_append(&stream->reader.waiting[priority], &fetch->in_reader);
    stream_schedule_transmit(stream);
}

void reader_fetch(struct stream *stream, struct fetch *fetch, enum fetch_priority priority)
{
    begin_fetch(fetch);
    fetch->kind = LINK_SEND_OR_READ;
    queue_fetch(stream, fetch, priority);
}

static bool is_one_sided(const struct fetch *fetch)
{
    return fetch && unlikely(fetch->kind != LINK_SEND_OR_READ);
}

/* Until the stream is torn down, a lost peer's fetches wait: teardown tells them that
 * they have failed. */
static IN_LINE void end_if_finished(struct stream *stream, struct fetch *fetch)
{
    bool is_whole = fetch->range_count == 0 && !fetch->has_failed &&
                    fetch->check_needed <= stream->reader.checks_passed;
    bool is_refused = fetch->has_failed && is_one_sided(fetch) && peer_lives(stream->peer);
    if (fetch->reads > 0 || fetch == stream->reader.registering ||
        !(stream->is_torn_down || is_whole || is_refused))
        return;
    list_remove(&fetch->in_reader);
    stream->reader.one_sided -= is_one_sided(fetch);
    if (fetch->mr)
        endpoint_deregister(stream->endpoint, fetch->mr);
    fetch->ended(fetch, stream->is_torn_down ? stream->peer->status
                        : is_whole           ? 0
                                             : PARCEL_EFABRIC);
}

void reader_hold(struct stream *stream, struct fetch *fetch)
{
    begin_fetch(fetch);
    stream->reader.one_sided++;
    list_append(&stream->reader.posted, &fetch->in_reader);
    stream_push_soon(stream, false);
}

void reader_start_held(struct stream *stream, struct fetch *fetch)
{
    list_remove(&fetch->in_reader);
    queue_fetch(stream, fetch, FETCH_BACKGROUND);
}

/* The rest of it is not posted. */
static void stop_one_sided(struct stream *stream, struct fetch *fetch)
{
    fetch->has_failed = true;
    list_remove(&fetch->in_reader);
    list_append(&stream->reader.posted, &fetch->in_reader);
}

void reader_fail_held(struct stream *stream, struct fetch *fetch)
{
    stop_one_sided(stream, fetch);
    end_if_finished(stream, fetch);
}

static void end_finished_fetches(struct stream *stream)
{
    list_each (struct fetch, fetch, &stream->reader.posted, in_reader)
        end_if_finished(stream, fetch);
}

/* The fetch's bytes so far will be good once a validity read posted from now on has come back. */
static void require_check(struct reader *reader, struct fetch *fetch)
{
    fetch->check_needed = reader->checks_posted + 1;
    if (fetch->range_count == 0 && fetch->reads == 1) {
        reader->checks_wanted = fetch->check_needed;
        reader->has_work = true;
    }
}

static bool is_found_valid(const struct stream *stream)
{
    struct link *link = stream->link;
    const struct wire_validity *validity = &stream->reader.validity;
    uint64_t value = 0;
    return link->methods->peek &&
           link->methods->peek(link, stream->connection->address, validity->address, validity->key,
                               &value) &&
           value == stream_validity(stream);
}

static void read_destroy(struct read *read)
{
    struct stream *stream = read->stream;
    if (read->mr)
        endpoint_deregister(stream->endpoint, read->mr);
    if (unlikely(read->staged_for))
        cache_give(&stream->lane->cache, read->segments->local.data);
    cache_give(&stream->lane->cache, read);
}

/* The end of a read is the only sign that a slow network is delivering, so reads start short, and
 * grow only while they end in quick succession. So does their window, since our replies to a peer's
 * reads hold up our own requests. */
static void pace(struct stream *stream, size_t size)
{
    struct reader *reader = &stream->reader;
    const struct link_traits *traits = &stream->link->traits;
    uint64_t now = lane_now(stream->lane);
    if (now - reader->read_ended_at > SECOND) {
        start_slowly(reader, traits);
    } else if (now - reader->read_ended_at < 10 * MILLISECOND) {
        reader->window = min_u64(reader->window + size, traits->read_window);
        if (size > reader->piece_size / 2)
            reader->piece_size = min_u64(2 * reader->piece_size, traits->read_size);
    }
    reader->read_ended_at = now;
}

static void scatter(const struct read *read)
{
    const unsigned char *from = read->segments->local.data;
    for (size_t i = 0; i < read->staged_count; from += read->staged_for[i++].from.size)
        copy_chunk(read->staged_for[i].into, from, read->staged_for[i].from.size);
}

/* A fetch that has needed a validity read waits for it, or that read could outlast the peer's
 * close. */
static void read_succeeded(struct read *read)
{
    struct stream *stream = read->stream;
    struct reader *reader = &stream->reader;
    stream->watchdog.has_read = true;
    stream->watchdog.short_ticks = 0; /* it got its memory, so any shortage only slows the stream */
    if (stream->link->traits.first_read_size && read->fetch)
        pace(stream, read->size);
    struct fetch *fetch = read->fetch;
    if (unlikely(read->staged_for) && read->posted.op.kind != LINK_PUT)
        scatter(read);
    if (is_one_sided(fetch) || stream->link->traits.abandon_stops_reads)
        return;
    bool is_valid = read->has_check && read->validity_value == stream_validity(stream);
    if (read->has_check && !is_valid)
        peer_fail(stream->peer, "it took its buffers back while they were being read");
    if (!fetch)
        reader->checks_passed += is_valid;
    else if (is_valid && !fetch->was_retried)
        fetch->check_needed = 0;
    else if (fetch->check_needed > 0 || !is_found_valid(stream))
        require_check(reader, fetch);
}

static void read_finish(struct read *read, int status)
{
    struct stream *stream = read->stream;
    struct reader *reader = &stream->reader;
    struct fetch *fetch = read->fetch;
    bool is_large = read->size >= WORTH_A_PROMPT_ACK;
    if (fetch) {
        fetch->was_retried |= read->posted.op.retries > 0;
        fetch->has_failed |= status < 0;
    }
    if (unlikely(status < 0) && is_one_sided(fetch))
        stop_one_sided(stream, fetch);
    else if (unlikely(status < 0) && peer_lives(stream->peer))
        peer_fail(stream->peer, "%s", stream->link->trouble.text);
    if (status == 0 && !stream->is_torn_down)
        read_succeeded(read);
    if (unlikely(read->began) && fetch)
        stream_trace(stream,
                     (struct trace_event){TRACE_READ, .began = read->began, .size = read->size});
    lane_count_transfer(stream->lane, false);
    reader->reads--;
    if (unlikely(read->mark != reader->mark))
        reader->reads_before_mark--;
    reader->bytes -= read->size;
    read_destroy(read);
    if (fetch) {
        fetch->reads--;
        end_if_finished(stream, fetch);
    } else {
        end_finished_fetches(stream);
    }
    if (is_large && peer_lives(stream->peer) && !stream->link->traits.has_costly_packets)
        outbox_pump(stream);
}

static void read_ended(struct posted *posted, int status)
{
    struct read *read = container_of(posted, struct read, posted);
    struct stream *stream = read->stream;
    read_finish(read, status);
    stream_schedule_transmit(stream);
    stream_drop(stream);
}

/* ---- Posting ---- */

/* For a link that needs registrations, and so takes one segment. */
OUT_OF_LINE static int describe_memory(struct read *read)
{
    struct stream *stream = read->stream;
    struct fetch *fetch = read->fetch;
    struct link_piece *local = &read->segments->local;
    bool is_put = read->posted.op.kind == LINK_PUT;
    int status = 0;
    if (pinning_must_stage(stream, fetch)) {
        void *block = cache_take(&stream->lane->cache, local->size);
        if (!block)
            return fail_plainly(&stream->link->trouble, PARCEL_ENOMEM);
        read->only_staged = (struct range){local->data, {.size = local->size}};
        read->staged_for = &read->only_staged;
        read->staged_count = 1;
        local->data = is_put ? memcpy(block, local->data, local->size) : block;
    }
    if (fetch && pinning_is_done(fetch))
        (read->mr = fetch->mr)->users++;
    else
        status = stream_register_local(stream, local->data, local->size,
                                       is_put ? LINK_SOURCE : LINK_TARGET, &read->mr);
    *local = mr_piece(read->mr, local->data, local->size);
    return status;
}

/* Returns the link's status. */
static int post(struct read *read)
{
    struct stream *stream = read->stream;
    struct reader *reader = &stream->reader;
    struct link *link = stream->link;
    int status = unlikely(link->traits.needs_local_mr) ? describe_memory(read) : 0;
    if (status < 0 && status != PARCEL_EAGAIN) {
        /* A low limit on locked memory may still allow smaller pieces. */
        if (reader->reads == 0 && reader->piece_size > SMALLEST_PIECE)
            reader->piece_size /= 2;
        stream_lacks(stream, SHORT_IN_LINK);
        return PARCEL_ENOMEM;
    }
    status = status == 0 && endpoint_has_room(stream->endpoint, stream->posted)
                 ? (unlikely(read->posted.op.kind != LINK_SEND_OR_READ) ? link->methods->one_sided
                                                                        : link->methods->read)(
                       link, stream->connection->address, read->segments,
                       read->segment_count + read->has_check, &read->posted.op)
                 : PARCEL_EAGAIN;
    if (status >= 0) {
        reader->refusals = 0;
    } else if (status != PARCEL_EAGAIN && is_one_sided(read->fetch)) {
        stop_one_sided(stream, read->fetch);
        stream_schedule_transmit(stream);
    } else {
        stream_put_off(stream, status, &reader->refusals);
    }
    return status;
}

static void use_up_ranges(struct stream *stream, const struct read *read)
{
    struct reader *reader = &stream->reader;
    struct fetch *fetch = read->fetch;
    size_t finished = read->staged_for ? read->staged_count : read->segment_count;
    struct range *last = &fetch->ranges[finished - 1];
    size_t last_size = read->segments[read->segment_count - 1].local.size;
    if (last_size < last->from.size) {
        last->into += last_size;
        last->from.address += last_size;
        last->from.size -= last_size;
        finished--;
    }
    fetch->ranges += finished;
    fetch->range_count -= finished;
    fetch->reads++;
    if (fetch->range_count == 0) {
        list_remove(&fetch->in_reader);
        list_append(&reader->posted, &fetch->in_reader);
    }
}

/* Short ranges that follow on at the peer are read as one, into a block. Returns how many. */
OUT_OF_LINE static size_t join_short_ranges(struct read *read, size_t piece_size)
{
    const struct link_traits *traits = &read->stream->link->traits;
    const struct range *ranges = read->fetch->ranges;
    struct wire_iov all = {0, ranges->from.address, ranges->from.key};
    size_t count = 0;
    for (; count < read->fetch->range_count; all.size += ranges[count++].from.size) {
        struct wire_iov next = ranges[count].from;
        if (next.size >= traits->shortest_segment || next.size > piece_size - all.size ||
            next.key != all.key || next.address != all.address + all.size)
            break;
    }
    void *block =
        count > traits->read_segments ? cache_take(&read->stream->lane->cache, all.size) : NULL;
    if (!block)
        return 0;
    read->segments[read->segment_count++] =
        (struct link_rma){{block, read->size = all.size, NULL}, all.address, all.key};
    read->staged_for = ranges;
    return read->staged_count = count;
}

/* As much of the fetch as one read can take; or with a NULL fetch, the validity word. */
static struct read *read_create(struct stream *stream, struct fetch *fetch)
{
    const struct reader *reader = &stream->reader;
    const struct link_traits *traits = &stream->link->traits;
    size_t ranges = fetch ? fetch->range_count : 0;
    size_t most = max_u64(traits->read_segments, 1);
    size_t piece_size = unlikely(pinning_must_stage(stream, fetch))
                            ? min_u64(reader->piece_size, LONGEST_STAGED)
                            : reader->piece_size;
    bool may_check = traits->reads_in_order && most > 1 && !is_one_sided(fetch);
    most = min_u64(ranges, most - (may_check && ranges == most));
    struct read *read =
        cache_take(&stream->lane->cache, sizeof *read + (most + 1) * sizeof *read->segments);
    if (!read)
        return NULL;
    read->posted.ended = read_ended;
    read->stream = stream;
    read->fetch = fetch;
    read->mr = NULL;
    read->staged_for = NULL;
    read->mark = reader->mark;
    read->posted.op.retries = 0;
    read->posted.op.kind = LINK_SEND_OR_READ;
    read->posted.op.epoch = 0;
    if (is_one_sided(fetch)) {
        read->posted.op.kind = fetch_ranges_to_move(stream, fetch) == 0 ? LINK_GET : fetch->kind;
        read->posted.op.epoch = fetch->epoch;
    }
    read->began = lane_trace_time(stream->lane);
    read->size = read->segment_count = 0;
    if (unlikely(ranges > most) && traits->shortest_segment > 0 && !is_one_sided(fetch))
        ranges -= join_short_ranges(read, piece_size);
    while (read->segment_count < most && read->size < piece_size && !read->staged_for) {
        const struct range *range = &fetch->ranges[read->segment_count];
        size_t room = piece_size - read->size;
        /* The last two share what is left, since a short read costs nearly as much as a long one.
         */
        size_t size =
            range->from.size <= room ? range->from.size : min_u64(room, (range->from.size + 1) / 2);
        read->segments[read->segment_count++] =
            (struct link_rma){{range->into, size, NULL}, range->from.address, range->from.key};
        read->size += size;
        ranges -= size == range->from.size;
        if (size < range->from.size)
            break;
    }
    read->has_check = !fetch || (may_check && ranges == 0);
    read->segments[read->segment_count] =
        (struct link_rma){{&read->validity_value, sizeof read->validity_value, NULL},
                          reader->validity.address,
                          reader->validity.key};
    return read;
}

/* False if it was put off. */
static bool start_read(struct stream *stream, struct fetch *fetch)
{
    struct reader *reader = &stream->reader;
    uint64_t *counters = stream->lane->counters.of;
    if (unlikely(pinning_is_needed(stream)) && fetch && !pinning_find(stream, fetch))
        return false;
    struct read *read = read_create(stream, fetch);
    if (!read)
        return stream_lacks(stream, SHORT_OF_MEMORY);
    int status = post(read);
    if (status < 0) {
        read_destroy(read);
        if (is_one_sided(fetch))
            end_if_finished(stream, fetch);
        return false;
    }
    lane_count_progress(stream->lane);
    lane_count_transfer(stream->lane, true);
    reader->reads++;
    reader->bytes += read->size;
    reader->bytes_in_pass += read->size;
    reader->total += read->size;
    if (unlikely(read->posted.op.kind == LINK_PUT)) {
        counters[WRITES]++;
        counters[BYTES_WRITTEN] += read->size;
    } else {
        counters[READS] += fetch != NULL;
        counters[BYTES_READ] += read->size;
    }
    if (unlikely(read->staged_for))
        counters[BYTES_STAGED] += read->size;
    counters[READS_IN_FLIGHT_PEAK] = max_u64(counters[READS_IN_FLIGHT_PEAK], reader->reads);
    counters[VALIDITY_ROUND_TRIPS] += !fetch && reader->reads == 1;
    if (fetch)
        use_up_ranges(stream, read);
    else
        reader->checks_posted++;
    if (status == LINK_DONE) {
        read_finish(read, 0);
        return true;
    }
    endpoint_track(stream->endpoint, &read->posted, &stream->posted);
    stream->holds++;
    stream_watch(stream);
    return true;
}

static struct fetch *first_waiting(struct reader *reader)
{
    for (int priority = 0; priority < FETCH_PRIORITIES; priority++)
        if (!list_empty(&reader->waiting[priority]))
            return container_of(reader->waiting[priority].next, struct fetch, in_reader);
    return NULL;
}

/* The fetch cannot end meanwhile, so that its memory stays ours. */
void reader_register(struct stream *stream)
{
    struct fetch *fetch = first_waiting(&stream->reader);
    if (!fetch || stream->reader.registering)
        return;
    stream->holds++;
    stream->reader.registering = fetch;
    pinning_register(stream, fetch);
    stream->reader.registering = NULL;
    end_if_finished(stream, fetch);
    stream_schedule_transmit(stream);
    stream_drop(stream);
}

static bool is_check_due(const struct reader *reader)
{
    return reader->checks_wanted > reader->checks_posted &&
           reader->checks_posted == reader->checks_passed;
}

/* Reads that are done at once are never in flight, so each pass has the same limits too. */
void reader_pump(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    bool flows = true;
    size_t reads = reader->reads;
    if (reader->pass != lane_pass(stream->lane))
        reader->bytes_in_pass = 0;
    reader->pass = lane_pass(stream->lane);
    struct fetch *fetch = NULL;
    for (; flows && (fetch = first_waiting(reader)) && reads < MAX_READS &&
           max_u64(reader->bytes, reader->bytes_in_pass) < reader->window;
         reads++)
        flows = start_read(stream, fetch);
    if (is_check_due(reader))
        start_read(stream, NULL);
    if (flows && fetch && reader->reads < MAX_READS && reader->bytes < reader->window)
        stream_schedule_transmit(stream);
    reader->has_work = first_waiting(reader) || reader->checks_wanted > reader->checks_posted;
}

void reader_abandon(struct stream *stream)
{
    struct reader *reader = &stream->reader;
    for (int priority = 0; priority < FETCH_PRIORITIES; priority++)
        while (!list_empty(&reader->waiting[priority]))
            list_append(&reader->posted, list_pop(&reader->waiting[priority]));
    /* The user hears of the failure now, though the link may hold the buffers for long. */
    list_each (struct op, op, &stream->fetches, in_stream)
        op_settle(op, stream->peer->status);
    end_finished_fetches(stream);
}
