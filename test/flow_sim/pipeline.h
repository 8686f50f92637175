/* The members of a simulated pipeline, written as careless users would, and a ledger of their run.
 *
 *   sources --jobs--> stages [--middle--> stages] --results--> sink
 *              +--> the director's audit queue */
#pragma once

#include "world.h"

enum { SOURCES = 2, ITEMS_EACH = 6, MOST_ITEMS = MOST_PORTS * ITEMS_EACH };

enum role {
    SOURCE,
    SINK,
    AUDITOR,
    FORWARDER,
    COMPLETER, /* finishes an item from the completion of its result */
    GATEWAY,   /* forwards from a second port */
    SENDER,    /* finishes an item once its result has been accepted */
    BATCHER,   /* finishes items at once, and sends their results later */
    ROLES
};

enum exit { STAYS, REMOVES_AND_ENDS, LEAVES_AND_ENDS, ENDS_AND_CLOSES, ONLY_CLOSES, EXITS };

struct member {
    enum role role;
    char name[16];
    unsigned level; /* of a stage: 0 or 1 */
    bool is_first;  /* of its level, and so never a spare */
    parcel_port *port, *out_port;
    parcel_flow *flow, *out_flow;
    parcel_queue *queue;
    parcel_output *output, *retry;
    pthread_t thread;
    enum exit exit;
    bool has_output, is_ready; /* ready: it has declared all that it will */
    bool is_sending, is_ending, has_ended, has_heard, is_done;
    bool is_harmed; /* killed, or stopped for about peer_timeout or more */
    uint64_t batch[3];
    size_t batch_size;
};

extern struct pipeline {
    struct member members[MOST_PORTS];
    size_t member_count, port_count;
    unsigned levels;
    bool is_counted, has_listeners, has_loop, has_spares, is_over;
    struct {
        bool is_accepted, has_arrived, is_audited, is_reported;
    } items[MOST_ITEMS];
    uint64_t last_event; /* when something last happened that an end may wait for */
    bool may_fail;       /* something has happened that can cost an item */
} pipeline;

/* Gives a member its ports, and with the second function its thread. */
struct member *pipeline_add(enum role role, const char *name, unsigned level);
void pipeline_start(struct member *member);
/* Opens the queue of a sink or the auditor, which gives its items to a handler. */
void pipeline_open_consumer(struct member *member);
void pipeline_wake_all(void);

/* rules_test.c: judges how a member's input has ended. */
void check_end(struct member *member, const parcel_error *failure);
