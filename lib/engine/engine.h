/* The engine: it joins the layers into a port's protocol, with no threads, sleeping or providers of
 * its own. Nothing in it blocks, so the simulator runs it just as a port does.
 *
 * docs/architecture.md follows a parcel through the layers. */
#pragma once

#include "lane/lane.h"

struct engine_setup {
    parcel_peer rank;
    size_t ranks;
    uint64_t incarnation;
    bool shares_pool; /* with a local link's peers */
};

/* After this, options, handlers and watchers may be set. False if memory is short, and
 * engine_destroy must follow either way. */
bool engine_init(struct context *context, struct host *host);
/* Builds the lanes. They then need links, and every rank an introduction (peers.h). */
int engine_open(struct context *context, const struct engine_setup *setup, parcel_error *error);
/* Each takes a link for every lane, and owns them even if it fails. A fabric may also be added
 * later, while no guest is shaking hands. */
int engine_add_fabric(struct context *context, struct link **links, const char *protocol,
                      parcel_error *error);
int engine_add_local(struct context *context, struct link **links, uint64_t host_id,
                     parcel_error *error);
/* Fails whatever is left, and runs the last completions. */
void engine_shut(struct context *context);
/* Shuts it, if that has not been done, and frees everything. */
void engine_destroy(struct context *context);

/* Appends this port's address record. False if memory is short. */
bool engine_write_address(const struct context *context, struct bytes *record);
void engine_read_counters(struct context *context, struct counters *total);
