/* What main.c asks of each part. A step is one random action of a worker towards a peer. */
#pragma once

#include "mix.h"

#include <parcel/collective.h>

enum { WHOLE_LETTER = 1, BODY_FIRST_LETTER, LASTING_KEYS, BRIEF_KEY }; /* actions */

/* director.c */
void faults_prepare(void);
/* Plays this rank's part in the fault, and returns once the mix is to end. */
void faults_play(void);

/* sending.c */
void step_send(unsigned worker, parcel_peer to);
void step_call(unsigned worker, parcel_peer to);
void step_flush(unsigned worker, parcel_peer to);

/* receiving.c */
void receiving_prepare(void);
void serve_kept(void);
void stop_keeping(void);

/* fetching.c */
void fetch_somehow(parcel *p);

/* windows.c */
void windows_prepare(void);
/* Returns once the rank has every window's key. */
void windows_expose(void);
void step_transfer(unsigned worker, parcel_peer to);
void step_atomics(unsigned worker, parcel_peer to);
void windows_check(void);

/* revoking.c */
void revoking_prepare(void);
void offer_and_revoke(void);
void step_race_revocation(unsigned worker, parcel_peer to);

/* collectives.c */
void run_collectives(parcel_team *team, uint64_t seed);
