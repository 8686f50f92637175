/* Ordinary memory on a provider that pins it. */
#include "service.h"

#include "pattern.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHUNK };
#define SIZE (64 * KIB)

static unsigned char *buffer;
static size_t size = SIZE;
static atomic_ulong done, arrived;
static void (*change_buffer)(void);

static void check_chunk(const parcel_error *failure, void *arg)
{
    (void)arg;
    CHECK(!failure && pattern_holds(buffer, size, arrived));
    if (change_buffer)
        change_buffer();
    arrived++;
}

static void fetch_chunk(parcel *p, void *arg)
{
    (void)arg;
    OK(parcel_fetch(p, &(parcel_chunk){buffer, .size = size}, 1,
                    &(parcel_completion){.done = check_chunk}, &error));
}

static void begin(const char *settings)
{
    create(settings);
    OK(parcel_on_body(port, CHUNK, fetch_chunk, NULL));
    start();
}

/* Each rank uses its one buffer, and may change its pages after each parcel. */
static void send_chunks(uint64_t count)
{
    barrier();
    for (uint64_t last = done + count; rank == 0 && done < last;) {
        uint64_t number = done;
        pattern_fill(buffer, size, number);
        post((parcel_message){1, CHUNK, .chunks = &(parcel_chunk){buffer, .size = size},
                              .chunk_count = 1, .completion = count_success(&done)});
        await_count(&done, number + 1);
        if (change_buffer)
            change_buffer();
    }
    drain();
}

static void map_at(void *address, int flags, int file)
{
    buffer =
        mmap(address, SIZE, PROT_READ | PROT_WRITE, flags | (address ? MAP_FIXED : 0), file, 0);
    CHECK(buffer != MAP_FAILED);
}

static bool has_cache(void)
{
    return system("grep -qs parcel-unmaps /proc/$PPID/task/*/comm") == 0; // NOLINT(cert-env33-c)
}

SCENARIO(reused_heap_buffer_is_registered_once)
{
    begin("");
    buffer = malloc(SIZE);
    send_chunks(1);
    if (!has_cache())
        skip("this kernel gives no userfaultfd that tells of every change");
    send_chunks(40);
    CHECK_EQUAL(counter("registrations_on_demand"), 1);
    CHECK_EQUAL(counter("bytes_staged"), 0);
    free(buffer);
}

SCENARIO(short_chunks_are_copied_and_not_registered)
{
    size = 20 * KIB;
    begin("packet_size=2K");
    buffer = malloc(SIZE);
    send_chunks(10);
    CHECK_EQUAL(counter("registrations_on_demand"), 0);
    CHECK_EQUAL(counter("bytes_staged"), 10 * size);
    free(buffer);
}

SCENARIO(nothing_stays_registered_with_the_cache_off)
{
    size = 256 * KIB;
    begin("mr_cache=off");
    buffer = malloc(size);
    send_chunks(3);
    CHECK_EQUAL(counter("registrations_on_demand"), 3);
    CHECK(!has_cache());
    free(buffer);
}

/* Every other parcel finds its pages as they were, and so its registration. */
static void remap(void)
{
    static unsigned turn;
    unsigned char *address = buffer;
    switch (turn++ % 8) {
    case 1:
        map_at(address, MAP_PRIVATE | MAP_ANONYMOUS, -1);
        break;
    case 3:
        CHECK(madvise(address, SIZE, MADV_DONTNEED) == 0);
        break;
    case 5:
        CHECK(madvise(address + SIZE - 4 * KIB, 4 * KIB, MADV_DONTNEED) == 0);
        break;
    case 7:
        map_at(NULL, MAP_PRIVATE | MAP_ANONYMOUS, -1);
        CHECK((buffer = mremap(buffer, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, address)) ==
              address);
        break;
    default:
        break;
    }
}

SCENARIO(address_that_is_remapped_gives_fresh_bytes)
{
    begin("");
    map_at(NULL, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    change_buffer = remap;
    send_chunks(2000);
    CHECK_AT_MOST(1000, counter("registrations_on_demand") + counter("bytes_staged") / SIZE);
}

static void trim(void)
{
    free(buffer);
    malloc_trim(0);
    buffer = malloc(SIZE);
}

static int file;

static void punch_hole(void)
{
    CHECK(ftruncate(file, 0) == 0 && ftruncate(file, SIZE) == 0);
}

SCENARIO(memory_that_malloc_or_its_file_takes_back_gives_fresh_bytes)
{
    begin("");
    buffer = malloc(SIZE);
    change_buffer = trim;
    send_chunks(20);
    free(buffer);
    file = memfd_create("test", MFD_CLOEXEC);
    punch_hole();
    map_at(NULL, MAP_SHARED, file);
    change_buffer = punch_hole;
    send_chunks(20);
}

/* The child has the old pages while the parent writes. */
SCENARIO(forked_parent_sends_its_own_bytes)
{
    begin("");
    buffer = malloc(SIZE);
    send_chunks(2);
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    send_chunks(2);
    kill_and_reap(child, SIGKILL);
    free(buffer);
}

SCENARIO(secret_is_sent_in_a_packet)
{
    static const char secret[] = "the secret";
    create("");
    OK(parcel_on(port, CHUNK, count_parcel, &arrived));
    start();
    post((parcel_message){1 - rank, CHUNK, .body = secret, .body_size = sizeof secret});
    drain();
    CHECK_EQUAL(arrived, 1);
}
