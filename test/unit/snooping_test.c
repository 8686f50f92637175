/* A guest that goes behind its library's back, and reads a service's memory with the keys that it
 * has been given. The service has another guest's bytes all around what it lends. */
#include "core/core.h"
#include "port/port.h"
#include "support/setting.h"

#include <criterion/criterion.h>
#include <string.h>

#define PATIENCE_MS (1000 * patience_seconds())
#define SIZE (256 * KIB + 5)
#define BEYOND_SOCKETS (64 * MIB)
#define OK(call) cr_assert_eq(call, 0, "%s: %s", #call, error.text)

enum { KEEP, ASK, PING };
enum { SECRET = 0x5e, PUBLIC = 0x11 };
enum source { COPIED, FROM_POOL, FROM_REGION, FROM_HEAP, HUGE, SOURCES = HUGE };

static _Thread_local parcel_error error;
static parcel_port *server, *victim;
static char address[64];
static unsigned char *memories[HUGE + 1];
static atomic_uint handed_back, pings;

/* ---- The service ---- */

static void keep_for_good(parcel *p, void *arg)
{
    (void)arg;
    parcel *kept = parcel_keep(p);
    parcel_reply(p, &(parcel_message){0}, NULL);
    parcel_detach(kept);
    memories[COPIED] = (unsigned char *)kept;
}

static parcel_chunk lent_part(enum source source)
{
    return source == HUGE
               ? parcel_chunk_of(memories[HUGE], BEYOND_SOCKETS)
               : parcel_chunk_of(memories[source == COPIED ? FROM_HEAP : source] + SIZE, SIZE);
}

/* What comes back is used at once for somebody else. */
static void use_again(void *source)
{
    parcel_chunk part = lent_part((enum source)((unsigned char **)source - memories));
    memset(part.data, SECRET, part.size);
    handed_back++;
}

static void answer(parcel *p, void *arg)
{
    (void)arg;
    enum source source = *(const enum source *)parcel_body(p);
    parcel_chunk part = lent_part(source);
    parcel_message reply = {.chunks = &part, .chunk_count = 1};
    memset(part.data, PUBLIC, part.size);
    if (source != COPIED)
        reply.completion = (parcel_completion){.release = use_again, .arg = &memories[source]};
    OK(parcel_reply(p, &reply, &error));
}

static void count_ping(parcel *p, void *arg)
{
    (void)p, (void)arg;
    pings++;
}

static parcel_port *open_port(const char *listen, const char *pollers)
{
    parcel_port *port = parcel_create();
    OK(parcel_set(port, "provider", "tcp", &error));
    OK(parcel_set(port, "listen", listen, &error));
    OK(parcel_set(port, "pollers", pollers, &error));
    if (parcel_start(port, PATIENCE_MS, &error) < 0 && strstr(error.text, "built without it"))
        cr_skip_test("this build has no OpenSSL");
    cr_assert_eq(parcel_ranks(port), 1, "%s", error.text);
    return port;
}

static void open_service(const char *encrypt)
{
    parcel_peer peer;
    parcel_region *region;
    setenv("PARCEL_ENCRYPT", encrypt, 1);
    server = open_port("127.0.0.1:0", "1");
    victim = open_port("none", "1");
    memories[FROM_POOL] = memset(parcel_alloc(server, 3 * SIZE), SECRET, 3 * SIZE);
    memories[FROM_REGION] = memset(malloc(3 * SIZE), SECRET, 3 * SIZE);
    memories[FROM_HEAP] = memset(malloc(3 * SIZE), SECRET, 3 * SIZE);
    memories[HUGE] = malloc(BEYOND_SOCKETS);
    OK(parcel_register(server, memories[FROM_REGION], 3 * SIZE, 0, &region, &error));
    OK(parcel_on(server, KEEP, keep_for_good, NULL) | parcel_on(server, ASK, answer, NULL) |
       parcel_on(server, PING, count_ping, NULL) |
       parcel_get(server, "address", address, sizeof address));
    OK(parcel_connect(victim, address, 0, &peer, PATIENCE_MS, &error));
    OK(parcel_call_wait(
        victim, &(parcel_message){peer, KEEP, .body = memories[FROM_HEAP], .body_size = SIZE}, NULL,
        PATIENCE_MS, &error));
}

static void close_service(void)
{
    parcel_close(victim, PATIENCE_MS, NULL);
    parcel_release((parcel *)memories[COPIED]);
    parcel_close(server, PATIENCE_MS, NULL);
    for (enum source source = FROM_REGION; source <= HUGE; source++)
        free(memories[source]);
}

/* ---- The snoop ---- */

struct snoop {
    parcel_port *port;
    parcel_peer server;
    parcel *reply; /* whose chunk has not been fetched */
    struct stream *stream;
    struct wire_iov chunk, validity; /* the two keys that came with it */
    struct posted read;
    struct link_rma segment;

    int status; /* 1 while the read is under way */
};

static void visit(struct snoop *snoop, enum source source)
{
    *snoop = (struct snoop){.port = open_port("none", "0")};
    OK(parcel_connect(snoop->port, address, 0, &snoop->server, PATIENCE_MS, &error));
    OK(parcel_call_wait(snoop->port,
                        &(parcel_message){snoop->server, ASK, 0, PARCEL_FETCH_REPLY, &source,
                                          .body_size = sizeof source},
                        &snoop->reply, PATIENCE_MS, &error));
    snoop->stream = snoop->reply->stream;
    struct wire_list list = wire_list_of(&snoop->reply->record, snoop->reply->list_base);
    struct wire_chunk chunk = wire_next_chunk(&list);
    snoop->chunk = (struct wire_iov){chunk.size, chunk.address, chunk.key};
    struct wire_validity word = snoop->stream->reader.validity;
    snoop->validity = (struct wire_iov){sizeof(uint64_t), word.address, word.key};
    cr_assert_null(chunk.bytes);
}

static bool has_only_the_victim(void *arg)
{
    uint64_t guests = 0;
    (void)arg;
    return parcel_counter(server, "guests", &guests) == 0 && guests == 1;
}

static void await(bool (*until)(void *arg), void *arg)
{
    for (uint64_t deadline = deadline_after(PATIENCE_MS); !until(arg); sched_yield())
        cr_assert(clock_now() < deadline, "the service is stuck");
}

static void leave(struct snoop *snoop)
{
    parcel_release(snoop->reply);
    parcel_abort(snoop->port, "it has tried");
    parcel_close(snoop->port, PATIENCE_MS, NULL);
    free(snoop->segment.local.data);
}

static void end_read(struct posted *read, int status)
{
    container_of(read, struct snoop, read)->status = status;
}

static void begin_read(struct snoop *snoop, struct wire_iov from)
{
    struct stream *stream = snoop->stream;
    free(snoop->segment.local.data);
    snoop->segment =
        (struct link_rma){{calloc(1, from.size), from.size, NULL}, from.address, from.key};
    snoop->read.ended = end_read;
    snoop->status = 1;
    lane_lock(stream->lane);
    OK(stream->link->methods->read(stream->link, stream->connection->address, &snoop->segment, 1,
                                   &snoop->read.op));
    endpoint_track(stream->endpoint, &snoop->read, &stream->posted);
    lane_unlock(stream->lane);
}

static bool has_read(void *snoop)
{
    return ((struct snoop *)snoop)->status <= 0;
}

static bool finish_read(struct snoop *snoop)
{
    OK(parcel_wait(snoop->port, has_read, snoop, PATIENCE_MS, &error));
    return snoop->status == 0;
}

static bool can_read(struct snoop *snoop, struct wire_iov from)
{
    begin_read(snoop, from);
    return finish_read(snoop);
}

static bool has_seen_secret(const struct snoop *snoop)
{
    return memchr(snoop->segment.local.data, SECRET, snoop->segment.local.size) != NULL;
}

static bool has_had_ping(void *wanted)
{
    return pings >= *(unsigned *)wanted;
}

/* Without polling, so that its reads stay where they are. The second ping comes in a later pass
 * than the ack, and so after any callback that the ack has led to. */
static void acknowledge(struct snoop *snoop)
{
    parcel_release(snoop->reply);
    snoop->reply = NULL;
    for (int i = 0; i < 2; i++) {
        unsigned wanted = pings + 1;
        parcel_push(snoop->port);
        OK(parcel_send(snoop->port, snoop->server, PING, NULL, 0));
        parcel_push(snoop->port);
        await(has_had_ping, &wanted);
    }
}

/* ---- What it tries. A refused read may end its connection, so each has a new one. ---- */

enum trick {
    BEFORE,
    AFTER,
    AFTER_VALIDITY,
    BEFORE_VALIDITY,
    ONCE_ACKNOWLEDGED,
    ON_RETURNING,
    TRICKS
};

static void try_trick(enum source source, enum trick trick)
{
    struct snoop snoop;
    visit(&snoop, source);
    cr_assert(can_read(&snoop, snoop.validity) && can_read(&snoop, snoop.chunk) &&
              *(unsigned char *)snoop.segment.local.data == PUBLIC);
    struct wire_iov from =
        trick == AFTER_VALIDITY || trick == BEFORE_VALIDITY ? snoop.validity : snoop.chunk;
    /* A copy is padded with zeroes. */
    size_t padding = source == COPIED && trick == AFTER ? round_up(SIZE, WIRE_ALIGNMENT) - SIZE : 0;
    from.size += padding;
    cr_assert(can_read(&snoop, from) && (padding == 0 || !has_seen_secret(&snoop)));
    from.address -= trick == BEFORE || trick == BEFORE_VALIDITY;
    from.size += trick == AFTER || trick == AFTER_VALIDITY;
    if (trick == ONCE_ACKNOWLEDGED)
        acknowledge(&snoop);
    if (trick == ON_RETURNING) {
        leave(&snoop);
        await(has_only_the_victim, NULL);
        visit(&snoop, source);
    }
    cr_assert_not(can_read(&snoop, from), "trick %d has read from source %d", trick, source);
    leave(&snoop);
    await(has_only_the_victim, NULL);
}

static bool is_handed_back(void *before)
{
    return handed_back > *(unsigned *)before;
}

static void stall_a_read(bool is_evicted)
{
    struct snoop snoop;
    unsigned before = handed_back;
    visit(&snoop, HUGE);
    begin_read(&snoop, snoop.chunk);
    if (is_evicted) {
        unsigned wanted = pings + 1;
        OK(parcel_send(snoop.port, snoop.server, PING, NULL, 0));
        parcel_push(snoop.port);
        await(has_had_ping, &wanted);
        cr_assert_eq(parcel_withdraw(server, PARCEL_ALL_PEERS, &memories[HUGE], 0), 1);
        await(is_handed_back, &before);
    } else {
        acknowledge(&snoop);
    }
    finish_read(&snoop);
    cr_assert_not(has_seen_secret(&snoop));
    await(is_handed_back, &before);
    leave(&snoop);
}

static void try_everything(const char *encrypt)
{
    open_service(encrypt);
    for (enum source source = 0; source < SOURCES; source++)
        for (enum trick trick = 0; trick < TRICKS; trick++)
            try_trick(source, trick);
    stall_a_read(false);
    stall_a_read(true);
    close_service();
}

/* Criterion leaks if suites with different time-outs run at once. */
TestSuite(snooping, .timeout = 120);

Test(snooping, a_guest_reads_only_what_is_lent_and_only_for_that_long)
{
    try_everything("off");
}

Test(snooping, and_so_it_is_with_encryption)
{
    try_everything("on");
}

Test(snooping, with_encryption_even_the_key_of_another_guest_is_useless)
{
    struct snoop snoops[2];
    open_service("on");
    visit(&snoops[0], FROM_POOL);
    visit(&snoops[1], FROM_REGION);
    cr_assert(can_read(&snoops[0], snoops[0].chunk));
    cr_assert_not(can_read(&snoops[1], snoops[0].chunk));
    leave(&snoops[0]);
    leave(&snoops[1]);
    close_service();
}
