/* The counters as JSON, with each peer's traffic and the parcels' sizes. */
#include "base/bytes.h"
#include "core/core.h"
#include "port/port.h"

#include <inttypes.h>
#include <stdlib.h>

enum { PARCELS_OUT, PARCELS_IN, BYTES_OUT, BYTES_IN, BYTES_FETCHED, FIGURES };

struct row {
    parcel_peer peer;
    uint8_t transport;
    uint64_t of[FIGURES];
};

static int by_peer(const void *a, const void *b)
{
    parcel_peer left = ((const struct row *)a)->peer;
    parcel_peer right = ((const struct row *)b)->peer;
    return (left > right) - (left < right);
}

/* One row for each stream. False if memory is short. */
static bool collect(struct lane *lane, struct bytes *rows, uint64_t sizes[LANE_SIZE_CLASSES])
{
    bool has_all = true;
    list_each (struct stream, stream, &lane->streams, in_lane) {
        struct row row = {stream->peer->id,
                          stream->peer->transport,
                          {stream->outbox.parcels, stream->inbox.handled, stream->bytes_sent,
                           stream->bytes_received, stream->reader.total}};
        has_all &= bytes_append(rows, &row, sizeof row);
    }
    for (unsigned i = 0; i < LANE_SIZE_CLASSES; i++)
        sizes[i] += lane->sizes[i];
    return has_all;
}

/* A provider's name is libfabric's, or the word that the user chose it by. */
static void write_string(const char *text, FILE *out)
{
    fputc('"', out);
    for (; *text; text++)
        fprintf(out, *text == '"' || *text == '\\' || (unsigned char)*text < ' ' ? "\\u%04x" : "%c",
                *text);
    fputc('"', out);
}

static void write_peers(struct row *rows, size_t count, const char *provider, FILE *out)
{
    static const char *const names[] = {"parcels_sent", "parcels_received", "bytes_sent",
                                        "bytes_received", "bytes_read"};
    const char *separator = "";
    if (count > 0)
        qsort(rows, count, sizeof *rows, by_peer);
    for (struct row *row = rows; count-- > 0; row++) {
        if (count > 0 && row[1].peer == row->peer) {
            for (int i = 0; i < FIGURES; i++)
                row[1].of[i] += row->of[i];
            continue;
        }
        fprintf(out, "%s{\"peer\": %" PRIu64 ", \"link\": ", separator, row->peer);
        write_string(transport_name(row->transport, provider), out);
        for (int i = 0; i < FIGURES; i++)
            fprintf(out, ", \"%s\": %" PRIu64, names[i], row->of[i]);
        fputc('}', out);
        separator = ", ";
    }
}

static void write_sizes(uint64_t sizes[LANE_SIZE_CLASSES], uint64_t total, FILE *out)
{
    sizes[0] = total;
    for (unsigned i = 1; i < LANE_SIZE_CLASSES; i++)
        sizes[0] -= sizes[i];
    for (unsigned i = 0; i < LANE_SIZE_CLASSES; i++)
        if (i == 0 || sizes[i] > 0)
            fprintf(out, "%s{\"up_to\": %" PRIu64 ", \"parcels\": %" PRIu64 "}", i ? ", " : "",
                    (uint64_t)LANE_SMALLEST_SIZES << i, sizes[i]);
}

void inspect_write_json(struct context *context, const char *provider, FILE *out)
{
    struct bytes rows = {0};
    struct counters counters;
    uint64_t sizes[LANE_SIZE_CLASSES] = {0};
    bool has_all = true;
    for (unsigned index = 0; index < context->lane_count; index++) {
        lane_lock(&context->lanes[index]);
        has_all &= collect(&context->lanes[index], &rows, sizes);
        lane_unlock(&context->lanes[index]);
    }
    context_read_counters(context, &counters); /* afterwards, so that its total covers the sizes */
    fprintf(out, "{\"rank\": %" PRIu64 ", \"counters\": {", context->rank);
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        fprintf(out, "%s\"%s\": %" PRIu64, counter ? ", " : "", counter_names[counter].name,
                counters.of[counter]);
    fputs(has_all ? "}, \"peers\": [" : "}, \"error\": \"out of memory\", \"peers\": [", out);
    write_peers((void *)rows.data, rows.size / sizeof(struct row), provider, out);
    fputs("], \"sizes\": [", out);
    write_sizes(sizes, counters.of[PARCELS_SENT], out);
    fputs("]}\n", out);
    bytes_clear(&rows);
}
