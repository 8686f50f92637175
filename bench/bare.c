/* parcel-bench-bare: the same ping-pong and stream on libfabric alone, with one send per message.
 *
 * It has every advantage that a program can take: both ends know each size beforehand, messages
 * land straight in their buffer, small ones are injected, and nothing is locked or ever sleeps. */
#include "results.h"

#include "base/clock.h"
#include "base/util.h"
#include "placement.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    RECEIVES = 256, /* kept posted in a stream */
    ENTRIES_PER_READ = 64,
    SECONDS_ALLOWED = 120, /* for one round */
};

static const char usage[] =
    "usage: parcel-bench-bare pingpong|stream|start --provider shm|tcp [--sizes LIST] [--iters N]\n"
    "                         [--seconds S] [--window N] [--json]\n"
    "\nThe baseline for parcel-bench: libfabric alone, with one send per message.\n";

struct bare {
    struct settings settings;
    int rank, socket; /* the socket is for set-up between rounds */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer;
    void *source, *target;
    uint64_t size, received, sending;
    uint32_t *samples;
};

static void check(long result, const char *call)
{
    if (result >= 0)
        return;
    fprintf(stderr, "parcel-bench-bare: %s: %s\n", call, fi_strerror((int)-result));
    _exit(1);
}

static void swap(const struct bare *bare, const void *ours, void *theirs, size_t size)
{
    bool swapped = write(bare->socket, ours, size) == (ssize_t)size &&
                   recv(bare->socket, theirs, size, MSG_WAITALL) == (ssize_t)size;
    check(swapped ? 0 : -FI_ECONNABORTED, "talking to the other rank");
}

/* "tcp" is the native provider, which 1.17 calls "net". */
static struct fi_info *find_provider(const char *name)
{
    struct fi_info *hints = fi_allocinfo();
    struct fi_info *info = NULL;
    bool is_shm = strcasecmp(name, "shm") == 0;
    check(hints ? 0 : -FI_ENOMEM, "fi_allocinfo");
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name =
        strdup(strcasecmp(name, "tcp") == 0 && fi_version() == FI_VERSION(1, 17) ? "net" : name);
    check(fi_getinfo(FI_VERSION(1, 17), is_shm ? NULL : "127.0.0.1", NULL, is_shm ? 0 : FI_SOURCE,
                     hints, &info),
          "fi_getinfo");
    fi_freeinfo(hints);
    return info;
}

static void open_endpoint(struct bare *bare)
{
    bare->info = find_provider(bare->settings.provider);
    check(fi_fabric(bare->info->fabric_attr, &bare->fabric, NULL), "fi_fabric");
    check(fi_domain(bare->fabric, bare->info, &bare->domain, NULL), "fi_domain");
    check(fi_av_open(bare->domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 2}, &bare->av,
                     NULL),
          "fi_av_open");
    check(fi_cq_open(bare->domain,
                     &(struct fi_cq_attr){.size = 2048, .format = FI_CQ_FORMAT_CONTEXT}, &bare->cq,
                     NULL),
          "fi_cq_open");
    check(fi_endpoint(bare->domain, bare->info, &bare->ep, NULL), "fi_endpoint");
    check(fi_ep_bind(bare->ep, &bare->av->fid, 0), "fi_ep_bind");
    check(fi_ep_bind(bare->ep, &bare->cq->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
    check(fi_enable(bare->ep), "fi_enable");
}

static void connect_ranks(struct bare *bare)
{
    char ours[256] = "";
    char theirs[sizeof ours];
    size_t size = sizeof ours;
    open_endpoint(bare);
    check(fi_getname(&bare->ep->fid, ours, &size), "fi_getname");
    swap(bare, ours, theirs, sizeof ours);
    check(fi_av_insert(bare->av, theirs, 1, &bare->peer, 0, NULL) == 1 ? 0 : -FI_EINVAL,
          "fi_av_insert");
    swap(bare, ours, theirs, 1);
}

/* A receive's context is the target buffer, and a send's is the source. */
static void poll_queue(struct bare *bare)
{
    struct fi_cq_entry entries[ENTRIES_PER_READ];
    ssize_t count = fi_cq_read(bare->cq, entries, ENTRIES_PER_READ);
    check(count == -FI_EAGAIN ? 0 : count, "fi_cq_read");
    for (ssize_t i = 0; i < count; i++) {
        if (entries[i].op_context == bare->target)
            bare->received++;
        else
            bare->sending--;
    }
}

static void post_receive(struct bare *bare, size_t size)
{
    ssize_t result;
    while ((result = fi_recv(bare->ep, bare->target, size, NULL, FI_ADDR_UNSPEC, bare->target)) ==
           -FI_EAGAIN)
        poll_queue(bare);
    check(result, "fi_recv");
}

static void send_message(struct bare *bare, size_t size)
{
    bool injects = size <= bare->info->tx_attr->inject_size;
    ssize_t result;
    while ((result = injects ? fi_inject(bare->ep, bare->source, size, bare->peer)
                             : fi_send(bare->ep, bare->source, size, NULL, bare->peer,
                                       bare->source)) == -FI_EAGAIN)
        poll_queue(bare);
    check(result, "sending");
    bare->sending += !injects;
}

static void await_received(struct bare *bare, uint64_t count)
{
    while (bare->received < count)
        poll_queue(bare);
}

/* Two receives are kept posted, so that posting one is never on the message's path. */
static void play_pingpong(struct bare *bare, uint64_t iterations)
{
    uint64_t earlier = clock_now();
    for (uint64_t i = 0; i < min_u64(iterations, 2); i++)
        post_receive(bare, bare->size);
    for (uint64_t i = 0; i < iterations; i++) {
        if (bare->rank == 1)
            await_received(bare, i + 1);
        send_message(bare, bare->size);
        if (i > 0 && i + 1 < iterations)
            post_receive(bare, bare->size);
        if (bare->rank == 0)
            await_received(bare, i + 1);
        if (bare->samples)
            bare->samples[i] = results_lap(&earlier);
    }
}

/* The receiver reports each half window, so that no message finds its receives used up. */
static void play_stream(struct bare *bare, uint64_t iterations)
{
    uint64_t window = bare->size <= bare->info->tx_attr->inject_size
                          ? RECEIVES
                          : max_u64(bare->settings.window, 2);
    uint64_t half = window / 2;
    uint64_t reports = (iterations + half - 1) / half;
    uint64_t posted = 0;
    for (uint64_t report = 0; report < reports; report++) {
        uint64_t end = min_u64((report + 1) * half, iterations);
        if (bare->rank == 0) {
            await_received(bare, report > 0 ? report - 1 : 0);
            post_receive(bare, 0);
            for (uint64_t i = report * half; i < end; i++)
                send_message(bare, bare->size);
            continue;
        }
        do {
            for (; posted < min_u64(bare->received + window, iterations); posted++)
                post_receive(bare, bare->size);
            if (bare->received < end)
                poll_queue(bare);
        } while (bare->received < end || posted < min_u64(end + window, iterations));
        send_message(bare, 0);
    }
    if (bare->rank == 0)
        await_received(bare, reports);
}

static uint64_t play(struct bare *bare, uint64_t size, uint64_t iterations)
{
    if (!bare->source || size != bare->size) {
        free(bare->source);
        free(bare->target);
        bare->source = aligned_alloc(CACHE_LINE, round_up(size + 1, CACHE_LINE));
        bare->target = aligned_alloc(CACHE_LINE, round_up(size + 1, CACHE_LINE));
        check(bare->source && bare->target ? 0 : -FI_ENOMEM, "allocating buffers");
        memset(bare->source, 1, size);
        memset(bare->target, 2, size);
    }
    bare->size = size;
    bare->received = 0;
    alarm(SECONDS_ALLOWED);
    swap(bare, "", &(char){0}, 1);
    uint64_t start = clock_now();
    (bare->settings.test == TEST_PINGPONG ? play_pingpong : play_stream)(bare, iterations);
    uint64_t took = clock_now() - start;
    while (bare->sending > 0)
        poll_queue(bare);
    return took;
}

struct round {
    struct bare *bare;
    uint64_t size;
};

/* No iterations tells rank 1 to stop. */
static uint64_t run_round(void *arg, uint64_t iterations)
{
    const struct round *round = arg;
    uint64_t plan[] = {round->size, iterations};
    swap(round->bare, plan, (uint64_t[2]){0}, sizeof plan);
    return iterations > 0 ? play(round->bare, round->size, iterations) : 0;
}

static void lead(struct bare *bare)
{
    static uint32_t samples[MAX_SAMPLES];
    char fabric[128];
    bool is_pingpong = bare->settings.test == TEST_PINGPONG;
    snprintf(fabric, sizeof fabric, "bare %s, libfabric %u.%u", bare->info->fabric_attr->prov_name,
             FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    for (size_t index = 0; index < bare->settings.size_count; index++) {
        struct round round = {bare, bare->settings.sizes[index]};
        uint64_t iterations = settings_warm_up(&bare->settings, run_round, &round);
        struct result result = {.provider = bare->settings.provider,
                                .fabric = fabric,
                                .ranks = 2,
                                .size = round.size,
                                .parcels = iterations * (is_pingpong ? 2 : 1),
                                .nanoseconds = run_round(&round, iterations)};
        result.bytes = result.parcels * round.size;
        if (is_pingpong) {
            result.samples_ns = bare->samples = samples;
            result.sample_count = min_u64(iterations, MAX_SAMPLES);
            run_round(&round, result.sample_count);
            bare->samples = NULL;
        }
        results_print(&bare->settings, &result, index == 0);
    }
    run_round(&(struct round){bare, 0}, 0);
}

static void follow(struct bare *bare)
{
    for (;;) {
        uint64_t plan[2];
        swap(bare, (uint64_t[2]){0}, plan, sizeof plan);
        if (plan[1] == 0)
            return;
        play(bare, plan[0], plan[1]);
    }
}

int main(int argc, char **argv)
{
    static struct bare bare;
    const struct settings *settings = &bare.settings;
    int sockets[2];
    settings_parse(&bare.settings, argc, argv, usage);
    if (!settings->provider || (settings->test > TEST_STREAM && settings->test != TEST_START) ||
        settings->threads > 1 || settings->pollers || settings->verify || settings->pool_memory ||
        settings->load)
        usage_exit(usage, false);
    if (settings->test == TEST_START) {
        open_endpoint(&bare);
        return fi_close(&bare.ep->fid) != 0;
    }
    pid_t follower = socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 ? fork() : -1;
    check(follower < 0 ? -FI_EAGAIN : 0, "starting the second rank");
    bare.rank = follower == 0;
    bare.socket = sockets[bare.rank];
    close(sockets[1 - bare.rank]);
    if (bare.rank == 1)
        prctl(PR_SET_PDEATHSIG, SIGTERM);
    check(placement_bind((unsigned)bare.rank, 2, 1) ? 0 : -FI_EINVAL, "binding to a core");
    connect_ranks(&bare);
    (bare.rank == 0 ? lead : follow)(&bare);

    struct fid *objects[] = {&bare.ep->fid, &bare.cq->fid, &bare.av->fid, &bare.domain->fid,
                             &bare.fabric->fid};
    for (size_t i = 0; i < count_of(objects); i++)
        fi_close(objects[i]);
    fi_freeinfo(bare.info);
    int status = 0;
    return bare.rank == 0 && (waitpid(follower, &status, 0) < 0 || status != 0);
}
