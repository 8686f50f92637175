/* Gathers each pipe's bytes until a line is whole. */
#include "relay.h"

#include "base/bytes.h"
#include "base/files.h"
#include "base/thread.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define LONGEST_LINE (16 * MIB) /* a longer one is broken */
#define READ_SIZE (64 * KIB)

/* Pipes 2r and 2r + 1 are rank r's output and errors, and the last is the supervisor's errors. */
struct relay {
    size_t count;
    pthread_t thread;
    bool has_thread;
    int failure;
    struct bytes lines; /* labelled, and about to be written */
    struct pollfd *readers;
    struct pipe {
        int writer;
        struct bytes unfinished;
    } pipes[];
};

struct relay *relay_create(unsigned ranks)
{
    size_t count = 2 * (size_t)ranks + 1;
    struct relay *relay = calloc(1, sizeof *relay + count * sizeof *relay->pipes);
    if (relay)
        relay->readers = calloc(count, sizeof *relay->readers);
    for (int ends[2];
         relay && relay->readers && relay->count < count && pipe2(ends, O_CLOEXEC) == 0;) {
        relay->readers[relay->count] = (struct pollfd){ends[0], POLLIN, 0};
        relay->pipes[relay->count++].writer = ends[1];
    }
    if (relay && relay->count == count)
        return relay;
    relay_finish(relay);
    return NULL;
}

void relay_attach_supervisor(struct relay *relay)
{
    for (size_t index = 0; index < relay->count; index++)
        close(relay->readers[index].fd);
    dup2(relay->pipes[relay->count - 1].writer, STDERR_FILENO);
}

void relay_attach_rank(const struct relay *relay, unsigned rank)
{
    dup2(relay->pipes[2 * (size_t)rank].writer, STDOUT_FILENO);
    dup2(relay->pipes[2 * (size_t)rank + 1].writer, STDERR_FILENO);
}

static void pass_line(struct relay *relay, size_t index, size_t size)
{
    struct bytes *bytes = &relay->pipes[index].unfinished;
    char label[24] = "";
    if (index < relay->count - 1)
        snprintf(label, sizeof label, "[%zu] ", index / 2);
    if (!bytes_append(&relay->lines, label, strlen(label)) ||
        !bytes_append(&relay->lines, bytes->data, size) ||
        !bytes_append(&relay->lines, "\n", bytes->data[size - 1] != '\n'))
        relay->failure = ENOMEM;
    bytes_consume(bytes, size);
}

static void write_lines(struct relay *relay, int out)
{
    while (relay->lines.size > 0) {
        ssize_t put = write(out, relay->lines.data, relay->lines.size);
        if (put < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){out, POLLOUT, 0}, 1, -1);
            continue;
        }
        relay->failure = put < 0 ? errno : relay->failure;
        bytes_consume(&relay->lines, put < 0 ? relay->lines.size : (size_t)put);
    }
    /* This thread takes no signals, and the job should end as any writer to a closed pipe does. */
    if (relay->failure == EPIPE)
        kill(getpid(), SIGPIPE);
}

/* False at the pipe's end. */
static bool pass_on(struct relay *relay, size_t index)
{
    struct bytes *bytes = &relay->pipes[index].unfinished;
    size_t searched = bytes->size;
    unsigned char *end = bytes_reserve(bytes, READ_SIZE);
    ssize_t got = end ? read(relay->readers[index].fd, end, READ_SIZE) : 0;
    bytes->size += got > 0 ? (size_t)got : 0;
    for (const unsigned char *newline;
         bytes->size > searched &&
         (newline = memchr(bytes->data + searched, '\n', bytes->size - searched)) != NULL;
         searched = 0)
        pass_line(relay, index, (size_t)(newline + 1 - bytes->data));
    if (bytes->size >= (got > 0 ? LONGEST_LINE : 1))
        pass_line(relay, index, bytes->size);
    write_lines(relay, index % 2 == 0 && index < relay->count - 1 ? STDOUT_FILENO : STDERR_FILENO);
    return got > 0;
}

static void *pass_all_on(void *arg)
{
    struct relay *relay = arg;
    for (size_t open = relay->count; open > 0;) {
        if (poll(relay->readers, relay->count, -1) <= 0)
            continue;
        for (size_t index = 0; index < relay->count; index++)
            if (relay->readers[index].revents && !pass_on(relay, index)) {
                close(relay->readers[index].fd);
                relay->readers[index].fd = -1;
                open--;
            }
    }
    return NULL;
}

static void close_writers(struct relay *relay)
{
    for (size_t index = 0; index < relay->count; index++) {
        close_if_open(relay->pipes[index].writer);
        relay->pipes[index].writer = -1;
    }
}

int relay_start(struct relay *relay, parcel_error *error)
{
    close_writers(relay);
    int status = thread_start(&relay->thread, "parcel-relay", pass_all_on, relay, error);
    relay->has_thread = status == 0;
    return status;
}

int relay_finish(struct relay *relay)
{
    if (!relay)
        return 0;
    if (relay->has_thread)
        pthread_join(relay->thread, NULL);
    close_writers(relay);
    for (size_t index = 0; index < relay->count; index++) {
        close_if_open(relay->readers[index].fd);
        bytes_clear(&relay->pipes[index].unfinished);
    }
    int failure = relay->failure;
    free(relay->readers);
    free(relay);
    return failure;
}
