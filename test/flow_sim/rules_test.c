/* The two rules of a flow's end, as invariants. A director kills, stops, restarts and scales down
 * the members of a pipeline, rewires it and takes its store away, and may then run it again. */
#include "pipeline.h"

#include "layers/flow/consumer.h"

#include <criterion/criterion.h>
#include <string.h>

#define PEER_TIMEOUT (8 * SECOND)
/* A silent member is found at a tick, and a spare stage or a lost connection at the next look. */
#define TIME_TO_HEAR (PEER_TIMEOUT + PEER_TIMEOUT / 8 + SECOND)
#define LONGEST_SCHEDULE (300 * PEER_TIMEOUT)

enum trouble {
    KILL,
    STOP,
    KILL_SOURCE,
    STOP_SOURCE,
    KILL_SINK,
    STOP_SINK,
    SCALE,
    REWIRE,
    TROUBLES
};
enum { MOST_TROUBLES = 5 };

static struct director {
    struct member *self;
    uint64_t flags;
    unsigned troubles, roles, names; /* a bit for each kind that this schedule has; and a count */
    struct {
        struct member *member;
        uint64_t at;
    } resumes[MOST_TROUBLES];
    size_t stops;
} director;
static uint64_t clean_ends, failed_ends, ends_without_store, clean_despite_losses, second_runs;

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is declared here
#define each_member(each)                                                                          \
    for (struct member *each = pipeline.members; each < pipeline.members + pipeline.member_count;  \
         each++)
// NOLINTEND(bugprone-macro-parentheses)

static bool is_stopped(const struct member *member)
{
    return member->port->stopped_at != NEVER;
}

static bool is_there(const struct member *member)
{
    return !member->port->is_dead && !member->is_done && !is_stopped(member);
}

/* ---- Rule 1 ---- */

static void check_nothing_is_missing(const struct member *consumer)
{
    each_member (source) {
        REQUIRE(source->role != SOURCE || source->is_ending,
                "%s had a clean end before %s had ended", consumer->name, source->name);
        clean_despite_losses += consumer->role == SINK && source->is_harmed;
    }
    for (size_t key = 0; key < MOST_ITEMS && consumer->role <= AUDITOR; key++)
        REQUIRE(!pipeline.items[key].is_accepted || pipeline.items[key].is_reported ||
                    (consumer->role == SINK ? pipeline.items[key].has_arrived
                                            : pipeline.items[key].is_audited),
                "%s had a clean end without item %zu", consumer->name, key);
}

static void check_blame(const parcel_error *failure)
{
    char name[16];
    const char *words = strstr(failure->text, "\" was lost before it ended");
    REQUIRE(pipeline.may_fail || pipeline.is_over, "an end failed for no cause: %s", failure->text);
    REQUIRE((failure->code == PARCEL_ESTORE) <= (world.store != STORE_IS_UP) &&
                (failure->code == PARCEL_ESTATE) <= pipeline.is_over,
            "an end failed wrongly: %s", failure->text);
    if (!words || world.store != STORE_IS_UP)
        return;
    while (words[-1] != '"')
        words--;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(words, ".\""), words);
    each_member (member)
        if (strcmp(member->name, name) == 0 && member->is_harmed)
            return;
    REQUIRE(false, "a healthy member was blamed: %s", failure->text);
}

void check_end(struct member *member, const parcel_error *failure)
{
    if (member->port->is_dead)
        return;
    if (failure)
        check_blame(failure);
    else
        check_nothing_is_missing(member);
    if (member->role == SINK)
        ++*(!failure                         ? &clean_ends
            : failure->code == PARCEL_ESTORE ? &ends_without_store
                                             : &failed_ends);
}

/* ---- Rule 2 ---- */

/* Returns whether the run is over. A stage that is still placing items is in effect a source, and a
 * sink can know of no source before a stage has come. */
static bool check_deadline(void)
{
    struct member *waiting = NULL;
    bool is_over = true;
    each_member (member) {
        if (!is_there(member))
            continue;
        if (member->role == SOURCE || member->is_sending || !member->is_ready)
            pipeline.last_event = world.now;
        if (member->is_ready && member->role != SOURCE && !member->has_heard)
            waiting = member;
        is_over &= (member->role == SINK || member->role == AUDITOR) && member->has_heard;
    }
    bool is_late = waiting && world.now > pipeline.last_event + TIME_TO_HEAR;
    if (is_late || world.now > LONGEST_SCHEDULE)
        each_member (member)
            if (is_there(member))
                fprintf(stderr, "%s%s: %s\n", member->name, member->is_sending ? " is sending" : "",
                        member->is_ready && member->queue && !member->has_heard
                            ? member->queue->end.text
                            : "");
    REQUIRE(!is_late, "%s has not heard of the end in time", waiting->name);
    REQUIRE(world.now <= LONGEST_SCHEDULE, "a member hangs");
    return is_over;
}

/* ---- Troubles ---- */

static struct member *start_stage(unsigned level, const char *name)
{
    char new_name[16];
    enum role role;
    do
        role = (enum role)(FORWARDER + below(ROLES - FORWARDER));
    while (!(director.roles & 1U << role));
    snprintf(new_name, sizeof new_name, "w%u", director.names++);
    struct member *stage = pipeline_add(role, name ? name : new_name, level);
    pipeline_start(stage);
    return stage;
}

/* Or NULL. FORWARDER stands for any stage. */
static struct member *pick(enum role role)
{
    struct member *picked = NULL;
    uint64_t count = 0;
    each_member (member)
        if (min_u64(member->role, FORWARDER) == role && is_there(member) &&
            (member->is_ready || member->has_output) && below(++count) == 0)
            picked = member;
    return picked && picked->role == SINK && picked->has_heard ? NULL : picked;
}

static void harm(struct member *member)
{
    member->is_harmed = true;
    pipeline.may_fail |= member->role == SOURCE || member->role >= SENDER;
}

static void kill_and_restart(struct member *member)
{
    harm(member);
    port_kill(member->port);
    port_kill(member->out_port);
    port_spin(director.self->port, below(100));
    if (member->role == SINK || (member->role == SOURCE && !member->is_ending && below(2)))
        pipeline_start(pipeline_add(member->role, member->name, 0));
    else if (member->role != SOURCE && below(2))
        start_stage(member->level, below(2) ? member->name : NULL);
}

/* For a while that is safely short, or too long, or for good. */
static void stop(struct member *member)
{
    uint64_t length = below(3) ? PEER_TIMEOUT + below(PEER_TIMEOUT) : below(PEER_TIMEOUT / 2);
    bool is_for_good = member->role != SINK && below(3) == 0;
    if (is_for_good || length >= PEER_TIMEOUT)
        harm(member);
    member->port->stopped_at = member->out_port->stopped_at = world.now;
    director.resumes[director.stops].member = member;
    director.resumes[director.stops++].at = is_for_good ? NEVER : world.now + length;
}

/* Returns whether any is still to be resumed. */
static bool resume_those_due(void)
{
    bool is_any_left = false;
    for (size_t i = 0; i < director.stops; i++) {
        if (director.resumes[i].at <= world.now) {
            port_resume(director.resumes[i].member->port);
            port_resume(director.resumes[i].member->out_port);
            director.resumes[i].at = NEVER;
            pipeline.last_event = world.now;
        }
        is_any_left |= director.resumes[i].at != NEVER;
    }
    return is_any_left;
}

static void bind_route(const char *output, const char *target, uint64_t flags)
{
    parcel_flow_bind(director.self->flow, &(parcel_route){output, output, target, .flags = flags},
                     PARCEL_FOREVER, NULL);
}

static void rewire(const struct member *stage)
{
    /* Nothing can tell the sink of its sources, unless some stage has been between them. */
    each_member (member)
        if (member->is_first && !member->is_ready)
            return;
    const char *group = below(2) ? "keyed" : "loaded";
    bind_route("jobs", stage && stage->level == 0 && below(2) ? stage->name : group,
               director.flags);
}

static void make_trouble(void)
{
    static const enum role victims[TROUBLES] = {FORWARDER, FORWARDER, SOURCE,    SOURCE,
                                                SINK,      SINK,      FORWARDER, FORWARDER};
    enum trouble trouble;
    do
        trouble = (enum trouble)below(TROUBLES);
    while (!(director.troubles & 1U << trouble));
    struct member *victim = pick(victims[trouble]);
    if (trouble == REWIRE && !pipeline.has_loop) { /* a loop would be all the input that is left */
        rewire(victim);
    } else if (victim && trouble == SCALE) {
        if (!victim->has_heard) /* in a loop, its end would wait for items in its own queue */
            victim->exit = pipeline.has_loop ? REMOVES_AND_ENDS : (enum exit)(1 + below(EXITS - 1));
        pipeline.may_fail |= victim->exit == ONLY_CLOSES && victim->role >= SENDER;
        pipeline_wake_all();
        port_spin(director.self->port, below(200));
        if (below(2))
            start_stage(victim->level, NULL);
    } else if (victim && trouble < SCALE) {
        (trouble % 2 == 0 ? kill_and_restart : stop)(victim);
    }
    pipeline.last_event = world.now;
}

/* ---- A run ---- */

static void wire_and_start_sink(void)
{
    bool is_plain = below(2);
    pipeline = (struct pipeline){.port_count = pipeline.port_count,
                                 .levels = 1 + (below(4) == 0),
                                 .is_counted = below(2),
                                 .has_listeners = below(4) == 0,
                                 .has_loop = below(8) == 0,
                                 .has_spares = below(4) == 0};
    director = (struct director){.self = pipeline_add(AUDITOR, "audit", 0),
                                 .flags = below(4) ? PARCEL_REDELIVER : 0,
                                 .troubles = 1U << below(TROUBLES) |
                                             (below(2) ? 1U << KILL | 1U << SCALE : 0),
                                 .roles = 1U << FORWARDER};
    director.troubles |= 1U << below(TROUBLES);
    if (!pipeline.has_loop)
        director.roles |= (unsigned)below(is_plain ? 1U << SENDER : 1U << ROLES);
    parcel_flow *flow = director.self->flow = world_join(director.self->port, "audit");
    parcel_flow_group(flow, "keyed", PARCEL_BY_KEY, PARCEL_FOREVER, NULL);
    parcel_flow_group(flow, "loaded", PARCEL_LEAST_LOADED, PARCEL_FOREVER, NULL);
    parcel_flow_group(flow, "second", PARCEL_LEAST_LOADED, PARCEL_FOREVER, NULL);
    parcel_flow_bind(flow, &(parcel_route){"copies", "jobs", .target = "audit"}, PARCEL_FOREVER,
                     NULL);
    bind_route("jobs", "keyed", director.flags);
    bind_route("middle", "second", director.flags);
    bind_route("results", "sink", 0);
    if (pipeline.has_loop)
        bind_route("retry", "keyed", director.flags);
    else
        parcel_flow_unbind(flow, "retry", PARCEL_FOREVER, NULL);
    pipeline_open_consumer(director.self);
    pipeline_start(pipeline_add(SINK, "sink", 0));
}

static void start_stages_and_sources(void)
{
    for (unsigned level = 0; level < pipeline.levels; level++)
        for (uint64_t count = 0, more = below(3); count <= more; count++)
            start_stage(level, NULL)->is_first = count == 0;
    pipeline_start(pipeline_add(SOURCE, "p0", 0));
    pipeline_start(pipeline_add(SOURCE, "p1", 0));
}

static void finish_run(void)
{
    parcel_port *port = director.self->port;
    for (bool is_over = false; !is_over;) {
        parcel_wait(port, NULL, NULL, 500, NULL);
        bool will_resume = resume_those_due();
        is_over = check_deadline() && !will_resume;
    }
    pipeline.is_over = true;
    pipeline_wake_all();
    each_member (member)
        if (is_stopped(member)) {
            port_kill(member->port);
            port_kill(member->out_port);
        }
    if (world.store == STORE_IS_UP)
        bind_route("jobs", "keyed", director.flags);
    parcel_flow_close(director.self->flow, PARCEL_FOREVER, NULL);
    port_kill(port);
    each_member (member)
        if (member != director.self)
            pthread_join(member->thread, NULL);
}

static void run(bool loses_store)
{
    wire_and_start_sink();
    start_stages_and_sources();
    parcel_port *port = director.self->port;
    uint64_t troubles = below(MOST_TROUBLES + 1);
    uint64_t last_with_store = loses_store ? below(troubles + 1) : NEVER;
    port_spin(port, below(100));
    for (uint64_t count = 0; count <= troubles; count++) {
        port_spin(port, below(2) ? below(30) : below(300));
        if (below(4) == 0)
            parcel_wait(port, NULL, NULL, (int)below(PEER_TIMEOUT / 4 / MILLISECOND), NULL);
        resume_those_due();
        if (count == last_with_store) {
            world.store = below(2) ? STORE_IS_FROZEN : STORE_IS_DEAD;
            pipeline.may_fail = true;
            pipeline.last_event = world.now;
        } else if (count < troubles) {
            make_trouble();
        }
    }
    finish_run();
}

/* It cannot be told from the first member of another run, until no source comes. */
static void come_too_late(void)
{
    struct member *stage = start_stage(0, "late");
    uint64_t began = world.now;
    stage->is_first = true;
    pthread_join(stage->thread, NULL);
    REQUIRE(stage->has_heard && world.now <= began + TIME_TO_HEAR, "a late stage heard too late");
}

static void run_schedule(uint64_t seed)
{
    world_begin(seed);
    world.peer_timeout = PEER_TIMEOUT;
    pipeline.port_count = 0;
    if (below(4) == 0) {
        run(false);
        if (below(4) == 0)
            come_too_late();
        second_runs++;
    }
    run(below(6) == 0);
    world_end();
}

Test(end_of_input, is_clean_only_if_nothing_is_missing_and_always_comes)
{
    uint64_t count = world_run(run_schedule, 300);
    printf("%d schedules, %d with two runs: %d clean ends, which survived %d losses; %d failed "
           "ends, and %d without the store\n",
           (int)count, (int)second_runs, (int)clean_ends, (int)clean_despite_losses,
           (int)failed_ends, (int)ends_without_store);
    cr_assert(count < 100 || (second_runs > 0 && clean_despite_losses > 0 && failed_ends > 0 &&
                              ends_without_store > 0));
}

/* The only stage, which no route leads to, is lost. The others come while the sink is stopped. */
static void stop_the_sink_before_its_stages_come(uint64_t seed)
{
    world_begin(seed);
    world.peer_timeout = PEER_TIMEOUT;
    pipeline.port_count = 0;
    wire_and_start_sink();
    struct member *sink = &pipeline.members[pipeline.member_count - 1];
    pipeline.has_spares = true;
    struct member *stage = start_stage(pipeline.levels - 1, NULL);
    parcel_wait(director.self->port, NULL, NULL, 100, NULL);
    harm(stage);
    port_kill(stage->port);
    port_kill(stage->out_port);
    parcel_wait(director.self->port, NULL, NULL, 100, NULL);
    sink->port->stopped_at = sink->out_port->stopped_at = world.now;
    director.resumes[director.stops].member = sink;
    director.resumes[director.stops++].at = world.now + PEER_TIMEOUT / 4;
    start_stages_and_sources();
    finish_run();
    world_end();
}

Test(end_of_input, is_not_judged_by_a_table_that_is_out_of_date)
{
    world_run(stop_the_sink_before_its_stages_come, 60);
}
