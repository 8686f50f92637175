/* Each NIC swaps a packet with the one in the same place on a few other hosts. */
#include "port/nic_trial.h"

#include "base/error.h"
#include "base/hash.h"

#include <inttypes.h>
#include <string.h>

/* A shorter one could take ranks that are out of step for a dead NIC. */
#define SHORTEST_TRIAL (2 * SECOND)
#define LONGEST_TRIAL (10 * SECOND)
#define PING_PERIOD (20 * MILLISECOND)
#define POLL_PERIOD (200 * MICROSECOND)
enum { MOST_PARTNERS = 16, EVENTS_PER_POLL = 16 };

struct link_name {
    uint64_t size;
    unsigned char bytes[LINK_MAX_NAME];
};

/* A name for each NIC follows it. */
struct record {
    uint64_t rank, host_id, protocol;
    uint64_t address; /* on tcp, a hash of its first NIC's; or 0 */
};

struct ping {
    uint64_t token;
    uint32_t rank, has_heard;
};

struct path {
    uint64_t address, ping_at;
    uint32_t rank;
    bool has_heard, was_heard, has_said_so;
};

struct run {
    struct nic_trial *trial;
    struct record own;
    uint64_t token;
    size_t path_counts[OFI_MAX_NICS];
    struct path paths[OFI_MAX_NICS][MOST_PARTNERS];
};

static struct record record_of(const struct job *job, const struct ofi_description *fabric)
{
    struct net_text address = net_print(&fabric->address);
    return (struct record){
        job->info.rank, job->host_id, hash_bytes(fabric->protocol, strlen(fabric->protocol)),
        fabric->is_hardware ? 0 : hash_bytes(address.text, strlen(address.text))};
}

int nic_trial_open(struct nic_trial *trial, struct job *job, const struct ofi_request *request,
                   const struct ofi_description *fabric, parcel_error *error)
{
    struct record own = record_of(job, fabric);
    struct bytes record = {0};
    if (!job_volunteer_for_trial(job, fabric->interface) ||
        (trial->count = ofi_open_each_nic(request, trial->links, trial->names)) == 0)
        return 0;
    bool is_whole = bytes_append(&record, &own, sizeof own);
    for (size_t nic = 0; nic < trial->count && is_whole; nic++) {
        struct link_name name = {.size = trial->links[nic]->name_size};
        memcpy(name.bytes, trial->links[nic]->name, name.size);
        is_whole = bytes_append(&record, &name, sizeof name);
    }
    int status =
        is_whole ? job_offer_for_trial(job, &record, error) : fail_plainly(error, PARCEL_ENOMEM);
    bytes_clear(&record);
    return status;
}

static void add_partner(const char *key, const void *value, size_t size, void *arg)
{
    struct run *run = arg;
    struct record theirs = run->own;
    (void)key;
    memcpy(&theirs, value, min_u64(size, sizeof theirs));
    if (size < sizeof theirs || theirs.host_id == run->own.host_id ||
        theirs.protocol != run->own.protocol)
        return;
    if (theirs.address != 0 && theirs.address == run->own.address)
        return; /* the exchange refuses that at once, and says more */
    size_t count = min_u64((size - sizeof theirs) / sizeof(struct link_name), run->trial->count);
    for (size_t nic = 0; nic < count && run->path_counts[nic] < MOST_PARTNERS; nic++) {
        struct link *link = run->trial->links[nic];
        struct path *path = &run->paths[nic][run->path_counts[nic]];
        struct link_name name;
        memcpy(&name, (const char *)value + sizeof theirs + nic * sizeof name, sizeof name);
        struct link_peer peer = {name.bytes, min_u64(name.size, LINK_MAX_NAME),
                                 .token = run->token};
        path->rank = (uint32_t)theirs.rank;
        run->path_counts[nic] += link->methods->resolve(link, &peer, &path->address) == 0;
    }
}

static void take_pings(struct run *run, size_t nic)
{
    struct link *link = run->trial->links[nic];
    struct link_event events[EVENTS_PER_POLL];
    int count = link->methods->poll(link, events, EVENTS_PER_POLL);
    for (const struct link_event *event = events; event < events + count; event++) {
        struct ping ping = {0};
        if (!event->packet)
            continue;
        memcpy(&ping, event->packet->data, min_u64(event->packet->size, sizeof ping));
        link->methods->recycle(link, event->packet);
        for (struct path *path = run->paths[nic]; path < run->paths[nic] + run->path_counts[nic];
             path++) {
            if (ping.token != run->token || ping.rank != path->rank)
                continue;
            path->ping_at = path->has_heard ? path->ping_at : 0;
            path->has_heard = true;
            path->was_heard |= ping.has_heard;
        }
    }
}

/* Returns whether both ends know that the path works. */
static bool send_ping(const struct run *run, struct link *link, struct path *path)
{
    struct ping ping = {run->token, (uint32_t)run->own.rank, path->has_heard};
    unsigned char *packet = NULL;
    if (path->was_heard && path->has_said_so)
        return true;
    if (clock_now() < path->ping_at ||
        link->methods->reserve(link, path->address, sizeof ping, &packet) < 0)
        return false;
    memcpy(packet, &ping, sizeof ping);
    if (link->methods->commit(link, path->address, sizeof ping) == 0) {
        path->ping_at = clock_now() + PING_PERIOD;
        path->has_said_so = path->has_heard;
    }
    return false;
}

/* libfabric 1.17 takes seconds to fail a dial on verbs. That time is not the other NICs' fault, and
 * one such failure is enough. */
static void swap_pings(struct run *run, struct wait_limit limit, uint64_t patience)
{
    uint64_t deadline = clock_now() + patience;
    uint32_t given_up = 0;
    for (bool is_done = false;
         !is_done && clock_now() < min_u64(deadline, limit.deadline) && !wait_is_aborted(limit);) {
        is_done = true;
        for (size_t nic = 0; nic < run->trial->count; nic++) {
            take_pings(run, nic);
            for (size_t i = 0; i < run->path_counts[nic] && !(given_up >> nic & 1); i++) {
                struct link *link = run->trial->links[nic];
                uint64_t began = clock_now();
                link->trouble.code = 0;
                is_done &= send_ping(run, link, &run->paths[nic][i]);
                uint64_t took = clock_now() - began;
                deadline += took > SECOND ? took : 0;
                given_up |= (uint32_t)(took > SECOND && link->trouble.code != 0) << nic;
            }
        }
        nanosleep(&(struct timespec){.tv_nsec = POLL_PERIOD}, NULL);
    }
}

int nic_trial_run(struct nic_trial *trial, struct job *job, const struct ofi_description *fabric,
                  uint64_t stall_timeout, parcel_error *error)
{
    struct run run = {trial, record_of(job, fabric),
                      .token = hash_pair(job->plan.secret, UINT64_MAX)};
    int status = trial->count > 0 ? job_visit_trial_partners(job, add_partner, &run, error) : 0;
    uint64_t patience =
        min_u64(stall_timeout ? max_u64(stall_timeout, SHORTEST_TRIAL) : NEVER, LONGEST_TRIAL);
    patience = min_u64(patience, time_until(job->limit.deadline, clock_now()) / 2);
    if (status == 0 && trial->count > 0)
        swap_pings(&run, job->limit, patience);
    for (size_t nic = 0; nic < trial->count && patience >= SHORTEST_TRIAL; nic++)
        for (const struct path *path = run.paths[nic];
             status == 0 && path < run.paths[nic] + run.path_counts[nic]; path++) {
            parcel_error why;
            fail(&why, 0, "nothing gets through from rank %" PRIu32 " to NIC %s of rank %" PRIu64,
                 path->rank, trial->names[nic].text, run.own.rank);
            if (!path->has_heard)
                status = job_report_dead_nic(job, fabric->protocol, nic, why.text, error);
        }
    return status;
}
