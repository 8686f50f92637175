/* This layer's parts of a context, its lanes and its streams, and what a flush or a drain asks
 * of them. */
#pragma once

#include "reliable/types.h"

/* False if memory is short. Each close must follow its open even so. */
bool am_open(struct context *context);
void am_close(struct context *context);
bool am_open_lane(struct lane *lane);
void am_close_lane(struct lane *lane);
bool am_open_stream(struct stream *stream);
void am_close_stream(struct stream *stream);
/* Once the options are final, and before any lane opens. */
void am_set_budget(struct context *context);

/* A NULL handler removes the action. It needs no lock. */
int am_set_handler(struct context *context, parcel_action id, parcel_handler *handler, void *arg,
                   bool on_body);
/* The messages of collectives wait for this, which follows once they have their handlers. */
void am_take_collectives(struct context *context);
/* For ACK, WITHDRAWN, NO_ACTION and NO_REPLY. False if the message answers nothing. */
bool am_take_control(struct stream *stream, const struct wire_control *control);

struct am_totals {
    uint64_t handled;   /* the peer's parcels that are finished with, in any way */
    uint64_t returned;  /* of those, the ones sent back for want of a handler */
    uint64_t unhandled; /* our own that came back so */
};
struct am_totals am_totals_of(const struct stream *stream);
/* Whether one of our parcels has met no handler, with no completion to say so. The second fills
 * `error`, which may be NULL, and forgets it. */
bool am_has_unreported(const struct stream *stream);
void am_take_unreported(struct stream *stream, parcel_error *error);

/* Adds to a sentence that this port has been sent parcels that it has no handler for, if it has. */
void am_mention_unhandled(const struct context *context, parcel_error *error);
size_t am_kept_count(const struct lane *lane);
/* What it waits for, as words in brackets; and then a whole line. */
void am_describe_waits(const struct stream *stream, FILE *out);
void am_describe(const struct stream *stream, FILE *out);
/* A handler is named once two calls in a row have found it running. */
void am_diagnose(struct stream *stream, bool is_draining, struct causes *causes);
void am_diagnose_actions(const struct context *context, struct causes *causes);
