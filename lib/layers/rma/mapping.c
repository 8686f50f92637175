/* Maps other ports' segments, and operates on the windows in them. */
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "layers/rma/mapped.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define COST_OF_OUTCOME KIB

enum { WRITES_TO_BE_BUSY = 4096 };

struct mapping {
    struct hash_node in_rma;
    unsigned char *base;
    size_t size, remotes;
};

/* ---- Mapping ---- */

/* The rkey may be stale or false, so the name is checked before anything is opened. */
static int open_file_of(const struct rma_key *key, size_t *size)
{
    char path[64];
    char name[64] = "";
    struct stat facts;
    snprintf(path, sizeof path, "/proc/%" PRIu64 "/fd/%" PRIu32, key->pid, key->file);
    if (readlink(path, name, sizeof name - 1) < 0 ||
        strcmp(name, "/memfd:" RMA_FILE_LABEL " (deleted)") != 0)
        return -1;
    int file = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    int seals = fcntl(file, F_GET_SEALS);
    if (seals >= 0 && seals & F_SEAL_SHRINK && fstat(file, &facts) == 0) {
        *size = (size_t)facts.st_size;
        return file;
    }
    close_if_open(file);
    return -1;
}

static bool is_of_neighbour(const parcel_remote *remote)
{
    if (peer_is_on_network(remote->peer) || !remote->key.owner)
        return false;
    struct wire_name name = peer_link_name(remote->peer, 0);
    return remote->key.owner ==
           (name.size > 0 ? hash_bytes(name.bytes, name.size) : segments_owner(remote->rma->port));
}

static struct mapping *find_or_map(struct rma *rma, const struct rma_key *key)
{
    uint64_t name = hash_pair(key->owner, (uint64_t)key->serial << 32 | key->file);
    struct hash_node *node = hash_table_find(&rma->mappings, name);
    if (node)
        return container_of(node, struct mapping, in_rma);
    size_t size = 0;
    struct mapping *mapping = malloc(sizeof *mapping);
    int file = mapping ? open_file_of(key, &size) : -1;
    void *base =
        file < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close_if_open(file);
    if (base == MAP_FAILED) {
        free(mapping);
        return NULL;
    }
    *mapping = (struct mapping){.base = mapping_keep_to_process(base, size), .size = size};
    hash_table_add(&rma->mappings, &mapping->in_rma, name);
    return mapping;
}

void mapping_open(parcel_remote *remote)
{
    const struct rma_key *key = &remote->key;
    struct mapping *mapping =
        remote->rma->port->context.options.cross_memory && is_of_neighbour(remote)
            ? find_or_map(remote->rma, key)
            : NULL;
    if (!mapping)
        return;
    remote->mapping = mapping;
    mapping->remotes++;
    if (key->offset >= mapping->size || key->size > mapping->size - key->offset ||
        memcmp(&rma_header_in(mapping->base, key->offset)->key, key, sizeof *key) != 0) {
        mapping_close(remote);
        return;
    }
    remote->header = rma_header_in(mapping->base, key->offset);
    remote->memory = mapping->base + key->offset;
}

void mapping_close(parcel_remote *remote)
{
    struct mapping *mapping = remote->mapping;
    remote->mapping = NULL;
    if (remote->is_busy)
        remote->header->busy_remotes--;
    if (!mapping || --mapping->remotes > 0)
        return;
    hash_table_remove(&remote->rma->mappings, &mapping->in_rma);
    munmap(mapping->base, mapping->size);
    free(mapping);
}

/* ---- Operations ---- */

/* A full backlog holds other parcels, which will wake the target as well. */
static void wake_target(parcel_remote *remote)
{
    parcel_message wake = {remote->peer->id,
                           remote->rma->action,
                           remote->channel,
                           PARCEL_NOW,
                           &(struct rma_request){.kind = RMA_WAKE},
                           .body_size = sizeof(struct rma_request)};
    if (parcel_post(remote->rma->port, &wake, 0, NULL) < 0)
        return;
}

static bool touches(uint64_t word, uint64_t offset, size_t size)
{
    return word == RMA_ANY_WORD || (word < offset + size && offset < word + sizeof word);
}

OUT_OF_LINE void mapping_wake_if_awaited(parcel_remote *remote,
                                         const struct rma_operation *operation)
{
    const struct rma_request *request = &operation->request;
    uint64_t word = remote->header->awaited;
    bool is_awaited =
        request->flags & PARCEL_RMA_COUNT && touches(word, request->counter, sizeof word);
    for (size_t i = 0; i < request->extent_count && !is_awaited; i++)
        is_awaited = touches(word, operation->pages[i].offset, operation->pages[i].size);
    if (is_awaited)
        wake_target(remote);
}

/* Either a revocation sees this writer, or the writer sees that the window has closed. That doubles
 * the cost of a small write, so a remote that makes many counts as a writer until it is closed. */
OUT_OF_LINE void mapping_store_as_writer(parcel_remote *remote,
                                         const struct rma_operation *operation)
{
    struct rma_header *header = remote->header;
    header->writers++;
    cpu_fence_after_atomic();
    if (likely(header->is_open))
        mapped_store(remote, operation);
    header->writers--;
    unsigned writes = atomic_load_explicit(&remote->writes, memory_order_relaxed) + 1;
    atomic_store_explicit(&remote->writes, writes, memory_order_relaxed);
    if (writes < WRITES_TO_BE_BUSY)
        return;
    header->busy_remotes++;
    if (atomic_exchange(&remote->is_busy, true))
        header->busy_remotes--;
}

/* ---- Outcomes that wait for progress ---- */

struct outcome {
    struct op op;
    struct reservation reservation;
    parcel_completion callbacks;
};

struct admission {
    struct attempt attempt;
    struct outcome *outcome;
};

static void report(const parcel_error *error, void *arg)
{
    struct outcome *outcome = arg;
    struct stream *stream = outcome->op.stream;
    lane_lock(stream->lane);
    backlog_release(stream, &outcome->reservation);
    lane_unlock(stream->lane);
    outcome->callbacks.done(error, outcome->callbacks.arg);
}

static int begin_outcome(struct stream *stream, struct admission *admission)
{
    struct reservation reservation;
    if (!backlog_admit(stream, COST_OF_OUTCOME, &reservation))
        return PARCEL_EAGAIN;
    struct outcome *outcome = admission->outcome =
        cache_take(&stream->lane->cache, sizeof *outcome);
    if (!outcome) {
        backlog_release(stream, &reservation);
        return fail_plainly(admission->attempt.error, PARCEL_ENOMEM);
    }
    op_begin(&outcome->op, stream, OP_SEND, admission->attempt.message->action);
    outcome->op.callbacks = (parcel_completion){.done = report, .arg = outcome};
    outcome->reservation = reservation;
    return 0;
}

static int admit(struct attempt *attempt)
{
    const parcel_message *message = attempt->message;
    struct lane *lane = lane_of_channel(&attempt->port->context, message->channel);
    struct stream *stream = NULL;
    lane_lock(lane);
    lanes_used_by_thread |= lane->bit;
    int status =
        stream_open(lane, message->to, message->channel, STREAM_LAYERS, &stream, attempt->error);
    if (status == 0)
        status = begin_outcome(stream, container_of(attempt, struct admission, attempt));
    lane_unlock(lane);
    return status;
}

int mapping_perform_later(parcel_remote *remote, const struct rma_operation *operation,
                          parcel_completion callbacks, int timeout_ms, parcel_error *error)
{
    parcel_message message = {remote->peer->id, remote->rma->action, .channel = remote->channel};
    struct admission admission = {{admit, remote->rma->port, &message, error, 0}, NULL};
    int status = port_send_when_there_is_room(&admission.attempt, timeout_ms);
    if (status < 0)
        return status;
    struct lane *lane = admission.outcome->op.stream->lane;
    admission.outcome->callbacks = callbacks;
    bool has_landed = mapped_load_and_store(remote, operation);
    lane_lock(lane);
    op_end(&admission.outcome->op, has_landed ? 0 : PARCEL_ENOENT);
    lane_unlock(lane);
    return 0;
}
