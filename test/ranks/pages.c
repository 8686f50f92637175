/* A parcel whose chunks are many pages, scattered at both ends. */
#include "service.h"

#include "pattern.h"

enum { PAGES = 64, SKIPPED_PAGE = 20, LONG_PAGE = 41 };
#define STRIDE (64 * KIB)

static unsigned char memory[PAGES][STRIDE];
static parcel_chunk pages[PAGES];
static atomic_ulong done;

static void fetch_pages(parcel *p, void *arg)
{
    (void)arg;
    parcel_completion completion = count_success(&done);
    OK(parcel_fetch(p, pages, PAGES, &completion, &error));
}

static bool is_plain_tcp(void)
{
    char provider[64];
    char encrypt[8];
    OK(parcel_get(port, "provider", provider, sizeof provider));
    OK(parcel_get(port, "encrypt", encrypt, sizeof encrypt));
    return strcmp(provider, "tcp") == 0 && strcmp(encrypt, "on") != 0;
}

/* Pages of an odd size leave gaps in their sender's copy. */
SCENARIO(scattered_pages_arrive_whole_in_few_reads)
{
    create("");
    OK(parcel_on_body(port, 0, fetch_pages, NULL));
    for (size_t i = 0; i < PAGES; i++) {
        size_t size = i == LONG_PAGE ? STRIDE - KIB : 16 * KIB + (i % 30 == 29);
        pages[i] = parcel_chunk_of(memory[i], size);
    }
    start();
    for (size_t i = 0; i < PAGES && rank == 0; i++)
        pattern_fill(memory[i], pages[i].size, i);
    if (rank == 0)
        post((parcel_message){1, .chunks = pages, .chunk_count = PAGES,
                              .completion = count_success(&done)});
    else
        pages[SKIPPED_PAGE].data = NULL;
    await_count(&done, 1);
    for (size_t i = 0; i < PAGES; i++) {
        size_t size = pages[i].data ? pages[i].size : 0;
        CHECK(pattern_holds(memory[i], size, i));
        CHECK(memory[i][size] == 0 && memcmp(memory[i] + size, memory[i] + size + 1, 64) == 0);
    }
    if (is_plain_tcp())
        CHECK_AT_MOST(counter("reads"), PAGES / 6);
}
