/* First contact. The producer connects, passes its files with a hello, and hangs up, so that a peer
 * costs no descriptor. The segments then last until the core has finished with the peer. */
#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/net.h"
#include "base/random.h"
#include "local/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    EVENTS_PER_LOOK = 64,
    /* A look is a system call, and is all that finds a new or a quiet peer while we spin. */
    POLLS_PER_LOOK = 4096,
    POLLS_PER_LOOK_WITH_COLD = 256,
};

#define FIRST_POOL_MAPPING (64 * KIB)

union files_message {
    struct cmsghdr header;
    unsigned char space[CMSG_SPACE(HELLO_FILES * sizeof(int))];
};

static bool watch(const struct local *local, int operation, int socket, void *what)
{
    return epoll_ctl(local->link.descriptor, operation, socket,
                     &(struct epoll_event){EPOLLIN | EPOLLET, {.ptr = what}}) == 0;
}

/* Returns the pid at the other end, which is 0 from another namespace; or -1 for another user. */
static pid_t pid_behind(int socket)
{
    struct ucred who;
    bool is_known =
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who}) == 0;
    return is_known && who.uid == geteuid() ? who.pid : -1;
}

int connections_listen(struct local *local, parcel_error *error)
{
    struct random random = {0};
    struct sockaddr_un listener;
    struct sockaddr_un bell;
    if (random_take(&random, &local->name.socket, error) < 0 ||
        random_take(&random, &local->name.secret, error) < 0)
        return PARCEL_ESYSTEM;
    socklen_t listener_size = local_socket_address("link", local->name, &listener);
    socklen_t bell_size = local_socket_address("bell", local->name, &bell);
    /* The bell comes first, since the listener's name gives its name away. */
    if ((local->link.descriptor = close_on_fork(epoll_create1(EPOLL_CLOEXEC))) < 0 ||
        (local->bell_page = shared_file_create("parcel-bell", sizeof *local->bell_page,
                                               &local->bell_file)) == NULL ||
        (local->bell = socket_closed_on_fork(AF_UNIX, SOCK_DGRAM)) < 0 ||
        bind(local->bell, (struct sockaddr *)&bell, bell_size) != 0 ||
        (local->listener = net_listen((struct sockaddr *)&listener, listener_size)) < 0 ||
        !watch(local, EPOLL_CTL_ADD, local->listener, NULL) ||
        !watch(local, EPOLL_CTL_ADD, local->bell, local))
        return fail_errno(error, PARCEL_ESYSTEM, "cannot open the same-host link");
    local->bell_page->answers = 1;
    return 0;
}

/* ---- Pairs ---- */

/* False if the core has not resolved the peer. */
static bool pair_up(struct local *local, struct inbound *inbound)
{
    list_each (struct outbound, outbound, &local->outbounds, in_link) {
        if (outbound->token != inbound->hello.token || outbound->inbound ||
            outbound->is_abandoned ||
            memcmp(&outbound->name, &inbound->hello.from, sizeof outbound->name) != 0)
            continue;
        outbound->inbound = inbound;
        inbound->connection = outbound->connection;
        list_remove(&inbound->in_link);
        bells_heat(local, inbound);
        local->link.is_disarmed = true;
        return true;
    }
    return false;
}

int local_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    struct local *local = local_of(link);
    struct outbound *outbound = malloc(sizeof *outbound);
    if (!outbound)
        return fail_plainly(&link->trouble, PARCEL_ENOMEM);
    *outbound = (struct outbound){.connection = peer->connection,
                                  .local = local,
                                  .token = peer->token,
                                  .our_slot = peer->our_slot,
                                  .our_lane = peer->our_lane};
    memcpy(&outbound->name, peer->name, min_u64(peer->name_size, sizeof outbound->name));
    list_init(&outbound->in_waiting);
    list_init(&outbound->bounced);
    list_append(&local->outbounds, &outbound->in_link);
    local->outbound_count++;
    *address = (uintptr_t)outbound;
    return 0;
}

static void end_socket(struct local *local, struct inbound *inbound)
{
    if (inbound->socket >= 0)
        watch(local, EPOLL_CTL_DEL, inbound->socket, NULL);
    close_if_open(inbound->socket);
    inbound->socket = -1;
}

static void destroy_inbound(struct local *local, struct inbound *inbound)
{
    bells_forget(local, inbound);
    list_remove(&inbound->in_link);
    if (inbound->segment)
        munmap(inbound->segment, sizeof *inbound->segment);
    if (inbound->bell_page)
        munmap(inbound->bell_page, sizeof *inbound->bell_page);
    if (inbound->pool)
        munmap(inbound->pool, inbound->pool_mapped);
    end_socket(local, inbound);
    free(inbound);
}

void local_forget(struct link *link, uint64_t address)
{
    struct outbound *outbound = outbound_at(address);
    local_of(link)->outbound_count--;
    ring_end(outbound);
    if (outbound->inbound)
        destroy_inbound(local_of(link), outbound->inbound);
    if (outbound->segment)
        munmap(outbound->segment, sizeof *outbound->segment);
    list_remove(&outbound->in_waiting);
    list_remove(&outbound->in_link);
    free(outbound);
}

/* ---- Dialling ---- */

static bool say_hello(const struct outbound *outbound, int socket, int file)
{
    const struct local *local = outbound->local;
    const struct local_request *request = &local->request;
    struct hello hello = {
        local->name,        outbound->name.secret, outbound->token,   (uintptr_t)request->pool_base,
        request->pool_size, outbound->our_slot,    outbound->our_lane};
    int files[] = {file, local->bell_file, request->pool_file};
    size_t files_size = (request->pool_file < 0 ? HELLO_POOL : HELLO_FILES) * sizeof(int);
    union files_message control;

    memset(&control, 0, sizeof control);
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(files_size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), files, files_size);
    struct msghdr message = {.msg_iov = &(struct iovec){&hello, sizeof hello},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_SPACE(files_size)};
    return sendmsg(socket, &message, MSG_NOSIGNAL) == sizeof hello;
}

static bool connect_to(int socket, struct local_name name)
{
    struct sockaddr_un address;
    socklen_t size = local_socket_address("link", name, &address);
    if (socket < 0 || connect(socket, (struct sockaddr *)&address, size) != 0)
        return false;
    /* Another user may have taken the name of a peer that has gone. */
    bool is_ours = pid_behind(socket) >= 0;
    errno = ECONNREFUSED;
    return is_ours;
}

int connections_dial(struct local *local, struct outbound *outbound)
{
    int file = -1;
    int socket = socket_closed_on_fork(AF_UNIX, SOCK_STREAM);
    struct segment *segment = connect_to(socket, outbound->name)
                                  ? shared_file_create("parcel-ring", sizeof *segment, &file)
                                  : NULL;
    bool is_made = segment && say_hello(outbound, socket, file);
    int cause = errno;
    close_if_open(file);
    close_if_open(socket);
    if (is_made) {
        outbound->segment = segment;
        return 0;
    }
    if (segment)
        munmap(segment, sizeof *segment);
    /* Whether a peer that refuses has died or left is for the liveness thread to say. */
    if (cause == EAGAIN || cause == ECONNREFUSED || cause == EPIPE || cause == ETOOMANYREFS)
        return PARCEL_EAGAIN;
    errno = cause;
    /* No wait will raise the limit on a file's size. */
    return fail_errno(&local->link.trouble, cause == EFBIG ? PARCEL_EFABRIC : PARCEL_ESYSTEM,
                      "cannot make a same-host ring");
}

/* ---- Answering ---- */

/* A file that could shrink would let the peer crash us. */
static void *map_safely(int file, size_t file_size, size_t size, int protection)
{
    struct stat facts;
    int seals = fcntl(file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file, &facts) != 0 ||
        (uint64_t)facts.st_size < file_size)
        return NULL;
    void *memory = mmap(NULL, size, protection, MAP_SHARED, file, 0);
    return memory == MAP_FAILED ? NULL : mapping_keep_to_process(memory, size);
}

static void introduce(struct local *local, struct inbound *inbound)
{
    const struct hello *hello = &inbound->hello;
    int status = local->link.greet(&local->link, hello->slot, hello->lane, hello->token);
    if (status == PARCEL_EAGAIN)
        local->has_early_call = local->link.is_disarmed = true;
    else if (status < 0 || !pair_up(local, inbound))
        destroy_inbound(local, inbound);
}

static bool take_hello(struct local *local, struct inbound *inbound, const struct hello *hello,
                       const int files[HELLO_FILES])
{
    size_t size = sizeof(struct segment);
    if (hello->your_secret != local->name.secret ||
        (inbound->segment = map_safely(files[HELLO_SEGMENT], size, size, PROT_READ | PROT_WRITE)) ==
            NULL)
        return false;
    inbound->hello = *hello;
    inbound->cell = inbound->segment->cells;
    inbound->pid = local->request.may_use_cma ? inbound->pid : 0;
    inbound->pool_mapped = min_u64(hello->pool_size, FIRST_POOL_MAPPING);
    inbound->bell_page = map_safely(files[HELLO_BELL_PAGE], sizeof(struct bell_page),
                                    sizeof(struct bell_page), PROT_READ | PROT_WRITE);
    inbound->pool =
        map_safely(files[HELLO_POOL], hello->pool_size, inbound->pool_mapped, PROT_READ);

    end_socket(local, inbound);
    introduce(local, inbound);
    return true;
}

/* It is peeked at, so that a shortage of descriptors or memory loses nothing.
 * False if the inbound must be dropped. */
static bool hear_hello(struct local *local, struct inbound *inbound)
{
    struct hello hello;
    union files_message control;
    struct msghdr message = {.msg_iov = &(struct iovec){&hello, sizeof hello},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t got = recvmsg(inbound->socket, &message, MSG_PEEK | MSG_CMSG_CLOEXEC);
    if (got < 0)
        return errno == EAGAIN;
    int files[HELLO_FILES] = {-1, -1, -1};
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS)
        memcpy(files, CMSG_DATA(&control.header),
               min_u64(header->cmsg_len - CMSG_LEN(0), sizeof files));
    bool is_short = message.msg_flags & MSG_CTRUNC && files[HELLO_POOL] < 0;
    errno = 0;
    bool is_taken = !is_short && got == sizeof hello && take_hello(local, inbound, &hello, files);
    is_short |= !is_taken && errno == ENOMEM;
    local->is_short |= is_short;
    for (int i = 0; i < HELLO_FILES; i++)
        close_if_open(files[i]);
    return is_taken || is_short;
}

static void hear(struct local *local, struct inbound *inbound)
{
    if (hear_hello(local, inbound))
        return;
    destroy_inbound(local, inbound);
    bells_answer(local); /* it may have been meant as one */
}

/* A peer says hello only once, so one that cannot be watched yet is kept for the next try. */
static void watch_and_hear(struct local *local, struct inbound *inbound)
{
    local->is_short |= !watch(local, EPOLL_CTL_ADD, inbound->socket, inbound) && errno != EEXIST;
    hear(local, inbound);
}

static void accept_connections(struct local *local)
{
    struct inbound *inbound = NULL;
    for (int socket; (inbound = malloc(sizeof *inbound)) != NULL &&
                     (socket = accept_closed_on_fork(local->listener)) >= 0;) {
        *inbound = (struct inbound){.socket = socket, .pid = pid_behind(socket)};
        list_init(&inbound->in_polled);

        list_append(&local->callers, &inbound->in_link);
        if (inbound->pid >= 0)
            watch_and_hear(local, inbound);
        else
            destroy_inbound(local, inbound);
    }
    local->is_short |= errno != EAGAIN;
    free(inbound);
}

static void try_sockets_again(struct local *local)
{
    local->is_short = false;
    list_each (struct inbound, inbound, &local->callers, in_link)
        if (!inbound->segment)
            watch_and_hear(local, inbound);
    accept_connections(local);
    bells_answer(local);
    local->link.is_disarmed = true;
}

static void introduce_early_callers(struct local *local)
{
    local->has_early_call = false;
    list_each (struct inbound, inbound, &local->callers, in_link)
        if (inbound->segment)
            introduce(local, inbound);
}

void connections_look(struct local *local)
{
    struct epoll_event events[EVENTS_PER_LOOK];
    int count = epoll_wait(local->link.descriptor, events, EVENTS_PER_LOOK, 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == local)
            bells_answer(local);
        else if (events[i].data.ptr)
            hear(local, events[i].data.ptr);
        else
            accept_connections(local);
    }
    /* A thread that is asleep was meant to get those. */
    local->link.is_disarmed |= count > 0;
    if (local->has_early_call)
        introduce_early_callers(local);
    uint64_t now = clock_roughly_now();
    if (local->is_short && now != local->looked_at)
        try_sockets_again(local);
    local->looked_at = now;
    bells_cool_the_quiet(local);
    local->polls_until_look = count == EVENTS_PER_LOOK || local->has_early_call ? 0
                              : list_empty(&local->cold)                        ? POLLS_PER_LOOK
                                                         : POLLS_PER_LOOK_WITH_COLD;
}

void connections_close(struct local *local)
{
    list_each (struct inbound, inbound, &local->callers, in_link)
        destroy_inbound(local, inbound);
    list_each (struct outbound, outbound, &local->outbounds, in_link)
        local_forget(&local->link, (uintptr_t)outbound);
    hang_up(local->listener);
    close_if_open(local->bell);
    close_if_open(local->bell_file);
    if (local->bell_page)
        munmap(local->bell_page, sizeof *local->bell_page);
    close_if_open(local->link.descriptor);
}
