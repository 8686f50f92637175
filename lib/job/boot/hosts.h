/* Finds out which ranks share a host. host_id can be wrong both ways: clones of a virtual machine
 * have one boot id, and containers on one host may hide it or make up their own. So the first rank
 * on each host binds an abstract socket, which only the ranks beside it can see. */
#pragma once

#include "job/store/client.h"

struct host_search {
    parcel_store *store;
    uint64_t deadline;
    uint64_t nonce; /* in the names of this start's sockets; 0 leaves it to host_id */
    uint64_t id;    /* the result: equal for the ranks of one host, and only for those */
    int sockets[2]; /* of the first rank on a host */
};

/* host_search_end must follow, once every rank has finished its search. */
struct host_search host_search_begin(parcel_store *store, uint64_t deadline);
/* The three steps, with a barrier after each of the first two. Only rank 0 takes the first, and
 * only the others take the second. They fail as the store does. */
int host_search_lead(struct host_search *search, parcel_error *error);
int host_search_join(struct host_search *search, bool *is_with_rank_zero, parcel_error *error);
int host_search_settle(struct host_search *search, parcel_error *error);
/* All zeroes is ignored. */
void host_search_end(struct host_search *search);
