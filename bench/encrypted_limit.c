/* The most that two cores can carry encrypted over a loopback socket: one encrypts and writes, and
 * the other reads and decrypts, with no protocol at all. The flags and the output are
 * parcel-bench's. */
#include "results.h"

#include "base/clock.h"
#include "base/net.h"
#include "job/security/aead.h"
#include "job/security/tls.h"
#include "placement.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] = "usage: parcel-bench-encrypted-limit stream [--sizes LIST] [--iters N] "
                            "[--seconds S] [--json]\n";

enum { PIECE = 128 * 1024 };

struct end {
    int socket;
    bool is_sender;
    struct aead *aead;
    uint64_t nonce[2];
    unsigned char *payload;
    size_t size;
    unsigned char piece[PIECE + AEAD_TAG_SIZE];
};

static void move(const struct end *end, void *bytes, size_t size, bool sends)
{
    if ((sends ? send(end->socket, bytes, size, MSG_NOSIGNAL)
               : recv(end->socket, bytes, size, MSG_WAITALL)) != (ssize_t)size)
        tool_fail(1, "the other end has gone");
}

/* The receiver decrypts in the payload's own place, so it makes no copy but the kernel's. */
static void carry_piece(struct end *end, unsigned char *payload, size_t size)
{
    unsigned char tag[AEAD_TAG_SIZE];
    end->nonce[0]++;
    if (end->is_sender && aead_encrypt(end->aead, end->nonce, &(struct iovec){payload, size}, 1,
                                       end->piece, end->piece + size)) {
        move(end, end->piece, size + sizeof tag, true);
        return;
    }
    move(end, payload, size, false);
    move(end, tag, sizeof tag, false);
    if (!aead_decrypt(end->aead, end->nonce, payload, size, tag))
        tool_fail(1, "a piece failed authentication");
}

/* The sender says how many there will be, and 0 ends the receiver. */
static uint64_t stream(void *arg, uint64_t count)
{
    struct end *end = arg;
    uint64_t start = clock_now();
    uint64_t order[] = {count, end->size};
    move(end, order, sizeof order, end->is_sender);
    for (uint64_t i = 0; i < order[0]; i++)
        for (size_t at = 0; at < order[1]; at += PIECE)
            carry_piece(end, end->payload + at, min_u64(PIECE, order[1] - at));
    move(end, order, sizeof order, !end->is_sender);
    return order[0] == 0 ? 0 : clock_now() - start;
}

static void open_end(struct end *end, const struct settings *settings)
{
    union net_address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    socklen_t size = sizeof address.v4;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    end->socket = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || end->socket < 0 || bind(listener, &address.any, size) < 0 ||
        listen(listener, 1) < 0 || getsockname(listener, &address.any, &size) < 0 ||
        connect(end->socket, &address.any, size) < 0)
        tool_fail(1, "cannot connect over loopback");
    end->is_sender = fork() != 0;
    if (!end->is_sender) {
        close(end->socket);
        end->socket = accept(listener, NULL, NULL);
    }
    close(listener);
    setsockopt(end->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    placement_bind(!end->is_sender, 2, 1);
    size_t largest = 1;
    for (size_t i = 0; i < settings->size_count; i++)
        largest = max_u64(largest, settings->sizes[i]);
    if ((end->payload = malloc(largest)) == NULL ||
        (end->aead = aead_create(end->is_sender)) == NULL ||
        !aead_set_key(end->aead, &(struct digest){{1}}))
        tool_fail(1, "out of memory");
    memset(end->payload, 1, largest);
}

int main(int argc, char **argv)
{
    static struct end end;
    struct settings settings;
    struct result result = {.provider = "encrypted socket", .fabric = "none", .ranks = 2};
    struct tls_context *context = NULL; /* which loads OpenSSL */
    parcel_error error;
    settings_parse(&settings, argc, argv, usage);
    if (settings.test != TEST_STREAM)
        usage_exit(usage, false);
    if (tls_context_create(NULL, &context, &error) < 0)
        tool_fail(1, "%s", error.text);
    tls_context_free(context);
    open_end(&end, &settings);
    for (size_t index = 0; end.is_sender && index < settings.size_count; index++) {
        end.size = settings.sizes[index];
        result.parcels = settings_warm_up(&settings, stream, &end);
        result.nanoseconds = stream(&end, result.parcels);
        results_count(&result, result.parcels, end.size);
        results_print(&settings, &result, index == 0);
    }
    while (stream(&end, 0) > 0)
        continue;
    wait(NULL);
    return 0;
}
