/* Checks the order of letters, and answers them at once or keeps them for later. */
#include "letters.h"
#include "parts.h"

#include <inttypes.h>
#include <pthread.h>

enum { MOST_KEPT = 16 };

/* The numbers are not atomic, so ThreadSanitizer checks that one handler follows another. */
static struct stream {
    atomic_bool is_busy;
    uint32_t last[WORKERS], last_certain[WORKERS];
} streams[MOST_RANKS][CHANNELS];

static struct {
    pthread_mutex_t lock;
    parcel *parcels[MOST_KEPT];
    size_t count;
    bool is_closed;
} shelf = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void answer(parcel *p, struct heading heading)
{
    parcel_peer caller = parcel_source(p);
    REQUIRE(parcel_wants_reply(p) == (heading.answer != NOT_A_CALL) || is_cut_off(caller),
            "a call and a plain parcel were mistaken for each other");
    if (heading.answer == REJECT)
        succeeded("an error in reply", caller, 0, parcel_reply_error(p, "as asked"), NULL);
    if (heading.answer != ANSWER)
        return;
    struct letter reply;
    parcel_error error;
    letter_write(&reply, caller, (struct heading){.key = reply_key_of(heading)});
    letter_sent(&reply, parcel_reply(p, &reply.message, &error), &error);
}

static void act_on(parcel *p, struct heading heading)
{
    fetch_somehow(p);
    answer(p, heading);
}

static bool keep(parcel *p)
{
    pthread_mutex_lock(&shelf.lock);
    bool has_room = !shelf.is_closed && shelf.count < MOST_KEPT;
    if (has_room) {
        parcel *kept = parcel_keep(p);
        REQUIRE(kept, "a parcel could not be kept");
        shelf.parcels[shelf.count++] = kept;
    }
    pthread_mutex_unlock(&shelf.lock);
    return has_room;
}

static parcel *take_kept(void)
{
    pthread_mutex_lock(&shelf.lock);
    parcel *kept = shelf.count > 0 ? shelf.parcels[--shelf.count] : NULL;
    pthread_mutex_unlock(&shelf.lock);
    return kept;
}

/* Kept parcels hold the credit that workers may be blocked on, so the main thread calls this too.
 */
void serve_kept(void)
{
    for (parcel *kept; (kept = take_kept()) != NULL; parcel_release(kept)) {
        act_on(kept, letter_read(kept));
        tally(KEPT_PARCEL);
        if (one_in(3)) {
            parcel_detach(kept);
            letter_read(kept);
            tally(DETACHED_PARCEL);
        }
    }
}

void stop_keeping(void)
{
    pthread_mutex_lock(&shelf.lock);
    shelf.is_closed = true;
    pthread_mutex_unlock(&shelf.lock);
    serve_kept();
}

static void check_order(struct stream *stream, parcel_peer from, struct heading heading)
{
    uint32_t *last = &stream->last[heading.worker];
    uint32_t *last_certain = &stream->last_certain[heading.worker];
    REQUIRE(heading.number > *last, "parcel %u from rank %" PRIu64 " came after parcel %u",
            heading.number, from, *last);
    REQUIRE(heading.follows == *last_certain || is_cut_off(from),
            "parcel %u from rank %" PRIu64 " came without parcel %u", heading.number, from,
            heading.follows);
    *last = heading.number;
    if (!heading.may_vanish)
        *last_certain = heading.number;
}

static void check_chunks_came(const parcel *p)
{
    bool is_whole = parcel_action_of(p) == WHOLE_LETTER;
    for (size_t i = 0; i < parcel_chunk_count(p); i++) {
        parcel_chunk chunk = parcel_chunks(p)[i];
        REQUIRE(chunk.size == 0 || (chunk.data != NULL) == is_whole, "a handler got %s",
                is_whole ? "a chunk with no bytes" : "a chunk that it had not fetched");
    }
}

static void on_letter(parcel *p, void *arg)
{
    (void)arg;
    parcel_peer from = parcel_source(p);
    REQUIRE(from < ranks && parcel_channel(p) < CHANNELS, "a parcel came from nowhere");
    struct stream *stream = &streams[from][parcel_channel(p)];
    REQUIRE(!atomic_exchange_explicit(&stream->is_busy, true, memory_order_relaxed),
            "two handlers ran at once for one peer and channel");

    struct heading heading = letter_read(p);
    check_chunks_came(p);
    check_order(stream, from, heading);
    if (!(one_in(8) && keep(p)))
        act_on(p, heading);

    struct account *account = &board->of[from].accounts[heading.worker][me];
    ++*(heading.may_vanish ? &account->spotted : &account->handled);
    atomic_store_explicit(&stream->is_busy, false, memory_order_relaxed);
}

void receiving_prepare(void)
{
    must("parcel_on", parcel_on(port, WHOLE_LETTER, on_letter, NULL), NULL);
    must("parcel_on_body", parcel_on_body(port, BODY_FIRST_LETTER, on_letter, NULL), NULL);
}
