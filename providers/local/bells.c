/* Doorbells. A link polls only its busy inbounds, and none while it sleeps. The producers of the
 * others ring its one bell, a datagram socket, and it then looks to see who has. */

#include "base/clock.h"
#include "base/files.h"
#include "base/fork.h"
#include "local/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

enum { ALWAYS_HOT = 4 }; /* so few cost less to poll than a doorbell does to ring */
enum { RINGS_PER_ANSWER = 1024 };

#define TIME_TO_COOL (4 * MILLISECOND)
/* A producer may have missed our request while its own packet was still in its store buffer. So we
 * look once more after this long, which is hundreds of times what any store takes to show. */
#define TIME_FOR_A_STORE (50 * MICROSECOND)

socklen_t local_socket_address(const char *kind, struct local_name name,
                               struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                          "parcel-%s-%016" PRIx64, kind, name.socket);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

/* Unread rings are charged to our socket, and may fill it. An empty connection wakes a peer too. */
static bool ring_by_connecting(const struct outbound *outbound)
{
    struct sockaddr_un address;
    socklen_t size = local_socket_address("link", outbound->name, &address);
    int dialler = socket_closed_on_fork(AF_UNIX, SOCK_STREAM);
    bool has_rung = dialler >= 0 && connect(dialler, (struct sockaddr *)&address, size) == 0;
    close_if_open(dialler);
    return has_rung;
}

void bells_ring(const struct outbound *outbound)
{
    struct sockaddr_un address;
    atomic_store_explicit(&outbound->local->link.has_woken_a_peer, true, memory_order_relaxed);
    if (!atomic_exchange(&outbound->segment->wants_bell, 0))
        return;
    struct bell_page *page = outbound->inbound ? outbound->inbound->bell_page : NULL;
    uint64_t answers = page ? page->answers : 0;
    if (page && page->rung_at == answers)
        return;
    socklen_t size = local_socket_address("bell", outbound->name, &address);
    if (sendto(outbound->local->bell, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&address, size) < 0 &&
        errno != ECONNREFUSED && !ring_by_connecting(outbound))
        atomic_store(&outbound->segment->wants_bell, 1); /* for the next packet or probe */
    else if (page)
        page->rung_at = answers; /* only now, since a producer may die at any moment */
}

void bells_forget(struct local *local, struct inbound *inbound)
{
    local->hot_count -= inbound->is_hot;
    inbound->is_hot = false;
    list_remove(&inbound->in_polled);
}

void bells_heat(struct local *local, struct inbound *inbound)
{
    bells_forget(local, inbound);
    list_append(&local->hot, &inbound->in_polled);
    local->hot_count++;
    inbound->is_hot = true;
    inbound->cells_at_last_look = inbound->cells_taken - 1;
}

void bells_answer(struct local *local)
{
    for (int count = 0; count < RINGS_PER_ANSWER && recv(local->bell, &(char){0}, 1, 0) >= 0;)
        count++;
    local->bell_page->answers++;
    list_each (struct inbound, inbound, &local->cold, in_polled)
        if (!atomic_load(&inbound->segment->wants_bell) || ring_has_work(inbound))
            bells_heat(local, inbound);
}

/* Returns whether the producer can be trusted to have seen the request by `now`. */
static bool ask_for_bell(struct inbound *inbound, uint64_t now)
{
    if (!atomic_load(&inbound->segment->wants_bell)) {
        atomic_store(&inbound->segment->wants_bell, 1);
        inbound->bell_asked_at = clock_now();
    }
    return now >= inbound->bell_asked_at + TIME_FOR_A_STORE;
}

void bells_cool_the_quiet(struct local *local)
{
    if (local->looked_at - local->cooled_at < TIME_TO_COOL)
        return;
    local->cooled_at = local->looked_at;
    list_each (struct inbound, inbound, &local->hot, in_polled) {
        if (local->hot_count > ALWAYS_HOT && inbound->cells_taken == inbound->cells_at_last_look &&
            ask_for_bell(inbound, local->looked_at) && !ring_has_work(inbound)) {
            bells_forget(local, inbound);
            list_append(&local->cold, &inbound->in_polled);
        }
        inbound->cells_at_last_look = inbound->cells_taken;
    }
}

bool bells_arm(struct local *local)
{
    uint64_t now = clock_now();
    list_each (struct inbound, inbound, &local->hot, in_polled) {
        if (ring_has_work(inbound))
            return false;
        local->link.needs_naps |= !ask_for_bell(inbound, now);
    }
    return true;
}
