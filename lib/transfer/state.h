/* This layer's state, which no other layer may include. */
#pragma once

#include "base/hash_table.h"
#include "base/ids.h"
#include "reliable/types.h"

enum { FETCH_PRIORITIES = 2 };

struct sender {
    struct list sends;
    struct hash_table by_arg; /* the older ones, if any has been withdrawn */
    /* Made for the first rendezvous, and cleared when the stream is torn down. */
    void *validity_word;
    struct mr *validity_mr;
    struct wire_validity validity;
    struct send *unfenced; /* a chain of those that wait for a fence to be posted */
    unsigned fence_refusals;
    bool has_told_validity; /* in a record, so that later ones need not */
};

struct reader {
    uint64_t total; /* bytes asked for */
    struct list waiting[FETCH_PRIORITIES];
    struct list posted;  /* fetches with nothing left to post */
    struct list failed;  /* reads to post again */
    size_t reads, bytes; /* in flight */
    uint64_t read_ended_at, pass;
    size_t bytes_in_pass; /* posted in that one */
    size_t piece_size, window;
    struct wire_validity validity;
    uint64_t checks_wanted, checks_posted, checks_passed;
    unsigned refusals;
};

struct transfer_stream {
    struct sender sender;
    struct reader reader;
    struct list operations; /* every one with a completion, the oldest first */
};

struct transfer_lane {
    struct ids sends; /* those that await an ack */
    struct list withdrawals;
};
