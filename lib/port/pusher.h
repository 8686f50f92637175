/* A thread that sends what must not wait for the caller's next progress: a batch, a parcel that
 * waits for a connection, for credit or to be read, and a delayed ack. It runs no callback, and
 * starts when first needed. Each lane has a timer, which its passes put off. So the thread sleeps
 * for as long as the program makes progress, and never takes a core from it. */
#pragma once

#include "core/core.h"

#include <pthread.h>

struct pusher {
    struct context *context;
    struct lock lock; /* for starting it; taken after a lane's */
    atomic_bool is_running;
    unsigned count;
    int timers[MAX_LANES];
    atomic_bool must_stop;
    pthread_t thread;
};

/* The timers are made at the start, since there may be no descriptor to spare later. */
int pusher_open(struct pusher *pusher, struct context *context, parcel_error *error);
/* As the host's `push_after`. False if there is no thread, and none can be made. */
bool pusher_set_timer(struct pusher *pusher, unsigned lane, uint64_t delay);
/* No other thread may be making progress. */
void pusher_stop(struct pusher *pusher);
