/* Every rank works the same address out, from variables that all of them share. */
#include "boot/first_host.h"

#include "base/hash.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Below the ports that Linux gives to outgoing connections. */
enum { LOWEST_PORT = 20000, PORTS = 12000 };

static uint64_t number_in(const char *name)
{
    uint64_t number = 0;
    return getenv(name) && text_parse_count(getenv(name), &number) ? number : 0;
}

/* The host's own name may lead it to loopback, so it serves on every interface. */
static void describe(struct first_host *found, const char *host, uint64_t port, bool is_only_host)
{
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    *found = (struct first_host){.store = ""};
    if (is_only_host) {
        snprintf(found->store, sizeof found->store, "@parcel-launcher-%" PRIu64, port);
        return;
    }
    snprintf(found->store, sizeof found->store, needs_brackets ? "[%s]:%u" : "%s:%u", host,
             (uint16_t)port);
    snprintf(found->serve_at, sizeof found->serve_at, "*:%u", (uint16_t)port);
}

/* MASTER_PORT is torch's own. */
bool first_host_of_torchrun(struct first_host *found)
{
    char host[256];
    uint64_t port = number_in("MASTER_PORT");
    if (!getenv("MASTER_ADDR") || !text_trim(getenv("MASTER_ADDR"), host, sizeof host) ||
        host[0] == '\0' || port == 0 || port >= UINT16_MAX)
        return false;
    describe(found, host, port + 1, number_in("LOCAL_WORLD_SIZE") == number_in("WORLD_SIZE"));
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

bool first_host_of_slurm(struct first_host *found)
{
    char host[256];
    uint64_t step = hash_pair(number_in("SLURM_JOB_ID"), number_in("SLURM_STEP_ID"));
    uint64_t reserved = number_in("PMI_CONTROL_PORT");
    const char *hosts = getenv("SLURM_STEP_NODELIST");
    if (!hosts)
        return false;
    first_of_host_list(hosts, host, sizeof host);
    bool is_only_host = number_in("SLURM_STEP_NUM_NODES") == 1;
    describe(found, host,
             is_only_host ? step
             : reserved   ? reserved
                          : LOWEST_PORT + step % PORTS,
             is_only_host);
    return host[0] != '\0';
}
