/* The command line that parcel-bench and its baseline share. */
#pragma once

#include "command_line.h"

enum { MAX_SIZES = 128, MAX_THREADS = 64, MAX_WINDOW = 64, LOAD_IN_FLIGHT = 4 };

enum test {
    TEST_PINGPONG,
    TEST_STREAM,
    TEST_SOAK,
    TEST_IDLE,
    TEST_CALL,
    TEST_START,
    TEST_MIXED,
    TEST_FLOW,
    TEST_UPDATES,
    TEST_THREADS,
    TEST_CONTEND,
    TEST_ALLTOALL,
    TEST_PUT,
    TEST_GET,
    TEST_ATOMIC,
    TEST_ALLREDUCE
};

enum payload { PAYLOAD_BY_SIZE, PAYLOAD_BODY, PAYLOAD_CHUNK };

struct settings {
    enum test test;
    const char *test_name;
    const char *provider; /* or NULL */
    const char *pollers;  /* or NULL */
    uint64_t sizes[MAX_SIZES];
    size_t size_count;
    uint64_t iterations; /* or 0, to choose by time */
    uint64_t threads, duration_ns, seed;
    uint64_t window;    /* chunks in flight */
    uint64_t load;      /* the size of the chunks that stream beside a ping-pong, or 0 */
    uint64_t ranks;     /* to start, when started alone */
    uint64_t ack_every; /* a stream waits for an answer after so many, or 0 */
    uint64_t page;      /* a chunk is scattered over pages of this size, or 0 */
    enum payload payload;
    bool verify, json, pool_memory, names_heap, answers_from_loop;
};

/* Exits for --help, and with a message for a bad command line. */
void settings_parse(struct settings *settings, int argc, char **argv, const char *usage);

/* Runs rounds of growing length to warm up, and returns how many iterations to time.
 * `round` returns the nanoseconds that its iterations took. */
uint64_t settings_warm_up(const struct settings *settings,
                          uint64_t (*round)(void *arg, uint64_t iterations), void *arg);
