/* Makes, maps and withdraws the files of allocated windows, and operates on them. */
#include "rma/mapping.h"

#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "reliable/routes.h"
#include "reliable/stream.h"
#include "rma/checks.h"
#include "transfer/completion.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

static size_t header_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t file_size(const struct rma_key *key)
{
    return header_size() + round_up(key->size, header_size());
}

static bool is_writable(const struct rma_key *key)
{
    return key->access & (PARCEL_RMA_WRITE | PARCEL_RMA_ATOMIC);
}

/* 0 for a port that has no local link. */
static uint64_t own_mark(parcel_port *port)
{
    struct lane *lane = port->context.lanes;
    lane_lock(lane);
    const struct link *link = endpoint_link(lane_endpoint(lane, TRANSPORT_LOCAL));
    uint64_t mark = link ? hash_bytes(link->name, link->name_size) : 0;
    lane_unlock(lane);
    return mark;
}

/* ---- The target ---- */

int mapping_create(parcel_window *window, parcel_error *error)
{
    size_t size = file_size(&window->key);
    window->header = shared_file_create(RMA_FILE_LABEL, size, &window->file);
    if (window->header) {
        window->key.pid = (uint64_t)getpid();
        window->key.file = (uint64_t)window->file;
        window->key.owner = own_mark(window->rma->port);
        if (!is_writable(&window->key))
            fcntl(window->file, F_ADD_SEALS, F_SEAL_FUTURE_WRITE);
    } else { /* as under a low limit on files, which then costs only speed */
        void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED)
            return fail_errno(error, PARCEL_ENOMEM, "cannot allocate the window");
        window->header = memory;
    }
    window->memory = (unsigned char *)window->header + header_size();
    window->header->key = window->key;
    window->header->is_open = true;
    return 0;
}

/* The peers' mappings would otherwise keep its pages for as long as they liked. */
static void close_file(parcel_window *window, bool frees_pages)
{
    if (window->file >= 0 && frees_pages)
        fallocate(window->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)header_size(),
                  (off_t)(file_size(&window->key) - header_size()));
    close_if_open(window->file);
    window->file = -1;
}

/* A large window may be mostly holes, which must stay so. */
static void copy_what_was_touched(unsigned char *copy, const parcel_window *window, size_t size)
{
    off_t start = (off_t)header_size();
    for (off_t from = start, to; (from = lseek(window->file, from, SEEK_DATA)) >= 0; from = to) {
        to = lseek(window->file, from, SEEK_HOLE);
        to = to > from ? to : start + (off_t)size;
        memcpy(copy + (from - start), window->memory + (from - start), (size_t)(to - from));
    }
}

/* The header already says that it is closed, so a store that this copy misses is reported as
 * failed. */
int mapping_withdraw(parcel_window *window, parcel_error *error)
{
    size_t size = file_size(&window->key) - header_size();
    if (window->file >= 0 && is_writable(&window->key)) {
        void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy == MAP_FAILED)
            return fail_errno(error, PARCEL_ENOMEM,
                              "cannot copy the window out of its peers' reach");
        copy_what_was_touched(copy, window, size);
        if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, window->memory) == MAP_FAILED) {
            munmap(copy, size);
            return fail_errno(error, PARCEL_ENOMEM,
                              "cannot move the window out of its peers' reach");
        }
    }
    close_file(window, is_writable(&window->key));
    return 0;
}

void mapping_destroy(parcel_window *window)
{
    if (!window->header)
        return;
    window->header->is_open = false;
    munmap(window->header, file_size(&window->key));
    close_file(window, true);
}

/* ---- The origin ---- */

/* The rkey may be stale or false, so the name is checked before anything is opened. */
static int open_file_of(const struct rma_key *key)
{
    char path[64];
    char name[64] = "";
    struct stat facts;
    snprintf(path, sizeof path, "/proc/%" PRIu64 "/fd/%" PRIu64, key->pid, key->file);
    if (readlink(path, name, sizeof name - 1) < 0 ||
        strcmp(name, "/memfd:" RMA_FILE_LABEL " (deleted)") != 0)
        return -1;
    int file =
        open(path, (is_writable(key) ? O_RDWR : O_RDONLY) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    int seals = fcntl(file, F_GET_SEALS);
    if (seals >= 0 && seals & F_SEAL_SHRINK && fstat(file, &facts) == 0 &&
        key->size < (uint64_t)facts.st_size && (uint64_t)facts.st_size == file_size(key))
        return file;
    close_if_open(file);
    return -1;
}

static bool is_of_neighbour(const parcel_remote *remote)
{
    if (remote->peer->transport == TRANSPORT_FABRIC || !remote->key.owner)
        return false;
    struct wire_name name = peer_link_name(remote->peer, 0);
    return remote->key.owner ==
           (name.size > 0 ? hash_bytes(name.bytes, name.size) : own_mark(remote->rma->port));
}

void mapping_open(parcel_remote *remote)
{
    const struct rma_key *key = &remote->key;
    int file = remote->rma->port->context.options.cross_memory && is_of_neighbour(remote)
                   ? open_file_of(key)
                   : -1;
    if (file < 0)
        return;
    struct rma_header *header = mmap(
        NULL, file_size(key), PROT_READ | (is_writable(key) ? PROT_WRITE : 0), MAP_SHARED, file, 0);
    close_if_open(file);
    if (header == MAP_FAILED)
        return;
    remote->header = mapping_keep_to_process(header, file_size(key));
    remote->memory = (unsigned char *)header + header_size();
    if (memcmp(&header->key, key, sizeof *key) != 0)
        mapping_close(remote);
}

void mapping_close(parcel_remote *remote)
{
    if (remote->header)
        munmap(remote->header, file_size(&remote->key));
    remote->header = NULL;
}

/* A full backlog holds other parcels, which will wake the target as well. */
static void wake_target(parcel_remote *remote)
{
    parcel_message wake = {remote->peer->id,
                           remote->rma->action,
                           remote->channel,
                           PARCEL_NOW,
                           &(struct rma_request){.kind = RMA_WAKE},
                           .body_size = sizeof(struct rma_request)};
    if (remote->header->waiters > 0 && parcel_post(remote->rma->port, &wake, 0, NULL) < 0)
        return;
}

/* Returns whether the window was still open afterwards, so that the target has seen all of it. */
static bool load_and_store(parcel_remote *remote, const struct rma_operation *operation)
{
    const struct rma_request *request = &operation->request;
    const parcel_page *page = operation->pages;
    if (request->kind < RMA_PUT) {
        uint64_t old = rma_apply(remote->memory + page->offset, request->kind, request->operand,
                                 request->expected);
        if (page->data)
            memcpy(page->data, &old, sizeof old);
        wake_target(remote);
        return remote->header->is_open;
    }
    /* A peer that sees a put may rely on what the caller did to its own window before it. */
    if (request->kind == RMA_PUT)
        atomic_thread_fence(memory_order_release);
    for (; page < operation->pages + request->extent_count; page++)
        if (page->size > 0)
            memmove(request->kind == RMA_PUT ? remote->memory + page->offset : page->data,
                    request->kind == RMA_PUT ? page->data : remote->memory + page->offset,
                    page->size);
    /* Either the target's copy sees our stores, or we see that it has closed. */
    if (request->kind == RMA_PUT)
        atomic_thread_fence(memory_order_seq_cst);
    else
        atomic_thread_fence(memory_order_acquire);
    /* That comes first, so that the target never counts a put of which its copy has only part. */
    if (request->flags & PARCEL_RMA_COUNT && remote->header->is_open) {
        rma_apply(remote->memory + request->counter, RMA_FETCH_ADD, 1, 0);
        wake_target(remote);
    }
    return remote->header->is_open;
}

int mapping_perform_later(parcel_remote *remote, const struct rma_operation *operation,
                          parcel_completion callbacks, parcel_error *error)
{
    struct lane *lane = lane_of_channel(&remote->rma->port->context, remote->channel);
    struct stream *stream = NULL;
    struct completion *completion = NULL;
    lane_lock(lane);
    lane_mark_used(lane);
    int status =
        stream_open(lane, remote->peer->id, remote->channel, STREAM_PARCELS, &stream, error);
    if (status == 0 && (completion = stream_take_memory(stream, sizeof *completion)) != NULL) {
        completion_begin(completion, stream, OPERATION_SEND, remote->rma->action);
        completion->callbacks = callbacks;
    }
    lane_unlock(lane);
    if (!completion)
        return status < 0 ? status : fail_plainly(error, PARCEL_ENOMEM);
    bool has_landed = load_and_store(remote, operation);
    lane_lock(lane);
    completion_end(completion, has_landed ? 0 : PARCEL_ENOENT);
    lane_unlock(lane);
    return 0;
}

int mapping_perform(parcel_remote *remote, const struct rma_operation *operation,
                    parcel_error *error)
{
    if (unlikely(!peer_lives(remote->peer)))
        return peer_explain_status(remote->peer, error);
    if (unlikely(!remote->header->is_open))
        return rma_refuse_stale(error);

    return load_and_store(remote, operation) ? 0 : rma_refuse_stale(error);
}
