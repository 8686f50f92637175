/* The data path: posts to the endpoint, and reads its completion queue. */
#include "base/clock.h"
#include "ofi/connections.h"

#include <assert.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>

enum { ENTRIES_PER_READ = 16, ERRORS_PER_POLL = 256 };
/* A read of the event queue is two system calls. The clock is for callers that poll seldom. */
enum { POLLS_PER_EVENT_READ = 512, POLLS_PER_CLOCK_READING = 4 };

static_assert(sizeof(struct fi_context2) <= sizeof((struct link_op *)NULL)->provider_context,
              "every operation embeds the provider's context");

static int status_of(struct ofi_link *ofi, const char *call, ssize_t result)
{
    if (likely(result == 0))
        return 0;
    return result == -FI_EAGAIN ? PARCEL_EAGAIN : ofi_check(ofi, call, -labs(result));
}

/* The endpoint to post to; or NULL, with the post's status in *status. */
static inline struct fid_ep *endpoint_for(struct ofi_link *ofi, uint64_t to, int *status)
{
    struct fid_ep *ep = ofi->listener ? cm_connection(to)->ready : ofi->ep;
    if (likely(ep && !ofi->is_broken))
        return ep;
    *status = ofi->is_broken ? PARCEL_EFABRIC : cm_connect(ofi, cm_connection(to));
    return NULL;
}

/* On tcp a sleeper watches the connections' event queue, which shows sockets and not completions.
 */
static inline void expect_completion(struct ofi_link *ofi)
{
    ofi->link.is_disarmed |= ofi->listener && !ofi->profile->is_hardware;
}

int ofi_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    (void)to, (void)size;
    *packet = ofi_link_of(link)->inject_buffer;
    return 0;
}

int ofi_commit(struct link *link, uint64_t to, size_t size)
{
    struct ofi_link *ofi = ofi_link_of(link);
    int status = 0;
    struct fid_ep *ep = endpoint_for(ofi, to, &status);
    if (unlikely(!ep || ofi->injects_left == 0))
        return ep ? PARCEL_EAGAIN : status;
    status = status_of(ofi, "fi_inject", fi_inject(ep, ofi->inject_buffer, size, to));
    ofi->injects_left -= status == 0;
    return status;
}

int ofi_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
             struct link_op *op)
{
    struct ofi_link *ofi = ofi_link_of(link);
    int status = 0;
    struct fid_ep *ep = endpoint_for(ofi, to, &status);
    if (!ep)
        return status;
    expect_completion(ofi);
    if (count == 1)
        return status_of(ofi, "fi_send",
                         fi_send(ep, pieces->data, pieces->size, pieces->descriptor, to, op));
    /* The arrays live in the operation, as FI_ASYNC_IOV requires. */
    for (size_t i = 0; i < count; i++) {
        op->iov[i] = (struct iovec){pieces[i].data, pieces[i].size};
        op->descriptors[i] = pieces[i].descriptor;
    }
    return status_of(ofi, "fi_sendv", fi_sendv(ep, op->iov, op->descriptors, count, to, op));
}

/* Only for providers that copy the arrays. */
static ssize_t post_segments(struct fid_ep *ep, uint64_t peer, const struct link_rma *segments,
                             size_t count, struct link_op *op, uint64_t put_flags)
{
    struct iovec local[OFI_MAX_SEGMENTS];
    void *descriptors[OFI_MAX_SEGMENTS];
    struct fi_rma_iov remote[OFI_MAX_SEGMENTS];
    for (size_t i = 0; i < count; i++) {
        local[i] = (struct iovec){segments[i].local.data, segments[i].local.size};
        descriptors[i] = segments[i].local.descriptor;
        remote[i] =
            (struct fi_rma_iov){segments[i].address, segments[i].local.size, segments[i].key};
    }
    struct fi_msg_rma message = {.msg_iov = local,
                                 .desc = descriptors,
                                 .iov_count = count,
                                 .addr = peer,
                                 .rma_iov = remote,
                                 .rma_iov_count = count,
                                 .context = op};
    return op->kind == LINK_PUT ? fi_writemsg(ep, &message, FI_COMPLETION | put_flags)
                                : fi_readmsg(ep, &message, FI_COMPLETION);
}

int ofi_read(struct link *link, uint64_t from, const struct link_rma *segments, size_t count,
             struct link_op *op)
{
    struct ofi_link *ofi = ofi_link_of(link);
    const struct link_piece *into = &segments->local;
    int status = 0;
    struct fid_ep *ep = endpoint_for(ofi, from, &status);
    if (!ep)
        return status;
    ssize_t result = count > 1 ? post_segments(ep, from, segments, count, op, 0)
                               : fi_read(ep, into->data, into->size, into->descriptor, from,
                                         segments->address, segments->key, op);
    if (result == 0 && ofi->profile->reads_fail_anonymously)
        list_append(&ofi->reads, &op->in_link);
    if (ofi->listener)
        cm_connection(from)->has_read = true;
    return status_of(ofi, "fi_read", result);
}

int ofi_one_sided(struct link *link, uint64_t to, const struct link_rma *segments, size_t count,
                  struct link_op *op)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct one_sided *way = &cm_connection(to)->one_sided;
    int status = ofi->is_broken ? PARCEL_EFABRIC : cm_reach(ofi, cm_connection(to), op->epoch);
    if (status < 0)
        return status;
    op->address = to;
    way->has_read |= op->kind == LINK_GET;
    expect_completion(ofi);
    return status_of(ofi, op->kind == LINK_PUT ? "fi_writemsg" : "fi_readmsg",
                     post_segments(way->outgoing, to, segments, count, op,
                                   link->traits.puts_end_early ? 0 : FI_DELIVERY_COMPLETE));
}

void ofi_recycle(struct link *link, struct link_packet *packet)
{
    struct ofi_link *ofi = ofi_link_of(link);
    if (unlikely(!as_receive(ofi, packet))) {
        cm_recycle_greeting(ofi, packet);
        return;
    }
    expect_completion(ofi);
    receives_recycle(ofi, container_of(packet, struct receive_buffer, packet));
}

static int take_error(struct ofi_link *ofi, struct link_event *event)
{
    char details[256];
    struct fi_cq_err_entry entry = {.err_data = details, .err_data_size = sizeof details};
    if (fi_cq_readerr(ofi->cq, &entry, 0) != 1)
        return 0;
    ofi->polls_until_events = 1; /* its connection may have ended */
    struct receive_buffer *receive = as_receive(ofi, entry.op_context);
    if (receive) {
        /* A packet cut off by a broken connection. Its sender will notice the gap. */
        receives_post_again(ofi, receive);
        return 0;
    }
    int status = ofi_check(ofi, "a transfer", entry.err ? -labs(entry.err) : -FI_EOTHER);
    if (!entry.op_context) {
        ofi->is_broken |= labs(entry.err) == FI_EOVERRUN;
        ofi->has_failed_reads = ofi->profile->reads_fail_anonymously;
        return 0;
    }
    *event = (struct link_event){.op = entry.op_context, .status = status};
    if (event->op->kind != LINK_SEND_OR_READ)
        cm_take_failed_op(ofi, event->op);
    list_each (struct link_op, read, &ofi->reads, in_link)
        if (read == event->op)
            list_remove(&read->in_link);
    return 1;
}

static inline bool are_events_due(struct ofi_link *ofi)
{
    return ofi->eq && (--ofi->polls_until_events == 0 || ofi->dialling > 0 ||
                       (ofi->polls_until_events % POLLS_PER_CLOCK_READING == 0 &&
                        clock_roughly_now() != ofi->events_read_at));
}

/* Returns a dialler's greeting, or NULL. */
__attribute__((noinline)) static struct link_packet *read_events(struct ofi_link *ofi)
{
    ofi->polls_until_events = POLLS_PER_EVENT_READ;
    ofi->events_read_at = clock_roughly_now();
    if (ofi->listener)
        return cm_poll(ofi);
    /* Most of an RDM endpoint's errors concern a peer's read, and that peer learns of them. */
    struct fi_eq_err_entry entry = {0};
    for (; fi_eq_readerr(ofi->eq, &entry, 0) > 0; entry = (struct fi_eq_err_entry){0})
        if (labs(entry.err) == FI_ENOBUFS || labs(entry.err) == FI_ENOMEM)
            ofi_break(ofi, "the endpoint", -labs(entry.err));
    return NULL;
}

static int after_empty_read(struct ofi_link *ofi, ssize_t result, struct link_event *event)
{
    if (unlikely(result != -FI_EAGAIN && result != -FI_EAVAIL && result < 0))
        ofi_break(ofi, "fi_cq_read", result);
    if (unlikely(!list_empty(&ofi->closing)) && result == -FI_EAGAIN)
        cm_finish_closing(ofi, clock_now());
    if (likely(!ofi->has_failed_reads) || result != -FI_EAGAIN)
        return 0;
    /* Such reads finish inside their call, so any still open when the queue is empty have failed.
     */
    ofi->has_failed_reads = !list_empty(&ofi->reads);
    if (ofi->has_failed_reads)
        *event =
            (struct link_event){.op = container_of(list_pop(&ofi->reads), struct link_op, in_link),
                                .status = PARCEL_EFABRIC};
    return ofi->has_failed_reads;
}

static ssize_t read_queue(struct ofi_link *ofi, struct fi_cq_msg_entry *entries, size_t most)
{
    ofi_explain_hang_ups_in_advance();
    return fi_cq_read(ofi->cq, entries, most);
}

static int take_entries(struct ofi_link *ofi, const struct fi_cq_msg_entry *entries, size_t count,
                        struct link_event *events)
{
    int taken = 0;
    size_t packets = 0;
    for (const struct fi_cq_msg_entry *entry = entries; entry < entries + count; entry++) {
        struct receive_buffer *receive = as_receive(ofi, entry->op_context);
        if (receive) {
            receive->packet.size = entry->len;
            packets++;
            events[taken++] = (struct link_event){.packet = &receive->packet};
        } else if (entry->op_context) {
            struct link_op *op = entry->op_context;
            if (entry->flags & FI_READ && ofi->profile->reads_fail_anonymously)
                list_remove(&op->in_link);
            events[taken++] = (struct link_event){.op = op};
        }
    }
    receives_count_filled(ofi, packets);
    expect_completion(ofi);
    return taken;
}

int ofi_poll(struct link *link, struct link_event *events, int most)
{
    struct ofi_link *ofi = ofi_link_of(link);
    struct fi_cq_msg_entry entries[ENTRIES_PER_READ];
    if (unlikely(!list_empty(&ofi->unposted)))
        receives_post_those_put_off(ofi);
    if (unlikely(are_events_due(ofi)) &&
        (*events = (struct link_event){.packet = read_events(ofi)}).packet)
        return 1;
    size_t wanted = min_u64((size_t)most, ENTRIES_PER_READ);
    ssize_t count = read_queue(ofi, entries, wanted);
    /* Errors that make no event must not pile up in front of other peers' completions. */
    for (int errors = 0; unlikely(count == -FI_EAVAIL) && errors < ERRORS_PER_POLL; errors++) {
        if (take_error(ofi, events))
            return 1;
        count = read_queue(ofi, entries, wanted);
    }
    if (count < (ssize_t)wanted)
        ofi->injects_left = ofi->most_injects;
    return count <= 0 ? after_empty_read(ofi, count, events)
                      : take_entries(ofi, entries, (size_t)count, events);
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
bool ofi_arm(struct link *link)
{
    struct ofi_link *ofi = ofi_link_of(link);
    bool has_both = ofi->profile->waiting == OFI_WAITS_FOR_BOTH_QUEUES;
    struct fid *queues[] = {ofi->listener ? &ofi->eq->fid : &ofi->cq->fid, &ofi->cq->fid};
    link->is_disarmed = false;
    ofi->polls_until_events = 1;
    if (!list_empty(&ofi->unposted) || ofi->has_failed_reads || !list_empty(&ofi->closing))
        return false;
    if (link->needs_naps)
        return true;
    ofi_explain_hang_ups_in_advance();
    /* A wait of no length clears the set's signal, and then looks at the queue. */
    int result =
        ofi->waitset ? fi_wait(ofi->waitset, 0) : fi_trywait(ofi->fabric, queues, 1 + has_both);
    if (result == (ofi->waitset ? FI_SUCCESS : -FI_EAGAIN) || result == -FI_EINTR)
        return false;
    if (result != (ofi->waitset ? -FI_ETIMEDOUT : FI_SUCCESS))
        link->needs_naps = true; /* the descriptor cannot be trusted */
    if (!ofi->listener || has_both)
        return true;
    return read_queue(ofi, NULL, 0) == -FI_EAGAIN; /* which says whether it has entries */
}
#pragma GCC diagnostic pop
