/* One descriptor for the caller's own epoll: the links' descriptors, a bell and a timer, joined. */
#pragma once

#include "port/wait.h"

/* All zeroes is unopened. It is made on demand, since watching a socket slows its traffic. */
struct descriptor {
    struct lock lock;
    struct sleeper *sleeper; /* NULL until opened */
    int epoll, timer;
};

/* Returns the descriptor, or ESYSTEM. */
int descriptor_open(struct descriptor *descriptor, struct waiting *waiting);
/* The lanes have got more links. Fails with ESYSTEM. */
int descriptor_add_links(struct descriptor *descriptor, const struct waiting *waiting);
/* Fails with EAGAIN, or ESTATE if it is not open. */
int descriptor_arm(struct descriptor *descriptor, struct waiting *waiting);
void descriptor_close(struct descriptor *descriptor, struct waiting *waiting);
