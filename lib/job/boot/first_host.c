/* Every rank works the same address out, from variables that all of them share. */
#include "job/boot/first_host.h"

#include "base/hash.h"
#include "base/text.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Below the ports that people give to torch, and those that Linux gives to outgoing connections. */
static const struct port_range usual_ports = {20000, 28999};
enum { CANDIDATES = 4 };

static uint64_t number_in(const char *name)
{
    uint64_t number = 0;
    return getenv(name) && text_parse_count(getenv(name), &number) ? number : 0;
}

/* The host's own name may lead it to loopback, so it serves on every interface. */
static void describe(struct first_host *found, const char *host, struct port_range ports,
                     uint64_t job, bool is_only_host)
{
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    *found = (struct first_host){.job = job | 1};
    if (is_only_host) {
        snprintf(found->store, sizeof found->store, "@parcel-launcher-%" PRIu64, job);
        return;
    }
    ports = ports.low ? ports : usual_ports;
    uint64_t count = ports.high - ports.low + 1U;
    size_t used = 0;
    for (uint64_t i = 0; i < min_u64(CANDIDATES, count) &&
                         used + strlen(host) + sizeof ",[]:65535" <= sizeof found->store;
         i++) {
        uint16_t port =
            (uint16_t)(ports.low + (job % count + i * max_u64(count / CANDIDATES, 1)) % count);
        size_t served = strlen(found->serve_at);
        used +=
            (size_t)snprintf(found->store + used, sizeof found->store - used,
                             needs_brackets ? "%s[%s]:%u" : "%s%s:%u", i ? "," : "", host, port);
        snprintf(found->serve_at + served, sizeof found->serve_at - served, "*:%u,", port);
    }
}

/* No two jobs on a host can have the same MASTER_PORT. */
bool first_host_of_torchrun(struct port_range ports, struct first_host *found)
{
    char host[256];
    uint64_t port = number_in("MASTER_PORT");
    if (!getenv("MASTER_ADDR") || !text_trim(getenv("MASTER_ADDR"), host, sizeof host) ||
        host[0] == '\0' || port == 0 || port > UINT16_MAX)
        return false;
    describe(found, host, ports, hash_pair(port, 0),
             number_in("LOCAL_WORLD_SIZE") == number_in("WORLD_SIZE"));
    return true;
}

/* The first of "nid[0012-0015,0020],login1" is nid0012. */
static void first_of_host_list(const char *list, char *host, size_t size)
{
    size_t length = 0;
    bool is_in_range = false;
    bool is_past_first = false;
    for (; *list && (is_in_range || *list != ',') && length < size - 1; list++) {
        if (*list == '[' || *list == ']') {
            is_in_range = *list == '[';
            is_past_first = false;
        } else if (!(is_past_first |= is_in_range && (*list == '-' || *list == ','))) {
            host[length++] = *list;
        }
    }
    host[length] = '\0';
}

bool first_host_of_slurm(struct port_range ports, struct first_host *found)
{
    char host[256];
    uint64_t step = hash_pair(number_in("SLURM_JOB_ID"), number_in("SLURM_STEP_ID"));
    const char *hosts = getenv("SLURM_STEP_NODELIST");
    if (!hosts)
        return false;
    first_of_host_list(hosts, host, sizeof host);
    describe(found, host, ports, step, number_in("SLURM_STEP_NUM_NODES") == 1);
    return host[0] != '\0';
}
