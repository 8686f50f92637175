/* The libfabric link, as the rest of the library sees it. No fi_* type leaves this directory. */
#pragma once

#include "base/net.h"
#include "base/text.h"
#include "link.h"

enum { OFI_NEAREST = 100, OFI_MAX_NICS = 32 };

struct ofi_request {
    const char *provider, *interface; /* the options of those names */
    bool stays_on_host;               /* so loopback will do, and nothing else should be opened */
    const struct sockaddr *address;   /* ours on the way to our peers, or NULL */
    size_t peers;                     /* addresses to expect */
    struct port_range ports;          /* to listen at */
    size_t packet_size, read_size;    /* or 0 for the profile's */
    /* How close the NIC at a PCI address is to this process, from 0 to OFI_NEAREST. */
    int (*nearness)(void *arg, unsigned domain, unsigned bus, unsigned device, unsigned function);
    void *nearness_arg;
    size_t rails;          /* the most NICs for one link */
    uint32_t skipped_nics; /* a bit for each place among the best */
    /* How many lanes of this host have been given one of these NICs before our `lanes`. */
    size_t (*take_turns)(void *arg, const char *nics, size_t lanes);
    void *turns_arg;
};

struct ofi_description {
    char provider[64];   /* what users call it */
    char interface[128]; /* its NICs, with commas between */
    char home[64];       /* the one that the first link's packets come to */
    char protocol[40];   /* both ends must have the same */
    char summary[208];
    size_t links;              /* that were opened */
    size_t nics, rails;        /* in all, and of each link */
    bool is_hardware;          /* a fabric of its own, as against sockets or shared memory */
    size_t max_peers;          /* in its whole life; or 0 for any number */
    bool stays_on_host;        /* it cannot reach another */
    union net_address address; /* its interface's, or AF_UNSPEC */
};

/* Opens `count` links, or one if the provider allows no more. After a failure, `description` says
 * what it tried, if anything. */
int ofi_open(const struct ofi_request *request, struct link **links, size_t count,
             struct ofi_description *description, parcel_error *error);

/* Opens a link on each of the NICs that those would share, and returns how many; or 0. */
size_t ofi_open_each_nic(const struct ofi_request *request, struct link *links[OFI_MAX_NICS],
                         struct words names[OFI_MAX_NICS]);

void ofi_close_links(struct link **links, size_t count);

/* Prints the usable providers with their limits, the one chosen, and why the others are not. */
void ofi_report(const struct ofi_request *request, FILE *out);
