/* What one member does in one operation: a list of steps, which runner.c carries out.
 *
 * Sends and receives only begin at their steps, and a wait ends them. The messages between two
 * members match their receives in order. */
#pragma once

#include <parcel/collective.h>

/* A larger message may be lent, and its bytes must not change until a STEP_WAIT_ALL. */
enum { LARGEST_COPIED = 4096 };

/* A broadcast this small travels in the first pattern of messages itself. */
enum { LARGEST_IN_BARRIER = 256 };

enum step_kind {
    STEP_SEND,
    STEP_RECEIVE,
    STEP_WAIT_RECEIVES,
    STEP_WAIT_ALL,
    STEP_COPY,
    STEP_COMBINE
};

struct step {
    enum step_kind kind;
    bool is_matched; /* a receive has had its message */
    size_t member;
    void *to;
    const void *from, *right;
    size_t size; /* in bytes */
};

/* All zeroes is an empty one. It keeps its memory when it is cleared. */
struct schedule {
    struct step *steps;
    size_t count, capacity;
    unsigned char *scratch;
    size_t scratch_size;
    unsigned char unwanted[LARGEST_IN_BARRIER]; /* a result that nobody reads */
    bool is_short;                              /* of memory, so steps are missing */
};

void schedule_clear(struct schedule *schedule);
/* Clears one that has much scratch memory, and frees that. */
void schedule_trim(struct schedule *schedule);
/* Once for each operation. NULL if memory is short. */
unsigned char *schedule_scratch(struct schedule *schedule, size_t size);

void schedule_send(struct schedule *schedule, size_t member, const void *from, size_t size);
void schedule_receive(struct schedule *schedule, size_t member, void *to, size_t size);
void schedule_wait(struct schedule *schedule, enum step_kind kind);
void schedule_copy(struct schedule *schedule, void *to, const void *from, size_t size);
void schedule_combine(struct schedule *schedule, void *to, const void *left, const void *right,
                      size_t size);
