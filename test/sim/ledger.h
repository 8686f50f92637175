/* The parcels of a simulated run: sending them, handling them, and holding both to the contract. */
#pragma once

#include "sim.h"

enum { MOST_PORTS = 7, CHANNELS = 3 };

void ledger_open(void);
/* Sets the port's handlers. */
void ledger_attach(struct sim_port *port);
/* Checks that every operation had one outcome and one release. */
void ledger_close(void);

/* What the port calls the other port: its rank, until the two have rejoined as guests. */
parcel_peer ledger_id(const struct sim_port *port, size_t other);
size_t ledger_rank_of(const struct sim_port *port, parcel_peer id);
/* Connects two ports that have lost each other anew. Nothing sent before may arrive after. */
void ledger_rejoin(struct sim_port *a, struct sim_port *b);
/* Cancels one of the port's calls, which may have ended already. */
void ledger_cancel(struct sim_port *port);

/* Withdraws the last send that lent its buffers. In bad weather its peer may be evicted. */
void ledger_withdraw(struct sim_port *port);
/* Tries to send a random parcel or call. Returns the core's answer. */
int ledger_send(struct sim_port *port, size_t to, uint32_t channel, unsigned hops);
/* Fetches or releases one of the port's kept parcels. False if it has none. */
bool ledger_use_kept(struct sim_port *port);

/* The last parcel accepted on each channel, to hold a flush to. */
struct marks {
    uint64_t of[MOST_PORTS][CHANNELS];
};
struct marks ledger_marks(const struct sim_port *port);
void ledger_check_flushed(const struct sim_port *port, parcel_peer peer, const struct marks *marks);
void ledger_check_drained(void);
