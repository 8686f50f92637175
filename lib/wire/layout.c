/* Decides which of a parcel's bytes go eagerly in its record, and writes the record. */
#include "wire/layout.h"

static size_t padded(size_t size)
{
    return round_up(size, WIRE_ALIGNMENT);
}

static size_t table_size(size_t chunk_count)
{
    return padded((1 + chunk_count) * sizeof(struct wire_iov));
}

/* The bytes between a record's head and its body, iov list or spill. */
static size_t preamble_size(unsigned flags)
{
    return (flags & WIRE_TAGGED ? sizeof(struct wire_tags) : 0) +
           (flags & WIRE_IOV_LIST ? sizeof(struct wire_contents) : 0);
}

static inline void plan_piece(struct wire_plan *plan, bool is_eager, size_t size,
                              uint64_t *remainder)
{
    if (is_eager) {
        plan->iov_list_size += padded(size);
    } else {
        *remainder += padded(size);
        plan->remote_count++;
    }
}

static inline struct wire_plan plan_iov_list(const parcel_message *message, bool tagged,
                                             bool body_is_eager, size_t eager_chunk)
{
    struct wire_plan plan = {.iov_list_size = table_size(message->chunk_count),
                             .body_is_eager = body_is_eager,
                             .eager_chunk = eager_chunk,
                             .gathered = WIRE_NO_PIECE};
    plan_piece(&plan, body_is_eager, message->body_size, &plan.remainder.body);
    for (size_t chunk = 0; chunk < message->chunk_count; chunk++) {
        size_t size = message->chunks[chunk].size;
        plan_piece(&plan, size <= eager_chunk, size, &plan.remainder.chunks);
    }
    plan.flags = WIRE_IOV_LIST | (tagged || plan.remote_count > 0 ? WIRE_TAGGED : 0U);
    plan.record_size = wire_plain_size(preamble_size(plan.flags) + plan.iov_list_size);
    return plan;
}

static struct wire_plan plan_body_alone(const parcel_message *message, bool tagged)
{
    unsigned flags = tagged ? WIRE_TAGGED : 0;
    return (struct wire_plan){.flags = flags,
                              .record_size =
                                  wire_plain_size(preamble_size(flags) + message->body_size),
                              .body_is_eager = true,
                              .gathered = WIRE_NO_PIECE};
}

struct wire_plan wire_plan(const parcel_message *message, bool tagged, struct wire_limits limits)
{
    bool body_is_large = message->body_size > min_u64(limits.piece, limits.record);
    struct wire_plan plan =
        body_is_large              ? plan_iov_list(message, tagged, false, limits.small_chunk)
        : message->chunk_count > 0 ? plan_iov_list(message, tagged, true, limits.piece)
                                   : plan_body_alone(message, tagged);
    if (plan.record_size <= limits.record)
        return plan;

    /* Large chunks stay behind first, since a two-phase handler cannot start without the body. */
    plan = plan_iov_list(message, tagged, !body_is_large, limits.small_chunk);
    if (plan.record_size <= limits.record)
        return plan;
    if (!body_is_large && message->body_size > 0) {
        struct wire_plan without_body = plan_iov_list(message, tagged, false, limits.small_chunk);
        if (without_body.record_size <= limits.record)
            return without_body;
    }
    plan.flags |= WIRE_TAGGED | WIRE_SPILLED;
    plan.record_size = WIRE_MIN_RECORD;
    return plan;
}

size_t wire_gather_candidate(const struct wire_plan *plan, const parcel_message *message,
                             size_t smallest)
{
    size_t best = WIRE_NO_PIECE;
    size_t best_size = smallest - 1;
    for (size_t piece = 0; piece <= message->chunk_count && !(plan->flags & WIRE_SPILLED);
         piece++) {
        size_t size = wire_piece(message, piece).size;
        if (size > best_size && wire_piece_is_eager(plan, piece, size)) {
            best = piece;
            best_size = size;
        }
    }
    return best;
}

static unsigned char *put(unsigned char *at, const void *bytes, size_t size)
{
    if (size > 0)
        memcpy(at, bytes, size);
    return at + size;
}

/* Zeroes from `at` to the next aligned distance from `start`. */
static unsigned char *pad(const unsigned char *start, unsigned char *at)
{
    size_t used = (size_t)(at - start);
    memset(at, 0, padded(used) - used);
    return at + (padded(used) - used);
}

size_t wire_write_iov_list(unsigned char *iov_list, const struct wire_plan *plan,
                           const parcel_message *message, const struct wire_iov *remote)
{
    unsigned char *entry = iov_list;
    unsigned char *at = iov_list + table_size(message->chunk_count);
    for (size_t piece = 0; piece <= message->chunk_count; piece++) {
        parcel_chunk bytes = wire_piece(message, piece);
        struct wire_iov iov = {.size = bytes.size | WIRE_EAGER};
        if (!wire_piece_is_eager(plan, piece, bytes.size)) {
            iov = *remote++;
        } else if (piece == plan->gathered) {
            iov.address = plan->iov_list_size - padded(bytes.size);
        } else {
            iov.address = (uint64_t)(at - iov_list);
            at = pad(iov_list, put(at, bytes.data, bytes.size));
        }
        entry = put(entry, &iov, sizeof iov);
    }
    pad(iov_list, entry);
    return (size_t)(at - iov_list);
}

size_t wire_write_record(unsigned char *record, const struct wire_plan *plan,
                         const parcel_message *message, const struct wire_arrangement *arranged)
{
    unsigned char *const after_head = record + sizeof(struct wire_head);
    unsigned char *at = after_head;
    bool gathers = plan->gathered != WIRE_NO_PIECE;
    if (plan->flags & WIRE_TAGGED)
        at = put(at, &arranged->tags, sizeof arranged->tags);
    if (plan->flags & WIRE_IOV_LIST)
        at = put(at, &(struct wire_contents){arranged->validity, message->chunk_count},
                 sizeof(struct wire_contents));

    if (plan->flags & WIRE_SPILLED)
        at = put(at, &(struct wire_spill){arranged->iov_list, plan->remainder},
                 sizeof(struct wire_spill));
    else if (plan->flags & WIRE_IOV_LIST)
        at += wire_write_iov_list(at, plan, message, arranged->remote);
    else if (!gathers)
        at = put(at, message->body, message->body_size);

    size_t size =
        (size_t)(at - after_head) + (gathers ? wire_piece(message, plan->gathered).size : 0);
    struct wire_head head = {message->action, (uint32_t)size | plan->flags << WIRE_SIZE_BITS};
    put(record, &head, sizeof head);
    return (size_t)((gathers ? at : pad(record, at)) - record);
}
