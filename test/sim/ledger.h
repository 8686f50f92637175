/* The parcels of a simulated run: sending them, handling them, and holding both to the contract. */
#pragma once

#include "sim.h"

enum { MOST_PORTS = 7, CHANNELS = 3 };

void ledger_open(void);
/* Sets the port's handlers. */
void ledger_attach(struct sim_port *port);
/* Checks that every operation had one outcome and one release. */
void ledger_close(void);

/* Tries to send a random parcel. Returns the engine's answer. */
int ledger_send(struct sim_port *port, parcel_peer to, uint32_t channel, unsigned hops);
/* Fetches or releases one of the port's kept parcels. False if it has none. */
bool ledger_use_kept(struct sim_port *port);
bool ledger_has_kept(const struct sim_port *port);

/* The last parcel accepted on each channel, to hold a flush to. */
struct marks {
    uint64_t of[MOST_PORTS][CHANNELS];
};
struct marks ledger_marks(const struct sim_port *port);
void ledger_check_flushed(const struct sim_port *port, parcel_peer peer, const struct marks *marks);
void ledger_check_drained(void);
