/* Which lanes a thread serves when it asks for progress on all of them.
 *
 * Each lane has a home: the thread that last sent on it and then made progress, or that found it
 * unserved. A thread passes over its own lanes, and only glances at the others now and then. So
 * threads that keep to their own lanes share nothing, and a lane whose thread is away is taken up.
 */
#pragma once

#include "core/core.h"

/* All zeroes is a set of lanes with no homes. */
struct homes {
    _Alignas(CACHE_LINE) const void *_Atomic threads[MAX_LANES]; /* seldom written */
    atomic_bool is_summoned; /* the next thread that comes serves every lane, once */
    struct {
        _Alignas(CACHE_LINE) _Atomic uint64_t pass;
        _Atomic uint64_t since;
    } sightings[MAX_LANES];
};

void homes_claim(struct homes *homes, unsigned lane);
/* A bit for each lane that this thread should serve now. */
uint64_t homes_choose(struct homes *homes, struct context *context);
/* It found nothing to do on them, and so has time to glance at another. */
void homes_note_idle(struct homes *homes, struct context *context);

/* Threads are numbered from 0, in the order in which they first ask. */
unsigned thread_number(void);
/* The same, but a thread that has no number gets none: it is then only told apart from others. */
unsigned thread_hint(void);
