/* This layer's state, which no other layer may include. */
#pragma once

#include "base/hash_table.h"
#include "base/list.h"
#include "base/lock.h"
#include "layers/collective/algorithms.h"

/* The library keeps two actions under this name, on a stream that nothing else can hold up. */
#define COLLECTIVE_ACTION_NAME "parcel/collective"

/* A family that no team has, for what ranks tell each other (ranks.c). */
enum { FAMILY_OF_RANKS = 0 };

/* An operation's signature is odd. These are of other messages about a team. */
enum {
    SIGNATURE_OF_FAILURE = 0, /* a parcel_error follows */
    SIGNATURE_OF_SHRINK = 2,  /* the sender waits in a shrink for the receiver to make the team */
    SIGNATURE_OF_DOUBT = 4,   /* a member has gone, so unless it has made it, it never should */
};

/* A message's body begins with this, which leaves room for one word in a packet's first cache line.
 * Its bytes follow, or are its one chunk.
 *
 * The first two fields are a team's id, on which members agree without talking: a hash of what it
 * was made from, and how many such teams came before it. */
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
    parcel_peer *all_ranks;  /* in order */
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
    parcel_error failure; /* its code is 0 unless the team is broken */
    bool is_of_survivors;
};

/* One that has come before its receive. */
struct message {
    struct list node;
    uint32_t signature;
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
    struct message_header header;    /* of its sends, which may borrow it */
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
    struct message_header id; /* with no signature */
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
    bool is_contended; /* another thread may be waiting for that one */
    bool is_proposed;  /* by a shrink that has yet to end */
    bool is_telling;   /* it has news of its failure to send, and holds itself until then */
    bool *needs_news;  /* for each member */
    size_t members_told;
    parcel_team *survivors; /* that a shrink has timed out on */
    size_t count_refuted;   /* of the survivors, by a later loss; or 0 */
    parcel_error failure;   /* its code is 0 unless the team is broken */
};

static inline uint64_t team_key(struct message_header id)
{
    return id.family + id.serial;
}

/* NULL if it has none. */
static inline struct operation *team_running(const parcel_team *team)
{
    return list_empty(&team->operations)
               ? NULL
               : container_of(team->operations.next, struct operation, in_team);
}

/* ---- arguments.c and combiners.c ---- */

/* Fails with EINVAL or ENOMEM. */
int arguments_check(const struct layout *layout, const struct request *request, size_t element_size,
                    parcel_error *error);
/* Checks a reduction, and fills in `combine` and `element_size` if it is a built-in one. */
int combiner_resolve(const parcel_reduction *given, parcel_reduction *resolved,
                     parcel_error *error);

/* ---- teams.c ---- */

/* Sets the handlers and the watcher. Fails with EEXIST or ENOMEM. */
int teams_open(parcel_port *port, struct teams **teams, parcel_error *error);
/* Makes a team. It takes the lock. Fails with EINVAL or ENOMEM. */
int teams_add(struct teams *teams, const parcel_peer *ranks, size_t count, uint64_t lineage,
              parcel_team **made, parcel_error *error);
/* Puts its members in order of their hosts. */
void teams_arrange(parcel_team *team);

/* ---- runner.c. Every function needs the teams' lock. ---- */

/* Goes as far as it can. It may leave the lock meanwhile, and the team may be gone afterwards if
 * its user has freed it. Outside a callback, completions are left for one. */
void runner_advance(parcel_team *team, bool is_in_callback);
/* The first failure is the one that counts. runner_advance must follow. */
void runner_break(parcel_team *team, const parcel_error *failure);
/* Breaks the team if it waits for a member that has left. runner_advance must follow. */
void runner_give_up_on_departed(parcel_team *team);
/* Gives a message of the team to its receive. False if it has none yet. */
bool runner_take(parcel_team *team, uint32_t signature, parcel *p);
/* Tells a rank that a team has broken. Fails as parcel_post does. */
int runner_tell(struct teams *teams, struct message_header id, parcel_peer rank,
                const parcel_error *failure);

void runner_drop_messages(struct list *messages);
void runner_free_operation(struct operation *operation);
/* It may be the team's last, whose schedule may then serve again. NULL if memory is short. */
struct operation *runner_new_operation(parcel_team *team);
/* Ends one of the team's holds. The last frees it. */
void runner_drop(parcel_team *team);

/* Whether a message's bytes are still at its sender. */
static inline bool runner_is_lent(const parcel *p)
{
    return parcel_chunk_count(p) == 1 && !parcel_chunks(p)->data;
}

/* ---- ranks.c ---- */

/* Fails as parcel_wait does, or with ENOMEM. */
int ranks_ask_for_hosts(struct teams *teams, uint64_t deadline, parcel_error *error);

/* The rest need the lock. This returns whether it is news that the sender is closing. */
bool ranks_take_message(struct teams *teams, struct message_header header, const parcel *p);
/* For a new team of survivors: makes sure that the next member hears of it, whatever its barrier.
 */
void ranks_announce_shrink(parcel_team *team);
/* A member of such a team has gone in good order. If it had passed the barrier, then all have made
 * the team. If not, some may have made another, and only they can say so. */
void ranks_doubt_shrink(parcel_team *team);
void ranks_say_if_closing(struct teams *teams);
