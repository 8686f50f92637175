/* A walk against the stream, from queues to the outputs that feed them, and from those through
 * their producers to more queues. It reads only the table, so it passes through members that have
 * gone. */
#pragma once

#include "layers/flow/member.h"

enum feed_kind {
    FEED_DIRECT = 'd',   /* a route leads from it to the queue where the walk began */
    FEED_INDIRECT = 'i', /* to a later one; or it is a former feed of a queue that has no other */
    FEED_FORMER = 'f'    /* a route used to */
};

struct feed {
    char output[NAME_SIZE];
    char kind;
};

struct walk {
    const struct table *table;
    uint64_t since; /* former feeds whose end was heard before this serial are of an earlier run */
    size_t queues, feeds; /* that have been added, new or not */
    struct table due;
    struct table met; /* outputs/O/KIND, members/ID, former/T/O and queues/SCOPE */
};

/* Whether a producer takes items in; and whether unfinished ones upstream cover all that it sent.
 */
bool is_stage(const struct table *table, const char *id, const char *output);
bool only_relays(const struct table *table, const char *id, const char *output);

/* Whether they had all joined by the time of that serial. */
bool covers_all_producers(const struct table *table, const char *output, uint64_t serial);

void walk_add(struct walk *walk, const char *output, enum feed_kind kind);
/* Adds the feeds of one of this member's queues. */
void walk_add_queue(struct walk *walk, const char *id, const char *queue);
/* Adds the feeds of the queues that feed a member's output. Those that expect no end are left out,
 * unless none does and `needs_some`. */
void walk_add_producer(struct walk *walk, const char *id, const char *output, bool needs_some);
/* Whether a stage's input comes from its own output: through any members, or else through live
 * relays that have one queue each, of which none would be the first to end. */
bool is_in_loop(const struct table *table, const char *id, const char *output, bool of_any);
/* Gives each feed once. */
bool walk_next(struct walk *walk, struct feed *feed);
/* False if it has missed a feed, for want of memory. */
bool walk_end(struct walk *walk);
