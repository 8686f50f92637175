/* Finds members, and a store, that have fallen silent. A port watches only those that it talks to.
 *
 * Whichever member's timer runs out first raises the flow's tick, and every member answers it, in a
 * key that nobody watches. The one that raised it looks for those that are a peer_timeout behind.
 * Ticks and not seconds are counted, so that a pause of the judge or the store blames nobody. */
#include "base/error.h"
#include "base/text.h"
#include "layers/flow/producer.h"

#include <inttypes.h>
#include <stdlib.h>

static struct store_key answer_key(const parcel_flow *flow, const char *id)
{
    struct store_key key;
    snprintf(key.text, sizeof key.text, "flow/%s,ticks/%s", flow->name, id);
    return key;
}

int pulse_timeout(const parcel_flow *flow)
{
    return flow->peer_timeout ? (int)(flow->peer_timeout / TICKS_PER_TIMEOUT / MILLISECOND) + 1
                              : PARCEL_FOREVER;
}

int pulse_note_answer(parcel_flow *flow, int status, parcel_error *error)
{
    if (status != PARCEL_ETIMEDOUT)
        flow->unanswered = 0;
    else if (++flow->unanswered >= TICKS_PER_TIMEOUT)
        return fail(error, PARCEL_ESTORE,
                    "the store is lost: it has been silent for %s (peer_timeout)",
                    text_of_duration(flow->peer_timeout).text);
    return status == PARCEL_ETIMEDOUT || status == PARCEL_EDIFFERS ? 0 : status;
}

int pulse_begin(parcel_flow *flow, uint64_t deadline, parcel_error *error)
{
    void *tick = NULL;
    int status = parcel_store_get(flow->store, flow_key(flow, "tick").text, &tick, NULL,
                                  milliseconds_until(deadline), error);
    if (status == 0 || status == PARCEL_ENOENT)
        status = parcel_store_claim(flow->store, answer_key(flow, flow->id).text, tick ? tick : "0",
                                    tick ? strlen(tick) : 1, milliseconds_until(deadline), error);
    free(tick);
    return status;
}

struct roll_call {
    parcel_flow *flow;
    uint64_t tick;
};

static void judge(const char *key, const void *value, size_t size, void *arg)
{
    const struct roll_call *call = arg;
    const char *id = strrchr(key, '/') + 1;
    (void)size;
    if (parse_number(value) + TICKS_PER_TIMEOUT >= call->tick)
        return;
    flow_lock(call->flow);
    if (!member_has(&call->flow->table, id, FACT_SILENT))
        flow_record(call->flow, "", "facts/%s/%d", id, FACT_SILENT);
    flow_unlock(call->flow);
}

int pulse_poll(parcel_flow *flow, struct pulse *pulse, parcel_error *error)
{
    int timeout_ms = pulse_timeout(flow);
    int status = 0;
    char text[24];
    flow_lock(flow);
    uint64_t tick = table_number(&flow->table, "tick");
    bool is_silent = member_has(&flow->table, flow->id, FACT_SILENT);
    if (is_silent)
        ending_restore(flow);
    flow_unlock(flow);
    if (tick != pulse->tick || pulse->next_tick_at == 0) {
        *pulse = (struct pulse){tick, deadline_after(timeout_ms)};
        snprintf(text, sizeof text, "%" PRIu64, tick);
        status = flow_write(flow, answer_key(flow, flow->id), text, pulse->next_tick_at, error);
    } else if (is_silent) {
        status = flow_write(flow, flow_key(flow, "facts/%s/%d", flow->id, FACT_SILENT), NULL,
                            deadline_after(timeout_ms), error);
    } else if (clock_now() < pulse->next_tick_at) {
        return 0;
    } else {
        pulse->next_tick_at = deadline_after(timeout_ms);
        if ((status = flow_raise(flow, "tick", tick, timeout_ms, error)) == 0)
            status = parcel_store_list(flow->store, answer_key(flow, "").text, judge,
                                       &(struct roll_call){flow, tick + 1}, timeout_ms, error);
    }
    return pulse_note_answer(flow, status, error);
}
