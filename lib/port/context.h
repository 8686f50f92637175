/* Builds a context and its lanes from the options, and takes them down. A simulator does so too. */
#pragma once

#include "sync/sync.h"

struct context_setup {
    parcel_peer rank;
    size_t ranks;
    uint64_t incarnation;
    bool shares_pool; /* with a local link's peers */
};

/* After this, options, handlers and watchers may be set. False if memory is short, and
 * context_destroy must follow either way. */
bool context_init(struct context *context, struct host *host);
/* Builds the lanes. They then need links, and every rank an introduction (peers.h). */
int context_open(struct context *context, const struct context_setup *setup, parcel_error *error);
/* Each takes a link for every lane, and owns them even if it fails. A fabric may also be added
 * later, while no guest is shaking hands. */
int context_add_fabric(struct context *context, struct link **links, const char *protocol,
                       parcel_error *error);
int context_add_local(struct context *context, struct link **links, uint64_t host_id,
                      parcel_error *error);
/* The same, for any transport. The port's address record does not name it. */
int context_add_links(struct context *context, enum transport transport, struct link **links,
                      parcel_error *error);
/* Fails whatever is left, and runs the last completions. */
void context_shut(struct context *context);
/* Shuts it, if that has not been done, and frees everything. */
void context_destroy(struct context *context);
void context_read_counters(struct context *context, struct counters *total);
