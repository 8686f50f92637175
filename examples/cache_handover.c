/* Hands the pages of a key-value cache from one process to another, as an inference service does
 * between its prefill and its decode. The two are of different jobs, and meet as guests.
 *
 *     cache-handover prefill 127.0.0.1:7000 &
 *     cache-handover decode 127.0.0.1:7000
 *
 * The decoder asks for its scattered pages to be filled. Each layer is put as soon as it has been
 * computed, and a counter tells the decoder when the last has landed. It then checks every byte. */
#include <parcel/rma.h>
#include <stdlib.h>
#include <string.h>

enum { FILL };
enum { PATIENCE_MS = 120000, LAYERS = 8, PAGES = 12, PAGE_SIZE = 16384, SLOTS = 256 };
#define COUNTER ((size_t)SLOTS * PAGE_SIZE) /* its offset, after the slots */

struct request {
    parcel_rkey cache;
    uint32_t slots[LAYERS][PAGES];
};

static parcel_error error;
static parcel_port *port;

static void must(int status)
{
    if (status >= 0)
        return;
    fprintf(stderr, "%s\n", error.text);
    exit(1);
}

static unsigned char byte_of(size_t layer, size_t page, size_t at)
{
    return (unsigned char)(layer * 31 + page * 7 + at % 251);
}

static void free_layer(const parcel_error *failure, void *bytes)
{
    if (failure)
        fprintf(stderr, "%s\n", failure->text);
    free(bytes);
}

static void put_layer(parcel_remote *cache, size_t layer, const uint32_t *slots)
{
    unsigned char *bytes = malloc((size_t)PAGES * PAGE_SIZE);
    parcel_page pages[PAGES];
    for (size_t page = 0; page < PAGES; page++) {
        pages[page] =
            (parcel_page){bytes + page * PAGE_SIZE, PAGE_SIZE, (size_t)slots[page] * PAGE_SIZE};
        for (size_t at = 0; at < PAGE_SIZE; at++)
            bytes[page * PAGE_SIZE + at] = byte_of(layer, page, at);
    }
    parcel_transfer put = {pages, PAGES, PARCEL_RMA_COUNT, COUNTER,
                           .completion = {.done = free_layer, .arg = bytes}};
    must(parcel_rma_put_pages(cache, &put, 0, &error));
}

static void fill(parcel *p, void *arg)
{
    const struct request *request = parcel_body(p);
    parcel_remote *cache = NULL;
    (void)arg;
    if (parcel_body_size(p) != sizeof *request)
        return;
    must(parcel_remote_open(port, parcel_source(p), 0, &request->cache, &cache, &error));
    for (size_t layer = 0; layer < LAYERS; layer++)
        put_layer(cache, layer, request->slots[layer]);
    parcel_remote_close(cache);
}

static void stop_when_alone(const parcel_event *event, void *arg)
{
    (void)arg;
    if (event->kind == PARCEL_EVENT_PEER_LEFT || event->kind == PARCEL_EVENT_PEER_LOST)
        parcel_stop(port);
}

static bool prefill(const char *address)
{
    char own[128];
    must(parcel_set(port, "listen", address, &error));
    parcel_on(port, FILL, fill, NULL);
    parcel_watch(port, stop_when_alone, NULL);
    must(parcel_start(port, PATIENCE_MS, &error));
    parcel_get(port, "address", own, sizeof own);
    puts(own);
    fflush(stdout);
    return parcel_wait(port, NULL, NULL, PARCEL_FOREVER, NULL) == PARCEL_ESTOPPED;
}

static bool decode(const char *address)
{
    struct request request;
    parcel_window *cache = NULL;
    parcel_peer peer = 0;
    size_t wrong = 0;
    must(parcel_start(port, PATIENCE_MS, &error));
    must(parcel_connect(port, address, 0, &peer, PATIENCE_MS, &error));
    must(parcel_window_expose(
        port, &(parcel_window_spec){.size = COUNTER + sizeof(uint64_t), .access = PARCEL_RMA_WRITE},
        &cache, &error));
    request.cache = parcel_window_rkey(cache);
    for (uint32_t i = 0; i < LAYERS * PAGES; i++)
        request.slots[i / PAGES][i % PAGES] = i * 37 % SLOTS;
    must(parcel_send_wait(port, peer, FILL, &request, sizeof request, PATIENCE_MS, &error));
    must(parcel_window_wait(cache, COUNTER, LAYERS, peer, PATIENCE_MS, &error));
    must(parcel_window_revoke(cache, PATIENCE_MS,
                              &error)); /* so that nothing changes from here on */
    const unsigned char *slots = parcel_window_memory(cache);
    for (size_t i = 0; i < (size_t)LAYERS * PAGES; i++)
        for (size_t at = 0; at < PAGE_SIZE; at++)
            wrong += slots[(size_t)request.slots[i / PAGES][i % PAGES] * PAGE_SIZE + at] !=
                     byte_of(i / PAGES, i % PAGES, at);
    printf("%d pages came, with %zu wrong bytes\n", LAYERS * PAGES, wrong);
    return wrong == 0;
}

int main(int argc, char **argv)
{
    if (argc != 3 || (strcmp(argv[1], "prefill") != 0 && strcmp(argv[1], "decode") != 0)) {
        fprintf(stderr, "usage: cache-handover prefill|decode HOST:PORT\n");
        return 2;
    }
    port = parcel_create();
    bool is_right = strcmp(argv[1], "prefill") == 0 ? prefill(argv[2]) : decode(argv[2]);
    parcel_close(port, PATIENCE_MS, NULL);
    return !is_right;
}
