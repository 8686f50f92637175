/* Each member ignores every error that it can, and passes on no failure of its input. */
#include "pipeline.h"

#include <string.h>

struct pipeline pipeline;

/* For a send, which waits in vain if the next stage has no member left. */
static int patience(void)
{
    return (int)(3 * world.peer_timeout / MILLISECOND);
}

void pipeline_wake_all(void)
{
    for (size_t index = 0; index < pipeline.port_count; index++)
        parcel_wake(&world.ports[index]);
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

static void note_event(const struct member *member)
{
    if (!member->port->is_dead)
        pipeline.last_event = world.now;
}

static parcel_flow *join(parcel_port *port, const char *name, const char *suffix)
{
    char member[32];
    parcel_flow *flow = NULL;
    snprintf(member, sizeof member, "%s%s", name, suffix);
    parcel_flow_open(port, (parcel_store *)port, "sim", member, &flow, patience(), NULL);
    return flow;
}

static void end(struct member *member)
{
    member->is_ending = !member->port->is_dead;
    member->is_sending = true;
    pipeline.may_fail |=
        parcel_flow_end(member->output, NULL, PARCEL_FOREVER, NULL) < 0 && !member->port->is_dead;
    if (member->retry)
        parcel_flow_end(member->retry, NULL, PARCEL_FOREVER, NULL);
    member->is_sending = false;
    member->has_ended = !member->port->is_dead;
    note_event(member);
}

/* ---- Sources ---- */

static void hear_of_failure(const parcel_item *item, const parcel_item *answer,
                            const parcel_error *error, void *arg)
{
    const struct member *member = arg;
    (void)answer, (void)error;
    pipeline.items[item->key].is_reported |= !member->port->is_dead;
}

static bool have_sources_opened(void *arg)
{
    (void)arg;
    for (size_t i = 0; i < pipeline.member_count; i++)
        if (pipeline.members[i].role == SOURCE && !pipeline.members[i].has_output &&
            !pipeline.members[i].is_done)
            return false;
    return true;
}

/* With no count, nobody can know of a source that has yet to come, so the others wait for it. */
static void be_a_source(struct member *member)
{
    parcel_output_spec spec = {"jobs", pipeline.has_listeners ? hear_of_failure : NULL,
                               .arg = member};
    if (parcel_flow_output(member->flow, &spec, &member->output, PARCEL_FOREVER, NULL) < 0)
        return;
    member->has_output = true;
    pipeline_wake_all();
    if (pipeline.is_counted)
        parcel_flow_set_producers(member->output, SOURCES, PARCEL_FOREVER, NULL);
    member->is_ready = true;
    uint64_t first = member->port->index * ITEMS_EACH;
    for (uint64_t key = first; key < first + ITEMS_EACH; key++) {
        if (parcel_flow_send(member->output, &(parcel_item){key, .body = ""}, patience(), NULL) < 0)
            break;
        pipeline.items[key].is_accepted = !member->port->is_dead;
        port_spin(member->port, below(20));
        if (below(2 * ITEMS_EACH) == 0)
            parcel_wait(member->port, NULL, NULL, (int)below((uint64_t)patience() / 2), NULL);
    }
    if (!pipeline.is_counted)
        parcel_wait(member->port, have_sources_opened, NULL, PARCEL_FOREVER, NULL);
    end(member);
}

/* ---- Stages ---- */

static void finish_input(const parcel_error *failure, void *item)
{
    parcel_flow_finish(item, failure ? failure->text : NULL);
}

/* A send that is refused has reported its item's failure. */
static void send_batch(struct member *member)
{
    for (size_t i = 0; i < member->batch_size; i++)
        if (parcel_flow_send(member->output, &(parcel_item){.key = member->batch[i]}, patience(),
                             NULL) < 0)
            pipeline.items[member->batch[i]].is_reported |= !member->port->is_dead;
    member->batch_size = 0;
}

static void pass_on(struct member *member, parcel_item *item)
{
    bool loops = member->retry && item->key % ITEMS_EACH == 0 && item->hops == 0;
    parcel_item result = {.key = item->key};
    int status = 0;
    if (member->role == BATCHER) {
        member->batch[member->batch_size++] = item->key;
        parcel_flow_finish(item, NULL);
        if (member->batch_size == count_of(member->batch))
            send_batch(member);
        return;
    }
    if (member->role == COMPLETER)
        result.completion = (parcel_completion){.done = finish_input, .arg = item};
    if (member->role == FORWARDER || member->role == GATEWAY)
        status =
            parcel_flow_forward(loops ? member->retry : member->output, item, patience(), NULL);
    else
        status = parcel_flow_send(member->output, &result, patience(), NULL);
    if (status < 0 || member->role == SENDER)
        parcel_flow_finish(item, status < 0 ? "it could not go on" : NULL);
}

static bool open_stage(struct member *member)
{
    bool is_last = member->level + 1 == pipeline.levels;
    parcel_output_spec output = {.name = is_last ? "results" : "middle"};
    parcel_output_spec retry = {.name = "retry"};
    parcel_queue_spec queue = {member->name, .depth = 2 + below(4)};
    bool joins = !pipeline.has_spares || member->is_first || below(3) > 0;
    int forever = PARCEL_FOREVER;
    if (parcel_flow_output(member->out_flow, &output, &member->output, forever, NULL) < 0 ||
        (pipeline.has_loop && member->level == 0 &&
         parcel_flow_output(member->flow, &retry, &member->retry, forever, NULL) < 0) ||
        parcel_flow_declare(member->flow, &queue, &member->queue, forever, NULL) < 0 ||
        (member->role == GATEWAY &&
         parcel_flow_feed(member->queue, member->output, forever, NULL) < 0))
        return false;
    if (joins)
        parcel_flow_join(member->queue, member->level ? "second" : "keyed", forever, NULL);
    if (joins && member->level == 0 && below(2))
        parcel_flow_join(member->queue, "loaded", forever, NULL);
    return parcel_flow_expect_end(member->queue, NULL, NULL, forever, NULL) == 0;
}

struct next {
    struct member *member;
    parcel_item *item;
    parcel_error error;
    int status;
};

static bool has_next(void *arg)
{
    struct next *next = arg;
    next->status = parcel_flow_pop(next->member->queue, &next->item, 0, &next->error);
    return next->status != PARCEL_EAGAIN || next->member->exit != STAYS;
}

static void be_a_stage(struct member *member)
{
    struct next next = {.member = member};
    if (!open_stage(member))
        return;
    member->is_ready = true;
    note_event(member);
    while (parcel_wait(member->port, has_next, &next, PARCEL_FOREVER, NULL) == 0 && next.item) {
        member->is_sending = true;
        pass_on(member, next.item);
        member->is_sending = false;
        note_event(member);
    }
    if (next.status != PARCEL_EAGAIN)
        check_end(member, next.status < 0 ? &next.error : NULL);
    member->has_heard = member->is_sending = true;
    if (member->exit == LEAVES_AND_ENDS)
        parcel_flow_leave(member->queue, member->level ? "second" : "keyed", PARCEL_FOREVER, NULL);
    if (member->exit == REMOVES_AND_ENDS)
        parcel_flow_remove(member->queue, PARCEL_FOREVER, NULL);
    send_batch(member);
    if (member->exit != ONLY_CLOSES)
        end(member);
}

/* ---- Sinks ---- */

static void take_item(parcel_item *item, void *arg)
{
    struct member *member = arg;
    REQUIRE(!member->has_heard, "an item came after the end");
    *(member->role == SINK ? &pipeline.items[item->key].has_arrived
                           : &pipeline.items[item->key].is_audited) = true;
    note_event(member);
    parcel_flow_finish(item, NULL);
}

static void take_end(const parcel_error *failure, void *arg)
{
    struct member *member = arg;
    REQUIRE(!member->has_heard, "an input ended twice");
    check_end(member, failure);
    member->has_heard = true;
}

void pipeline_open_consumer(struct member *member)
{
    parcel_queue_spec spec = {member->name, 1 + below(8), .handler = take_item, .arg = member};
    member->is_ready =
        parcel_flow_declare(member->flow, &spec, &member->queue, PARCEL_FOREVER, NULL) == 0 &&
        parcel_flow_expect_end(member->queue, take_end, member, PARCEL_FOREVER, NULL) == 0;
    note_event(member);
}

/* ---- Any member ---- */

static void *poll_out_port(void *arg)
{
    struct member *member = arg;
    parcel_wait(member->out_port, is_set, &member->is_done, PARCEL_FOREVER, NULL);
    return NULL;
}

static void *live(void *arg)
{
    struct member *member = arg;
    pthread_t poller = 0;
    port_spin(member->port, below(2) * below(300));
    member->flow = member->out_flow = join(member->port, member->name, "");
    if (member->role == GATEWAY) {
        member->out_flow = join(member->out_port, member->name, ".out");
        pthread_create(&poller, NULL, poll_out_port, member);
    }
    if (member->flow && member->out_flow)
        (member->role == SOURCE ? be_a_source
         : member->role == SINK ? pipeline_open_consumer
                                : be_a_stage)(member);
    if (member->role == SINK && member->is_ready)
        parcel_wait(member->port, is_set, &pipeline.is_over, PARCEL_FOREVER, NULL);
    member->is_sending = true;
    int status = parcel_flow_close(member->flow, PARCEL_FOREVER, NULL);
    if (member->role == GATEWAY)
        parcel_flow_close(member->out_flow, PARCEL_FOREVER, NULL);
    pipeline.may_fail |= status < 0 && !member->port->is_dead;
    note_event(member);
    member->is_done = true;
    pipeline_wake_all();
    if (member->role == GATEWAY)
        pthread_join(poller, NULL);
    port_spin(member->port, below(30)); /* its last parcels may be lost with it */
    port_kill(member->port);
    port_kill(member->out_port);
    return NULL;
}

struct member *pipeline_add(enum role role, const char *name, unsigned level)
{
    struct member *member = &pipeline.members[pipeline.member_count++];
    *member = (struct member){role, .level = level, .port = &world.ports[pipeline.port_count++]};
    member->out_port = role == GATEWAY ? &world.ports[pipeline.port_count++] : member->port;
    REQUIRE(pipeline.port_count <= MOST_PORTS, "too many ports");
    snprintf(member->name, sizeof member->name, "%s", name);
    pipeline.last_event = world.now;
    return member;
}

void pipeline_start(struct member *member)
{
    threads_give_next_to(member->port);
    REQUIRE(pthread_create(&member->thread, NULL, live, member) == 0, "no thread");
}
