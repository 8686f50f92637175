/* Gives lanes to threads. */
#include "port/homes.h"

#include "base/clock.h"
#include "base/hash.h"

enum { IDLE_PASSES_PER_GLANCE = 64, PORTS_REMEMBERED = 4 };

#define TIME_UNSERVED (50 * MICROSECOND)

static _Thread_local struct {
    struct {
        const struct homes *homes;
        uint64_t at;
    } looks[PORTS_REMEMBERED]; /* at all the lanes, roughly */
    unsigned idle_passes, glances;
    unsigned number; /* + 1 */
} own __attribute__((tls_model("initial-exec")));

unsigned thread_number(void)
{
    static atomic_uint count;
    if (own.number == 0)
        own.number = ++count;
    return own.number - 1;
}

unsigned thread_hint(void)
{
    return own.number ? own.number - 1 : (unsigned)hash_pair((uintptr_t)&own, 0);
}

static const void *home_of(const struct homes *homes, unsigned lane)
{
    return atomic_load_explicit(&homes->threads[lane], memory_order_relaxed);
}

void homes_claim(struct homes *homes, unsigned lane)
{
    if (home_of(homes, lane) != &own)
        atomic_store_explicit(&homes->threads[lane], &own, memory_order_relaxed);
}

/* Threads may race here, which at worst moves a lane once more than it needed. */
static void glance(struct homes *homes, struct context *context, unsigned lane)
{
    if (home_of(homes, lane) == &own)
        return;
    uint64_t pass = lane_pass(&context->lanes[lane]);
    uint64_t now = clock_now();
    if (pass != homes->sightings[lane].pass) {
        homes->sightings[lane].since = now;
        homes->sightings[lane].pass = pass;
    } else if (now >= homes->sightings[lane].since + TIME_UNSERVED) {
        homes_claim(homes, lane);
    }
}

/* Once for each step of the coarse clock. A thread may drive several ports in turn. */
static bool is_look_due(const struct homes *homes)
{
    uint64_t now = clock_roughly_now();
    unsigned index = 0;
    while (index + 1 < PORTS_REMEMBERED && own.looks[index].homes != homes &&
           own.looks[index].at == now)
        index++;
    bool is_due = own.looks[index].homes != homes || own.looks[index].at != now;
    own.looks[index].homes = homes;
    own.looks[index].at = now;
    return is_due;
}

uint64_t homes_choose(struct homes *homes, struct context *context)
{
    uint64_t chosen = 0;
    bool must_look = is_look_due(homes);
    for (unsigned lane = 0; lane < context->lane_count; lane++) {
        if (lanes_used_by_thread >> lane & 1 || !home_of(homes, lane))
            homes_claim(homes, lane);
        else if (unlikely(must_look))
            glance(homes, context, lane);
        chosen |= (uint64_t)(home_of(homes, lane) == &own) << lane;
    }

    lanes_used_by_thread = 0;
    bool serves_all = unlikely(atomic_load_explicit(&homes->is_summoned, memory_order_relaxed)) &&
                      atomic_exchange(&homes->is_summoned, false);
    return serves_all ? UINT64_MAX : chosen;
}

void homes_note_idle(struct homes *homes, struct context *context)
{
    if (++own.idle_passes % IDLE_PASSES_PER_GLANCE == 0)
        glance(homes, context, own.glances++ % context->lane_count);
}
