/* How a target says no. A put that is no call has its refusal kept for its remote's next flush. */
#include "layers/rma/state.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_KEPT_FOR_ONE = 1 << 18 };

struct refused_origin {
    struct hash_node in_rma;
    struct hash_table refusals; /* by remote */
};

struct refusal {
    struct hash_node in_origin;
    int code;
    char text[];
};

static struct refused_origin *find_origin(const struct rma *rma, parcel_peer peer)
{
    struct hash_node *node = hash_table_find(&rma->refused_origins, peer);
    return node ? container_of(node, struct refused_origin, in_rma) : NULL;
}

static bool keep(struct rma *rma, parcel_peer peer, uint64_t remote, const parcel_error *error)
{
    struct refused_origin *origin = find_origin(rma, peer);
    if (!origin) {
        if ((origin = calloc(1, sizeof *origin)) == NULL)
            return false;
        hash_table_add(&rma->refused_origins, &origin->in_rma, peer);
    }
    if (hash_table_find(&origin->refusals, remote))
        return true;
    size_t size = strlen(error->text) + 1;
    struct refusal *refusal =
        origin->refusals.count < MOST_KEPT_FOR_ONE ? malloc(sizeof *refusal + size) : NULL;
    if (!refusal)
        return false;
    refusal->code = error->code;
    memcpy(refusal->text, error->text, size);
    hash_table_add(&origin->refusals, &refusal->in_origin, remote);
    return true;
}

void refusals_add(struct rma *rma, parcel *p, uint64_t remote, const parcel_error *error)
{
    if (parcel_wants_reply(p)) {
        port_reply_error(p, error->code, error->text);
        return;
    }
    lock_acquire(&rma->lock);
    bool is_kept = keep(rma, parcel_source(p), remote, error);
    lock_release(&rma->lock);
    if (!is_kept)
        parcel_evict(rma->port, parcel_source(p), "it made too many bad puts with no flush", NULL);
}

void refusals_answer_flush(struct rma *rma, parcel *p, uint64_t remote)
{
    lock_acquire(&rma->lock);
    struct refused_origin *origin = find_origin(rma, parcel_source(p));
    struct hash_node *node = origin ? hash_table_find(&origin->refusals, remote) : NULL;
    if (node)
        hash_table_remove(&origin->refusals, node);
    lock_release(&rma->lock);
    struct refusal *refusal = node ? container_of(node, struct refusal, in_origin) : NULL;
    if (refusal)
        port_reply_error(p, refusal->code, refusal->text);
    else
        parcel_reply(p, &(parcel_message){0}, NULL);
    free(refusal);
}

static void free_refusal(struct hash_node *node)
{
    free(container_of(node, struct refusal, in_origin));
}

static void free_origin(struct hash_node *node)
{
    struct refused_origin *origin = container_of(node, struct refused_origin, in_rma);
    hash_table_clear(&origin->refusals, free_refusal);
    free(origin);
}

void refusals_forget(struct rma *rma, parcel_peer origin)
{
    lock_acquire(&rma->lock);
    struct hash_node *node = hash_table_find(&rma->refused_origins, origin);
    if (node)
        hash_table_remove(&rma->refused_origins, node);
    lock_release(&rma->lock);
    if (node)
        free_origin(node);
}

void refusals_close(struct rma *rma)
{
    hash_table_clear(&rma->refused_origins, free_origin);
}
