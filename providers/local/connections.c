/* First contact, doorbells and hang-ups: all that the link does with sockets. */
#include "local/connections.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/net.h"
#include "base/random.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum {
    EVENTS_PER_LOOK = 64,
    ALWAYS_HOT = 4, /* so few cost less to poll than a doorbell does to ring */
    /* A look is a system call, and is all that finds a new or a quiet peer while we spin. */
    POLLS_PER_LOOK = 4096,
    POLLS_PER_LOOK_WITH_COLD = 256,
};
#define TIME_FOR_A_SHORTAGE (2 * SECOND)
#define TIME_TO_COOL (4 * MILLISECOND)

union files_message {
    struct cmsghdr header;
    unsigned char space[CMSG_SPACE(2 * sizeof(int))];
};

static socklen_t socket_address(struct local_name name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                          "parcel-link-%016" PRIx64, name.socket);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static bool watch(const struct local *local, int operation, int socket, uint32_t events, void *what)
{
    return epoll_ctl(local->link.descriptor, operation, socket,
                     &(struct epoll_event){events, {.ptr = what}}) == 0;
}

static bool is_same_name(struct local_name a, struct local_name b)
{
    return a.socket == b.socket && a.secret == b.secret;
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
    struct sockaddr_un address;
    if (random_take(&random, &local->name.socket, error) < 0 ||
        random_take(&random, &local->name.secret, error) < 0)
        return PARCEL_ESYSTEM;
    socklen_t size = socket_address(local->name, &address);
    if ((local->link.descriptor = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (local->listener = net_listen((struct sockaddr *)&address, size)) < 0 ||
        !watch(local, EPOLL_CTL_ADD, local->listener, EPOLLIN | EPOLLET, NULL))
        return fail_errno(error, PARCEL_ESYSTEM, "cannot open the same-host link");
    return 0;
}

/* ---- Outbound ---- */

static struct outbound *outbound_to(struct local *local, struct local_name name)
{
    list_each (node, &local->outbounds)
        if (is_same_name(container_of(node, struct outbound, in_link)->name, name))
            return container_of(node, struct outbound, in_link);
    return NULL;
}

/* A peer that has come back may have several inbounds, and any will do to read it by. */
static void pair_up(struct local *local, struct local_name name)
{
    struct outbound *outbound = outbound_to(local, name);
    if (!outbound)
        return;
    outbound->inbound = NULL;
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): what was freed had left the list
    list_each (node, &local->inbounds) {
        struct inbound *inbound = container_of(node, struct inbound, in_link);
        if (inbound->segment && is_same_name(inbound->name, name))
            outbound->inbound = inbound;
    }
}

int local_resolve(struct link *link, const struct link_peer *peer, uint64_t *address)
{
    struct local *local = local_of(link);
    struct local_name wanted = {0};
    memcpy(&wanted, peer->name, min_u64(peer->name_size, sizeof wanted));
    struct outbound *outbound = outbound_to(local, wanted);
    if (!outbound) {
        if ((outbound = malloc(sizeof *outbound)) == NULL)
            return fail_plainly(&link->trouble, PARCEL_ENOMEM);
        *outbound = (struct outbound){.socket = -1, .name = wanted, .local = local};
        list_init(&outbound->in_reading);
        list_init(&outbound->bounced);
        list_append(&local->outbounds, &outbound->in_link);
        pair_up(local, wanted);
    }
    outbound->users++;
    *address = (uintptr_t)outbound;
    return 0;
}

void connections_destroy_outbound(struct outbound *outbound)
{
    outbound->local->last_told = NULL;
    outbound->local->wide_count -= outbound->is_wide;
    if (outbound->segment)
        munmap(outbound->segment, sizeof *outbound->segment);
    hang_up(outbound->socket);
    list_remove(&outbound->in_reading);
    list_remove(&outbound->in_link);
    free(outbound);
}

static bool say_hello(const struct local *local, const struct outbound *outbound, int file)
{
    const struct local_request *request = &local->request;
    struct hello hello = {local->name, outbound->name.secret, (uintptr_t)request->pool_base,
                          request->pool_size, local->pid};
    int files[] = {file, request->pool_file};
    size_t files_size = (request->pool_file < 0 ? 1 : 2) * sizeof(int);
    union files_message control;
    memset(&control, 0, sizeof control);
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(files_size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.header), files, files_size);
    struct msghdr message = {.msg_iov = &(struct iovec){&hello, sizeof hello},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_SPACE(files_size)};
    return sendmsg(outbound->socket, &message, MSG_NOSIGNAL) == sizeof hello;
}

static bool connect_to(struct outbound *outbound)
{
    struct sockaddr_un address;
    socklen_t size = socket_address(outbound->name, &address);
    outbound->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (outbound->socket < 0 || connect(outbound->socket, (struct sockaddr *)&address, size) != 0)
        return false;
    /* Another user may have taken the name of a peer that has gone. */
    bool is_ours = pid_behind(outbound->socket) >= 0;
    errno = ECONNREFUSED;
    return is_ours;
}

int connections_dial(struct local *local, struct outbound *outbound)
{
    int file = -1;
    struct segment *segment =
        connect_to(outbound) ? shared_file_create("parcel-ring", sizeof *segment, &file) : NULL;
    bool is_made = segment && say_hello(local, outbound, file);
    int cause = errno;
    close_if_open(file);
    if (is_made) {
        outbound->segment = segment;
        return 0;
    }
    if (segment)
        munmap(segment, sizeof *segment);
    close_if_open(outbound->socket);
    outbound->socket = -1;
    /* Whether a peer that refuses has died or left is for its liveness connection to say. */
    if (cause == EAGAIN || cause == ECONNREFUSED || cause == EPIPE || cause == ETOOMANYREFS)
        return PARCEL_EAGAIN;
    if (outbound->short_since == 0)
        outbound->short_since = clock_now();
    if (clock_now() - outbound->short_since < TIME_FOR_A_SHORTAGE)
        return PARCEL_EAGAIN;
    errno = cause;
    return fail_errno(&local->link.trouble, PARCEL_ESYSTEM, "cannot make a same-host ring for it");
}

void connections_ring_slowly(const struct outbound *outbound)
{
    atomic_store_explicit(&outbound->local->link.has_woken_a_peer, true, memory_order_relaxed);
    /* A socket too full for this byte has others in it. */
    if (atomic_exchange(&outbound->segment->wants_bell, 0) &&
        send(outbound->socket, "", 1, MSG_NOSIGNAL) < 0 && errno != EAGAIN && errno != EPIPE)
        atomic_store(&outbound->segment->wants_bell, 1); /* for the next packet or probe */
}

/* ---- Inbound ---- */

bool connections_ask_for_bell(struct inbound *inbound)
{
    if (next_mark(inbound))
        return false;
    atomic_store_explicit(&inbound->segment->wants_bell, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst); /* pairs with connections_ring_if_wanted */
    return !next_mark(inbound) && !serving_is_wanted(inbound) && !inbound->has_hung_up;
}

static void heat(struct local *local, struct inbound *inbound)
{
    local->hot_count += !list_linked(&inbound->in_hot);
    list_append_once(&local->hot, &inbound->in_hot);
}

static void cool(struct local *local, struct inbound *inbound)
{
    local->hot_count -= list_linked(&inbound->in_hot);
    list_remove(&inbound->in_hot);
}

void connections_drop(struct local *local, struct inbound *inbound)
{
    list_remove(&inbound->in_link);
    pair_up(local, inbound->name);
    if (inbound->filling)
        local_give_buffer(local, inbound->filling);
    if (inbound->segment)
        munmap(inbound->segment, sizeof *inbound->segment);
    if (inbound->pool)
        munmap(without_const(inbound->pool), inbound->pool_size);
    watch(local, EPOLL_CTL_DEL, inbound->socket, 0, NULL);
    hang_up(inbound->socket);
    cool(local, inbound);
    local->inbound_count--;
    free(inbound);
}

/* A file that could shrink would let the peer crash us. */
static void *map_safely(int file, size_t size, int protection)
{
    struct stat facts;
    int seals = fcntl(file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file, &facts) != 0 ||
        (uint64_t)facts.st_size < size)
        return NULL;
    void *memory = mmap(NULL, size, protection, MAP_SHARED, file, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static bool take_hello(struct local *local, struct inbound *inbound, const struct hello *hello,
                       const int files[2])
{
    if (hello->your_secret != local->name.secret ||
        (inbound->segment = map_safely(files[0], sizeof(struct segment), PROT_READ | PROT_WRITE)) ==
            NULL)
        return false;
    inbound->name = hello->from;
    inbound->shares_pids = inbound->pid == hello->pid;
    inbound->pid = local->request.may_use_cma ? inbound->pid : 0;
    inbound->pool = map_safely(files[1], hello->pool_size, PROT_READ);
    inbound->pool_address = hello->pool_address;
    inbound->pool_size = inbound->pool ? hello->pool_size : 0;
    pair_up(local, inbound->name);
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
    int files[2] = {-1, -1};
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS)
        memcpy(files, CMSG_DATA(&control.header),
               min_u64(header->cmsg_len - CMSG_LEN(0), sizeof files));
    bool is_short = message.msg_flags & MSG_CTRUNC && files[1] < 0;
    errno = 0;
    bool is_taken = !is_short && got == sizeof hello && take_hello(local, inbound, &hello, files);
    is_short |= !is_taken && errno == ENOMEM;
    local->is_short |= is_short;
    close_if_open(files[0]);
    close_if_open(files[1]);
    return is_taken || is_short;
}

static void hear(struct local *local, struct inbound *inbound)
{
    unsigned char bells[256];
    if (!inbound->segment && !hear_hello(local, inbound)) {
        connections_drop(local, inbound);
        return;
    }
    if (!inbound->segment)
        return;
    ssize_t got;
    while ((got = recv(inbound->socket, bells, sizeof bells, 0)) > 0)
        continue;
    inbound->has_hung_up = got == 0 || errno != EAGAIN;
    inbound->cells_at_last_look = inbound->cells_taken - 1;
    heat(local, inbound);
}

static void accept_connections(struct local *local)
{
    struct inbound *inbound = NULL;
    for (int socket;
         (inbound = malloc(sizeof *inbound)) != NULL &&
         (socket = accept4(local->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;) {
        *inbound = (struct inbound){.socket = socket, .pid = pid_behind(socket)};
        list_init(&inbound->in_hot);
        list_append(&local->inbounds, &inbound->in_link);
        local->inbound_count++;
        if (inbound->pid >= 0 && watch(local, EPOLL_CTL_ADD, socket, EPOLLIN | EPOLLET, inbound))
            hear(local, inbound);
        else
            connections_drop(local, inbound);
    }
    local->is_short |= errno != EAGAIN;
    free(inbound);
}

static void try_sockets_again(struct local *local)
{
    local->is_short = false;
    list_each (node, &local->inbounds)
        if (!container_of(node, struct inbound, in_link)->segment)
            hear(local, container_of(node, struct inbound, in_link));
    accept_connections(local);
    local->link.is_disarmed = true;
}

static void cool_the_quiet(struct local *local)
{
    local->cooled_at = local->looked_at;
    list_each (node, &local->hot) {
        struct inbound *inbound = container_of(node, struct inbound, in_hot);
        if (local->hot_count > ALWAYS_HOT && inbound->cells_taken == inbound->cells_at_last_look &&
            connections_ask_for_bell(inbound))
            cool(local, inbound);
        inbound->cells_at_last_look = inbound->cells_taken;
    }
}

void connections_look(struct local *local)
{
    struct epoll_event events[EVENTS_PER_LOOK];
    int count = epoll_wait(local->link.descriptor, events, EVENTS_PER_LOOK, 0);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            hear(local, events[i].data.ptr);
        else
            accept_connections(local);
    }
    /* A thread that is asleep was meant to get those. */
    local->link.is_disarmed |= count > 0;
    uint64_t now = clock_roughly_now();
    if (local->is_short && now != local->looked_at)
        try_sockets_again(local);
    local->looked_at = now;
    if (now - local->cooled_at >= TIME_TO_COOL)
        cool_the_quiet(local);
    local->polls_until_look = count == EVENTS_PER_LOOK                  ? 1
                              : local->hot_count < local->inbound_count ? POLLS_PER_LOOK_WITH_COLD
                                                                        : POLLS_PER_LOOK;
}

void connections_close(struct local *local)
{
    list_each (node, &local->inbounds)
        connections_drop(local, container_of(node, struct inbound, in_link));
    list_each (node, &local->outbounds)
        connections_destroy_outbound(container_of(node, struct outbound, in_link));
    hang_up(local->listener);
    close_if_open(local->link.descriptor);
}
