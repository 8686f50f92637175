/* The fabric's packets: their keys, their nonces, and replays. */
#include "encrypted/cipher.h"
#include "job/security/credentials.h"

#include <criterion/criterion.h>
#include <string.h>

struct packet {
    unsigned char text[8];
    struct trailer trailer;
};

static const struct digest secret = {{1, 2, 3}};
static struct cipher sender, receiver;
static struct replay_window window;

static void open_ends(void)
{
    struct tls_context *context = NULL; /* which loads OpenSSL */
    parcel_error error;
    if (tls_context_create(NULL, &context, &error) < 0)
        cr_skip_test("%s", error.text);
    tls_context_free(context);
    cr_assert(cipher_open(&sender, true, &secret, 1, 2) &&
              cipher_open(&receiver, false, &secret, 1, 2));
}

static void close_ends(void)
{
    cipher_close(&sender);
    cipher_close(&receiver);
}

TestSuite(cipher, .init = open_ends, .fini = close_ends, .timeout = 120);

static struct packet attempt(void)
{
    char text[] = "a parcel";
    struct packet packet;
    if (!cipher_encrypt(&sender, 7, 0, (struct iovec[]){{text, 3}, {text + 3, 5}}, 2,
                        (void *)&packet))
        cr_assert_fail();
    return packet;
}

static struct packet next(void)
{
    struct packet packet = attempt();
    cipher_count_as_sent(&sender);
    return packet;
}

static bool is_taken(struct packet packet)
{
    return cipher_decrypt(&receiver, &window, &packet.trailer, packet.text, sizeof packet.text) &&
           memcmp(packet.text, "a parcel", sizeof packet.text) == 0;
}

Test(cipher, any_altered_bit_is_refused_and_harms_nothing)
{
    struct packet packet = next();
    cr_assert_arr_neq(packet.text, "a parcel", sizeof packet.text);
    for (size_t bit = 0; bit < 8 * sizeof packet; bit++) {
        struct packet altered = packet;
        ((unsigned char *)&altered)[bit / 8] ^= (unsigned char)(1 << bit % 8);
        /* The source has picked the key by now. */
        cr_assert(altered.trailer.source != 7 ||
                  !cipher_decrypt(&receiver, &window, &altered.trailer, altered.text, 8));
    }
    cr_assert(is_taken(packet));
}

Test(cipher, late_packets_are_taken_once_and_stale_ones_never)
{
    struct packet stale = next();
    struct packet late = next();
    struct packet repeated = next();
    cr_assert(is_taken(repeated) && !is_taken(repeated));
    for (int i = 2; i < REPLAY_WINDOW; i++)
        cr_assert(is_taken(next()));
    cr_assert(!is_taken(stale) && !is_taken(repeated));
    cr_assert(is_taken(late) && !is_taken(late));
    struct packet overtaken = next(); /* its bit was last used by another */
    cr_assert(is_taken(next()) && is_taken(overtaken));
}

Test(cipher, refused_attempts_never_share_a_nonce_and_leave_no_gap)
{
    struct packet held_up = next();
    struct packet first = attempt();
    for (int i = 0; i < 140000; i++) {
        struct packet again = attempt();
        if (memcmp(&again.trailer.nonce, &first.trailer.nonce, sizeof(struct nonce)) == 0)
            cr_assert_fail("attempt %d has the first one's nonce", i);
    }
    cr_assert(is_taken(next()) && is_taken(held_up));
}

Test(cipher, key_changes_in_time_and_late_packets_still_open)
{
    sender.number = PACKETS_PER_KEY - 1;
    struct packet before = next();
    struct packet after = next();
    cr_assert(is_taken(after) && is_taken(before));
    /* The receiver has the old key again, which must not fit. */
    cr_assert_not(
        aead_decrypt(receiver.aead, &after.trailer.nonce, after.text, 8, after.trailer.tag));
}

Test(cipher, each_pair_of_lanes_has_its_own_key)
{
    static const unsigned others[][2] = {{2, 1}, {1, 1}, {2, 2}};
    for (size_t i = 0; i < 3; i++) {
        cipher_close(&receiver);
        cr_assert(cipher_open(&receiver, false, &secret, others[i][0], others[i][1]));
        cr_assert_not(is_taken(next()));
    }
}

Test(cipher, preparing_changes_no_packet_whether_it_guessed_right_or_not)
{
    enum { PACKETS = 8 };
    struct packet plain[PACKETS];
    sender.number = PACKETS_PER_KEY - PACKETS / 2;
    for (int i = 0; i < PACKETS; i++)
        plain[i] = next();
    sender.number -= PACKETS;
    for (int i = 0; i < PACKETS; i++) {
        cipher_prepare(&sender, i % 3 == 2);
        struct packet prepared = next();
        cr_assert_arr_eq(&prepared, &plain[i], sizeof prepared);
        cipher_prepare(&receiver, i % 4 == 3);
        prepared.text[0] ^= 1;
        cr_assert((i % 2 == 0 || !is_taken(prepared)) && is_taken(plain[i]));
    }
}
