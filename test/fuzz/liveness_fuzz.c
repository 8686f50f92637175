/* A libFuzzer target: the liveness protocol, over sockets that say whatever the input says.
 *
 * Most frames get a true header, token and address record with a few bytes changed, so that
 * the search reaches the greetings and not only the first check. The handshake has a fuzzer of its
 * own, so here it is taken as done, or as not begun. */
#include "base/files.h"
#include "job/liveness/state.h"
#include "support/watched_rank.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RANKS = 3, CONNECTIONS = 3 };

static const uint8_t *input, *end;
static struct watched_rank own;

static void require(bool holds)
{
    if (!holds)
        abort();
}

static uint8_t next_byte(void)
{
    return input < end ? *input++ : 0;
}

static void write_frame(struct bytes *bytes)
{
    uint8_t shape = next_byte();
    struct frame frame = {
        FRAME_MAGIC, WIRE_VERSION, next_byte() % 16, 0, next_byte() % (RANKS + 1), next_byte() % 8};
    require(bytes_append(bytes, &frame, sizeof frame));
    if (shape & 2)
        require(watched_rank_record(&own, 9, bytes));
    for (int raw = shape & 4 ? next_byte() : 0; raw > 0; raw--)
        require(bytes_append(bytes, &(uint8_t){next_byte()}, 1));
    frame.payload_size = (uint32_t)(bytes->size - sizeof frame);
    memcpy(bytes->data, &frame, sizeof frame);
    for (int flips = shape >> 6; flips > 0; flips--)
        bytes->data[next_byte() % bytes->size] ^= next_byte();
}

/* The first is one that this port has dialled, to join another. Returns the far end. */
static int open_connection(struct connection **connection, bool is_request)
{
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0 &&
            (*connection = connection_create(own.liveness, CONNECTION_STRANGER)) != NULL &&
            connection_adopt(*connection, ends[0], 0));
    uint8_t choice = next_byte();
    struct handshake *handshake = &(*connection)->socket.handshake;
    handshake->state = choice % 4 ? HANDSHAKE_DONE : HANDSHAKE_AWAITS_OFFER;
    handshake->setup.kind = choice & 4 ? KEY_OF_GUESTS : KEY_OF_JOB;
    if (is_request) {
        require(((*connection)->request = calloc(1, sizeof(struct join_request))) != NULL);
        (*connection)->request->is_abandoned = next_byte() % 2;
        connection_connected(*connection);
    }
    return ends[1];
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct connection *connections[CONNECTIONS];
    int far_ends[CONNECTIONS];
    bool has_shown_key[CONNECTIONS]; /* a socket that is hung up forgets that */
    input = data;
    end = data + size;
    require(watched_rank_open(&own, 0, RANKS, true));
    own.liveness->takes_guests = true;
    for (int i = 0; i < CONNECTIONS; i++) {
        far_ends[i] = open_connection(&connections[i], i == 0);
        has_shown_key[i] = secure_is_trusted(&connections[i]->socket);
    }
    struct join_request *request =
        connections[0]->request->is_abandoned ? NULL : connections[0]->request;
    while (input < end) {
        struct bytes bytes = {0};
        uint8_t index = next_byte() % CONNECTIONS;
        write_frame(&bytes);
        size_t first_part = next_byte() % bytes.size;
        send(far_ends[index], bytes.data, first_part, MSG_NOSIGNAL);
        connection_read(connections[index], 4);
        send(far_ends[index], bytes.data + first_part, bytes.size - first_part, MSG_NOSIGNAL);
        connection_read(connections[index], 4);
        bytes_clear(&bytes);
    }
    for (int i = 0; i < CONNECTIONS; i++)
        require(!connections[i]->peer || has_shown_key[i]);
    /* Nobody can make a port lose itself. */
    require(peers_check(own.context.peers, 0, NULL) == 0);
    if (!connections[0]->request)
        free(request);
    watched_rank_close(&own);
    for (int i = 0; i < CONNECTIONS; i++)
        close(far_ends[i]);
    return 0;
}
