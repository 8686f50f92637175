/* libFuzzer on the handshake, with and without TLS. Two true ends talk, and the input says how
 * their bytes are cut, altered, dropped, repeated and added to on the way. */
#include "base/util.h"
#include "job/security/handshake.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const char message[] = "what the client says, once it trusts the server";
static const uint8_t *input, *input_end;
static struct credentials *credentials[2][2]; /* by whether they encrypt, and by their key */

struct end {
    struct handshake handshake;
    struct bytes incoming, outgoing, plaintext;
};

static void require(bool holds)
{
    if (!holds)
        abort();
}

static uint8_t next_byte(void)
{
    return input < input_end ? *input++ : 0;
}

/* LeakSanitizer does not look for pointers in their pages, so they are not left for it to find. */
static void drop_credentials(void)
{
    for (int i = 0; i < 4; i++)
        credentials_drop(credentials[i / 2][i % 2]);
}

static void create_credentials(void)
{
    for (int i = 0; i < 4; i++)
        require(credentials_create(&(struct credentials_request){.key = i % 2 ? "other" : "key",
                                                                 .encrypts = i / 2},
                                   &credentials[i / 2][i % 2], NULL) == 0);
    require(atexit(drop_credentials) == 0);
}

static void carry(struct end *from, struct end *to, uint8_t fault)
{
    size_t size = min_u64(from->outgoing.size, fault & 1 ? next_byte() : SIZE_MAX);
    if (fault & 2 && size > 0)
        from->outgoing.data[(next_byte() | (size_t)next_byte() << 8) % size] ^= next_byte();
    for (int added = fault & 4 ? next_byte() : 0; added > 0; added--)
        require(bytes_append(&to->incoming, &(uint8_t){next_byte()}, 1));
    require(fault >> 3 == 1 || bytes_append(&to->incoming, from->outgoing.data, size));
    bytes_consume(&from->outgoing, fault >> 3 == 2 ? 0 : size);
    handshake_receive(&to->handshake, &to->incoming, &to->plaintext, &to->outgoing, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    enum { CLIENT, SERVER };
    struct end ends[2] = {0};
    if (!credentials[0][0])
        create_credentials();
    input = data;
    input_end = data + size;
    uint8_t setup = next_byte();
    bool encrypts[] = {setup & 1, (setup & 1) ^ (setup % 16 >= 14)};
    bool keys_differ = setup >> 4 >= 14;
    for (int i = CLIENT; i <= SERVER; i++)
        require(
            handshake_begin(&ends[i].handshake,
                            &(struct handshake_setup){"fuzz",
                                                      4,
                                                      {credentials[encrypts[i]][i && keys_differ]},
                                                      i == CLIENT,
                                                      .kind = KEY_OF_JOB},
                            &ends[i].outgoing));
    struct bytes unsent = {0};
    require(bytes_append(&unsent, message, sizeof message));
    for (int step = 0; step < 16; step++) {
        struct handshake *client = &ends[CLIENT].handshake;
        carry(&ends[step % 2], &ends[!(step % 2)], next_byte());
        if (client->state == HANDSHAKE_DONE && client->tls && unsent.size > 0)
            require(tls_send(client->tls, &unsent, &ends[CLIENT].outgoing));
    }
    for (int i = CLIENT; i <= SERVER; i++) {
        struct end *end = &ends[i];
        if (end->handshake.state == HANDSHAKE_DONE)
            require(!keys_differ && encrypts[CLIENT] == encrypts[SERVER] &&
                    encrypts[i] == (end->handshake.tls != NULL));
        if (end->handshake.tls && end->plaintext.size > 0)
            require(i == SERVER && end->plaintext.size == sizeof message &&
                    memcmp(end->plaintext.data, message, sizeof message) == 0);
        handshake_end(&end->handshake);
        bytes_clear(&end->incoming);
        bytes_clear(&end->outgoing);
        bytes_clear(&end->plaintext);
    }
    bytes_clear(&unsent);
    return 0;
}
