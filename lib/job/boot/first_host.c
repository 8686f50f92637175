/* Launchers that pass no bytes between ranks may still name rank 0's host, and so a store's. Nobody
 * has reserved a port for it, so it takes the first free one of a few that every rank knows. */
#include "base/hash.h"
#include "base/text.h"
#include "base/util.h"
#include "job/boot/environment.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Below the ports that people give to torch, and those that Linux gives to outgoing connections. */
static const struct port_range usual_ports = {20000, 28999};
enum { CANDIDATES = 4 };

/* The host's own name may lead it to loopback, so it serves on every interface. */
static void describe(struct environment *found, const char *host, uint64_t job, bool is_only_host)
{
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    found->job = job | 1;
    if (is_only_host) {
        snprintf(found->first_host, sizeof found->first_host, "@parcel-launcher-%" PRIu64, job);
        return;
    }
    struct port_range ports = found->ports.low ? found->ports : usual_ports;
    uint64_t count = ports.high - ports.low + 1U;
    size_t used = 0;
    for (uint64_t i = 0; i < min_u64(CANDIDATES, count) &&
                         used + strlen(host) + sizeof ",[]:65535" <= sizeof found->first_host;
         i++) {
        uint16_t port =
            (uint16_t)(ports.low + (job % count + i * max_u64(count / CANDIDATES, 1)) % count);
        size_t served = strlen(found->serve_at);
        used +=
            (size_t)snprintf(found->first_host + used, sizeof found->first_host - used,
                             needs_brackets ? "%s[%s]:%u" : "%s%s:%u", i ? "," : "", host, port);
        snprintf(found->serve_at + served, sizeof found->serve_at - served, "*:%u,", port);
    }
}

/* No two jobs on a host can have the same MASTER_PORT. */
bool first_host_of_torchrun(struct environment *environment)
{
    char host[256];
    uint64_t port = text_variable_count("MASTER_PORT", 0);
    const char *master = text_variable("MASTER_ADDR");
    if (!master || !text_trim(master, host, sizeof host) || port == 0 || port > UINT16_MAX)
        return false;
    describe(environment, host, hash_pair(port, 0),
             text_variable_count("LOCAL_WORLD_SIZE", 0) == text_variable_count("WORLD_SIZE", 0));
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

bool first_host_of_slurm(struct environment *environment)
{
    char host[256];
    uint64_t step =
        hash_pair(text_variable_count("SLURM_JOB_ID", 0), text_variable_count("SLURM_STEP_ID", 0));
    const char *hosts = getenv("SLURM_STEP_NODELIST");
    if (!hosts)
        return false;
    first_of_host_list(hosts, host, sizeof host);
    describe(environment, host, step, text_variable_count("SLURM_STEP_NUM_NODES", 0) == 1);
    return host[0] != '\0';
}
