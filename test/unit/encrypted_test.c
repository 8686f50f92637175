/* An encrypting link's peers, over a link that only counts its addresses. */
#include "encrypted/state.h"

#include <criterion/criterion.h>

static unsigned addresses;

static int resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    (void)link, (void)peer;
    *address = ++addresses;
    return 0;
}

static void forget(struct link *link, uint64_t address)
{
    (void)link, (void)address;
    addresses--;
}

static void close_link(struct link *link)
{
    (void)link;
}

static void load_openssl(void)
{
    struct tls_context *context = NULL;
    parcel_error error;
    if (tls_context_create(NULL, &context, &error) < 0)
        cr_skip_test("%s", error.text);
    tls_context_free(context);
}

Test(encrypted, slot_gets_new_keys_before_its_last_peer_is_forgotten, .init = load_openssl)
{
    static const struct link_methods methods = {resolve, forget, .close = close_link};
    struct link inner = {&methods, .traits.packet_size = 1024};
    struct link *link = &inner;
    struct keyring *before = keyring_create(&(struct digest){{1}}, 0, 2);
    struct keyring *after = keyring_create(&(struct digest){{2}}, 0, 2);
    uint64_t first = 0;
    uint64_t second = 0;
    cr_assert(encrypted_wrap(&link, 0, before));
    cr_assert_eq(link->methods->resolve(link, &(struct link_peer){.slot = 1}, &first), 0);
    link->methods->abandon(link, first);

    encrypted_of(link)->keyring = after;
    cr_assert_eq(link->methods->resolve(link, &(struct link_peer){.slot = 1}, &second), 0);
    cr_assert_not(encrypted_peer_at(second)->is_abandoned);
    cr_assert_eq(addresses, 2);
    link->methods->forget(link, first);
    cr_assert_eq(addresses, 1);
    cr_assert_eq(encrypted_find_peer(encrypted_of(link), 1, 0), encrypted_peer_at(second));

    link->methods->close(link);
    keyring_free(before);
    keyring_free(after);
}
