/* Puts and gets random pages of a slice, in each of the ways that the API has. */
#include "transfers.h"

enum { MOST_PAGES = 24 };

enum way { ONE_RANGE, PAGES, LENT_PAGES, WAYS };

parcel_window *expose(void *memory, size_t size, parcel_put_handler *handler)
{
    uint64_t access = PARCEL_RMA_READ | PARCEL_RMA_WRITE | PARCEL_RMA_ATOMIC;
    static atomic_uint allocations;
    if (!memory && (allocations++ + me) % 3 != 2)
        access |= PARCEL_RMA_SHARED;
    parcel_window_spec spec = {
        .memory = memory, .size = size, .access = access, .handler = handler};
    parcel_window *window;
    parcel_error error;
    succeeded("exposing a window", me, 0, parcel_window_expose(port, &spec, &window, &error),
              &error);
    return window;
}

bool view_open(struct view *view, uint32_t channel, const parcel_rkey *rkey)
{
    parcel_error error;
    int status = parcel_remote_open(port, view->peer, channel, rkey, &view->remote, &error);
    return succeeded("opening a remote", view->peer, 0, status, &error);
}

/* Only the board orders these reads before the next put, and ThreadSanitizer cannot follow that. */
__attribute__((no_sanitize("thread"))) uint64_t tag_of(const void *slice, size_t size,
                                                       unsigned worker)
{
    const uint64_t *words = slice;
    uint64_t sum = 0;
    for (size_t i = 0; i < size / sizeof *words; i++)
        sum = (sum ^ sum >> 32) * PATTERN_STEP + words[i];
    return sum / WORKERS / 2 * WORKERS + worker;
}

int complete(const struct view *view, struct loan *loan, bool has_completion, int status,
             parcel_error *error)
{
    if (status < 0)
        return loan_end(loan, status, error);
    if (has_completion)
        return loan_await(loan);
    return loan_end(loan, parcel_remote_flush(view->remote, PATIENCE_MS, error), error);
}

/* Picks pages that do not overlap, and lends memory for them. They are listed last first. */
static struct loan *pick_pages(const struct view *view, enum kind kind, parcel_page *pages,
                               size_t count)
{
    size_t share = view->size / count;
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        size_t size = 1 + (view->is_bulky || one_in(4) ? below(share)
                                                       : below(UINT64_C(1) << below(14)) % share);
        size_t start = (count - 1 - i) * share + below(share - size + 1);
        pages[i] = (parcel_page){.size = size, .offset = view->offset + start};
        total += size + 1;
    }
    struct loan *loan = loan_create(kind, view->peer, total);
    loan->excuses = view->excuses;
    for (size_t i = 0, at = 0; i < count; at += pages[i++].size + 1)
        pages[i].data = loan->bytes + at;
    return loan;
}

static size_t page_count_for(enum way way)
{
    return way == ONE_RANGE || one_in(2) ? 1 : 1 + below(MOST_PAGES);
}

static unsigned char *mirror_of(const struct view *view, parcel_page page)
{
    return view->mirror + (page.offset - view->offset);
}

int put_something(struct view *view, uint64_t flags, unsigned worker)
{
    enum way way = (enum way)(flags ? PAGES + below(2) : below(WAYS));
    parcel_page pages[MOST_PAGES];
    parcel_transfer transfer = {.pages = pages,
                                .page_count = page_count_for(way),
                                .flags = flags | (one_in(4) ? PARCEL_NOW : 0),
                                .counter = COUNTER_OFFSET};
    struct loan *loan = pick_pages(view, PUT, pages, transfer.page_count);
    for (size_t i = 0; i < transfer.page_count; i++) {
        pattern_fill(pages[i].data, pages[i].size, below(UINT64_MAX));
        memcpy(mirror_of(view, pages[i]), pages[i].data, pages[i].size);
    }
    if (flags & PARCEL_RMA_NOTIFY)
        transfer.tag = tag_of(view->mirror, view->size, worker);
    if (way == LENT_PAGES)
        transfer.completion = loan_completion(loan);

    parcel_error error;
    int status = way == ONE_RANGE
                     ? parcel_rma_put(view->remote, pages->offset, pages->data, pages->size,
                                      PATIENCE_MS, &error)
                     : parcel_rma_put_pages(view->remote, &transfer, PATIENCE_MS, &error);
    if (way != LENT_PAGES) /* a copied put's memory is free before it is complete */
        memset(loan->bytes, 0, loan->size);
    return complete(view, loan, way == LENT_PAGES, status, &error);
}

int get_something(struct view *view)
{
    enum way way = (enum way)below(WAYS);
    parcel_page pages[MOST_PAGES];
    parcel_transfer transfer = {.pages = pages, .page_count = page_count_for(way)};
    struct loan *loan = pick_pages(view, GET, pages, transfer.page_count);
    unsigned char *expected = loan_expect(loan);
    for (size_t i = 0; i < transfer.page_count; i++)
        memcpy(expected + ((unsigned char *)pages[i].data - loan->bytes), mirror_of(view, pages[i]),
               pages[i].size);
    if (way == LENT_PAGES)
        transfer.completion = loan_completion(loan);

    parcel_error error;
    int status = way == ONE_RANGE
                     ? parcel_rma_get(view->remote, pages->offset, pages->data, pages->size,
                                      PATIENCE_MS, &error)
                     : parcel_rma_get_pages(view->remote, &transfer, PATIENCE_MS, &error);
    return complete(view, loan, way == LENT_PAGES, status, &error);
}
