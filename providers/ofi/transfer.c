/* The data path: posts to the endpoint, and reads its completion queue. */
#include "ofi/endpoint.h"

#include <assert.h>
#include <errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>

enum { ENTRIES_PER_READ = 16, ERRORS_PER_POLL = 256, EMPTY_POLLS_PER_EVENT_READ = 1024 };

static_assert(sizeof(struct fi_context2) <= sizeof((struct link_op *)NULL)->provider_context,
              "every operation embeds the provider's context");

static int status_of(struct ofi_link *endpoint, const char *call, ssize_t result)
{
    if (likely(result == 0))
        return 0;
    return result == -FI_EAGAIN ? PARCEL_EAGAIN : ofi_fail(endpoint, call, result);
}

/* The endpoint can no longer be trusted, so the next posts fail its peers with this reason. */
static void break_down(struct ofi_link *endpoint, const char *call, long result)
{
    ofi_fail(endpoint, call, result);
    endpoint->is_broken = true;
}

/* Before 2.2, tcp takes errno for the reason why a handshake's socket has ended, although recv sets
 * none. On a stale EAGAIN it polls that socket for ever, or in 1.17 never closes it. */
static void explain_hang_ups_in_advance(void)
{
    errno = ECONNRESET;
}

int ofi_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    (void)to, (void)size;
    *packet = ofi_link_of(link)->inject_buffer;
    return 0;
}

int ofi_commit(struct link *link, uint64_t to, size_t size)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    if (unlikely(endpoint->is_broken))
        return PARCEL_EFABRIC;
    return status_of(endpoint, "fi_inject",
                     fi_inject(endpoint->ep, endpoint->inject_buffer, size, to));
}

int ofi_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
             struct link_op *op)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    if (unlikely(endpoint->is_broken))
        return PARCEL_EFABRIC;
    if (count == 1)
        return status_of(
            endpoint, "fi_send",
            fi_send(endpoint->ep, pieces->data, pieces->size, pieces->descriptor, to, op));
    /* The arrays live in the operation, as FI_ASYNC_IOV requires. */
    for (size_t i = 0; i < count; i++) {
        op->iov[i] = (struct iovec){pieces[i].data, pieces[i].size};
        op->descriptors[i] = pieces[i].descriptor;
    }
    return status_of(endpoint, "fi_sendv",
                     fi_sendv(endpoint->ep, op->iov, op->descriptors, count, to, op));
}

int ofi_read(struct link *link, uint64_t from, const struct link_rma *rma, struct link_op *op)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    if (unlikely(endpoint->is_broken))
        return PARCEL_EFABRIC;
    ssize_t result = fi_read(endpoint->ep, rma->local.data, rma->local.size, rma->local.descriptor,
                             from, rma->address, rma->key, op);
    if (result == 0 && endpoint->profile->reads_fail_anonymously)
        list_append(&endpoint->reads, &op->in_link);
    return status_of(endpoint, "fi_read", result);
}

long ofi_post_receive(struct ofi_link *endpoint, struct receive_buffer *receive)
{
    return fi_recv(endpoint->ep, receive->packet.data, endpoint->link.traits.packet_size,
                   endpoint->buffers_mr.descriptor, FI_ADDR_UNSPEC, &receive->context);
}

static void post_or_put_off(struct ofi_link *endpoint, struct list *node)
{
    long result =
        ofi_post_receive(endpoint, container_of(node, struct receive_buffer, packet.in_engine));
    if (unlikely(result == -FI_EAGAIN || result == -FI_ENOMEM))
        list_append(&endpoint->unposted, node);
    else if (unlikely(result < 0))
        break_down(endpoint, "fi_recv", result);
}

void ofi_recycle(struct link *link, struct link_packet *packet)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    if (endpoint->receives_posted == endpoint->receives_wanted) {
        list_prepend(&endpoint->spares, &packet->in_engine);
        return;
    }
    endpoint->receives_posted++;
    post_or_put_off(endpoint, &packet->in_engine);
}

void ofi_post_spares(struct ofi_link *endpoint)
{
    for (; endpoint->receives_posted < endpoint->receives_wanted && !list_empty(&endpoint->spares);
         endpoint->receives_posted++)
        post_or_put_off(endpoint, list_pop(&endpoint->spares));
}

static void post_receives_again(struct ofi_link *endpoint)
{
    struct list waiting;
    list_move(&waiting, &endpoint->unposted);
    while (!list_empty(&waiting))
        post_or_put_off(endpoint, list_pop(&waiting));
}

/* Told by its address, since the flags of an error entry cannot be relied on. */
static struct receive_buffer *as_receive(const struct ofi_link *endpoint, void *context)
{
    return (uintptr_t)context - (uintptr_t)endpoint->receives <
                   endpoint->receive_count * sizeof(struct receive_buffer)
               ? context
               : NULL;
}

static struct link_event operation_ended(struct ofi_link *endpoint, struct link_op *op,
                                         uint64_t flags, int status)
{
    if (flags & FI_READ && endpoint->profile->reads_fail_anonymously)
        list_remove(&op->in_link);
    return (struct link_event){.op = op, .status = status};
}

static int take_error(struct ofi_link *endpoint, struct link_event *event)
{
    char details[256];
    struct fi_cq_err_entry entry = {.err_data = details, .err_data_size = sizeof details};
    if (fi_cq_readerr(endpoint->cq, &entry, 0) != 1)
        return 0;
    struct receive_buffer *receive = as_receive(endpoint, entry.op_context);
    if (receive) {
        /* A packet cut off by a broken connection. Its sender will notice the gap. */
        post_or_put_off(endpoint, &receive->packet.in_engine);
        return 0;
    }
    int status = ofi_fail(endpoint, "a transfer", -labs(entry.err));
    if (!entry.op_context) {
        endpoint->is_broken |= labs(entry.err) == FI_EOVERRUN;
        endpoint->has_failed_reads = endpoint->profile->reads_fail_anonymously;
        return 0;
    }
    uint64_t flags = 0;
    list_each (node, &endpoint->reads)
        if (node == &((struct link_op *)entry.op_context)->in_link)
            flags = FI_READ;
    *event = operation_ended(endpoint, entry.op_context, flags, status);
    return 1;
}

/* Such reads finish inside their call, so any still open when the queue is empty have failed. */
static int take_failed_read(struct ofi_link *endpoint, struct link_event *event)
{
    endpoint->has_failed_reads = !list_empty(&endpoint->reads);
    if (!endpoint->has_failed_reads)
        return 0;
    *event = operation_ended(endpoint, container_of(endpoint->reads.next, struct link_op, in_link),
                             FI_READ, PARCEL_EFABRIC);
    return 1;
}

/* Most of its errors concern a peer's read, and that peer learns of them by itself. */
static void empty_event_queue(struct ofi_link *endpoint)
{
    struct fi_eq_err_entry entry = {0};
    for (; fi_eq_readerr(endpoint->eq, &entry, 0) > 0; entry = (struct fi_eq_err_entry){0})
        if (labs(entry.err) == FI_ENOBUFS || labs(entry.err) == FI_ENOMEM)
            break_down(endpoint, "the endpoint", -labs(entry.err));
}

static int after_empty_read(struct ofi_link *endpoint, ssize_t result, struct link_event *event)
{
    if (unlikely(result != -FI_EAGAIN && result != -FI_EAVAIL && result < 0))
        break_down(endpoint, "fi_cq_read", result);
    if (unlikely(endpoint->eq) && ++endpoint->empty_polls % EMPTY_POLLS_PER_EVENT_READ == 0)
        empty_event_queue(endpoint);
    return unlikely(endpoint->has_failed_reads) && result == -FI_EAGAIN
               ? take_failed_read(endpoint, event)
               : 0;
}

static ssize_t read_queue(struct ofi_link *endpoint, struct fi_cq_msg_entry *entries, size_t most)
{
    explain_hang_ups_in_advance();
    return fi_cq_read(endpoint->cq, entries, most);
}

int ofi_poll(struct link *link, struct link_event *events, int most)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    struct fi_cq_msg_entry entries[ENTRIES_PER_READ];
    if (unlikely(!list_empty(&endpoint->unposted)))
        post_receives_again(endpoint);
    size_t wanted = min_u64((size_t)most, ENTRIES_PER_READ);
    ssize_t count = read_queue(endpoint, entries, wanted);
    /* Errors that make no event must not pile up in front of other peers' completions. */
    for (int errors = 0; unlikely(count == -FI_EAVAIL) && errors < ERRORS_PER_POLL; errors++) {
        if (take_error(endpoint, events))
            return 1;
        count = read_queue(endpoint, entries, wanted);
    }
    if (count <= 0)
        return after_empty_read(endpoint, count, events);
    int taken = 0;
    for (const struct fi_cq_msg_entry *entry = entries; entry < entries + count; entry++) {
        struct receive_buffer *receive = as_receive(endpoint, entry->op_context);
        if (receive) {
            receive->packet.size = entry->len;
            endpoint->receives_posted--;
            events[taken++] = (struct link_event){.packet = &receive->packet};
        } else if (entry->op_context) {
            events[taken++] = operation_ended(endpoint, entry->op_context, entry->flags, 0);
        }
    }
    if (unlikely(endpoint->receives_posted + RECEIVES_OF_SLACK < endpoint->receives_wanted))
        ofi_post_spares(endpoint);
    return taken;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
bool ofi_arm(struct link *link)
{
    struct ofi_link *endpoint = ofi_link_of(link);
    struct fid *queue = &endpoint->cq->fid;
    if (!list_empty(&endpoint->unposted) || endpoint->has_failed_reads)
        return false;
    if (link->needs_naps)
        return true;
    explain_hang_ups_in_advance();
    /* A wait of no length clears the set's signal, and then looks at the queue. */
    int result =
        endpoint->waitset ? fi_wait(endpoint->waitset, 0) : fi_trywait(endpoint->fabric, &queue, 1);
    if (result == (endpoint->waitset ? FI_SUCCESS : -FI_EAGAIN) || result == -FI_EINTR)
        return false;
    if (result != (endpoint->waitset ? -FI_ETIMEDOUT : FI_SUCCESS))
        link->needs_naps = true; /* the descriptor cannot be trusted */
    return true;
}
#pragma GCC diagnostic pop
