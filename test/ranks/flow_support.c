/* Opens a flow, declares its parts, and counts what becomes of its items. */
#include "flow_support.h"

parcel_flow *flow;
atomic_ulong consumed, answered, failed, returned, marked_answers;
parcel_error last_failure;
parcel_store *store;

void open_flow(void)
{
    char member[16];
    snprintf(member, sizeof member, "rank%d", (int)rank);
    create_service("");
    start();
    OK(parcel_store_of(port, &store, PATIENCE_MS, &error));
    OK(parcel_flow_open(port, store, "test", member, &flow, PATIENCE_MS, &error));
}

void close_flow(void)
{
    barrier();
    OK(parcel_flow_close(flow, PATIENCE_MS, &error));
}

parcel_queue *declare(parcel_queue_spec spec)
{
    parcel_queue *queue = NULL;
    OK(parcel_flow_declare(flow, &spec, &queue, PATIENCE_MS, &error));
    return queue;
}

void hear_back(const parcel_item *item, const parcel_item *answer, const parcel_error *failure,
               void *arg)
{
    (void)arg;
    CHECK(!answer != !failure);
    CHECK(!answer ||
          (*(const uint64_t *)answer->body == item->key + 1 && answer->chunk_count == 1));
    if (failure)
        last_failure = *failure;
    marked_answers += answer && answer->flags == PARCEL_REDELIVERED;
    ++*(answer ? &answered : &failed);
}

parcel_output *output_named(const char *name, parcel_chooser *chooser)
{
    parcel_output *output = NULL;
    OK(parcel_flow_output(flow, &(parcel_output_spec){name, hear_back, .chooser = chooser}, &output,
                          PATIENCE_MS, &error));
    return output;
}

void bind_route(const char *name, const char *output, const char *target, const char *set)
{
    OK(parcel_flow_bind(flow, &(parcel_route){name, output, target, .set = set}, PATIENCE_MS,
                        &error));
}

int send_key(parcel_output *output, uint64_t key, int timeout_ms)
{
    return parcel_flow_send(output, &(parcel_item){.key = key}, timeout_ms, &error);
}

void send_keys(parcel_output *output, uint64_t first, uint64_t count)
{
    for (uint64_t key = first; key < first + count; key++)
        OK(send_key(output, key, PATIENCE_MS));
}

void flush(void)
{
    OK(parcel_flow_flush(flow, PATIENCE_MS, &error));
}

parcel_item *pop(parcel_queue *queue)
{
    parcel_item *item = NULL;
    OK(parcel_flow_pop(queue, &item, PATIENCE_MS, &error));
    return item;
}

uint64_t flow_counter(const char *name)
{
    uint64_t value = 0;
    OK(parcel_flow_counter(flow, name, &value));
    return value;
}

bool report_has(const char *topic, const char *words)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    CHECK(out);
    OK(parcel_flow_report(flow, topic, out));
    fclose(out);
    bool has = strstr(text, words) != NULL;
    free(text);
    return has;
}

void count_item(parcel_item *item, void *count)
{
    ++*(atomic_ulong *)count;
    parcel_flow_finish(item, NULL);
}

/* ---- Items with payloads ---- */

static struct shape shape_of(uint64_t key)
{
    uint64_t state = key;
    return (struct shape){key, pattern_size(&state, 12), key % 3, pattern_size(&state, 19), true};
}

static void give_back(const parcel_error *failure, void *cargo)
{
    CHECK(!failure);
    cargo_destroy(cargo);
    returned++;
}

/* The odd ones are lent, and the even ones copied. */
void send_cargoes(parcel_output *output, uint64_t count)
{
    for (uint64_t key = 0; key < count; key++) {
        struct cargo *cargo = cargo_create(shape_of(key));
        parcel_item item = {key,           0,
                            cargo->body,   cargo->shape.body_size,
                            cargo->chunks, .chunk_count = cargo->shape.chunk_count};
        cargo_fill(cargo);
        if (key % 2)
            item.completion = (parcel_completion){.done = give_back, .arg = cargo};
        OK(parcel_flow_send(output, &item, PATIENCE_MS, &error));
        if (key % 2 == 0)
            cargo_destroy(cargo);
    }
    flush();
    CHECK(returned == count / 2 && failed == 0);
}

void send_answer(const parcel_item *item)
{
    uint64_t reply = item->key + 1;
    OK(parcel_flow_answer(item,
                          &(parcel_item){.body = &reply,
                                         .body_size = sizeof reply,
                                         .chunks = &(parcel_chunk){.data = &reply, .size = 1},
                                         .chunk_count = 1},
                          0, &error));
}

void check_and_answer(parcel_item *item, void *arg)
{
    (void)arg;
    struct shape shape = shape_of(item->key);
    struct cargo *expected = cargo_create(shape);
    cargo_fill(expected);
    CHECK(item->key == consumed++ && item->body_size == shape.body_size &&
          item->chunk_count == shape.chunk_count);
    CHECK(memcmp(item->body, expected->body, shape.body_size) == 0 &&
          shape_matches_chunks(shape, item->chunks));
    CHECK((uintptr_t)item->body % PARCEL_ALIGNMENT == 0 && item->flags == 0);
    send_answer(item);
    parcel_flow_finish(item, NULL);
    cargo_destroy(expected);
}
