/* A member's copy of the flow's keys in the store, less their common prefix. Values are words. An
 * ID is a member's name, a comma and its serial, so one that is restarted has another.
 *
 * These go with their member:
 *   members/M         version, job, rank, address or -, serial
 *   seen/ID           the revision that it has seen, and the last whose old routes it has drained
 *   marks/M           raised by a member, to learn when its own copy has caught up
 *   names/Q           queue, member, depth, serial
 *   joins/G/Q
 * These stay until runs.c deletes them:
 *   outputs/O/ID      open, ended or left; how many producers O has, or 0; [a failure]
 *   inputs/ID/Q/T     T is queue Q, or a group that it has joined: "ends" if Q expects an end
 *   feeds/ID/O/ID/Q   from parcel_flow_feed
 *   facts/ID/FACT     see enum fact
 *   former/T/O        a route used to lead from O to T
 *   heard/O/Q         Q has had O's end: the last serial at the time. Once
 *                     their run is over, and until the next is, this is past/O/Q
 * These stay:
 *   names/G           group, policy
 *   routes/R          output, target, redeliver or fail, [set]
 *   paused/S, epochs/S       whether set S is paused, and how often it has been cleared
 *   revision, tick, serial   raised to settle, to find silent members, and to number things
 *   abort             the reason
 * These are only in the copy, as indexes:
 *   from/O/R, to/T/R, groups/Q/G */
#pragma once

#include "base/util.h"
#include "layers/flow/messages.h"

#include <stdbool.h>

enum { ID_SIZE = NAME_SIZE + 24, KEY_SIZE = 400 };

/* Strings in the order of their keys. All zeroes is an empty one. */
struct table {
    void *root; /* for tsearch */
    size_t count;
    bool is_short_of_memory; /* so a put has been lost */
};

/* Keys are given as formats. A NULL value deletes, and an absent number is 0. */
void table_put(struct table *table, const char *value, const char *key, ...) PRINTF_LIKE(3, 4);
const char *table_get(const struct table *table, const char *key, ...) PRINTF_LIKE(2, 3);
#define table_number(table, ...) parse_number(table_get(table, __VA_ARGS__))
void table_destroy(struct table *table);

struct cursor {
    const struct table *table;
    size_t prefix_length;
    const char *name, *value; /* `name` is what follows the prefix */
    char key[KEY_SIZE];
};

struct cursor cursor_open(const struct table *table, const char *prefix, ...) PRINTF_LIKE(2, 3);
bool cursor_advance(struct cursor *cursor);
#define table_has_prefix(...) cursor_advance((struct cursor[]){cursor_open(__VA_ARGS__)})

/* Visits the keys that have a prefix. The body may change the table. */
// NOLINTNEXTLINE(bugprone-macro-parentheses): `at` is declared here
#define table_each(at, ...) for (struct cursor at = cursor_open(__VA_ARGS__); cursor_advance(&at);)

struct route_record {
    char output[NAME_SIZE], target[NAME_SIZE], set[NAME_SIZE];
    bool redelivers;
};

struct queue_record {
    char member[NAME_SIZE];
    uint64_t depth, serial;
};

struct member_record {
    char job[NAME_SIZE], address[128];
    uint64_t version, rank, serial;
};

struct producer_record {
    char member[NAME_SIZE];
    uint64_t serial, count;
    bool is_open, has_left; /* it has left if it ended before its own input did */
    const char *failure;    /* or empty */
};

/* Each is false or 0 for NULL, and for a value of another kind. */
uint64_t parse_number(const char *value);
bool parse_route(const char *value, struct route_record *route);
bool parse_queue(const char *value, struct queue_record *queue);
bool parse_member(const char *value, struct member_record *member);
int parse_group(const char *value);
/* NULL for a number that is no parcel_policy. */
const char *format_group(int policy);
struct producer_record parse_producer(const char *id, const char *value);
