/* Scores a group's queues by key or by load, or asks the output's chooser. */
#include "base/error.h"
#include "layers/flow/producer.h"

/* A queue that refuses us stays, so that the producer hears of it. */
static bool is_eligible(const struct sender *sender)
{
    return (sender->reset == 0 || sender->reset == PARCEL_EREFUSED) &&
           sender->connection->error.code != PARCEL_EPEER;
}

/* Each queue scores each key, and the highest wins: so no other's coming or going moves it. */
static uint64_t score_for_key(const struct sender *sender, uint64_t key)
{
    uint64_t mixed = (key ^ sender->name_hash) * UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return (mixed ^ mixed >> 29) * UINT64_C(0xd6e8feb86659fd93);
}

static uint64_t score_for_load(const struct sender *sender)
{
    return (uint64_t)sender_has_room(sender) << 63 | (uint64_t)sender->is_open << 62 |
           (UINT32_MAX - sender->load);
}

/* Ties go round in turn. */
static struct sender *choose_by_score(struct route *route, uint64_t key)
{
    struct sender *best = NULL;
    uint64_t best_score = 0;
    route->turn = route->turn + 1 < route->sender_count ? route->turn + 1 : 0;
    for (size_t step = 0, at = route->turn; step < route->sender_count;
         step++, at = at + 1 < route->sender_count ? at + 1 : 0) {
        struct sender *sender = route->senders[at];
        uint64_t score =
            route->policy == PARCEL_BY_KEY ? score_for_key(sender, key) : score_for_load(sender);
        if (is_eligible(sender) && (!best || score > best_score)) {
            best = sender;
            best_score = score;
        }
    }
    return best;
}

static int ask_chooser(struct route *route, const parcel_item *item, struct sender **chosen,
                       parcel_error *error)
{
    const parcel_output_spec *spec = &route->output->spec;
    size_t count = 0;
    *chosen = NULL;
    if (!spec->chooser)
        return fail(error, PARCEL_EINVAL,
                    "group \"%s\" needs a chooser, and output \"%s\" has none",
                    route->record.target, route->output->name);
    for (struct sender **sender = route->senders; sender < route->senders + route->sender_count;
         sender++)
        if (is_eligible(*sender))
            route->candidates[count++] = (parcel_candidate){
                (*sender)->queue, (*sender)->load, sender_has_room(*sender), {0}};
    if (count == 0)
        return 0;
    size_t index = spec->chooser(item, route->candidates, count, spec->arg);
    if (index >= count)
        return fail(error, PARCEL_EINVAL, "the chooser of output \"%s\" chose %zu of %zu queues",
                    route->output->name, index, count);
    for (struct sender **sender = route->senders; !*chosen; sender++)
        if ((*sender)->queue == route->candidates[index].queue)
            *chosen = *sender;
    return 0;
}

static int explain_no_queue(const struct route *route, parcel_error *error)
{
    const char *why = "is not declared";
    if (route->policy != 0)
        why = "is a group with no members";
    else if (route->sender_count > 0 && route->senders[0]->reset == PARCEL_ECLOSED)
        why = "has reached the end of its input";
    else if (route->sender_count > 0)
        why = route->senders[0]->reset == PARCEL_EAGAIN ? "has been retired"
                                                        : "is the queue of a lost member";
    return fail(error, PARCEL_ENOENT, "route \"%s\" leads to \"%s\", which %s", route->name,
                route->record.target, why);
}

int balancer_choose(struct route *route, const parcel_item *item, struct sender **sender,
                    parcel_error *error)
{
    if (route->policy == 0)
        *sender =
            route->sender_count > 0 && is_eligible(route->senders[0]) ? route->senders[0] : NULL;
    else if (route->policy != PARCEL_BY_CHOOSER)
        *sender = choose_by_score(route, item->key);
    else if (ask_chooser(route, item, sender, error) < 0)
        return PARCEL_EINVAL;
    if (unlikely(!*sender)) {
        explain_no_queue(route, error);
        return PARCEL_ENOENT;
    }
    if (unlikely((*sender)->reset == PARCEL_EREFUSED))
        return fail(error, PARCEL_EREFUSED, "queue \"%s\" does not let \"%s\" write to it",
                    (*sender)->queue, route->output->flow->member);
    if (unlikely((*sender)->connection->error.code == PARCEL_EREFUSED))
        return fail(error, PARCEL_EREFUSED, "member \"%s\" cannot be reached: %s",
                    (*sender)->connection->name, (*sender)->connection->error.text);
    return 0;
}
