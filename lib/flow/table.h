/* A member's copy of the flow's keys in the store, less their common prefix. Values are words.
 *
 *   members/M    version, job, rank, address or -, serial     ends with its member
 *   names/N      queue, member, depth, serial                 ends with its member
 *                group, policy
 *   joins/G/Q                                                 ends with its member
 *   routes/R     output, target, redeliver or fail, [set]
 *   paused/S     there while the set is paused
 *   epochs/S     how often the set has been cleared
 *   revision     raised to settle; each member then writes it to seen/M
 *   marks/M      raised by a member, to learn when its own copy has caught up
 *   serial       the last one given out
 *   abort        the reason */
#pragma once

#include "base/util.h"

#include <stdbool.h>

struct fact {
    char *key;
    const char *value; /* in the same block */
};

/* In the order of the keys. All zeroes is an empty one. */
struct facts {
    struct fact *all;
    size_t count, capacity;
};

/* A NULL value deletes. False if memory is short. */
bool facts_put(struct facts *facts, const char *key, const char *value);
void facts_destroy(struct facts *facts);

/* The value of `prefix` + `name`, or NULL; and the same as a number, or 0. */
const char *facts_get(const struct facts *facts, const char *prefix, const char *name);
uint64_t facts_number(const struct facts *facts, const char *prefix, const char *name);
/* The first fact under `prefix`, or with `after` the next; or NULL. */
const struct fact *facts_next(const struct facts *facts, const char *prefix,
                              const struct fact *after);

struct route_fact {
    char output[64], target[64], set[64];
    bool redelivers;
};

struct queue_fact {
    char member[64];
    uint64_t depth, serial;
};

struct member_fact {
    char job[64], address[128];
    uint64_t version, rank, serial;
};

/* Each is false for NULL, and for a value of another kind. */
bool fact_as_route(const char *value, struct route_fact *route);
bool fact_as_queue(const char *value, struct queue_fact *queue);
bool fact_as_member(const char *value, struct member_fact *member);
/* A parcel_policy, or 0. */
int fact_as_group(const char *value);
/* NULL for a number that is no policy. */
const char *fact_of_group(int policy);
