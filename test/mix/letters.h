/* A letter is a parcel whose shape and bytes all follow from the heading that starts its body. */
#pragma once

#include "loans.h"

enum { MOST_CHUNKS = 6 };

/* What the receiver is to do about it. */
enum answer { NOT_A_CALL, ANSWER, REJECT, IGNORE };

struct heading {
    uint64_t key;
    uint32_t worker;
    uint32_t number;  /* from 1, among the worker's letters to one peer and channel */
    uint32_t follows; /* the number of the last one before it that must arrive */
    uint16_t answer;
    uint16_t may_vanish; /* its sender will try to withdraw it */
};

struct letter {
    parcel_message message;
    parcel_chunk chunks[MOST_CHUNKS];
    struct loan *loan;
    void *gifts[1 + MOST_CHUNKS]; /* the body and chunks, if they are given */
    size_t gift_count;
};

static inline uint64_t reply_key_of(struct heading request)
{
    return pattern_mix(request.key, 0);
}

/* Fills in a message that is copied or given, or else lent, as one that may vanish always is. */
void letter_write(struct letter *letter, parcel_peer to, struct heading heading);
/* Takes the result of sending it, and returns whether it was accepted. */
bool letter_sent(struct letter *letter, int status, const parcel_error *error);

/* Checks all of the parcel that has arrived. */
struct heading letter_read(const parcel *p);
/* Writes out what a chunk must hold. */
void letter_chunk(struct heading heading, size_t index, void *data, size_t size);
