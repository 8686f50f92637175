/* Counts outcomes and releases, and overwrites each buffer the moment that it is handed back. */
#include "loans.h"

#include <pthread.h>

enum { FILLER = 0xf1, SPOILT = 0xdb, WATCHED = 64 };

static _Atomic(struct loan *) newest;
static atomic_size_t open_count;

/* The heap buffers that came back last. A late write shows when one leaves. */
static struct {
    pthread_mutex_t lock;
    struct loan *loans[WATCHED];
    size_t next;
} watched = {.lock = PTHREAD_MUTEX_INITIALIZER};

void *allocate(size_t size)
{
    void *memory = malloc(size > 0 ? size : 1);
    REQUIRE(memory, "out of memory");
    return memory;
}

struct loan *loan_create(enum kind kind, parcel_peer peer, size_t size)
{
    struct loan *loan = allocate(sizeof *loan);
    unsigned char *pooled = size > 0 && one_in(3) ? parcel_alloc(port, size) : NULL;
    *loan = (struct loan){.kind = kind,
                          .peer = peer,
                          .bytes = pooled ? pooled : allocate(size),
                          .size = size,
                          .is_pooled = pooled != NULL};
    memset(loan->bytes, FILLER, size);
    loan->next = atomic_exchange_explicit(&newest, loan, memory_order_relaxed);
    open_count++;
    return loan;
}

unsigned char *loan_expect(struct loan *loan)
{
    loan->expected = allocate(loan->size);
    return memcpy(loan->expected, loan->bytes, loan->size);
}

static void check_bytes(const struct loan *loan)
{
    if (!loan->expected || memcmp(loan->bytes, loan->expected, loan->size) == 0)
        return;
    size_t at = 0;
    while (at + 1 < loan->size && loan->bytes[at] == loan->expected[at])
        at++;
    fail("%s left 0x%02x, not 0x%02x, at byte %zu of %zu", kind_name(loan->kind), loan->bytes[at],
         loan->expected[at], at, loan->size);
}

static void record_outcome(struct loan *loan, int status, const parcel_error *error)
{
    REQUIRE(loan->outcomes++ == 0, "%s had a second outcome", kind_name(loan->kind));
    loan->status = status;
    if (succeeded(kind_name(loan->kind), loan->peer, loan->excuses, status, error)) {
        check_bytes(loan);
        tally(loan->kind);
        if (loan->successes)
            ++*loan->successes;
    } else if (status == PARCEL_ECANCELED && loan->kind == LENT_PARCEL) {
        tally(WITHDRAWAL);
    }
    free(loan->expected);
}

static void stop_watching(struct loan *loan)
{
    if (!loan)
        return;
    bool is_untouched = loan->size == 0 || (loan->bytes[0] == SPOILT &&
                                            !memcmp(loan->bytes, loan->bytes + 1, loan->size - 1));
    REQUIRE(is_untouched, "%s wrote to its buffer after handing it back", kind_name(loan->kind));
    free(loan->bytes);
}

static void watch(struct loan *loan)
{
    pthread_mutex_lock(&watched.lock);
    struct loan **slot = &watched.loans[watched.next++ % WATCHED];
    struct loan *oldest = *slot;
    *slot = loan;
    pthread_mutex_unlock(&watched.lock);
    stop_watching(oldest);
}

static void take_back(void *arg)
{
    struct loan *loan = arg;
    REQUIRE(loan->outcomes == 1, "%s was handed back before its outcome", kind_name(loan->kind));
    REQUIRE(loan->returns++ == 0, "%s was handed back twice", kind_name(loan->kind));
    memset(loan->bytes, SPOILT, loan->size);
    if (loan->is_pooled)
        parcel_free(port, loan->bytes);
    else
        watch(loan);
    open_count--;
}

static void on_done(const parcel_error *error, void *arg)
{
    struct loan *loan = arg;
    record_outcome(loan, error ? error->code : 0, error);
    if (!loan->has_release)
        take_back(loan);
}

parcel_completion loan_completion(struct loan *loan)
{
    loan->has_release = one_in(2);
    return (parcel_completion){on_done, loan->has_release ? take_back : NULL, loan};
}

int loan_end(struct loan *loan, int status, const parcel_error *error)
{
    record_outcome(loan, status, error);
    /* An abort wakes a blocked caller while its operation may still have the buffer. */
    if (status == PARCEL_EABORTED)
        loan->is_held_until_close = true;
    else
        take_back(loan);
    return status;
}

static bool is_back(void *arg)
{
    const struct loan *loan = arg;
    return loan->returns > 0;
}

int loan_await(struct loan *loan)
{
    parcel_error error;
    int status = parcel_wait(port, is_back, loan, PATIENCE_MS, &error);
    return succeeded(kind_name(loan->kind), me, 0, status, &error) ? loan->status : status;
}

size_t loans_open(void)
{
    return open_count;
}

void loans_audit(void)
{
    for (size_t i = 0; i < WATCHED; i++)
        stop_watching(watched.loans[i]);
    for (struct loan *loan = newest, *next; loan; loan = next) {
        const char *name = kind_name(loan->kind);
        REQUIRE(loan->outcomes == 1, "%s had no outcome", name);
        REQUIRE(loan->returns == 1 || loan->is_held_until_close, "%s was not handed back", name);
        REQUIRE(!loan->promised || loan->status == loan->promised, "%s ended with %d, not %d", name,
                loan->status, loan->promised);
        if (loan->is_held_until_close && !loan->is_pooled)
            free(loan->bytes);
        next = loan->next;
        free(loan);
    }
}
