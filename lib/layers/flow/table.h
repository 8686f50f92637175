/* A member's copy of the flow's keys in the store, less their common prefix. Values are words.
 *
 *   members/M      version, job, rank, address or -, serial     ends with its member
 *   names/N        queue, member, depth, serial                 ends with its member
 *                  group, policy
 *   joins/G/Q                                                   ends with its member
 *   routes/R       output, target, redeliver or fail, [set]
 *   outputs/O/M    M's serial, while M may send from O          ends with its member
 *   producers/O/M  how many producers O has, and open or ended
 *   ends/O         there once a producer has ended O: empty, or a failure
 *   paused/S       there while the set is paused
 *   epochs/S       how often the set has been cleared
 *   revision       raised to settle; each member then writes it to seen/M
 *   marks/M        raised by a member, to learn when its own copy has caught up
 *   serial         the last one given out
 *   abort          the reason */
#pragma once

#include "base/util.h"

#include <stdbool.h>

struct record {
    char *key;
    const char *value; /* in the same block */
};

/* In the order of the keys. All zeroes is an empty one. */
struct table {
    struct record *all;
    size_t count, capacity;
};

/* A NULL value deletes. False if memory is short. */
bool table_put(struct table *table, const char *key, const char *value);
void table_destroy(struct table *table);

/* The value of `prefix` + `name`, or NULL; and the same as a number, or 0. */
const char *table_get(const struct table *table, const char *prefix, const char *name);
uint64_t table_number(const struct table *table, const char *prefix, const char *name);
/* The first record under `prefix`, or with `after` the next; or NULL. */
const struct record *table_next(const struct table *table, const char *prefix,
                                const struct record *after);

struct route_record {
    char output[64], target[64], set[64];
    bool redelivers;
};

struct queue_record {
    char member[64];
    uint64_t depth, serial;
};

struct member_record {
    char job[64], address[128];
    uint64_t version, rank, serial;
};

/* Each is false for NULL, and for a value of another kind. */
bool parse_route(const char *value, struct route_record *route);
bool parse_queue(const char *value, struct queue_record *queue);
bool parse_member(const char *value, struct member_record *member);
/* A parcel_policy, or 0. */
int parse_group(const char *value);
/* NULL for a number that is no policy. */
const char *format_group(int policy);
