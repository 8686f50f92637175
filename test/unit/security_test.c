/* The handshake between two ends in memory, and the keyed hash under it. */
#include "job/security/handshake.h"
#include "job/security/keyring.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#define KEY "correct horse battery staple"

TestSuite(security, .timeout = 120);

static void expect_hmac(const void *key, size_t key_size, const char *data, const char *expected)
{
    struct digest mac;
    char text[2 * DIGEST_SIZE + 1];
    hmac(key, key_size, data, strlen(data), &mac);
    for (size_t i = 0; i < DIGEST_SIZE; i++)
        snprintf(text + 2 * i, 3, "%02x", mac.bytes[i]);
    cr_assert_str_eq(text, expected);
}

/* The expected values are from Python's hmac module. The sizes are those around a block's end. */
Test(security, hmac_agrees_with_another_implementation)
{
    static const struct {
        size_t key_size, size;
        const char *mac;
    } rows[] = {
        {0, 0, "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad"},
        {32, 55, "4b946ea727678a8f3c3b969effa27e027df9ad98cc7fc99d73eae8ba4ed26179"},
        {64, 56, "b02889283e0530acdd5057043cc9b4a8f0dee5c714e43910a72158d0cf425bff"},
        {65, 64, "424c4c237dc9e468ef1a7aa4453ff38008a867d5a0e6318b669e8c28cd8f5eaf"},
        {256, 200, "444a0589cd732448be538b5aa7ac64f6b9a29c02c497b0343ab5c944ba07a9da"},
    };
    char key[256];
    char data[256];
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        memset(key, 'k', sizeof key);
        memset(data, 'd', sizeof data);
        data[rows[i].size] = '\0';
        expect_hmac(key, rows[i].key_size, data, rows[i].mac);
    }
}

struct end {
    struct credentials *credentials;
    struct handshake handshake;
    struct bytes incoming, outgoing, plaintext;
    struct bytes said; /* all that it has sent */
    parcel_error why;
};

static void open_end(struct end *end, bool is_client, const char *key, bool encrypts)
{
    *end = (struct end){0};
    if (credentials_create(&(struct credentials_request){.key = key, .encrypts = encrypts},
                           &end->credentials, &end->why) < 0) {
        cr_assert(strstr(end->why.text, "built without it"), "%s", end->why.text);
        cr_skip_test("this build has no OpenSSL");
    }
    cr_assert(handshake_begin(
        &end->handshake,
        &(struct handshake_setup){"test", 4, {end->credentials}, is_client, .kind = KEY_OF_JOB},
        &end->outgoing));
}

static void close_end(struct end *end)
{
    handshake_end(&end->handshake);
    credentials_drop(end->credentials);
    bytes_clear(&end->incoming);
    bytes_clear(&end->outgoing);
    bytes_clear(&end->plaintext);
    bytes_clear(&end->said);
}

static void hear(struct end *end, const void *bytes, size_t size)
{
    cr_assert(bytes_append(&end->incoming, bytes, size));
    if (end->handshake.state != HANDSHAKE_FAILED)
        handshake_receive(&end->handshake, &end->incoming, &end->plaintext, &end->outgoing,
                          &end->why);
}

/* Carries bytes until neither has more to say. It alters the one at `flip` in `first`'s stream. */
static void converse(struct end *first, struct end *second, size_t flip)
{
    for (struct end *from = first, *to = second; first->outgoing.size + second->outgoing.size > 0;
         to = from, from = from == first ? second : first) {
        size_t before = from->said.size;
        cr_assert(bytes_append(&from->said, from->outgoing.data, from->outgoing.size));
        if (from == first && flip >= before && flip < from->said.size)
            from->outgoing.data[flip - before] ^= 1;
        hear(to, from->outgoing.data, from->outgoing.size);
        bytes_clear(&from->outgoing);
    }
}

static bool is_done(const struct end *end)
{
    return end->handshake.state == HANDSHAKE_DONE;
}

static void expect_no_key_and_no_replay(bool encrypts)
{
    struct end ends[2];
    open_end(&ends[0], true, KEY, encrypts);
    open_end(&ends[1], false, " " KEY "\r\n", encrypts);
    converse(&ends[0], &ends[1], SIZE_MAX);
    for (int i = 0; i < 2; i++) {
        struct end later;
        cr_assert(is_done(&ends[i]), "%s", ends[i].why.text);
        cr_assert_null(memmem(ends[i].said.data, ends[i].said.size, KEY, 8));
        open_end(&later, i == 1, KEY, encrypts);
        hear(&later, ends[i].said.data, ends[i].said.size);
        cr_assert_eq(later.handshake.state, HANDSHAKE_FAILED);
        close_end(&later);
        close_end(&ends[i]);
    }
}

Test(security, recorded_proofs_hold_no_key_and_are_of_no_use)
{
    expect_no_key_and_no_replay(false);
}

Test(security, recorded_tls_holds_no_key_and_is_of_no_use)
{
    expect_no_key_and_no_replay(true);
}

Test(security, clients_own_proof_does_not_pass_for_the_servers)
{
    struct end client;
    open_end(&client, true, KEY, false);
    for (int round = 0; round < 2; round++) {
        struct bytes echo = client.outgoing;
        client.outgoing = (struct bytes){0};
        hear(&client, echo.data, echo.size);
        bytes_clear(&echo);
    }
    cr_assert_eq(client.handshake.state, HANDSHAKE_FAILED);
    close_end(&client);
}

static void expect_refusal(const char *servers_key, bool client_encrypts, bool server_encrypts,
                           const char *client_hears, const char *server_hears)
{
    struct end client;
    struct end server;
    open_end(&client, true, KEY, client_encrypts);
    open_end(&server, false, servers_key, server_encrypts);
    converse(&client, &server, SIZE_MAX);
    cr_assert(!is_done(&client) && strstr(client.why.text, client_hears), "%s", client.why.text);
    cr_assert(!is_done(&server) && strstr(server.why.text, server_hears), "%s", server.why.text);
    close_end(&client);
    close_end(&server);
}

Test(security, both_ends_name_what_differs)
{
    expect_refusal("other", false, false, "has another access key", "has another access key");
    expect_refusal("other", true, true, "has another access key", "has another access key");
    expect_refusal(KEY, true, false, "does not encrypt, and this", "has encrypt=on, and this");
    expect_refusal(KEY, false, true, "has encrypt=on, and this", "does not encrypt, and this");
}

/* TLS ignores the version in a record's header, and each end sends two such records in the clear.
 */
Test(security, no_altered_byte_goes_unnoticed)
{
    for (int variant = 0; variant < 4; variant++) {
        bool encrypts = variant / 2;
        size_t unnoticed = 0;
        for (size_t flip = 0, size = 1; flip < size; flip++) {
            struct end ends[2];
            open_end(&ends[0], variant % 2, KEY, encrypts);
            open_end(&ends[1], !(variant % 2), KEY, encrypts);
            converse(&ends[0], &ends[1], flip);
            size = ends[0].said.size > size ? ends[0].said.size : size;
            unnoticed += flip < ends[0].said.size && is_done(&ends[0]) && is_done(&ends[1]);
            close_end(&ends[0]);
            close_end(&ends[1]);
        }
        cr_assert_leq(unnoticed, encrypts ? 4 : 0);
    }
}

Test(security, tls_changes_its_key_and_gives_both_ends_the_same_secrets)
{
    struct end ends[2];
    struct peer_secrets secrets[2];
    size_t record_size = 0;
    size_t longer_records = 0;
    open_end(&ends[0], true, KEY, true);
    open_end(&ends[1], false, KEY, true);
    converse(&ends[0], &ends[1], SIZE_MAX);
    for (uint32_t number = 0; number < 70000; number++) {
        struct bytes text = {0};
        cr_assert(bytes_append(&text, &number, sizeof number) &&
                  tls_send(ends[0].handshake.tls, &text, &ends[0].outgoing));
        record_size = number == 0 ? ends[0].outgoing.size : record_size;
        longer_records += ends[0].outgoing.size > record_size; /* by a KeyUpdate */
        converse(&ends[0], &ends[1], SIZE_MAX);
        if (ends[1].plaintext.size != 4 || memcmp(ends[1].plaintext.data, &number, 4) != 0)
            cr_assert_fail("record %u: %s", number, ends[1].why.text);
        bytes_clear(&ends[1].plaintext);
    }
    cr_assert_eq(longer_records, 1);
    for (int i = 0; i < 2; i++) {
        struct keyring *keyring = keyring_create(&(struct digest){{0}}, 0, 1);
        cr_assert(keyring && keyring_add_guest(keyring, 5, ends[i].handshake.tls, i == 0) &&
                  keyring_find(keyring, 5, &secrets[i]));
        keyring_remove_guest(keyring, 5);
        cr_assert_not(keyring_find(keyring, 5, &(struct peer_secrets){0}));
        keyring_free(keyring);
        close_end(&ends[i]);
    }
    cr_assert(digests_are_equal(&secrets[0].sending, &secrets[1].receiving));
    cr_assert_not(digests_are_equal(&secrets[0].sending, &secrets[1].sending));
}
