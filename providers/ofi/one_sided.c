/* The connections that puts and gets take.
 *
 * A target takes back the keys that a peer has by closing that peer's connection, and beginning a
 * new epoch. It accepts only a dialler that names the present one, so no old key ever reaches it.
 */
#include "base/clock.h"
#include "base/error.h"
#include "ofi/connections.h"

/* A target that is out of descriptors never answers. */
#define LONGEST_DIAL (5 * SECOND)

static void close_outgoing(struct ofi_link *ofi, struct one_sided *way)
{
    cm_close(ofi, &way->outgoing);
    way->state = ONE_SIDED_IDLE;
    way->has_read = false;
}

static void end_outgoing(struct ofi_link *ofi, struct one_sided *way)
{
    if (way->state != ONE_SIDED_ENDING && cm_may_close_now(ofi, way->outgoing, way->has_read))
        close_outgoing(ofi, way);
    else
        way->state = ONE_SIDED_ENDING;
}

static uint16_t cut_short(uint32_t epoch)
{
    return (uint16_t)(epoch % UINT16_MAX + 1);
}

int cm_reach(struct ofi_link *ofi, struct ofi_connection *connection, uint32_t epoch)
{
    struct one_sided *way = &connection->one_sided;
    bool is_new = epoch > way->outgoing_epoch && !connection->is_abandoned;
    if (likely(way->state == ONE_SIDED_READY && epoch == way->outgoing_epoch))
        return 0;
    if (way->outgoing &&
        (is_new || (way->state == ONE_SIDED_DIALLING && clock_now() > way->give_up_at)))
        end_outgoing(ofi, way);
    if (is_new && !way->outgoing) {
        way->outgoing_epoch = epoch;
        way->give_up_at = clock_now() + LONGEST_DIAL;
        if (cm_dial(ofi, connection, cut_short(epoch), &way->outgoing) == 0)
            way->state = ONE_SIDED_DIALLING;
    }
    if (epoch == way->outgoing_epoch ? way->state == ONE_SIDED_DIALLING : is_new)
        return PARCEL_EAGAIN;
    return fail(&ofi->link.trouble, PARCEL_EFABRIC, "%s takes no puts or gets with this key",
                net_print(&connection->name).text);
}

/* A queue pair fails all that follows an error, and libfabric 1.17 reports no FI_SHUTDOWN. */
void cm_take_failed_op(struct ofi_link *ofi, const struct link_op *op)
{
    struct one_sided *way = &cm_connection(op->address)->one_sided;
    if (way->outgoing && op->epoch == way->outgoing_epoch)
        end_outgoing(ofi, way);
}

void cm_begin_epoch(struct link *link, uint64_t address, uint32_t epoch)
{
    struct one_sided *way = &cm_connection(address)->one_sided;
    cm_close(ofi_link_of(link), &way->incoming);
    way->incoming_epoch = cut_short(epoch);
}

void one_sided_answer(struct ofi_link *ofi, struct ofi_connection *connection, uint16_t epoch,
                      struct fi_info *info)
{
    struct one_sided *way = &connection->one_sided;
    if (connection->is_abandoned || epoch != way->incoming_epoch) {
        cm_turn_away(ofi, info);
        return;
    }
    cm_close(ofi, &way->incoming);
    cm_accept(ofi, connection, info, &way->incoming);
}

bool one_sided_take_event(struct ofi_link *ofi, struct one_sided *way, const struct fid *ep,
                          bool has_connected)
{
    bool is_incoming = way->incoming && ep == &way->incoming->fid;
    bool is_outgoing = way->outgoing && ep == &way->outgoing->fid;
    if (is_incoming && !has_connected)
        cm_close(ofi, &way->incoming);
    if (is_outgoing && has_connected && way->state == ONE_SIDED_DIALLING)
        way->state = ONE_SIDED_READY;
    if (is_outgoing && !has_connected)
        close_outgoing(ofi, way);
    return is_incoming || is_outgoing;
}

void one_sided_abandon(struct ofi_link *ofi, struct one_sided *way)
{
    cm_close(ofi, &way->incoming);
    if (way->outgoing)
        end_outgoing(ofi, way);
}
