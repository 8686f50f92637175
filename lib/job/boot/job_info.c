/* Gets the job info from the environment, or has rank 0 serve a store and send the others theirs.
 */
#include "job/boot/job_info.h"

#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/host.h"
#include "base/interfaces.h"
#include "base/text.h"
#include "job/boot/bootstrap.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_ADDRESSES = 16 }; /* that a client takes */

#define KEY_IS_IN_FILE "key_file"

/* What rank 0 sends. With an empty key, `store` says why it has failed. */
struct store_contact {
    char key[40];
    uint64_t host;
    char store[STORE_ADDRESS_SIZE];
};
_Static_assert(sizeof(struct store_contact) <= BOOTSTRAP_MAX_SIZE,
               "a bootstrap must be able to carry it");

int job_info_credentials(const struct job_info *info, struct credentials **credentials,
                         parcel_error *error)
{
    return credentials_create(
        &(struct credentials_request){.key = info->key,
                                      .key_file = info->key[0] ? NULL : info->given->key_file,
                                      .encrypts = info->given->encrypts,
                                      .job = info->job},
        credentials, error);
}

/* ---- Rank 0's part ---- */

int job_info_open_server(const struct job_info *info, const char *address,
                         struct store_server **server, parcel_error *error)
{
    char everywhere[32];
    bool is_everywhere = address[0] == '*';
    struct server_request request = {.address = is_everywhere ? everywhere : address,
                                     .ports = info->given->ports,
                                     .has_thread = true};
    int status = job_info_credentials(info, &request.credentials, error);
    if (status < 0)
        return status;
    if (is_everywhere)
        snprintf(everywhere, sizeof everywhere, "[::]%s", address + 1);
    if ((status = store_server_open(&request, server, error)) < 0 && is_everywhere) {
        snprintf(everywhere, sizeof everywhere, "0.0.0.0%s", address + 1);
        status = store_server_open(&request, server, error);
    }
    credentials_drop(request.credentials);
    return status;
}

/* The others try each of these until one answers. */
static int list_addresses(const union net_address *listener, char list[STORE_ADDRESS_SIZE],
                          parcel_error *error)
{
    union net_address addresses[MOST_ADDRESSES];
    int count = interfaces_list_routable(0, addresses, MOST_ADDRESSES);
    if (count < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot list this host's addresses");
    list[0] = '\0';
    for (int i = 0; i < count; i++) {
        addresses[i].v4.sin_port = listener->v4.sin_port;
        struct net_text printed = net_print(&addresses[i]);
        size_t used = strlen(list);
        if ((addresses[i].any.sa_family == AF_INET || listener->any.sa_family == AF_INET6) &&
            used + 1 + strlen(printed.text) < STORE_ADDRESS_SIZE)
            snprintf(list + used, STORE_ADDRESS_SIZE - used, "%s%s", used ? "," : "", printed.text);
    }
    if (list[0])
        return 0;
    fail(error, PARCEL_EJOB,
         "the job spans hosts or containers, but rank 0's has no network address other than "
         "loopback and link-local ones");
    interfaces_append_down(error);
    return PARCEL_EJOB;
}

static int serve_on_network(struct job_info *info, struct store_server **server,
                            parcel_error *error)
{
    union net_address own;
    int status = job_info_open_server(info, "*:0", server, error);
    if (status < 0)
        return status;
    snprintf(info->serve_at, sizeof info->serve_at, "%s", store_server_address(*server));
    status = net_parse(info->serve_at, &own, error);
    return status < 0 ? status : list_addresses(&own, info->store, error);
}

static void serve_job(const uint64_t *hosts, struct job_info *info, struct store_server **server,
                      struct store_contact *contact)
{
    parcel_error error;
    bool spans_hosts = false;
    for (size_t rank = 1; rank < info->ranks; rank++)
        spans_hosts |= hosts[rank] != hosts[0];
    contact->host = hosts[0];
    int status = job_info_invent(info, &error);
    if (info->given->key_file[0])
        info->key[0] = '\0';
    if (status == 0)
        status = spans_hosts ? serve_on_network(info, server, &error)
                             : job_info_open_server(info, info->store, server, &error);
    if (status == 0)
        snprintf(contact->key, sizeof contact->key, "%.39s",
                 info->key[0] ? info->key : KEY_IS_IN_FILE);
    snprintf(contact->store, sizeof contact->store, "%.399s",
             status == 0 ? info->store : error.text);
}

/* ---- Every rank's part ---- */

/* Many hosts have a bridge with the same private address, and ours leads to no store of this job.
 */
static void drop_own_addresses(char *list)
{
    char kept[STORE_ADDRESS_SIZE] = "";
    char *rest = list;
    for (const char *text; (text = strsep(&rest, ",")) != NULL;) {
        union net_address address;
        if (net_parse(text, &address, NULL) < 0 || !net_is_own(&address) || (!rest && !kept[0]))
            snprintf(kept + strlen(kept), sizeof kept - strlen(kept), "%s%s", kept[0] ? "," : "",
                     text);
    }
    memcpy(list, kept, sizeof kept);
}

static int send_for_info(const struct bootstrap *bootstrap, struct job_info *info,
                         struct store_server **server, parcel_error *error)
{
    struct store_contact contact = {.key = ""};
    struct store_contact received = {.key = ""};
    uint64_t host = host_fingerprint();
    uint64_t *hosts = bootstrap->rank == 0 ? calloc(bootstrap->ranks, sizeof host) : NULL;
    info->rank = bootstrap->rank;
    info->ranks = bootstrap->ranks;
    struct gather_request places = {"place", &host, hosts, sizeof host, bootstrap->ranks};
    struct gather_request store = {"store", &contact, &received, sizeof received, 1};
    int status = bootstrap->rank == 0 && !hosts ? fail_plainly(error, PARCEL_ENOMEM)
                                                : bootstrap->gather(bootstrap, &places, error);
    if (status == 0 && hosts)
        serve_job(hosts, info, server, &contact);
    free(hosts);
    if (status == 0)
        status = bootstrap->gather(bootstrap, &store, error);
    if (bootstrap->close)
        bootstrap->close(bootstrap, status == 0);
    snprintf(info->store, sizeof info->store, "%.399s", received.store);
    snprintf(info->key, sizeof info->key, "%.39s", received.key);
    if (status == 0 && info->key[0] == '\0')
        return fail_peer(error, PARCEL_EJOB, 0, "rank 0 could not serve the job's store: %s",
                         info->store);
    if (status == 0 && received.host != host)
        drop_own_addresses(info->store);
    return status;
}

static int refuse_launchers_key(const struct given_job *given, parcel_error *error)
{
    return fail(error, PARCEL_EJOB,
                "encrypt=on needs a key_file (PARCEL_KEY_FILE) that every host can read, since "
                "%s would carry the job's key unencrypted; `parcel-store key` makes one",
                given->ranks ? "the callback of parcel_set_job" : "the launcher");
}

static bool is_of_this_host(const char *store)
{
    return store[0] == '@' && !strchr(store, ',');
}

/* A launcher's messages may cross the network in the clear, and so may have been read or forged. */
static int choose_key(struct job_info *info, parcel_error *error)
{
    const struct given_job *given = info->given;
    if (given->key_file[0])
        info->key[0] = '\0';
    else if (strcmp(info->key, KEY_IS_IN_FILE) == 0)
        return fail(error, PARCEL_EJOB, "rank 0 has a key_file, and this rank has none");
    else if (given->encrypts && !is_of_this_host(info->store) && info->ranks > 1)
        return refuse_launchers_key(given, error);
    return 0;
}

static int gather_by_callback(const struct bootstrap *bootstrap,
                              const struct gather_request *request, parcel_error *error)
{
    const struct given_job *given = bootstrap->given;
    void *all = calloc(given->ranks, request->size);
    if (!all)
        return fail_plainly(error, PARCEL_ENOMEM);
    int result = given->gather(request->mine, all, request->size, given->arg);
    if (request->all)
        memcpy(request->all, all, request->senders * request->size);
    free(all);
    if (wait_is_aborted(bootstrap->limit))
        return fail_aborted(error);
    return result == 0 ? 0
                       : fail(error, PARCEL_EJOB,
                              "the callback given to parcel_set_job returned %d", result);
}

static int ask_launcher(const struct environment *environment, struct wait_limit limit,
                        struct job_info *info, struct store_server **server, parcel_error *error)
{
    struct bootstrap bootstrap = {.limit = limit};
    info->issuer = environment->marker;
    int status = environment->launcher == LAUNCHER_PMI
                     ? bootstrap_open_pmi(environment, &bootstrap, error)
                 : environment->launcher == LAUNCHER_CRAY
                     ? bootstrap_open_pmi2(environment->marker, &bootstrap, error)
                     : bootstrap_open_pmix(&bootstrap, error);
    if (status == PARCEL_ENOENT)
        return environment->may_be_alone ? 0 : (error->code = PARCEL_EJOB);
    return status < 0 ? status : send_for_info(&bootstrap, info, server, error);
}

/* A launcher can be asked only once in a process's life, so later ports get the same answer. A
 * mutex would keep them from their time-outs, and would stay locked in a forked child. */
static int ask_launcher_once(const struct environment *environment, struct wait_limit limit,
                             struct job_info *info, struct store_server **server,
                             parcel_error *error)
{
    static atomic_uint asker; /* one more than its fork generation */
    static atomic_bool is_answered;
    static struct job_info answer;
    static parcel_error failure;
    unsigned self = fork_generation() + 1;
    if (atomic_compare_exchange_strong(&asker, &(unsigned){0}, self)) {
        answer = *info;
        if (ask_launcher(environment, limit, &answer, server, &failure) == 0)
            failure.code = 0;
        is_answered = true;
    }
    while (!is_answered && asker == self && wait_status(limit) == 0)
        await_descriptor(-1, 0, wait_at_most_until(limit, clock_now() + MILLISECOND));
    if (wait_is_aborted(limit))
        return fail_aborted(error);
    if (!is_answered && asker != self)
        return fail(error, PARCEL_EJOB,
                    "this process was forked while its parent was talking to the launcher: give "
                    "it a job of its own with parcel_set_job");
    if (!is_answered)
        return fail(error, PARCEL_ETIMEDOUT, "timed out behind another port that is starting");
    const struct given_job *given = info->given;
    *info = answer;
    info->given = given;
    if (failure.code == PARCEL_EABORTED)
        return fail(error, PARCEL_EJOB,
                    "the launcher can be asked only once, and the port that asked was aborted");
    return failure.code == 0 ? choose_key(info, error)
                             : fail(error, failure.code, "%s", failure.text);
}

/* A job of one may first use its store much later. */
static void make_store_path_absolute(struct job_info *info)
{
    struct store_address address;
    if (!strchr(info->store, ',') && (info->store[0] == '.' || text_after(info->store, "unix:")) &&
        store_address_parse(info->store, &address, NULL) == 0)
        store_address_print(&address, info->store);
    info->directory = file_identity(".");
}

static int copy_variables(const struct environment *environment, struct job_info *info,
                          parcel_error *error)
{
    if (!text_trim(environment->store, info->store, sizeof info->store) ||
        !text_trim(environment->key, info->key, sizeof info->key))
        return fail(error, PARCEL_EJOB, "PARCEL_STORE may have %d characters, and PARCEL_KEY %d",
                    STORE_ADDRESS_SIZE - 1, MAX_ACCESS_KEY);
    make_store_path_absolute(info);
    if (environment->serve_at[0])
        memcpy(info->serve_at, environment->serve_at, sizeof environment->serve_at);
    else
        memcpy(info->serve_at, info->store, strcspn(info->store, ","));
    if (strcasestr(info->store, STORE_TLS_SCHEME) && !info->given->encrypts)
        return fail(error, PARCEL_EJOB,
                    "PARCEL_STORE asks for TLS, which in a job needs encrypt=on");
    /* parcel-run gives its own store a key of its own. */
    if (info->given->key_file[0] && !(info->key[0] && is_of_this_host(info->store)))
        info->key[0] = '\0';
    if (info->key[0] && environment->is_key_the_launchers && info->given->encrypts)
        return refuse_launchers_key(info->given, error);
    info->job = environment->job;
    info->rank = environment->rank;
    info->ranks = environment->ranks;
    info->issuer = environment->marker;
    return 0;
}

int job_info_obtain(const struct given_job *given, uint64_t deadline, struct job_info *info,
                    struct store_server **server, parcel_error *error)
{
    struct environment environment;
    struct wait_limit limit = {deadline, given->is_aborted};
    *info = (struct job_info){
        .ranks = 1, .given = given, .issuer = given->ranks ? "parcel_set_job" : "nothing"};
    if (given->ranks > 1) {
        struct bootstrap caller = {given->rank, given->ranks, limit, gather_by_callback,
                                   .given = given};
        int status = send_for_info(&caller, info, server, error);
        return status < 0 ? status : choose_key(info, error);
    }
    if (given->ranks == 1)
        return 0;
    int status = environment_read(&environment, given->key_file[0], given->ports, error);
    if (status < 0 || environment.launcher == LAUNCHER_NONE)
        return status;
    return environment.launcher == LAUNCHER_VARIABLES
               ? copy_variables(&environment, info, error)
               : ask_launcher_once(&environment, limit, info, server, error);
}
