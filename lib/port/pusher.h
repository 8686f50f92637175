/* A thread that sends what must not wait for the caller's next progress: a batch, a parcel that
 * waits for a connection, for credit or to be read, and a delayed ack. It runs no callback, touches
 * only a lane that nobody is serving, and starts when first needed. */
#pragma once

#include "core/core.h"

#include <pthread.h>

struct pusher {
    struct context *context;
    atomic_bool is_awake; /* so it will look at the lanes again soon */
    struct lock lock;     /* for starting it; taken after a lane's */
    int bell;             /* or -1 until it runs */
    atomic_bool must_stop;
    pthread_t thread;
};

void pusher_init(struct pusher *pusher, struct context *context);
/* False if there is no thread, and none can be made. */
bool pusher_wake(struct pusher *pusher);
void pusher_stop(struct pusher *pusher);
