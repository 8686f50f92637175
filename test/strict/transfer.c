/* The strict provider's data path. A call that is not here is a null pointer, and so a crash. */
#include "strict.h"

#include "pattern.h"

#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>

enum { SCRIBBLE = 0x5c, ENTRIES_PER_READ = 16 };

static struct domain *enter(struct domain *domain)
{
    strict_enter(domain);
    strict_require(domain->is_enabled, "an endpoint must be enabled before use");
    strict_require(!domain->lost_a_busy_region, "a region must outlive the operations that use it");
    return domain;
}

static const struct region *check_descriptor(struct domain *domain, const void *descriptor,
                                             const unsigned char *data, size_t size,
                                             uint64_t access)
{
    const struct region *region = NULL;
    if (!(persona->mr_mode & FI_MR_LOCAL))
        return NULL;
    list_each (struct region, other, &domain->regions, in_domain)
        if (other == descriptor)
            region = descriptor;
    strict_require(region && region->is_enabled,
                   "a buffer needs the descriptor of an enabled region of this domain");
    strict_require(data >= region->base && data + size <= region->base + region->size,
                   "a buffer must lie within its region");
    strict_require(region->access & access, "a region must allow the use made of it");

    return region;
}

/* NULL if the queue is full. */
static struct operation *begin(struct domain *domain, void *context, const struct region *region,
                               bool is_receive)
{
    strict_require(context, "every operation needs a context");
    list_each (struct operation, operation, &domain->in_flight, in_domain)
        strict_require(operation->context != context, "a context serves one operation at a time");
    if (is_receive ? domain->receives == persona->receives
                   : domain->transmits == persona->transmits)
        return NULL;
    strict_require(domain->receives + domain->transmits < domain->queue_size,
                   "a completion queue must have room for every operation");
    struct operation *operation = malloc(sizeof *operation);
    strict_require(operation, "out of memory");
    *operation = (struct operation){.context = context, .region = region, .is_receive = is_receive};
    return operation;
}

static ssize_t posted(struct domain *domain, struct operation *operation, ssize_t result)
{
    if (result == 0) {
        memset(operation->context, SCRIBBLE, sizeof(struct fi_context2));
        list_append(&domain->in_flight, &operation->in_domain);
        ++*(operation->is_receive ? &domain->receives : &domain->transmits);
    } else {
        free(operation);
    }
    return strict_leave(domain, result);
}

/* Returns the user's context, or NULL for an inject. */
static void *end(struct domain *domain, struct operation *operation)
{
    unsigned char *context = operation->context;
    strict_require(!context || (context[0] == SCRIBBLE &&
                                memcmp(context, context + 1, sizeof(struct fi_context2) - 1) == 0),
                   "a context is the provider's until its completion");
    list_remove(&operation->in_domain);
    if (context)
        --*(operation->is_receive ? &domain->receives : &domain->transmits);
    free(operation);
    return context;
}

static ssize_t strict_recv(struct fid_ep *ep, void *data, size_t size, void *descriptor,
                           fi_addr_t from, void *context)
{
    struct domain *domain = enter(container_of(ep, struct domain, ep));
    struct operation *operation =
        begin(domain, context, check_descriptor(domain, descriptor, data, size, FI_RECV), true);
    const char *secret = persona->exposes_receives ? getenv("STRICT_SECRET") : NULL;
    strict_require(!secret || !memmem(data, size, secret, strlen(secret)),
                   "any peer could have read a secret in a receive buffer");
    strict_require(size <= persona->message_size, "a receive must not exceed max_msg_size");
    return posted(domain, operation,
                  operation ? fi_recv(domain->inner_ep, data, size, NULL, from, operation)
                            : -FI_EAGAIN);
}

static ssize_t strict_sendv(struct fid_ep *ep, const struct iovec *iov, void **descriptors,
                            size_t count, fi_addr_t to, void *context)
{
    struct domain *domain = enter(container_of(ep, struct domain, ep));
    const struct region *region = NULL;
    size_t size = 0;
    strict_require(count <= persona->iov_limit && descriptors, "a send must keep to iov_limit");
    strict_require(count == 1 || !persona->splits_gathers, "each piece would be a message");
    for (size_t i = 0; i < count; size += iov[i++].iov_len)
        region = check_descriptor(domain, descriptors[i], iov[i].iov_base, iov[i].iov_len, FI_SEND);
    strict_require(size <= persona->eager_size, "a send must be eager");
    strict_look_at_pages(domain);
    struct operation *operation = begin(domain, context, region, false);
    return posted(domain, operation,
                  operation
                      ? fi_sendv(domain->inner_ep, iov, NULL, count, strict_reveal(to), operation)
                      : -FI_EAGAIN);
}

static ssize_t strict_send(struct fid_ep *ep, const void *data, size_t size, void *descriptor,
                           fi_addr_t to, void *context)
{
    return strict_sendv(ep, &(struct iovec){without_const(data), size}, &descriptor, 1, to,
                        context);
}

static ssize_t strict_inject(struct fid_ep *ep, const void *data, size_t size, fi_addr_t to)
{
    struct domain *domain = enter(container_of(ep, struct domain, ep));
    strict_require(size <= persona->inject_size, "an inject must not exceed inject_size");
    strict_look_at_pages(domain);
    /* It may be more than tcp injects, so it is sent from a copy. */
    struct operation *copy = calloc(1, sizeof *copy + size);
    strict_require(copy, "out of memory");
    ssize_t result = fi_send(domain->inner_ep, memcpy(copy->injected, data, size), size, NULL,
                             strict_reveal(to), copy);
    if (result == 0)
        list_append(&domain->in_flight, &copy->in_domain);
    else
        free(copy);
    return strict_leave(domain, result);
}

static ssize_t strict_read(struct fid_ep *ep, void *data, size_t size, void *descriptor,
                           fi_addr_t from, uint64_t offset, uint64_t key, void *context)
{
    struct domain *domain = enter(container_of(ep, struct domain, ep));
    strict_require(key != FI_KEY_NOTAVAIL && (persona->key_size == 8 || key <= UINT32_MAX),
                   "keys fit mr_key_size, and exist only once their region is enabled");
    strict_require(offset >> 40 == 0 || persona->mr_mode & FI_MR_VIRT_ADDR,
                   "remote addresses are offsets");
    strict_require(size <= persona->read_size, "a read must not be too long");
    const struct region *region = check_descriptor(domain, descriptor, data, size, FI_READ);
    strict_check_target(region, data, size);
    struct operation *operation = begin(domain, context, region, false);
    return posted(domain, operation,
                  operation ? fi_read(domain->inner_ep, data, size, NULL, strict_reveal(from),
                                      offset, key, operation)
                            : -FI_EAGAIN);
}

static struct operation *draw(struct domain *domain)
{
    for (uint64_t skips = pattern_below(&domain->random, domain->completed_count--); skips > 0;
         skips--)
        list_append(&domain->completed, list_pop(&domain->completed));
    return container_of(list_pop(&domain->completed), struct operation, in_domain);
}

/* Completions are gathered in a bag, and some of them are drawn from it. */
static ssize_t strict_queue_read(struct fid_cq *cq, void *out, size_t most)
{
    struct domain *domain = enter(container_of(cq, struct domain, cq));
    struct fi_cq_msg_entry entries[ENTRIES_PER_READ];
    ssize_t result = fi_cq_read(domain->inner_cq, entries, ENTRIES_PER_READ);
    for (ssize_t i = 0; i < result; i++) {
        struct operation *operation = entries[i].op_context;
        if (!operation->context) {
            end(domain, operation);
            continue;
        }
        domain->completed_count++;
        operation->completion = entries[i];
        list_remove(&operation->in_domain);
        list_append(&domain->completed, &operation->in_domain);
    }
    size_t count =
        min_u64(pattern_below(&domain->random, domain->completed_count + 1) + (result <= 0),
                min_u64(most, domain->completed_count));
    for (struct fi_cq_msg_entry *entry = out; entry < (struct fi_cq_msg_entry *)out + count;
         entry++) {
        struct operation *operation = draw(domain);
        *entry = operation->completion;
        entry->op_context = end(domain, operation);
    }
    return strict_leave(domain, count > 0 ? (ssize_t)count : result < 0 ? result : -FI_EAGAIN);
}

static ssize_t strict_queue_read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry,
                                       uint64_t flags)
{
    struct domain *domain = enter(container_of(cq, struct domain, cq));
    ssize_t result = fi_cq_readerr(domain->inner_cq, entry, flags);
    if (result == 1 && entry->op_context)
        entry->op_context = end(domain, entry->op_context);
    return strict_leave(domain, result);
}

struct fi_ops_msg strict_message_methods = {.size = sizeof(struct fi_ops_msg),
                                            .recv = strict_recv,
                                            .send = strict_send,
                                            .sendv = strict_sendv,
                                            .inject = strict_inject};
struct fi_ops_rma strict_rma_methods = {.size = sizeof(struct fi_ops_rma), .read = strict_read};
struct fi_ops_cq strict_queue_methods = {.size = sizeof(struct fi_ops_cq),
                                         .read = strict_queue_read,
                                         .readerr = strict_queue_read_error};
