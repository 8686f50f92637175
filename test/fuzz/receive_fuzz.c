/* A libFuzzer target: one real core, whose peer and link say whatever the input says.
 *
 * The input is a list of steps. Most packets get a true header, and many a true record with a few
 * bytes changed, so that the search reaches the state machines and not only the first check. */
#include "packets/packets.h"
#include "port/context.h"
#include "support/pieces.h"

#include <stdlib.h>

enum { PACKET_SIZE = 1024, MOST_HELD = 16, MOST_KEPT = 4, MOST_CHUNKS = 40, CHANNELS = 2 };
#define MAX_PARCEL (256 * KIB)

struct pending {
    struct link_op *op;
    struct link_piece into; /* empty for a send */
};

static struct fuzz {
    struct context context;
    const uint8_t *input, *end;
    struct host host;
    struct link link;
    unsigned char *reserved;
    uint64_t now;
    struct link_event events[MOST_HELD];
    int event_count;
    struct pending pending[MOST_HELD];
    size_t pending_count;
    parcel *kept[MOST_KEPT];
    uint16_t sequence;
    unsigned char list[8 * KIB]; /* of the last spilled parcel, at remote address 0 */
    int open_operations;
    size_t replies_asked; /* each may be as large as a parcel, beyond the budget */
} fuzz;

static unsigned char scratch[MAX_PARCEL];

static void require(bool holds)
{
    if (!holds)
        abort();
}

static uint8_t next_byte(void)
{
    return fuzz.input < fuzz.end ? *fuzz.input++ : 0;
}

static size_t next_size(void)
{
    return (size_t)next_byte() << next_byte() % 9;
}

/* ---- The link ---- */

static int link_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    (void)link, (void)peer;
    *address = 0;
    return 0;
}

static int link_reserve(struct link *link, uint64_t to, size_t size, unsigned char **packet)
{
    (void)link, (void)to;
    *packet = fuzz.reserved = malloc(size);
    return 0;
}

static int link_commit(struct link *link, uint64_t to, size_t size)
{
    (void)link, (void)to;
    require(size == LINK_HEADROOM || size >= LINK_HEADROOM + sizeof(struct wire_header));
    free(fuzz.reserved);
    return 0;
}

static int hold(struct pending pending)
{
    if (fuzz.pending_count == MOST_HELD)
        return PARCEL_EAGAIN;
    fuzz.pending[fuzz.pending_count++] = pending;
    return 0;
}

static int link_send(struct link *link, uint64_t to, const struct link_piece *pieces, size_t count,
                     struct link_op *op)
{
    (void)link, (void)to;
    require(link_size_of(pieces, count) <= PACKET_SIZE);
    return hold((struct pending){.op = op});
}

/* Reads see zeroes; or under the keys of true records, the list of chunks or a validity word. */
static int link_read(struct link *link, uint64_t from, const struct link_rma *rma, size_t count,
                     struct link_op *op)
{
    const struct link_piece *into = &rma->local;
    (void)link, (void)from, (void)count;
    memset(into->data, 0, into->size);
    if (rma->key == 1 && rma->address == 0)
        memcpy(into->data, fuzz.list, min_u64(into->size, sizeof fuzz.list));
    const struct stream *stream =
        stream_find(fuzz.context.lanes, 1, 0, (enum stream_kind)(rma->address % STREAM_KINDS));
    if (rma->key == 2 && stream && into->size == sizeof(uint64_t))
        memcpy(into->data, &(uint64_t){stream_validity(stream)}, into->size);
    return next_byte() % 4 == 1 ? LINK_DONE : hold((struct pending){op, *into});
}

static int link_poll(struct link *link, struct link_event *events, int most)
{
    int count = fuzz.event_count;
    (void)link;
    require(count <= most);
    memcpy(events, fuzz.events, (size_t)count * sizeof *events);
    fuzz.event_count = 0;
    return count;
}

static void link_recycle(struct link *link, struct link_packet *packet)
{
    (void)link;
    free(packet->data);
    free(packet);
}

static int link_register(struct link *link, void *base, size_t size, unsigned access,
                         struct link_mr *mr, parcel_error *error)
{
    (void)error;
    (void)link, (void)base, (void)size, (void)access, (void)mr;
    return 0;
}

static void link_deregister(struct link *link, struct link_mr *mr)
{
    (void)link, (void)mr;
}

static void link_close(struct link *link)
{
    while (fuzz.event_count > 0)
        if (fuzz.events[--fuzz.event_count].packet)
            link_recycle(link, fuzz.events[fuzz.event_count].packet);
}

/* ---- The application ---- */

static void on_done(const parcel_error *error, void *arg)
{
    (void)arg;
    require(--fuzz.open_operations >= 0 && (!error || error->text[0]));
}

static void touch(const void *data, size_t size)
{
    require(size <= MAX_PARCEL && (uintptr_t)data % PARCEL_ALIGNMENT == 0);
    if (data)
        memcpy(scratch, data, size);
}

static void use(parcel *p)
{
    size_t count = parcel_chunk_count(p);
    parcel_chunk *into = calloc(count + 1, sizeof *into);
    touch(parcel_body(p), parcel_body_size(p));
    for (size_t i = 0; i < count; i++) {
        touch(parcel_chunks(p)[i].data, parcel_chunks(p)[i].size);
        into[i] = (parcel_chunk){.data = scratch, .size = sizeof scratch};
    }
    if (next_byte() % 4 == 0)
        parcel_reply(p, &(parcel_message){.body = scratch, .body_size = next_size()}, NULL);
    if (next_byte() % 4 == 0)
        fuzz.open_operations +=
            parcel_fetch_range(p, next_size(),
                               &(parcel_chunk){.data = scratch, .size = next_size()}, 1,
                               &(parcel_completion){.done = on_done}, NULL) == 0;
    if (next_byte() % 2)
        fuzz.open_operations += parcel_fetch(p, into, parcel_chunk_count(p),
                                             &(parcel_completion){.done = on_done}, NULL) == 0;
    free(into);
}

static void on_parcel(parcel *p, void *arg)
{
    uint8_t slot = next_byte() % (2 * MOST_KEPT);
    (void)arg;
    use(p);
    if (slot < MOST_KEPT && !fuzz.kept[slot])
        fuzz.kept[slot] = parcel_keep(p);
}

static void on_reply(parcel *reply, const parcel_error *error, void *arg)
{
    on_done(error, arg);
    if (reply)
        on_parcel(reply, arg);
}

/* ---- The peer ---- */

static void damage(unsigned char *bytes, size_t size)
{
    for (int flips = next_byte() % 8 - 4; flips > 0 && size > 0; flips--)
        bytes[next_size() % size] ^= next_byte();
}

static size_t write_true_record(unsigned char *at, size_t room, unsigned stream)
{
    parcel_chunk chunks[MOST_CHUNKS];
    struct wire_iov staying[MOST_CHUNKS] = {0};
    parcel_message message = {
        .action = next_byte() % 3, .body = scratch, .body_size = next_size(), .chunks = chunks};
    message.chunk_count = next_byte() % 2 ? 0 : next_byte() % MOST_CHUNKS;
    for (size_t i = 0; i < message.chunk_count; i++)
        chunks[i] = (parcel_chunk){.data = scratch, .size = i < 3 ? next_size() : i};
    uint64_t call = (uint64_t)(next_byte() % 3) << 32;
    call |= next_byte() % 2;
    struct wire_draft draft = wire_plan_eager(&message, message.action, call, next_byte() % 2);
    if (draft.record_size <= room)
        return wire_write_record(at, &draft, NULL, NULL);
    struct wire_leftovers left = wire_plan_rendezvous(&draft, room, 64, true);
    left.pieces = staying;
    left.validity = (struct wire_validity){stream, 2};
    left.spill.body.size = message.body_size;
    left.spill.list.key = 1;
    for (size_t i = 0, count = 0; i < message.chunk_count; i++)
        if (wire_piece_stays(&draft, i + 1, chunks[i].size))
            staying[count++] = (struct wire_iov){.size = chunks[i].size};
    if (left.spill.list.size > 0) {
        wire_put_list(fuzz.list, &draft, staying, NULL);
        damage(fuzz.list, left.spill.list.size);
    }
    return wire_write_record(at, &draft, &left, NULL);
}

static size_t write_packet(unsigned char *bytes)
{
    uint8_t kind = next_byte();
    const struct stream *stream = stream_find(fuzz.context.lanes, 1, 0, STREAM_PARCELS);
    struct packet_header outer = {.token = 3, .source = 1};
    struct wire_header header = {
        .stream = kind % CHANNELS, .credit = next_byte(), .acks = next_byte() / 224};
    size_t size = sizeof outer + sizeof header;
    outer.received = stream ? stream->connection->sent & PACKET_NUMBER_MASK : 0;
    outer.sequence = (unsigned)(fuzz.sequence++ + (kind >> 6 == 3 ? next_byte() % 5 - 2 : 0)) &
                     PACKET_NUMBER_MASK;
    for (int records = kind >> 1 & 3; records > 0; records--, header.record_count++)
        size += write_true_record(bytes + size, 256, header.stream);
    for (size_t raw = kind & 8 ? next_byte() % 128 : 0; raw > 0; raw--)
        bytes[size++] = next_byte();
    for (int controls = kind >> 4 & 3; controls > 0; controls--, header.control_count++) {
        struct wire_control control = {next_byte() % 16, next_byte() % 3, next_byte() % 3,
                                       next_byte() % 16, next_byte(),     next_byte() % 4};

        control.c |= (uint64_t)(next_byte() % 3) << 32;
        memcpy(bytes + size, &control, sizeof control);
        size += sizeof control;
    }
    memcpy(mempcpy(bytes, &outer, sizeof outer), &header, sizeof header);
    damage(bytes, size);
    return next_byte() == 255 ? next_size() % size : size;
}

/* Each packet has a block of exactly its size, so that any overrun is seen. */
static void feed_packet(void)
{
    unsigned char bytes[2 * PACKET_SIZE];
    struct link_packet *packet = calloc(1, sizeof *packet);
    packet->size = write_packet(bytes);
    packet->data = memcpy(malloc(max_u64(packet->size, 1)), bytes, packet->size);
    fuzz.events[fuzz.event_count++] = (struct link_event){.packet = packet};
}

static void complete_one(void)
{
    if (fuzz.pending_count == 0)
        return;
    struct pending *pending = &fuzz.pending[next_byte() % fuzz.pending_count];
    int status = next_byte() == 255 ? PARCEL_EFABRIC : 0;
    if (pending->into.size > 0)
        damage(pending->into.data, pending->into.size);
    fuzz.events[fuzz.event_count++] = (struct link_event){.op = pending->op, .status = status};
    *pending = fuzz.pending[--fuzz.pending_count];
}

/* ---- The steps ---- */

static void progress(void)
{
    struct lane *lane = fuzz.context.lanes;
    lane_lock(lane);
    lane->work |= WORK_READ_CLOCK;
    do
        pass_run(lane);
    while (fuzz.event_count > 0);
    /* A peer can make us hold the budget and one parcel, with its table of chunks. */
    require(lane->counters.of[HELD_BYTES] <= fuzz.context.options.receive_budget + 8 * MAX_PARCEL +
                                                 fuzz.replies_asked * 4 * MAX_PARCEL);
    lane_unlock(lane);
}

static void take_step(void)
{
    uint8_t step = next_byte();
    parcel **kept = &fuzz.kept[step / 8 % MOST_KEPT];
    if (step % 8 < 2) {
        feed_packet();
    } else if (step % 8 < 4) {
        complete_one();
    } else if (step % 8 == 4) {
        parcel_message message = {
            .to = 1, .body = scratch, .body_size = next_size(), .completion.done = on_done};
        if (step & 8)
            fuzz.open_operations += send_message(&fuzz.context, &message, NULL) == 0;
        else if (call_start(&fuzz.context, &message,
                            &(struct call_terms){step, on_reply, .arg = NULL}, NULL, NULL) == 0)
            fuzz.open_operations += 2, fuzz.replies_asked++;
    } else if (step % 8 == 5 && *kept) {
        use(*kept);
        parcel_release(*kept);
        *kept = NULL;
    } else if (step % 8 == 6) {
        enum collective_kind kind = step / 8 % COLLECTIVE_KINDS;
        collective_begin(&fuzz.context, kind, NULL);
        collective_is_over(&fuzz.context, kind);
        collective_end(&fuzz.context, kind, &(parcel_error){0});
    } else {
        fuzz.now += step * MILLISECOND;
    }
    if (step % 8 == 7 || step & 128 || fuzz.event_count == MOST_HELD)
        progress();
}

static uint64_t host_now(struct host *host)
{
    (void)host;
    return fuzz.now;
}

static void host_wake(struct host *host)
{
    (void)host;
}

static void open_core(void)
{
    static const struct link_methods methods = {.resolve = link_resolve,
                                                .reserve = link_reserve,
                                                .commit = link_commit,
                                                .send = link_send,
                                                .read = link_read,
                                                .poll = link_poll,
                                                .recycle = link_recycle,
                                                .register_memory = link_register,
                                                .deregister_memory = link_deregister,
                                                .close = link_close};
    struct context *context = &fuzz.context;
    fuzz.link.methods = &methods;
    fuzz.link.traits = (struct link_traits){.inject_size = 128,
                                            .packet_size = PACKET_SIZE,
                                            .batch_size = PACKET_SIZE,
                                            .packet_cost = 256,
                                            .gather_size = 256,
                                            .read_size = 16 * KIB,
                                            .read_window = MIB,
                                            .read_ahead = 32 * KIB,
                                            .reads_in_order = next_byte() % 2};
    fuzz.host = (struct host){.now = host_now, .wake = host_wake};
    require(context_init(context, &fuzz.host));
    context->options.channels = CHANNELS;
    context->options.max_parcel = MAX_PARCEL;
    context->options.receive_budget = 256 * KIB;
    context->options.pool_max =
        4 * KIB; /* so that blocks come from the heap, with guards between */
    context->options.stall_timeout = SECOND;
    actions_set(context, 0, on_parcel, NULL, false);
    actions_set(context, 1, on_parcel, NULL, true);
    struct link *wrapped = &fuzz.link;
    require(packets_wrap(&wrapped) &&
            context_open(context, &(struct context_setup){0, 2, 1, false}, NULL) == 0 &&
            context_add_fabric(context, &wrapped, "fuzz", NULL) == 0);
    struct bytes record = {0};
    require(lanes_write_address(context, &record) &&
            peers_introduce(context->peers, 0, record.data, record.size, NULL) == 0);
    record.data[offsetof(struct wire_address, incarnation)] = 2;
    require(peers_introduce(context->peers, 1, record.data, record.size, NULL) == 0);
    bytes_clear(&record);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size)
{
    struct wire_address record;
    wire_parse_address(size > 0 ? input : scratch, size, &fuzz.context.address, &record,
                       &(parcel_error){0});
    fuzz = (struct fuzz){.input = input, .end = input + size};
    open_core();
    while (fuzz.input < fuzz.end)
        take_step();
    progress();
    context_destroy(&fuzz.context);
    require(fuzz.open_operations == 0);
    for (int slot = 0; slot < MOST_KEPT; slot++)
        parcel_release(fuzz.kept[slot]);
    return 0;
}
