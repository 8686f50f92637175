/* The tools' end of base/attach.h. */
#include "attach.h"

#include "base/attach.h"
#include "base/await.h"
#include "base/causes.h"
#include "base/error.h"
#include "base/files.h"
#include "descendants.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE (10 * SECOND)
enum { CAUSES_SHOWN = 12 };

/* Anybody may bind any abstract name, so the kernel is asked whose it is. */
static int connect_to(pid_t pid, int index)
{
    struct sockaddr_un address;
    struct ucred owner;
    socklen_t size = attach_address(&address, pid, index);
    int port = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (port >= 0 && connect(port, (struct sockaddr *)&address, size) == 0 &&
        getsockopt(port, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) == 0 &&
        owner.pid == pid)
        return port;
    close_if_open(port);
    return -1;
}

static int read_answer(int port, const char *topic, struct bytes *text)
{
    char part[4096];
    struct wait_limit limit = {clock_now() + PATIENCE, NULL};
    send(port, topic, strlen(topic), MSG_NOSIGNAL);
    while (await_descriptor(port, POLLIN, limit) == 0) {
        ssize_t got = recv(port, part, sizeof part, 0);
        if (got <= 0 || !bytes_append(text, part, (size_t)got))
            return 0;
    }
    return PARCEL_ETIMEDOUT;
}

int attach_ask(pid_t pid, const char *topic, struct bytes *text, parcel_error *error)
{
    char state = process_state(pid);
    if (state == 'T' || state == 't')
        return fail(error, PARCEL_ETIMEDOUT, "is stopped, by a signal or a debugger");
    int status = fail(error, PARCEL_ENOENT,
                      state == 0 ? "does not exist"
                                 : "has no port that answers: it has not finished parcel_start, "
                                   "has closed its port, is a job of one, or has attach=off");
    for (int index = 0; index < ATTACH_MOST_PORTS && status != PARCEL_ETIMEDOUT; index++) {
        int port = connect_to(pid, index);
        if (port >= 0 && (status = read_answer(port, topic, text)) < 0)
            fail(error, status, "has a port that does not answer");
        close_if_open(port);
    }
    return status;
}

struct inquiry {
    const char *topic;
    struct bytes *text;
    parcel_error error;
};

static void ask_process(pid_t pid, void *arg)
{
    struct inquiry *inquiry = arg;
    parcel_error error;
    int status = attach_ask(pid, inquiry->topic, inquiry->text, &error);
    if (status == 0)
        inquiry->error.code = 0;
    else if (status != PARCEL_ENOENT)
        inquiry->error = error;
}

static int ask_rank(pid_t rank, const char *topic, struct bytes *text, parcel_error *error)
{
    struct inquiry inquiry = {topic, text, {.text = ""}};
    if ((inquiry.error.code = attach_ask(rank, topic, text, &inquiry.error)) == PARCEL_ENOENT)
        descendants_visit(rank, ask_process, &inquiry);
    *error = inquiry.error;
    return error->code;
}

static void append_text(struct bytes *text, const char *more)
{
    bytes_append(text, more, strlen(more));
}

static void append_likeliest(const struct bytes *causes, struct bytes *text)
{
    size_t shown = 0;
    const unsigned char *end = causes->data + causes->size;
    for (int likelihood = CAUSE_ROOT; likelihood >= CAUSE_IDLE; likelihood--)
        for (const unsigned char *line = causes->data, *last;
             line < end && (last = memchr(line, '\n', (size_t)(end - line))) != NULL;
             line = last + 1)
            if (line[0] == '0' + likelihood && shown++ < CAUSES_SHOWN) {
                append_text(text, " ");
                bytes_append(text, line + 1, (size_t)(last - line));
            }
}

void attach_report_job(const pid_t *ranks, unsigned count, struct bytes *text)
{
    struct bytes causes = {0};
    struct bytes states = {0};
    struct bytes unwanted = {0};
    for (unsigned rank = 0; rank < count; rank++) {
        parcel_error error;
        char line[sizeof error.text + 64];
        if (ranks[rank] == 0)
            continue;
        if (ask_rank(ranks[rank], ATTACH_RANKED_CAUSES, &causes, &error) < 0) {
            snprintf(line, sizeof line, "%d rank %u %s.\n",
                     error.code == PARCEL_ENOENT ? CAUSE_ABSENCE : CAUSE_ROOT, rank, error.text);
            append_text(&causes, line);
            continue;
        }
        snprintf(line, sizeof line, "state of rank %u (pid %d):\n", rank, ranks[rank]);
        append_text(&states, line);
        ask_rank(ranks[rank], "state", &states, &error);
        ask_rank(ranks[rank], "trace", &unwanted, &error);
    }
    append_text(text, "likely causes, the likeliest first:\n");
    if (causes.size > 0)
        append_likeliest(&causes, text);
    if (states.size > 0)
        bytes_append(text, states.data, states.size);
    bytes_clear(&causes);
    bytes_clear(&states);
    bytes_clear(&unwanted);
}
