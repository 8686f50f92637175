/* This layer's state, which no other layer may include. */
#pragma once

#include "base/hash_table.h"
#include "base/list.h"
#include "base/lock.h"
#include "layers/collective/algorithms.h"

/* The library keeps two actions under this name, on a stream that nothing else can hold up. */
#define COLLECTIVE_ACTION_NAME "parcel/collective"

/* A family that no team has, for what ranks tell each other (ranks.h). */
enum { FAMILY_OF_RANKS = 0 };

/* An operation's signature is odd. These are of other messages about a team. */
enum {
    SIGNATURE_OF_FAILURE = 0, /* a parcel_error follows */
    SIGNATURE_OF_SHRINK = 2,  /* the sender waits in a shrink for the receiver to make the team */
    SIGNATURE_OF_DOUBT = 4,   /* a member has gone, so unless it has made it, it never should */
};

/* Members agree on a team's id without talking: it is a hash of what it was made from, and how many
 * such teams came before it. */
struct team_id {
    uint64_t family;
    uint32_t serial;
};

/* A message's body begins with this, which leaves room for one word in a packet's first cache line.
 * Its bytes follow, or are its one chunk. */
struct message_header {
    uint64_t family;
    uint32_t serial;
    uint32_t signature; /* a hash of the operation's arguments */
};

/* A port's part. */
struct teams {
    parcel_port *port;
    parcel_action copied, lent;
    size_t rank_count;
    bool has_local_link;
    uint64_t own_host;
    struct lock lock;        /* for the rest, and for all of its teams */
    uint64_t *hosts;         /* of each rank; 0 until known */
    atomic_bool *is_closing; /* for each rank, as far as it has said so */
    bool has_departures, has_begun_closing;
    size_t awaited_shrinks; /* unmade teams that are of survivors */
    struct list live;
    struct hash_table by_id, families;
    struct hash_table unmade;
    struct list retries, due; /* teams that wait for room; and that must be advanced now */
    struct list spares;       /* teams with an idle operation, the least recently used first */
    size_t spare_bytes;
};

struct family {
    struct hash_node in_teams;
    uint32_t made;
    parcel_error *failure; /* of the last that was freed while broken, or NULL */
};

/* A team that another member has begun to use, and this one has yet to make. */
struct unmade_team {
    struct hash_node in_teams;
    struct list messages;
    parcel_error *failure; /* or NULL */
    bool is_of_survivors;
};

/* One that has come before its receive. */
struct message {
    struct list node;
    struct message_header header;
    parcel *kept;
};

enum kind { BARRIER, BROADCAST, REDUCE, ALLGATHER, ALLTOALL };

/* The arguments of any operation. */
struct request {
    enum kind kind;
    const char *name;
    const void *in;
    void *out;
    size_t count, root;
    const parcel_reduction *reduction;
    const parcel_chunk *to, *from;
};

struct operation {
    struct list in_team;
    struct schedule schedule;
    size_t next;                     /* step */
    size_t unwaited;                 /* the first step since the last wait for receives */
    size_t sends, receives, fetches; /* under way; `receives` counts the fetches too */
    uint32_t signature;
    struct message_header header; /* of its sends, which may borrow it */
    parcel_reduction reduction;
    parcel_completion completion;
    /* What the schedule was made for. It serves again if the next operation is the same. */
    struct request request;
    parcel_reduction given;
};

struct parcel_team {
    struct teams *teams;
    struct list in_teams, in_retries, in_spares;
    struct hash_node by_id;
    struct team_id id;
    struct family *family;
    uint64_t lineage; /* which the teams that are shrunk from it keep */
    parcel_peer *ranks;
    struct layout layout;

    struct list operations; /* the first is running */
    struct operation *spare;
    struct list messages;
    uint64_t started;
    _Atomic uint64_t finished, succeeded;
    unsigned holds;    /* by its user, and by each thread that has left the lock to work for it */
    bool is_running;   /* a thread is carrying steps out */
    bool must_retry;   /* a send was refused, and waits for room */
    bool is_contended; /* another thread may be waiting for that one */
    bool is_proposed;  /* by a shrink that has yet to end */
    bool is_telling;   /* it has news of its failure to send, and holds itself until then */
    bool *needs_news;  /* for each member */
    size_t members_told;
    parcel_team *survivors; /* that a shrink has timed out on */
    size_t count_refuted;   /* of the survivors, by a later loss; or 0 */
    parcel_error failure;   /* its code is 0 unless the team is broken */
};

static inline uint64_t team_key(struct team_id id)
{
    return id.family + id.serial;
}
