/* The store, through its public functions, with its server in this process. */
#include "base/clock.h"
#include "base/files.h"
#include "job/security/socket.h"
#include "job/store/address.h"
#include "job/store/protocol.h"
#include "pattern.h"

#include <criterion/criterion.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LONG_MS = 60000, BRIEF_MS = 30 };

static parcel_store *host, *store;
static _Thread_local parcel_error error;

#define OK(call) cr_assert_eq(call, 0, "%s: %s", #call, error.text)
#define FAILS(call, code, words)                                                                   \
    cr_assert((call) == (code) && strstr(error.text, words), "%s: %s", #call, error.text)

static parcel_store *another_client(void)
{
    parcel_store *client = NULL;
    OK(parcel_store_connect(parcel_store_address(host), " secret\r\n", &client, LONG_MS, &error));
    return client;
}

static void open_store(void)
{
    OK(parcel_store_serve("127.0.0.1:0", "secret", 0, &host, &error));
    store = another_client();
}

static void close_store(void)
{
    parcel_store_close(store, 0, NULL);
    parcel_store_close(host, 0, NULL);
}

TestSuite(store, .init = open_store, .fini = close_store, .timeout = 120);

static void put(const char *key, const char *text)
{
    OK(parcel_store_set(store, key, text, strlen(text), LONG_MS, &error));
}

static void expect_value(const char *key, const void *expected, size_t expected_size)
{
    void *value = NULL;
    size_t size = 0;
    OK(parcel_store_get(host, key, &value, &size, LONG_MS, &error));
    cr_assert(size == expected_size && memcmp(value, expected, size) == 0 &&
              ((char *)value)[size] == 0);
    free(value);
}

static void describe(const char *key, const void *value, size_t size, void *text)
{
    size_t used = strlen(text);
    snprintf((char *)text + used, 200 - used, "%s%s%.*s ", key, value ? "=" : "", (int)size,
             value ? (const char *)value : "");
}

Test(store, keeps_any_bytes_up_to_its_limits)
{
    static char large[PARCEL_STORE_MAX_VALUE + 1];
    char key[PARCEL_STORE_MAX_KEY + 2] = "";
    void *value = large;
    pattern_fill(large, sizeof large, 1);
    memset(key, 'k', PARCEL_STORE_MAX_KEY);
    for (size_t size = 0; size <= PARCEL_STORE_MAX_VALUE; size = size ? 4 * size : 1) {
        OK(parcel_store_set(store, key, large, size, LONG_MS, &error));
        expect_value(key, large, size);
    }
    FAILS(parcel_store_set(store, key, large, sizeof large, LONG_MS, &error), PARCEL_ETOOBIG,
          "4 MiB");
    OK(parcel_store_delete(store, key, LONG_MS, &error));
    FAILS(parcel_store_get(store, key, &value, NULL, LONG_MS, &error), PARCEL_ENOENT, "no key");
    cr_assert_null(value);
    FAILS(parcel_store_delete(store, key, LONG_MS, &error), PARCEL_ENOENT, "no key");
    key[PARCEL_STORE_MAX_KEY] = 'k';
    FAILS(parcel_store_set(store, key, "", 0, LONG_MS, &error), PARCEL_ETOOBIG, "1024 bytes");
    FAILS(parcel_store_set(store, "", "", 0, LONG_MS, &error), PARCEL_EINVAL, "empty");
}

Test(store, refuses_more_than_its_capacity_and_loses_nothing)
{
    static const char block[3000];
    close_store();
    OK(parcel_store_serve("127.0.0.1:0", "secret", 4096, &host, &error));
    store = another_client();
    put("small", "kept");
    for (int again = 0; again < 3; again++)
        OK(parcel_store_set(store, "first", block, sizeof block, LONG_MS, &error));
    FAILS(parcel_store_set(store, "small", block, sizeof block, LONG_MS, &error), PARCEL_ENOMEM,
          "capacity is 4 KiB");
    FAILS(parcel_store_barrier(store, "wide", 0, 4000, LONG_MS, &error), PARCEL_ENOMEM, "full");
    expect_value("small", "kept", 4);
    OK(parcel_store_delete(store, "first", LONG_MS, &error));
    OK(parcel_store_set(store, "second", block, sizeof block, LONG_MS, &error));
}

Test(store, adds_and_compares)
{
    int64_t sum = 0;
    OK(parcel_store_add(store, "n", -5, &sum, LONG_MS, &error));
    expect_value("n", "-5", 2);
    put("n", " 9223372036854775806\r\n");
    OK(parcel_store_add(store, "n", 1, &sum, LONG_MS, &error));
    cr_assert_eq(sum, INT64_MAX);
    FAILS(parcel_store_add(store, "n", 1, &sum, LONG_MS, &error), PARCEL_EINVAL, "overflow");
    FAILS(parcel_store_compare_set(store, "c", "", 0, "x", 1, LONG_MS, &error), PARCEL_EDIFFERS,
          "absent");
    OK(parcel_store_compare_set(store, "c", NULL, 0, "one", 3, LONG_MS, &error));
    FAILS(parcel_store_compare_set(store, "c", NULL, 0, "x", 1, LONG_MS, &error), PARCEL_EDIFFERS,
          "another");
    FAILS(parcel_store_compare_set(store, "c", "on", 2, "x", 1, LONG_MS, &error), PARCEL_EDIFFERS,
          "another");
    OK(parcel_store_compare_set(store, "c", "one", 3, "two", 3, LONG_MS, &error));
    expect_value("c", "two", 3);
    FAILS(parcel_store_add(store, "c", 1, NULL, LONG_MS, &error), PARCEL_EINVAL, "whole number");
}

static void check_order(const char *key, const void *value, size_t size, void *count)
{
    char expected[32];
    snprintf(expected, sizeof expected, "many/%04d", (*(int *)count)++);
    cr_assert(strcmp(key, expected) == 0 && size == 1000 && value);
}

Test(store, lists_in_order_however_many_there_are)
{
    static const char block[1000];
    char text[200] = "";
    int count = 0;
    put("b/2", "x");
    put("a", "");
    put("b/1", "y");
    put("c", "z");
    OK(parcel_store_list(store, "b/", describe, text, LONG_MS, &error));
    cr_assert_str_eq(text, "b/1=y b/2=x ");
    for (int i = 0; i < 1000; i++) {
        snprintf(text, sizeof text, "many/%04d", i * 367 % 1000);
        OK(parcel_store_set(store, text, block, sizeof block, LONG_MS, &error));
    }
    OK(parcel_store_list(store, "many/", check_order, &count, LONG_MS, &error));
    cr_assert_eq(count, 1000);
}

Test(store, watch_sees_what_is_there_then_changes_and_the_end_of_claims)
{
    char text[200] = "";
    put("w/old", "1");
    OK(parcel_store_watch(host, "w/", LONG_MS, &error));
    put("elsewhere", "2");
    OK(parcel_store_claim(store, "w/mine", "3", 1, LONG_MS, &error));
    FAILS(parcel_store_claim(host, "w/mine", "4", 1, LONG_MS, &error), PARCEL_EEXIST, "already");
    OK(parcel_store_delete(store, "w/old", LONG_MS, &error));
    parcel_store_abort(store);
    FAILS(parcel_store_delete(store, "w/mine", LONG_MS, &error), PARCEL_ECLOSED, "aborted");
    while (strlen(text) < 30)
        OK(parcel_store_changes(host, describe, text, LONG_MS, &error));
    cr_assert_str_eq(text, "w/old=1 w/mine=3 w/old w/mine ");
    FAILS(parcel_store_changes(host, describe, text, 0, &error), PARCEL_ETIMEDOUT, "a change");
}

Test(store, watcher_that_never_reads_is_dropped_and_holds_up_nobody)
{
    static const char block[PARCEL_STORE_MAX_VALUE];
    char text[200] = "";
    int status;
    OK(parcel_store_watch(store, "", LONG_MS, &error));
    for (int i = 0; i < 24; i++)
        OK(parcel_store_set(host, "k", block, sizeof block, LONG_MS, &error));
    while ((status = parcel_store_changes(store, describe, text, LONG_MS, &error)) == 0)
        continue;
    cr_assert_eq(status, PARCEL_ESTORE);
}

/* A loaded machine may not get the store's answer in the time that a client waits to hear why. */
#define TIMES_OUT(call, words)                                                                     \
    do {                                                                                           \
        while ((call) == PARCEL_ETIMEDOUT && strstr(error.text, "an answer from"))                 \
            continue;                                                                              \
        cr_assert(error.code == PARCEL_ETIMEDOUT && strstr(error.text, words), "%s", error.text);  \
    } while (0)

Test(store, wait_names_the_absent_keys_and_the_client_goes_on)
{
    const char *keys[] = {"a", "b", "c"};
    put("b", "");
    TIMES_OUT(parcel_store_wait(store, keys, 3, BRIEF_MS, &error), "keys: \"a\", \"c\"");
    put("a", "");
    put("c", "");
    OK(parcel_store_wait(store, keys, 3, LONG_MS, &error));
}

static void *add_between_barriers(void *rank)
{
    for (int64_t round = 1, sum = 0; round <= 50; round++) {
        OK(parcel_store_add(store, "n", 1, NULL, LONG_MS, &error));
        OK(parcel_store_barrier(store, "b", *(parcel_peer *)rank, 4, LONG_MS, &error));
        OK(parcel_store_add(store, "n", 0, &sum, LONG_MS, &error));
        cr_assert(sum >= 4 * round && sum < 4 * round + 4);
    }
    return NULL;
}

Test(store, threads_share_a_handle_and_a_barrier_can_be_used_again)
{
    pthread_t threads[4];
    parcel_peer ranks[] = {0, 1, 2, 3};
    for (int i = 0; i < 4; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, add_between_barriers, &ranks[i]), 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

Test(store, barrier_names_who_is_missing)
{
    for (parcel_peer rank = 0; rank < 7; rank++)
        if (rank != 2 && rank != 5)
            TIMES_OUT(parcel_store_barrier(store, "b", rank, 8, 0, &error), "are missing: ");
    TIMES_OUT(parcel_store_barrier(store, "b", 7, 8, 0, &error),
              "missing: 2, 5; these came, and gave up: 0, 1, 3, 4, 6");
    TIMES_OUT(parcel_store_barrier(store, "b", 0, 100, 0, &error), "15, 16 and 83 more");
    FAILS(parcel_store_barrier(store, "b", 8, 8, LONG_MS, &error), PARCEL_EINVAL,
          "numbered from 0");
}

static int connect_by_hand_to(const parcel_store *server)
{
    struct store_address address;
    OK(store_address_parse(parcel_store_address(server), &address, &error));
    int caller = socket(address.any.sa_family, SOCK_STREAM, 0);
    net_keep_alive(caller);
    cr_assert_eq(connect(caller, &address.any, address.size), 0);
    return caller;
}

static int connect_by_hand(void)
{
    return connect_by_hand_to(host);
}

static void send_bytewise(int caller, struct bytes *bytes)
{
    for (; bytes->size > 0; bytes_consume(bytes, 1)) {
        cr_assert_eq(write(caller, bytes->data, 1), 1);
        put("meanwhile", "others are served");
    }
}

static void write_hello(struct bytes *bytes, uint32_t version, uint8_t flags, const char *key)
{
    store_write_frame(
        bytes, &(struct store_frame){
                   {.op = STORE_HELLO, .flags = flags, .tag = version, .number = STORE_MAGIC},
                   "",
                   key,
                   strlen(key)});
}

Test(store, takes_a_request_that_comes_a_byte_at_a_time)
{
    struct credentials *credentials = NULL;
    struct secure_socket caller;
    struct bytes bytes = {0};
    OK(credentials_create(&(struct credentials_request){.key = "secret"}, &credentials, &error));
    struct handshake_setup setup = store_handshake(credentials, AF_INET, true);
    cr_assert(secure_begin(&caller, connect_by_hand(), &setup));
    send_bytewise(caller.descriptor, &caller.outgoing);
    while (!secure_is_trusted(&caller)) {
        cr_assert_eq(poll(&(struct pollfd){caller.descriptor, POLLIN, 0}, 1, LONG_MS), 1);
        OK(secure_receive(&caller, &bytes, 1, &error));
    }
    write_hello(&bytes, STORE_VERSION, 0, "");
    store_write_frame(&bytes, &(struct store_frame){{.op = STORE_SET}, "slow", "value", 5});
    send_bytewise(caller.descriptor, &bytes);
    OK(parcel_store_wait(store, (const char *[]){"slow"}, 1, LONG_MS, &error));
    expect_value("slow", "value", 5);
    close(caller.descriptor);
    secure_end(&caller);
    credentials_drop(credentials);
}

/* Greets with no handshake. `words` are those of the refusal. */
static void greet_by_hand(int caller, uint32_t version, const char *key, const char *words)
{
    struct bytes bytes = {0};
    char answer[200];
    write_hello(&bytes, version, STORE_OF_SERVER, key);
    cr_assert_eq(write(caller, bytes.data, bytes.size), (ssize_t)bytes.size);
    ssize_t got = recv(caller, answer, sizeof answer, MSG_WAITALL);
    cr_assert(got > 0 && answer[0] == STORE_DISCONNECT);
    cr_assert(memmem(answer, (size_t)got, words, strlen(words)), "no \"%s\"", words);
    bytes_clear(&bytes);
    close(caller);
}

Test(store, refuses_another_version_by_name)
{
    greet_by_hand(connect_by_hand(), 7, "secret", "version 3, and not version 7");
    greet_by_hand(connect_by_hand(), 2, "", "version 3, and not version 2");
}

Test(store, showing_the_key_is_no_proof)
{
    char address[64];
    parcel_store *local = NULL;
    greet_by_hand(connect_by_hand(), STORE_VERSION, "secret", "another access key");
    snprintf(address, sizeof address, "@store-test-%d", (int)getpid());
    OK(parcel_store_serve(address, "secret", 0, &local, &error));
    greet_by_hand(connect_by_hand_to(local), STORE_VERSION, "secret", "another access key");
    greet_by_hand(connect_by_hand_to(local), 1, "secret", "and not version 1");
    parcel_store_close(local, 0, NULL);
}

Test(store, silent_strangers_cannot_use_up_its_descriptors)
{
    struct rlimit files;
    int strangers[20];
    struct store_address address;
    OK(store_address_parse(parcel_store_address(host), &address, &error));
    for (size_t i = 0; i < count_of(strangers); i++)
        strangers[i] = socket(AF_INET, SOCK_STREAM, 0);
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)strangers[19] + 6, files.rlim_max});
    for (size_t i = 0; i < count_of(strangers); i++)
        cr_assert_eq(connect(strangers[i], &address.any, address.size), 0);
    cr_assert_eq(recv(strangers[19 - 5], (char[1]){0}, 1, 0), 0);
    put("still", "served");
    setrlimit(RLIMIT_NOFILE, &files);
}

Test(store, close_waits_for_clients_and_says_so)
{
    FAILS(parcel_store_close(host, BRIEF_MS, &error), PARCEL_ETIMEDOUT, "1 clients");
    host = NULL;
    FAILS(parcel_store_delete(store, "k", LONG_MS, &error), PARCEL_ESTORE, "is lost");
}

Test(store, serves_every_kind_of_address)
{
    char directory[] = "/tmp/parcel-store-XXXXXX";
    char addresses[3][64] = {" TCP://localhost:0 "};
    char list[200];
    cr_assert_not_null(mkdtemp(directory));
    snprintf(addresses[1], sizeof addresses[1], "unix:%s/socket", directory);
    snprintf(addresses[2], sizeof addresses[2], "@%s", directory);
    for (size_t i = 0; i < count_of(addresses); i++) {
        parcel_store *second = NULL;
        close_store();
        OK(parcel_store_serve(addresses[i], "secret", 0, &host, &error));
        snprintf(list, sizeof list, "%s/nothing, %s,", directory, parcel_store_address(host));
        OK(parcel_store_connect(list, "secret", &store, LONG_MS, &error));
        put("k", "v");
        FAILS(parcel_store_serve(parcel_store_address(host), "other", 0, &second, &error),
              PARCEL_EEXIST, parcel_store_address(host));
    }
    cr_assert_eq(rmdir(directory), 0, "the socket's file must be gone");
}

Test(store, explains_what_it_cannot_reach)
{
    static const char *const malformed[] = {"",        "host", "::1:80",
                                            "[::1:80", "a:b",  "127.0.0.1:99999"};
    parcel_store *other = NULL;
    for (size_t i = 0; i < count_of(malformed); i++)
        FAILS(parcel_store_connect(malformed[i], "k", &other, LONG_MS, &error), PARCEL_EINVAL,
              "is not an address");
    FAILS(parcel_store_connect("127.0.0.1:0", "k", &other, LONG_MS, &error), PARCEL_EINVAL,
          "lacks the port");
    FAILS(parcel_store_connect(parcel_store_address(host), " ", &other, LONG_MS, &error),
          PARCEL_EINVAL, "needs an access key");
    FAILS(parcel_store_connect(parcel_store_address(host), "secre", &other, LONG_MS, &error),
          PARCEL_EREFUSED, "another access key");
    union net_address silent = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}}};
    int listener = net_listen(&silent.any, sizeof silent.v4);
    FAILS(parcel_store_connect(net_print(&silent).text, "k", &other, BRIEF_MS, &error),
          PARCEL_ETIMEDOUT, "no store answered at 127.0.0.1:");
    close_if_open(listener);
}
