/* Each rank checks its way to others, and rank 0 prints what all have found. Their accounts go
 * through the store, since the fabric may be what is broken. */
#include "check.h"

#include "base/error.h"
#include "check_traffic.h"
#include "command_line.h"

#include <inttypes.h>
#include <parcel/collective.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { MOST_RANKS_FOR_ALL_PAIRS = 16, KEY_SIZE = 64, ITEM_SIZE = 512 };
#define FAILURE "  FAILED: "
#define ADVICE "  slower than it should be:\n"

struct member {
    parcel_rkey rkey;
    char nic[64];
};

struct value {
    char text[ITEM_SIZE];
};

static struct value value_of(parcel_port *port, const char *name)
{
    struct value value = {""};
    parcel_get(port, name, value.text, sizeof value.text);
    return value;
}

static FILE *open_text(char **text, size_t *size)
{
    FILE *out = open_memstream(text, size);
    if (!out)
        tool_fail(1, "out of memory");
    return out;
}

/* The caller frees it. Inlined, GCC 12 takes the result for a pointer to `text`. */
__attribute__((noinline)) static char *report_of(parcel_port *port, const char *topic)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_text(&text, &size);
    parcel_report(port, topic, out);
    fclose(out);
    return text;
}

static void print_link(parcel_port *port, parcel_peer peer, const struct member *member, FILE *out)
{
    char start[KEY_SIZE];
    char *peers = report_of(port, "peers");
    int length = snprintf(start, sizeof start, "  rank %" PRIu64 ": link ", peer);
    const char *link = strstr(peers, start) + length;
    fprintf(out, "  to rank %" PRIu64 ": link %.*s", peer, (int)strcspn(link, ","), link);
    if (strncmp(link, "local,", strlen("local,")) != 0 && peer != parcel_rank(port))
        fprintf(out, ", to its NIC %s", member->nic);
    free(peers);
}

/* In each round every rank checks the one that is `stride` places ahead. */
static int check_pairs(parcel_port *port, struct traffic *traffic, const struct member *members,
                       FILE *out, parcel_error *error)
{
    size_t ranks = parcel_ranks(port);
    int status = 0;
    for (size_t stride = 1; status == 0 && stride < max_u64(ranks, 2);
         stride += ranks <= MOST_RANKS_FOR_ALL_PAIRS ? 1 : stride) {
        struct speeds speeds;
        parcel_peer peer = (parcel_rank(port) + stride) % ranks;
        bool has_passed = traffic_check(traffic, peer, &members[peer].rkey, &speeds, error) == 0;
        print_link(port, peer, &members[peer], out);
        if (has_passed)
            fprintf(out, "; verified; %.1f us a round trip, %.2f GB/s\n", speeds.round_trip_us,
                    speeds.gigabytes_per_second);
        else
            fprintf(out, "\n" FAILURE "%s\n", error->text);
        status = parcel_barrier(port, 2 * CHECK_PATIENCE_MS, error);
    }
    return status;
}

static int check_collectives(parcel_port *port, const struct member *own, struct member *members,
                             parcel_error *error)
{
    static uint64_t sum; /* an operation that has timed out still has it */
    parcel_team *team = NULL;
    uint64_t ranks = parcel_ranks(port);
    sum = parcel_rank(port) + 1;
    if (parcel_team_of_job(port, &team, CHECK_PATIENCE_MS, error) < 0 ||
        parcel_allgather(team, own, members, sizeof *own, NULL, CHECK_PATIENCE_MS, error) < 0 ||
        parcel_allreduce(team, &sum, &sum, 1,
                         &(parcel_reduction){.type = PARCEL_UINT64, .op = PARCEL_SUM}, NULL,
                         CHECK_PATIENCE_MS, error) < 0)
        return error->code;
    return sum == ranks * (ranks + 1) / 2
               ? 0
               : fail(error, PARCEL_EREMOTE, "an allreduce gave a WRONG SUM");
}

static char *check_rank(parcel_port *port, struct traffic *traffic, struct member *members)
{
    char *account = NULL;
    size_t size = 0;
    FILE *out = open_text(&account, &size);
    struct member *own = &members[parcel_rank(port)];
    struct utsname host;
    parcel_error error;
    uname(&host);
    fprintf(out, "rank %" PRIu64 " on %s (Linux %s, %s): provider %s; fabric %s\n",
            parcel_rank(port), host.nodename, host.release, host.machine,
            value_of(port, "provider").text, value_of(port, "fabric").text);
    parcel_get(port, "nic", own->nic, sizeof own->nic);
    if (traffic_expose(traffic, &own->rkey, &error) < 0 ||
        check_collectives(port, own, members, &error) < 0 ||
        check_pairs(port, traffic, members, out, &error) < 0)
        fprintf(out, FAILURE "%s\n", error.text);
    char *advice = report_of(port, "advice");
    fputs(advice[0] ? ADVICE : "", out);
    for (char *rest = advice, *line; (line = strsep(&rest, "\n")) != NULL && line[0];)
        fprintf(out, "  %s\n", line);
    free(advice);
    fclose(out);
    return account;
}

static void name_account(parcel_port *port, parcel_peer rank, char key[KEY_SIZE])
{
    snprintf(key, KEY_SIZE, "parcel/check/%.16s/%" PRIu64, value_of(port, "job").text, rank);
}

static bool print_accounts(parcel_port *port, parcel_store *store)
{
    size_t failures = 0;
    size_t slowed = 0;
    int patience = CHECK_PATIENCE_MS;
    for (parcel_peer rank = 0; rank < parcel_ranks(port); rank++) {
        char key[KEY_SIZE];
        void *account = NULL;
        parcel_error error;
        name_account(port, rank, key);
        if (parcel_store_wait(store, &(const char *){key}, 1, patience, &error) < 0 ||
            parcel_store_get(store, key, &account, NULL, CHECK_PATIENCE_MS, &error) < 0) {
            printf("rank %" PRIu64 "\n" FAILURE "it gave no account: %s\n", rank, error.text);
            patience = 1000;
        }
        parcel_store_delete(store, key, patience, NULL);
        fputs(account ? account : "", stdout);
        failures += !account || strstr(account, FAILURE);
        slowed += account && strstr(account, ADVICE);
        free(account);
    }
    if (failures > 0)
        printf("\nThe check FAILED on %zu of %zu ranks.\n", failures, parcel_ranks(port));
    else if (slowed > 0)
        printf(
            "\nAll traffic arrived intact, but %zu of %zu ranks are slower than they should be.\n",
            slowed, parcel_ranks(port));
    else
        printf("\nAll traffic arrived intact, and no cause of slowness was found.\n");
    if (parcel_ranks(port) == 1)
        printf("This was a job of one. To check a network, run it under your launcher.\n");
    return failures == 0;
}

static void print_setting(parcel_port *port)
{
    printf("libparcel %d.%d.%d\n", parcel_version() / 10000, parcel_version() / 100 % 100,
           parcel_version() % 100);
    for (char **entry = environ; *entry; entry++)
        if ((strncmp(*entry, "PARCEL_", 7) == 0 || strncmp(*entry, "FI_", 3) == 0) &&
            !memmem(*entry, strcspn(*entry, "="), "KEY", 3))
            printf("  %s\n", *entry);
    printf("providers:\n");
    parcel_report(port, "providers", stdout);
    printf("topology:\n");
    parcel_report(port, "topology", stdout);
}

static bool check_started(parcel_port *port, struct traffic *traffic, struct member *members)
{
    char key[KEY_SIZE];
    parcel_error error;
    parcel_store *store = NULL;
    char *account = check_rank(port, traffic, members);
    bool has_passed = !strstr(account, FAILURE);
    name_account(port, parcel_rank(port), key);
    if (parcel_store_of(port, &store, CHECK_PATIENCE_MS, &error) < 0 ||
        parcel_store_set(store, key, account, strlen(account), CHECK_PATIENCE_MS, &error) < 0) {
        printf("%s" FAILURE "%s\n", account, error.text);
        has_passed = false;
    } else if (parcel_rank(port) == 0) {
        printf("\n%zu ranks, from %s\n", parcel_ranks(port), value_of(port, "launcher").text);
        has_passed = print_accounts(port, store);
    }
    free(account);
    return has_passed;
}

int check_job(parcel_port *port)
{
    parcel_error error;
    struct traffic *traffic = traffic_create(port);
    bool has_passed = parcel_start(port, CHECK_PATIENCE_MS, &error) == 0;
    struct member *members = calloc(parcel_ranks(port) + 1, sizeof *members);
    if (!members)
        tool_fail(1, "out of memory");
    if (parcel_rank(port) == 0) /* as it is on every rank that could not start */
        print_setting(port);
    if (has_passed)
        has_passed = check_started(port, traffic, members);
    else
        printf("\n" FAILURE "the port cannot start: %s\n", error.text);
    fflush(stdout);
    if (parcel_close(port, CHECK_PATIENCE_MS, &error) < 0 && has_passed)
        tool_fail(1, "the port did not close: %s", error.text);
    traffic_destroy(traffic);
    free(members);
    return has_passed ? 0 : 1;
}
