/* A loan is one operation and its buffer. It must have one outcome, and be handed back once. */
#pragma once

#include "mix.h"

/* The record lasts until the port has closed, so a second callback is caught however late. */
struct loan {
    enum kind kind; /* tallied on success */
    parcel_peer peer;
    uint32_t excuses;
    unsigned char *bytes; /* they last until handed back */
    size_t size;
    atomic_ulong *successes; /* a further count, or NULL */
    uint64_t reply_key;      /* for a call that is to be answered */
    int promised;            /* an error that the library has said it will end with, or 0 */

    /* The rest is private. */
    unsigned char *expected;
    bool is_pooled, has_release, is_held_until_close;
    atomic_int status, outcomes, returns;
    struct loan *next;
};

void *allocate(size_t size);

/* Its bytes hold a filler, and come from the heap or the pool. */
struct loan *loan_create(enum kind kind, parcel_peer peer, size_t size);
/* Returns a copy of the bytes, to be made into what a successful operation must leave there. */
unsigned char *loan_expect(struct loan *loan);

/* A loan ends either through this, which sometimes has a `release`... */
parcel_completion loan_completion(struct loan *loan);
/* ...or here, if the operation was refused or had no completion. Returns `status`. */
int loan_end(struct loan *loan, int status, const parcel_error *error);
/* Waits for a completion to hand the bytes back, and returns the outcome. */
int loan_await(struct loan *loan);

size_t loans_open(void);
/* Once the port has closed: checks that all have ended, and frees them. */
void loans_audit(void);
