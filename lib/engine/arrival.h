/* A received parcel that needs a life of its own: it has chunks, has to wait, or has been kept.
 *
 *   WANTS_MEMORY --> WANTS_MANIFEST --> READING --+
 *        |                                        |      (a spilled manifest is read first)
 *        +---------> WANTS_PAYLOAD <--------------+
 *                         |
 *                         +--> READING --> READY --> DELIVERED
 *
 * One that left nothing at the sender, or only chunks for its handler to fetch, starts at READY. */
#pragma once

#include "base/list.h"
#include "memory/budget.h"
#include "wire/parse.h"

#include <parcel/parcel.h>

struct stream;

/* What a handler sees. For a parcel read straight from its packet, it is on the stack. */
struct parcel {
    parcel_peer source;
    parcel_action action;
    uint32_t channel;
    const void *body;
    size_t body_size;
    parcel_chunk *chunks;
    size_t chunk_count;
    struct stream *stream; /* NULL once detached */
    uint64_t call; /* the id of a call that is owed an answer, for which a note is promised; or 0 */
    struct parcel *heir; /* the kept copy of a call on the stack, which now owes its answer */
    bool is_arrival;
};

enum arrival_state {
    ARRIVAL_WANTS_MEMORY,
    ARRIVAL_WANTS_MANIFEST,
    ARRIVAL_WANTS_PAYLOAD,
    ARRIVAL_READING,
    ARRIVAL_READY,
    ARRIVAL_DELIVERED,
};

struct arrival {
    struct parcel parcel;
    struct list in_order;   /* in its stream until delivered, and then in its lane while kept */
    struct list in_waiting; /* while it wants something */
    struct lane *lane;      /* NULL once the port has closed */
    struct pool *pool;

    const unsigned char *bytes; /* the manifest, or else the body */
    size_t size;
    void *own_bytes; /* the block that holds them, unless they are still in their packet */
    void *payload;   /* the block for what was read */
    struct wire_extent spill;
    struct wire_remainder remainder;
    struct wire_tags tags;
    struct loan loan;
    size_t credit_held;

    atomic_uint holds; /* by the receiver until its handler returns, and by each handle */
    unsigned handles;
    uint8_t state;
    bool has_manifest, two_phase;
    bool owes_note; /* one has been promised */
    bool fetched;
};

enum arrival_result { ARRIVAL_OK, ARRIVAL_OVER_BUDGET, ARRIVAL_SHORT, ARRIVAL_MALFORMED };

/* `is_next` says that nothing is ahead of it: if it is then READY at once, it borrows the packet's
 * bytes, and must be delivered before the packet goes. A flaw fails the peer. */
enum arrival_result arrival_create(struct stream *stream, const struct wire_record *record,
                                   bool is_next, struct arrival **created);
/* Makes a delivered arrival out of a parcel on the stack. NULL if memory is short. */
struct arrival *arrival_copy_of(const struct parcel *p);
/* Takes one that wants something as far as it can go. */
enum arrival_result arrival_advance(struct arrival *arrival);
/* Moves borrowed bytes into a block of its own. */
bool arrival_own_bytes(struct arrival *arrival);
/* Tells the sender, if it asked, that its buffers are no longer needed. */
void arrival_answer(struct arrival *arrival);
/* Returns its credit and budget, and cuts it off from its stream. Harmless if done before. */
void arrival_detach(struct arrival *arrival);
void arrival_drop(struct arrival *arrival);

static inline struct wire_manifest arrival_manifest(const struct arrival *arrival)
{
    return (struct wire_manifest){arrival->bytes, arrival->size, arrival->parcel.chunk_count};
}

/* The receive budget that it needs. */
size_t arrival_cost(const struct arrival *arrival);
