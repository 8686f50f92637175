/* Accepted items, as their producer keeps them. */
#pragma once

#include "layers/flow/producer.h"

struct send_args {
    parcel_output *output;
    const parcel_item *item;
    const parcel_item *origin; /* the same, if it is being forwarded */
    size_t copied;             /* bytes of chunks */
    bool waits;                /* or else a refusal is for the room handler to follow up */
};

/* Its deliveries are the caller's to fill in. NULL if memory is short. */
struct request *request_create(const struct send_args *args, size_t routes);
/* Returns the delivery, on no sender yet, of a new request that copies the item; or NULL. */
struct delivery *request_of_one_route(parcel_output *output, const parcel_item *item);
parcel_item request_item(const struct request *request);
/* One of its deliveries has ended. `failure` may be NULL. */
void request_note_outcome(struct request *request, const parcel_error *failure);
void request_release(struct request *request);
/* Runs the callbacks of completed requests, and leaves the lock meanwhile. */
void requests_report(parcel_flow *flow);
