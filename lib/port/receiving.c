/* The public functions that read, keep and answer a received parcel. */
#include "base/error.h"
#include "port/port.h"

parcel_peer parcel_source(const parcel *p)
{
    return p->source;
}

parcel_action parcel_action_of(const parcel *p)
{
    return p->record.action;
}

uint32_t parcel_channel(const parcel *p)
{
    return p->channel;
}

const void *parcel_body(const parcel *p)
{
    return p->record.body;
}

size_t parcel_body_size(const parcel *p)
{
    return p->record.body_size;
}

size_t parcel_chunk_count(const parcel *p)
{
    return p->record.chunk_count;
}

const parcel_chunk *parcel_chunks(const parcel *p)
{
    return p->chunks;
}

/* ---- Keeping ---- */

/* NULL if memory is short. Each handle to a bare body is a copy of its own. */
static parcel *make_lasting(parcel *p)
{
    if (p->record.flags != 0)
        return parcel_make_lasting(p, true) ? p : NULL;
    parcel *copy = cache_take(&p->lane->cache, sizeof *copy);
    if (!copy || !parcel_make_lasting(memcpy(copy, p, offsetof(parcel, ordinal)), false)) {
        cache_give(&p->lane->cache, copy);
        return NULL;
    }
    atomic_init(&copy->holds, 0); /* its stream has none */
    return copy;
}

parcel *parcel_keep(parcel *p)
{
    struct lane *lane = p->lane;
    if (!lane) {
        p->holds++;
        return p;
    }
    lane_lock(lane);
    parcel *kept = p->is_lasting ? p : make_lasting(p);
    if (kept) {
        kept->holds++;
        lane->counters.of[PARCELS_KEPT]++;
    }
    if (kept && kept->handles++ == 0) {
        list_append(&lane->kept, &kept->in_order);
        if (kept->stream) {
            stream_begin_work(kept->stream);
            parcel_spare_credit(kept);
        }
    }
    lane_unlock(lane);
    return kept;
}

void parcel_detach(parcel *kept)
{
    struct lane *lane = kept->is_lasting ? kept->lane : NULL;
    if (!lane)
        return;
    lane_lock(lane);
    if (kept->handles > 0 && kept->stream) {
        stream_end_work(kept->stream);
        parcel_cut_off(kept);
    }
    lane_tell_idle_waiters(lane);
    lane_unlock(lane);
}

void parcel_release(parcel *kept)
{
    if (!kept)
        return;
    struct lane *lane = kept->lane;
    if (!lane) {
        parcel_drop(kept);
        return;
    }
    lane_lock(lane);
    assert(kept->is_lasting && kept->handles > 0 &&
           "only a handle from parcel_keep can be released");
    if (--kept->handles == 0) {
        list_remove(&kept->in_order);
        if (kept->stream)
            stream_end_work(kept->stream);
    }
    lane->counters.of[PARCELS_KEPT]--;
    parcel_drop(kept);
    lane_tell_idle_waiters(lane);
    lane_unlock(lane);
}

/* ---- Replying ---- */

bool parcel_wants_reply(parcel *p)
{
    struct lane *lane = p->lane;
    if (!lane)
        return false;
    lane_lock(lane);
    bool wants_reply = p->owes_reply;
    lane_unlock(lane);
    return wants_reply;
}

static int answer(parcel *request, const parcel_message *reply, enum wire_reply_action action,
                  parcel_error *error)
{
    struct lane *lane = request->lane;
    if (!lane)
        return fail(error, PARCEL_ESTATE, "the parcel's port has closed");
    lane_lock(lane);
    int status = call_reply(request, reply, action, error);
    lane_unlock(lane);
    return status;
}

int parcel_reply(parcel *request, const parcel_message *reply, parcel_error *error)
{
    return answer(request, reply, WIRE_REPLY, error);
}

int port_reply_error(parcel *request, int32_t code, const char *text)
{
    struct {
        int32_t code;
        char text[sizeof((parcel_error *)NULL)->text];
    } body = {.code = code};
    size_t length = strnlen(text, sizeof body.text);
    memcpy(body.text, text, length);
    parcel_message reply = {.body = &body, .body_size = sizeof code + length};
    return answer(request, &reply, WIRE_REPLY_ERROR, NULL);
}

int parcel_reply_error(parcel *request, const char *text)
{
    return port_reply_error(request, PARCEL_EREMOTE, text);
}
