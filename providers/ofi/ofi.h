/* The libfabric link, as the rest of the library sees it. No fi_* type leaves this directory. */
#pragma once

#include "base/net.h"
#include "link.h"

struct pci_address {
    unsigned domain, bus, device, function;
};

struct ofi_request {
    const char *provider, *interface; /* the options of those names */
    bool stays_on_host;               /* so loopback will do, and nothing else should be opened */
    const struct sockaddr *address;   /* ours on the way to our peers, or NULL */
    size_t peers;                     /* addresses to expect */
    struct port_range ports;          /* to listen at */
    size_t packet_size, read_size;    /* or 0 for the profile's */
    /* How close a NIC is to this process: higher is nearer. */
    int (*nearness)(void *arg, struct pci_address address);
    void *nearness_arg;
};

struct ofi_description {
    char provider[64]; /* what users call it */
    char interface[64];
    char protocol[40]; /* both ends must have the same */
    char summary[192];
    size_t max_peers;          /* in its whole life; or 0 for any number */
    bool stays_on_host;        /* it cannot reach another */
    union net_address address; /* its interface's, or AF_UNSPEC */
};

/* Opens `count` links, or none. */
int ofi_open(const struct ofi_request *request, struct link **links, size_t count,
             struct ofi_description *description, parcel_error *error);

/* Prints the usable providers with their limits, the one chosen, and why the others are not. */
void ofi_report(const struct ofi_request *request, FILE *out);
