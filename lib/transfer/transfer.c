/* Makes, frees and describes this layer's state. */
#include "transfer/transfer.h"

#include "reliable/stream.h"
#include "transfer/completion.h"
#include "transfer/reader.h"
#include "transfer/sender.h"
#include "transfer/state.h"

#include <inttypes.h>
#include <stdlib.h>

enum { OLDEST_SHOWN = 3 };

bool transfer_open_lane(struct lane *lane)
{
    lane->transfer = lane_allocate_part(sizeof *lane->transfer);
    if (!lane->transfer)
        return false;
    *lane->transfer = (struct transfer_lane){0};
    list_init(&lane->transfer->withdrawals);
    return true;
}

void transfer_close_lane(struct lane *lane)
{
    if (lane->transfer)
        ids_destroy(&lane->transfer->sends);
    free(lane->transfer);
}

bool transfer_open_stream(struct stream *stream)
{
    struct transfer_stream *mine = stream->transfer = malloc(sizeof *mine);
    if (!mine)
        return false;
    *mine = (struct transfer_stream){0};
    reader_start_slowly(&mine->reader, &stream->link->traits);
    struct list *lists[] = {&mine->sender.sends,
                            &mine->reader.waiting[FETCH_BLOCKING],
                            &mine->reader.waiting[FETCH_BACKGROUND],
                            &mine->reader.posted,
                            &mine->reader.failed,
                            &mine->operations};
    for (size_t i = 0; i < count_of(lists); i++)
        list_init(lists[i]);
    return true;
}

void transfer_close_stream(struct stream *stream)
{
    if (!stream->transfer)
        return;
    endpoint_deregister(stream->endpoint, stream->transfer->sender.validity_mr);
    stream_give_memory(stream, stream->transfer->sender.validity_word);
    hash_table_clear(&stream->transfer->sender.by_arg, NULL);
    free(stream->transfer);
}

void transfer_abandon(struct stream *stream)
{
    sender_abandon(stream);
    reader_abandon(stream);
}

static const char *const kinds[] = {
    [OPERATION_SEND] = "send", [OPERATION_CALL] = "call", [OPERATION_FETCH] = "fetch"};

uint64_t transfer_bytes_read(const struct stream *stream)
{
    return stream->transfer->reader.total;
}

void transfer_diagnose(const struct stream *stream, struct causes *causes)
{
    struct list *operations = &stream->transfer->operations;
    if (list_empty(operations))
        return;
    const struct completion *oldest = container_of(operations->next, struct completion, in_stream);
    uint64_t age = clock_roughly_now() - oldest->begun;
    if (age >= 100 * MILLISECOND)
        causes_add(causes, CAUSE_SYMPTOM,
                   "has waited %" PRIu64 " ms for %s to finish a %s of action %" PRIu32,
                   age / MILLISECOND, peer_title(stream->peer).text, kinds[oldest->kind],
                   oldest->action);
}

void transfer_describe(const struct stream *stream, FILE *out)
{

    size_t count = 0;
    list_each (node, &stream->transfer->operations) {
        const struct completion *operation = container_of(node, struct completion, in_stream);
        if (count++ < OLDEST_SHOWN)
            fprintf(out, "      pending %s for action %" PRIu32 ", %" PRIu64 " ms old\n",
                    kinds[operation->kind], operation->action,
                    (clock_roughly_now() - operation->begun) / MILLISECOND);
    }
    if (count > OLDEST_SHOWN)
        fprintf(out, "      and %zu younger ones\n", count - OLDEST_SHOWN);
}
