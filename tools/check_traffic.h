/* Verified traffic of every protocol between two ranks, for parcel-info --check. */
#pragma once

#include <parcel/rma.h>

enum { CHECK_PATIENCE_MS = 60000 };

struct traffic;

struct speeds {
    double round_trip_us, gigabytes_per_second;
};

/* Sets the handlers, so it comes before the port's start. It is freed after the port's close. */
struct traffic *traffic_create(parcel_port *port);
void traffic_destroy(struct traffic *traffic);
/* Exposes the window that other ranks will use. */
int traffic_expose(struct traffic *traffic, parcel_rkey *rkey, parcel_error *error);
/* A failure's sentence names the protocol. Only one rank at a time may check a peer. */
int traffic_check(struct traffic *traffic, parcel_peer peer, const parcel_rkey *rkey,
                  struct speeds *speeds, parcel_error *error);
