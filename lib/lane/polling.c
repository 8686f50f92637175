/* Polls a lane's links, and paces the fabric's polls. */
#include "lane/polling.h"

enum { PASSES_TO_FALL_QUIET = 2048, PASSES_PER_UNUSED_POLL = 4096 };
#define FABRIC_PAUSE (2 * MICROSECOND)

static inline int poll_link(struct lane *lane, struct link *link, struct link_event *events)
{
    int count = link->methods->poll(link, events, EVENTS_PER_POLL);
    if (count > 0)
        lane_count_progress(lane);
    return count;
}

int lane_poll_self(struct lane *lane, struct link_event *events)
{
    struct link *self = lane->endpoints[TRANSPORT_SELF].link;
    return likely(self->has_nothing) ? 0 : poll_link(lane, self, events);
}

static bool is_fabric_due(const struct lane *lane, bool pauses)
{
    if (lane->clock_is_stale)
        return true;
    /* Even a fabric that no peer uses must turn strangers away, or it would keep us awake. */
    if (!peers_need_fabric(lane->context->peers))
        return lane_pass(lane) % PASSES_PER_UNUSED_POLL == 0;
    return !pauses || lane_now(lane) >= lane->fabric_due_at;
}

int lane_poll_second_link(struct lane *lane, struct link_event *events)
{
    struct link *fabric = lane->endpoints[TRANSPORT_FABRIC].link;
    if (!fabric || !lane->endpoints[TRANSPORT_LOCAL].link)
        return 0;
    bool pauses = lane_pass(lane) < lane->local_busy_until;
    if (!is_fabric_due(lane, pauses))
        return 0;
    int count = poll_link(lane, fabric, events);
    lane->fabric_due_at = pauses && count == 0 ? lane_now(lane) + FABRIC_PAUSE : 0;
    return count;
}

int lane_poll_first_link(struct lane *lane, struct link_event *events, struct endpoint **endpoint)
{
    *endpoint = &lane->endpoints[TRANSPORT_LOCAL];
    if (!(*endpoint)->link)
        *endpoint = &lane->endpoints[TRANSPORT_FABRIC];
    int count = poll_link(lane, (*endpoint)->link, events);
    if (count > 0)
        lane->local_busy_until = lane_pass(lane) + PASSES_TO_FALL_QUIET;
    return count;
}

void lane_allow_lingering(struct lane *lane)
{
    struct link *local = lane->endpoints[TRANSPORT_LOCAL].link;
    if (local && lane_pass(lane) < lane->local_busy_until)
        local->may_linger = !lane_has_work(lane) &&
                            (lane->fabric_due_at != 0 || !peers_need_fabric(lane->context->peers));
}
