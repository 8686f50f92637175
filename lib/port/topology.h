/* Where this process runs: its cores, their memory, and the NICs near them. */
#pragma once

#include <parcel/parcel.h>
#include <pthread.h>

enum { FOOTPRINT_WORDS = 8 };

/* What ranks tell each other, to learn whether they are competing for cores. */
struct footprint {
    uint64_t host;
    uint64_t threads;
    uint64_t cpus[FOOTPRINT_WORDS]; /* a bit for each, folded if there are more */
};

struct topology {
    struct hwloc_topology *machine; /* once something is to be placed */
    struct hwloc_topology *devices; /* the same with its PCI bus, once that is needed */
    struct hwloc_bitmap_s *cpus;    /* those that the process was given */
    struct footprint footprint;
    double load;              /* the job's threads that will run on our cpus */
    unsigned earlier_pollers; /* of lower ranks that share them */
};

/* topology_destroy must follow, even after a failure. */
int topology_load(struct topology *topology, unsigned pollers, parcel_error *error);
void topology_destroy(struct topology *topology);

/* Accounts for another rank of the job. */
void topology_add_rank(struct topology *topology, const struct footprint *other, bool is_earlier);
unsigned topology_cpu_count(const struct topology *topology);
bool topology_is_oversubscribed(const struct topology *topology);

/* The percentage of a topology's cpus that sit beside a PCI device; 0 if that is not known. */
int topology_nearness(void *arg, unsigned domain, unsigned bus, unsigned device, unsigned function);
/* Asks that the range be placed in memory near our cpus. */
void topology_place_memory(struct topology *topology, void *base, size_t size);
/* Gives a polling thread a core of its own, if there is one to spare. Returns its index, or -1. */
int topology_bind_poller(struct topology *topology, pthread_t thread, unsigned index);
void topology_report(const struct topology *topology, FILE *out);
