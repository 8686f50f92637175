/* Asks a UNIX socket itself, and looks a TCP connection up in the kernel's table. */
#include "base/socket_user.h"

#include "base/files.h"
#include "base/hash.h"
#include "base/host.h"
#include "base/net.h"
#include "base/text.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <stdlib.h>
#include <string.h>

/* False unless it is an IP address. A listener on [::] sees an IPv4 client at ::ffff:a.b.c.d. */
static bool read_end(int socket, bool is_far, union net_address *end)
{
    socklen_t size = sizeof *end;
    *end = (union net_address){.v6 = {0}};
    int result =
        is_far ? getpeername(socket, &end->any, &size) : getsockname(socket, &end->any, &size);
    if (end->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&end->v6.sin6_addr))
        end->v4 = (struct sockaddr_in){AF_INET, end->v6.sin6_port,
                                       .sin_addr = {end->v6.sin6_addr.s6_addr32[3]}};
    return result == 0 && end->any.sa_family != AF_UNIX;
}

static void copy_host(uint32_t words[4], const union net_address *address)
{
    if (address->any.sa_family == AF_INET)
        words[0] = address->v4.sin_addr.s_addr;
    else
        memcpy(words, &address->v6.sin6_addr, sizeof address->v6.sin6_addr);
}

/* See sock_diag(7). With no such connection, the kernel answers with a listener on that port; and a
 * socket that its process has closed has no inode, and seems to be root's. */
static bool look_up(const union net_address *far, const union net_address *near, uid_t *user)
{
    struct {
        struct nlmsghdr head;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0},
                 {.sdiag_family = (uint8_t)far->any.sa_family,
                  .sdiag_protocol = IPPROTO_TCP,
                  .id = {.idiag_sport = far->v4.sin_port,
                         .idiag_dport = near->v4.sin_port,
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    struct {
        struct nlmsghdr head;
        struct inet_diag_msg body;
    } answer = {0};
    copy_host(request.body.id.idiag_src, far);
    copy_host(request.body.id.idiag_dst, near);
    int kernel = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    bool is_found = kernel >= 0 && send(kernel, &request, sizeof request, 0) > 0 &&
                    recv(kernel, &answer, sizeof answer, MSG_DONTWAIT) == sizeof answer &&
                    answer.head.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                    answer.body.id.idiag_dport == near->v4.sin_port && answer.body.idiag_inode != 0;
    close_if_open(kernel);
    *user = answer.body.idiag_uid;
    return is_found;
}

static struct words name_in_table(const union net_address *address, bool is_of_ipv6)
{
    struct words name;
    uint32_t words[4] = {0, 0, htonl(0xffff), address->v4.sin_addr.s_addr};
    unsigned port = ntohs(address->v4.sin_port);
    if (address->any.sa_family == AF_INET6)
        copy_host(words, address);
    if (is_of_ipv6)
        snprintf(name.text, sizeof name.text, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2],
                 words[3], port);
    else
        snprintf(name.text, sizeof name.text, "%08X:%04X", words[3], port);
    return name;
}

/* Slow, but a look-up misses a socket that is bound to a device, and any user can bind one. */
static int search_table(bool is_of_ipv6, const union net_address *far,
                        const union net_address *near, uid_t *user)
{
    char line[256];
    char ends[96];
    char fields[2][24];
    int result = ENOENT;
    FILE *table =
        fopen(is_of_ipv6 ? "/proc/thread-self/net/tcp6" : "/proc/thread-self/net/tcp", "re");
    if (!table)
        return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? errno : ENOENT;
    snprintf(ends, sizeof ends, ": %s %s ", name_in_table(far, is_of_ipv6).text,
             name_in_table(near, is_of_ipv6).text);
    while (result != 0 && fgets(line, sizeof line, table)) {
        const char *row = strstr(line, ends);
        if (row &&
            sscanf(row + strlen(ends), "%*s %*s %*s %*s %23s %*s %23s", fields[0], fields[1]) ==
                2 &&
            strcmp(fields[1], "0") != 0) {
            *user = (uid_t)strtoul(fields[0], NULL, 10);
            result = 0;
        }
    }
    fclose(table);
    return result;
}

static int find_tcp_user(int socket, uid_t *user)
{
    union net_address far;
    union net_address near;
    if (!read_end(socket, true, &far) || !read_end(socket, false, &near))
        return ENOENT;
    if (look_up(&far, &near, user))
        return 0;
    if (!net_is_loopback(&far) && !net_is_own(&far))
        return errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM ? errno
                                                                                         : EREMOTE;
    int result = far.any.sa_family == AF_INET ? search_table(false, &far, &near, user) : ENOENT;
    return result == ENOENT ? search_table(true, &far, &near, user) : result;
}

int socket_peer_user(int socket, uid_t *user)
{
    int family = AF_UNSPEC;
    struct ucred peer;
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    if (family != AF_UNIX)
        return find_tcp_user(socket, user);
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0)
        return ENOENT;
    *user = peer.uid;
    return 0;
}

bool socket_peer_is_our_user(int socket)
{
    uid_t user = 0;
    return socket_peer_user(socket, &user) == 0 && (user == 0 || host_is_our_user(user));
}

uint64_t socket_end_id(int socket, bool is_far)
{
    union net_address end;
    uint32_t host[4] = {0};
    if (!read_end(socket, is_far, &end))
        return 0;
    copy_host(host, &end);
    return hash_pair(hash_bytes(host, sizeof host), end.v4.sin_port);
}
