/* A libFuzzer target: one-sided requests and collectives' messages that say whatever the input
 * says. A real port sends them to itself. Most begin with a true rkey or team, with a few bytes
 * changed. */
#include "layers/collective/state.h"
#include "layers/rma/messages.h"

#include <stdlib.h>
#include <string.h>

enum { SIZE = 256, MOST_BODY = 200 };

static const uint8_t *input, *end;
static unsigned pending;

static void require(bool holds)
{
    if (!holds)
        abort();
}

static uint8_t next_byte(void)
{
    return input < end ? *input++ : 0;
}

static void take_reply(parcel *reply, const parcel_error *error, void *arg)
{
    (void)reply, (void)error, (void)arg;
    pending--;
}

static void take_notice(parcel_window *window, parcel_peer origin, uint64_t tag, void *arg)
{
    (void)window, (void)origin, (void)tag, (void)arg;
}

static size_t write_request(unsigned char *body, const parcel_window *window, size_t *size)
{
    struct rma_key key;
    parcel_rkey rkey = parcel_window_rkey(window);
    memcpy(&key, &rkey, sizeof key);
    struct rma_request request = {key.id, key.secret, .kind = next_byte() % 8};
    request.flags = (uint16_t)(next_byte() % 4 << 8);
    request.extent_count = next_byte() % 4;
    request.counter = next_byte();
    unsigned char *at = mempcpy(body, &request, sizeof request);
    for (size_t i = 0; i < request.extent_count; i++) {
        struct rma_extent extent = {.offset = next_byte()};
        *size += extent.size = next_byte() % 32;
        at = mempcpy(at, &extent, sizeof extent);
    }
    *size = request.kind == RMA_PUT ? *size : 0;
    return (size_t)(at - body);
}

static size_t write_message(unsigned char *body, const parcel_team *team, size_t *size)
{
    struct message_header header = {team->id.family, .serial = next_byte() % 3};
    header.signature = next_byte() % 8;
    *size = next_byte() % 64;
    memcpy(body, &header, sizeof header);
    return sizeof header;
}

static void send_one(parcel_port *port, parcel_window *const windows[2], const parcel_team *team)
{
    unsigned char body[MOST_BODY] = {0};
    static const unsigned char zeroes[MOST_BODY];
    uint8_t shape = next_byte();
    size_t size = 0;
    parcel_message message = {0,
                              shape & 1
                                  ? parcel_action_named(RMA_ACTION_NAME)
                                  : parcel_action_named(COLLECTIVE_ACTION_NAME) + (shape >> 1 & 1),
                              .body = body};
    message.body_size = shape & 1 ? write_request(body, windows[shape >> 1 & 1], &size)
                                  : write_message(body, team, &size);
    parcel_chunk chunk = parcel_chunk_of(zeroes, size);
    message.chunks = &chunk;
    message.chunk_count = shape >> 2 & 1;
    message.body_size += message.chunk_count ? 0 : size;
    for (int flips = shape >> 6; flips > 0; flips--) {
        size_t place = next_byte() % message.body_size;
        body[place] ^= next_byte();
    }
    if (shape & 8)
        message.body_size = next_byte() % MOST_BODY;
    if (shape & 16)
        pending +=
            parcel_call(port, &message, PARCEL_FOREVER, take_reply, NULL, NULL, 0, NULL) == 0;
    else
        require(parcel_post(port, &message, 0, NULL) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const unsigned char original[SIZE] = {7, 7, 7};
    unsigned char *memories[2] = {malloc(SIZE), memcpy(malloc(SIZE), original, SIZE)};
    parcel_window *windows[2];
    parcel_team *team = NULL;
    parcel_port *port = parcel_create();
    input = data;
    end = data + size;
    require(parcel_set(port, "provider", "local", NULL) == 0 &&
            parcel_set(port, "pool_max", "1M", NULL) == 0 &&
            parcel_start(port, PARCEL_FOREVER, NULL) == 0 &&
            parcel_team_of_job(port, &team, PARCEL_FOREVER, NULL) == 0);
    for (size_t i = 0; i < 2; i++)
        require(parcel_window_expose(port,
                                     &(parcel_window_spec){memories[i], SIZE,
                                                           i ? PARCEL_RMA_READ : RMA_ALL_ACCESS,
                                                           .handler = take_notice},
                                     &windows[i], NULL) == 0);
    while (input < end) {
        send_one(port, windows, team);
        while (parcel_progress(port, 0) > 0)
            continue;
    }
    for (size_t i = 0; i < 2; i++)
        require(parcel_window_free(windows[i], 0, NULL) == 0);
    parcel_close(port, 0, NULL);
    require(pending == 0 && memcmp(memories[1], original, SIZE) == 0);
    free(memories[0]);
    free(memories[1]);
    return 0;
}
