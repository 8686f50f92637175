/* Addresses, and the sockets made for them. */
#include "base/net.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/hash.h"
#include "base/text.h"

#include <errno.h>
#include <locale.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

bool net_parse_port_range(const char *text, struct port_range *range)
{
    char trimmed[64];
    uint64_t low = 0;
    uint64_t high = 0;
    if (!text_trim(text, trimmed, sizeof trimmed))
        return false;
    char *separator = strpbrk(trimmed, "-:");
    bool is_any = text_is_word(trimmed, "any");
    if (separator)
        *separator = '\0';
    if (!is_any && !(text_parse_count(trimmed, &low) &&
                     text_parse_count(separator ? separator + 1 : trimmed, &high) && low > 0 &&
                     low <= high && high <= UINT16_MAX))
        return false;
    *range = (struct port_range){(uint16_t)low, (uint16_t)high};
    return true;
}

/* What could never be a name is not worth waiting for. */
static bool could_be_name(const char *host)
{
    return host[strspn(host, "0123456789.")] != '\0' && !strpbrk(host, ":/%@[] \t");
}

/* glibc matches the names in /etc/hosts by the case rules of the thread's locale. */
static int look_up_in_c_locale(const char *host, struct addrinfo **found)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                             .ai_flags = could_be_name(host) ? 0 : AI_NUMERICHOST};
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    locale_t before = uselocale(plain);
    errno = 0;
    int result = getaddrinfo(host, NULL, &hints, found);
    int cause = errno;
    uselocale(before);
    if (plain)
        freelocale(plain);
    errno = cause;
    return result;
}

static int explain_failed_look_up(const char *host, int result, parcel_error *error)
{
    const char *scope = strchr(host, '%');
    if (errno == EMFILE || errno == ENFILE || result == EAI_MEMORY)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot look up a host's name");
    if (scope && if_nametoindex(scope + 1) == 0)
        return fail(error, PARCEL_EINVAL,
                    "the link-local address \"%.100s\" names an interface that this host lacks",
                    host);
    return fail(error, could_be_name(host) ? PARCEL_EAGAIN : PARCEL_EINVAL,
                "cannot find host \"%.100s\": %s", host, gai_strerror(result));
}

bool net_split(const char *text, char host[NI_MAXHOST], uint16_t *port)
{
    char *colon = text_trim(text, host, NI_MAXHOST) ? strrchr(host, ':') : NULL;
    uint64_t number = 0;
    if (!colon || colon == host || !text_parse_count(colon + 1, &number) || number > UINT16_MAX ||
        (host[0] == '[' ? colon[-1] != ']' : strchr(host, ':') != colon))
        return false;
    colon[host[0] == '[' ? -1 : 0] = '\0';
    if (host[0] == '[')
        memmove(host, host + 1, strlen(host));
    *port = (uint16_t)number;
    return true;
}

int net_resolve(const char *text, union net_address *address, parcel_error *error)
{
    char host[NI_MAXHOST];
    uint16_t port = 0;
    if (!net_split(text, host, &port))
        return fail(error, PARCEL_EINVAL,
                    "\"%.100s\" is not an address: write host:port, or [IPv6]:port", text);
    struct addrinfo *found = NULL;
    int result = look_up_in_c_locale(host, &found);
    if (result != 0)
        return explain_failed_look_up(host, result, error);
    /* Both ends must make the same of a name that has addresses of both families. */
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    *address = (union net_address){.v6 = {0}};
    memcpy(address, chosen->ai_addr, min_u64(chosen->ai_addrlen, sizeof *address));
    freeaddrinfo(found);
    address->v4.sin_port = htons(port); /* in the same place for both families */
    if (net_is_link_local(address) && address->v6.sin6_scope_id == 0)
        return fail(
            error, PARCEL_EINVAL,
            "\"%.100s\" is link-local, so it needs an interface, as in [fe80::1%%eth0]:7000", text);
    return 0;
}

int net_parse(const char *text, union net_address *address, parcel_error *error)
{
    if (net_resolve(text, address, error) == 0)
        return 0;
    if (error)
        error->code = PARCEL_EINVAL;
    return PARCEL_EINVAL;
}

socklen_t net_size(const union net_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

struct net_text net_print(const union net_address *address)
{
    char host[INET6_ADDRSTRLEN + 20] = "?";
    struct net_text printed;
    bool is_v6 = address->any.sa_family == AF_INET6;
    getnameinfo(&address->any, net_size(address), host, sizeof host, NULL, 0, NI_NUMERICHOST);
    snprintf(printed.text, sizeof printed.text, "%s%s%s:%u", is_v6 ? "[" : "", host,
             is_v6 ? "]" : "", ntohs(address->v4.sin_port));
    return printed;
}

bool net_is_loopback(const union net_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool net_is_wildcard(const union net_address *address)
{
    if (address->any.sa_family == AF_INET)
        return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
    return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool net_is_beyond_loopback(const union net_address *address)
{
    return !net_is_loopback(address) && !net_is_wildcard(address);
}

bool net_is_link_local(const union net_address *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

bool net_same_host(const struct sockaddr *a, const struct sockaddr *b)
{
    const union net_address *left = (const void *)a;
    const union net_address *right = (const void *)b;
    if (a->sa_family != b->sa_family)
        return false;
    if (a->sa_family == AF_INET)
        return left->v4.sin_addr.s_addr == right->v4.sin_addr.s_addr;
    return IN6_ARE_ADDR_EQUAL(&left->v6.sin6_addr, &right->v6.sin6_addr);
}

bool net_route_to(const union net_address *far, union net_address *own)
{
    union net_address found = {.v6 = {0}};
    int probe = socket(far->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool leads_out = probe >= 0 && connect(probe, &far->any, net_size(far)) == 0 &&
                     getsockname(probe, &found.any, &(socklen_t){sizeof found}) == 0 &&
                     !net_is_loopback(&found);
    close_if_open(probe);
    found.v4.sin_port = 0;
    if (leads_out)
        *own = found;
    return leads_out;
}

bool net_is_own(const union net_address *address)
{
    union net_address any_port = {.v6 = {0}};
    memcpy(&any_port, address, net_size(address));
    any_port.v4.sin_port = 0;
    int probe = socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_own = probe >= 0 && bind(probe, &any_port.any, net_size(address)) == 0;
    close_if_open(probe);
    return is_own;
}

bool net_loopback_is_down(void)
{
    struct ifreq request = {.ifr_name = "lo"};
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_down = ioctl(probe, SIOCGIFFLAGS, &request) == 0 && !(request.ifr_flags & IFF_UP);
    close_if_open(probe);
    return is_down;
}

static void switch_option(int socket, int level, int option, bool on)
{
    setsockopt(socket, level, option, &(int){on}, sizeof(int));
}

static bool needs_port(const struct sockaddr *address)
{
    return address->sa_family != AF_UNIX &&
           ((const union net_address *)(const void *)address)->v4.sin_port == 0;
}

static int open_listener(struct sockaddr *address, socklen_t size, bool reuses_port)
{
    bool is_ip = address->sa_family != AF_UNIX;
    /* The kernel may allow the bind, and leave the failure to those who connect. */
    if (is_ip && net_is_loopback((void *)address) && net_loopback_is_down()) {
        errno = ENETDOWN;
        return -1;
    }
    int listener = socket_closed_on_fork(address->sa_family, SOCK_STREAM);
    if (listener < 0)
        return -1;
    if (address->sa_family == AF_INET6)
        switch_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, false);
    /* A restarted server must not have to wait for its old connections to time out. */
    switch_option(listener, SOL_SOCKET, SO_REUSEADDR, is_ip && reuses_port);
    if (bind(listener, address, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
        (is_ip && getsockname(listener, address, &size) != 0)) {
        close_if_open(listener);
        return -1;
    }
    /* Those connections must allow it too; but not before now, or two could draw one port. */
    switch_option(listener, SOL_SOCKET, SO_REUSEADDR, true);
    return listener;
}

int net_listen(struct sockaddr *address, socklen_t size)
{
    return open_listener(address, size, !needs_port(address));
}

/* Each search starts somewhere else, so that the ranks of a host seldom collide. The first pass
 * leaves alone any port that is bound, since its owner may be about to listen. The second takes
 * those that only old connections hold. */
int net_listen_within(struct sockaddr *address, socklen_t size, struct port_range range)
{
    if (range.low == 0 || !needs_port(address))
        return net_listen(address, size);
    union net_address *ip = (void *)address;
    uint64_t count = range.high - range.low + 1U;
    uint64_t first = hash_pair(clock_now(), (uint64_t)getpid()) % count;
    int cause = EACCES; /* if every port is privileged */
    for (uint64_t i = 0; i < 2 * count && (cause == EACCES || cause == EADDRINUSE); i++) {
        ip->v4.sin_port = htons((uint16_t)(range.low + (first + i) % count));
        int listener = open_listener(address, size, i >= count);
        if (listener >= 0)
            return listener;
        cause = errno == EACCES ? cause : errno;
    }
    ip->v4.sin_port = 0;
    errno = cause;
    return -1;
}

int net_fail_to_listen(parcel_error *error, int code, const char *doing,
                       const struct sockaddr *address, struct port_range range)
{
    int cause = errno;
    if (cause == ENETDOWN)
        return fail(error, code, "%s: the loopback interface is down (ip link set lo up)", doing);
    if (range.low == 0 && needs_port(address) && cause == EADDRINUSE)
        return fail(error, code,
                    "%s: the host has no free port (widen sysctl net.ipv4.ip_local_port_range)",
                    doing);
    if (range.low != 0 && needs_port(address) && (cause == EADDRINUSE || cause == EACCES))
        return fail(error, code, "%s: every port of port_range (%u-%u) is %s", doing, range.low,
                    range.high, cause == EACCES ? "privileged" : "in use");
    return fail_errno(error, code, doing);
}

/* A UNIX socket refuses the TCP options, and needs none. */
void net_keep_alive(int socket)
{
    static const int options[][3] = {{SOL_SOCKET, SO_KEEPALIVE, 1},
                                     {IPPROTO_TCP, TCP_NODELAY, 1},
                                     {IPPROTO_TCP, TCP_KEEPIDLE, 10},
                                     {IPPROTO_TCP, TCP_KEEPINTVL, 5},
                                     {IPPROTO_TCP, TCP_KEEPCNT, 4}};
    for (size_t i = 0; i < count_of(options); i++)
        setsockopt(socket, options[i][0], options[i][1], &options[i][2], sizeof(int));
}

static bool is_listening(int socket)
{
    int listens = 0;
    return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ==
               0 &&
           listens;
}

int net_find_socket(const union net_address *near, const union net_address *far)
{
    long limit = sysconf(_SC_OPEN_MAX);
    for (int socket = 0; socket < limit && socket < 1 << 20; socket++) {
        union net_address own = {.v6 = {0}};
        union net_address other = {.v6 = {0}};
        if (getsockname(socket, &own.any, &(socklen_t){sizeof own}) == 0 &&
            memcmp(&own, near, net_size(near)) == 0 &&
            (far ? getpeername(socket, &other.any, &(socklen_t){sizeof other}) == 0 &&
                       memcmp(&other, far, net_size(far)) == 0
                 : is_listening(socket)))
            return socket;
    }
    return -1;
}
