/* Makes teams, and routes messages and events to them. */
#include "base/error.h"
#include "base/hash.h"
#include "base/host.h"
#include "layers/collective/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct family *find_family(const struct teams *teams, uint64_t id)
{
    struct hash_node *node = hash_table_find(&teams->families, id);
    return node ? container_of(node, struct family, in_teams) : NULL;
}

static struct unmade_team *find_unmade(const struct teams *teams, struct message_header id)
{
    struct hash_node *node = hash_table_find(&teams->unmade, team_key(id));
    return node ? container_of(node, struct unmade_team, in_teams) : NULL;
}

static void free_family(struct hash_node *node)
{
    struct family *family = container_of(node, struct family, in_teams);
    free(family->failure);
    free(family);
}

static void free_unmade(struct hash_node *node)
{
    struct unmade_team *unmade = container_of(node, struct unmade_team, in_teams);
    runner_drop_messages(&unmade->messages);
    free(unmade);
}

/* ---- Messages ---- */

/* One that has all its bytes is detached, so that it holds up no drain. */
static bool keep(struct list *messages, uint32_t signature, parcel *p)
{
    struct message *message = malloc(sizeof *message);
    parcel *kept = message ? parcel_keep(p) : NULL;
    if (!kept) {
        free(message);
        return false;
    }
    if (!runner_is_lent(kept))
        parcel_detach(kept);
    *message = (struct message){.signature = signature, .kept = kept};
    list_append(messages, &message->node);
    return true;
}

static parcel_error read_failure(const parcel *p)
{
    parcel_error error = {0};
    memcpy(&error, (const struct message_header *)parcel_body(p) + 1,
           min_u64(parcel_body_size(p) - sizeof(struct message_header), sizeof error - 1));
    error.code = error.code < 0 ? error.code : PARCEL_EINVAL;
    return error;
}

static bool is_about_shrink(uint32_t signature)
{
    return signature == SIGNATURE_OF_SHRINK || signature == SIGNATURE_OF_DOUBT;
}

static void deliver(parcel_team *team, uint32_t signature, parcel *p)
{
    parcel_error error;
    if (signature == SIGNATURE_OF_FAILURE) {
        error = read_failure(p);
        runner_break(team, &error);
    } else if (!is_about_shrink(signature) && !runner_take(team, signature, p) &&
               !keep(&team->messages, signature, p)) {
        fail_plainly(&error, PARCEL_ENOMEM);
        runner_break(team, &error);
    }
    runner_advance(team, true);
}

/* This rank may never make the team, so the news of its failure must hand back all that was lent.
 * Returns why the message was not kept, or NULL. */
static const parcel_error *take_early(struct teams *teams, struct message_header header, parcel *p)
{
    static const parcel_error shortage = {PARCEL_ENOMEM, PARCEL_NO_PEER,
                                          "a member is out of memory"};
    static const parcel_error departure = {PARCEL_EPEER, PARCEL_NO_PEER, "a member has left"};
    struct unmade_team *unmade = find_unmade(teams, header);
    if (!unmade) {
        if ((unmade = calloc(1, sizeof *unmade)) == NULL)
            return &shortage;
        list_init(&unmade->messages);
        hash_table_add(&teams->unmade, &unmade->in_teams, team_key(header));
    }
    if (header.signature == SIGNATURE_OF_SHRINK) {
        teams->awaited_shrinks += !unmade->is_of_survivors;
        unmade->is_of_survivors = true;
        ranks_say_if_closing(teams);
        return NULL;
    }
    if (unmade->failure.code < 0)
        return &unmade->failure;
    if (header.signature % 2 == 1 && keep(&unmade->messages, header.signature, p))
        return NULL;
    unmade->failure = header.signature == SIGNATURE_OF_FAILURE ? read_failure(p)
                      : header.signature == SIGNATURE_OF_DOUBT ? departure
                                                               : shortage;
    list_each (struct message, message, &unmade->messages, node)
        runner_tell(teams, header, parcel_source(message->kept), &unmade->failure);
    runner_drop_messages(&unmade->messages);
    return &unmade->failure;
}

/* Its team has yet to be made here, or has been freed. */
static void take_stray(struct teams *teams, struct message_header header, parcel *p)
{
    const struct family *family = find_family(teams, header.family);
    parcel_peer own = parcel_rank(teams->port);
    parcel_error freed;
    const parcel_error *failure =
        family && header.serial < family->made ? &freed : take_early(teams, header, p);
    if (!failure || header.signature == SIGNATURE_OF_FAILURE ||
        (failure == &freed && is_about_shrink(header.signature) && !family->failure))
        return;
    fail_peer(&freed, PARCEL_EINVAL, own, "rank %" PRIu64 " has freed the team", own);
    runner_tell(teams, header, parcel_source(p),
                failure == &freed && family->failure ? family->failure : failure);
}

static void make_due(parcel_team *team)
{
    list_remove(&team->in_retries);
    list_append(&team->teams->due, &team->in_retries);
}

/* A team's callbacks may free any other, which then leaves the list. */
static void retry_all(struct teams *teams)
{
    while (!list_empty(&teams->retries))
        make_due(container_of(teams->retries.next, parcel_team, in_retries));
    while (!list_empty(&teams->due))
        runner_advance(container_of(list_pop(&teams->due), parcel_team, in_retries), true);
}

static bool has_rank(const parcel_team *team, parcel_peer rank)
{
    for (size_t member = 0; member < team->layout.size; member++)
        if (team->ranks[member] == rank)
            return true;
    return false;
}

/* With no `failure`, it has left in good order, or is closing. PARCEL_NO_PEER is every rank. */
static void lose_rank(struct teams *teams, parcel_peer rank, const parcel_error *failure)
{
    list_each (parcel_team, team, &teams->live, in_teams) {
        if (rank != PARCEL_NO_PEER && !has_rank(team, rank))
            continue;
        if (failure)
            runner_break(team, failure);
        else
            runner_give_up_on_departed(team);
        if (team->is_proposed && team->failure.code == 0)
            ranks_doubt_shrink(team);
        make_due(team);
    }
    retry_all(teams);
}

static void route(struct teams *teams, parcel *p)
{
    struct message_header header;
    memcpy(&header, parcel_body(p), sizeof header);
    struct hash_node *node = hash_table_find(&teams->by_id, team_key(header));
    if (node)
        deliver(container_of(node, parcel_team, by_id), header.signature, p);
    else if (header.family != FAMILY_OF_RANKS)
        take_stray(teams, header, p);
    else if (ranks_take_message(teams, header, p))
        lose_rank(teams, parcel_source(p), NULL);
}

static void on_parcel(parcel *p, void *arg)
{
    struct teams *teams = arg;
    lock_acquire(&teams->lock);
    if (parcel_body_size(p) < sizeof(struct message_header))
        retry_all(teams);
    else if (parcel_source(p) < teams->rank_count)
        route(teams, p);
    lock_release(&teams->lock);
}

/* ---- Events ---- */

static void destroy(struct teams *teams)
{
    list_each (parcel_team, team, &teams->live, in_teams) {
        team->holds = 1;
        runner_drop(team);
    }
    hash_table_clear(&teams->by_id, NULL);
    hash_table_clear(&teams->families, free_family);
    hash_table_clear(&teams->unmade, free_unmade);
    free(teams->is_closing);
    free(teams->hosts);
    free(teams->all_ranks);
    free(teams);
}

static void on_event(const parcel_event *event, void *arg)
{
    struct teams *teams = arg;
    bool is_closed = event->kind == PARCEL_EVENT_CLOSED;
    parcel_error closed;
    if (is_closed &&
        parcel_peer_state(teams->port, parcel_rank(teams->port), &closed) != PARCEL_EABORTED)
        fail_plainly(&closed, PARCEL_ECLOSED);
    lock_acquire(&teams->lock);
    teams->has_departures |= event->kind == PARCEL_EVENT_RANK_LEFT;
    teams->has_begun_closing |= event->kind == PARCEL_EVENT_CLOSING;
    ranks_say_if_closing(teams);
    if (is_closed)
        lose_rank(teams, PARCEL_NO_PEER, &closed);
    else if (event->kind == PARCEL_EVENT_RANK_LEFT ||
             (event->kind == PARCEL_EVENT_PEER_LOST && event->peer < teams->rank_count))
        lose_rank(teams, event->peer, event->error);
    else
        retry_all(teams);
    lock_release(&teams->lock);
    if (is_closed)
        destroy(teams);
}

static int set_handlers(struct teams *teams)
{
    int status = parcel_on(teams->port, teams->copied, on_parcel, teams);
    if (status == 0 && (status = parcel_on_body(teams->port, teams->lent, on_parcel, teams)) < 0)
        parcel_on(teams->port, teams->copied, NULL, NULL);
    return status;
}

int teams_open(parcel_port *port, struct teams **teams, parcel_error *error)
{
    struct teams *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    parcel_action first = parcel_action_named(COLLECTIVE_ACTION_NAME);
    *made = (struct teams){port, first, first + 1, parcel_ranks(port), .own_host = host_id()};
    char provider[64] = "";
    parcel_get(port, "provider", provider, sizeof provider);
    made->has_local_link = strncmp(provider, "local", strlen("local")) == 0;
    list_init(&made->live);
    list_init(&made->retries);
    list_init(&made->due);
    list_init(&made->spares);
    made->hosts = calloc(2 * made->rank_count, sizeof *made->hosts);
    made->is_closing = calloc(made->rank_count, sizeof *made->is_closing);
    made->all_ranks = calloc(made->rank_count, sizeof *made->all_ranks);
    for (size_t rank = 0; made->all_ranks && rank < made->rank_count; rank++)
        made->all_ranks[rank] = rank;
    int status = made->hosts && made->is_closing && made->all_ranks
                     ? parcel_watch(port, on_event, made)
                     : PARCEL_ENOMEM;
    if (status == 0 && (status = set_handlers(made)) < 0)
        parcel_unwatch(port, on_event, made);
    if (status < 0)
        destroy(made);
    *teams = status == 0 ? made : NULL;
    if (status == PARCEL_EEXIST)
        return fail(error, status, "the port has made the team of its job already");
    return status < 0 ? fail_plainly(error, status) : 0;
}

/* ---- Making a team ---- */

static uint64_t host_of(const parcel_team *team, uint32_t member)
{
    return team->teams->hosts[team->ranks[member]];
}

static int by_host(const void *a, const void *b, void *team)
{
    uint32_t left = *(const uint32_t *)a;
    uint32_t right = *(const uint32_t *)b;
    if (host_of(team, left) != host_of(team, right))
        return host_of(team, left) < host_of(team, right) ? -1 : 1;
    return (left > right) - (left < right);
}

void teams_arrange(parcel_team *team)
{
    struct layout *layout = &team->layout;
    for (uint32_t member = 0; member < layout->size; member++)
        layout->by_host[member] = member;
    qsort_r(layout->by_host, layout->size, sizeof *layout->by_host, by_host, team);
    for (uint32_t place = 0; place < layout->size; place++) {
        bool follows = place > 0 && host_of(team, layout->by_host[place]) ==
                                        host_of(team, layout->by_host[place - 1]);
        layout->place[layout->by_host[place]] = place;
        layout->host_start[place] = follows ? layout->host_start[place - 1] : place;
    }
}

static int find_own(const struct teams *teams, const parcel_peer *ranks, size_t count, size_t *own,
                    parcel_error *error)
{
    bool *is_named = calloc(teams->rank_count, sizeof *is_named);
    if (!is_named)
        return fail_plainly(error, PARCEL_ENOMEM);
    size_t member = 0;
    *own = count;
    for (; member < count && ranks[member] < teams->rank_count && !is_named[ranks[member]];
         member++) {
        is_named[ranks[member]] = true;
        *own = ranks[member] == parcel_rank(teams->port) ? member : *own;
    }
    free(is_named);
    if (member < count)
        return fail(error, PARCEL_EINVAL,
                    "%" PRIu64 " is no rank of the job, or is in the team twice", ranks[member]);
    return *own < count ? 0
                        : fail(error, PARCEL_EINVAL, "a rank can only make a team that it is in");
}

/* With the lock held, so that a loss is either seen here or announced to the team. */
static void catch_up(parcel_team *team)
{
    parcel_error error;
    for (size_t member = 0; member < team->layout.size; member++)
        if (parcel_peer_state(team->teams->port, team->ranks[member], &error) < 0)
            runner_break(team, &error);
    struct unmade_team *unmade = find_unmade(team->teams, team->id);
    if (unmade) {
        if (unmade->failure.code < 0)
            runner_break(team, &unmade->failure);
        team->teams->awaited_shrinks -= unmade->is_of_survivors;
        list_move(&team->messages, &unmade->messages);
        hash_table_remove(&team->teams->unmade, &unmade->in_teams);
        free_unmade(&unmade->in_teams);
    }
    runner_advance(team, false);
}

static bool enlist(struct teams *teams, parcel_team *team)
{
    struct family *family = find_family(teams, team->id.family);
    if (!family) {
        if ((family = calloc(1, sizeof *family)) == NULL)
            return false;
        hash_table_add(&teams->families, &family->in_teams, team->id.family);
    }
    team->family = family;
    team->id.serial = family->made++;
    list_append(&teams->live, &team->in_teams);
    hash_table_add(&teams->by_id, &team->by_id, team_key(team->id));
    catch_up(team);
    return true;
}

int teams_add(struct teams *teams, const parcel_peer *ranks, size_t count, uint64_t lineage,
              parcel_team **made, parcel_error *error)
{
    size_t own = 0;
    int status = find_own(teams, ranks, count, &own, error);
    parcel_team *team =
        status == 0 ? calloc(1, sizeof *team +
                                    count * (sizeof *ranks + 3 * sizeof(uint32_t) + sizeof(bool)))
                    : NULL;
    if (!team)
        return status < 0 ? status : fail_plainly(error, PARCEL_ENOMEM);
    parcel_peer *members = memcpy(team + 1, ranks, count * sizeof *ranks);
    uint32_t *tables = (void *)(members + count);
    *team = (parcel_team){teams,
                          .id.family = hash_pair(lineage, hash_bytes(ranks, count * sizeof *ranks)),
                          .lineage = lineage,
                          .ranks = members,
                          .layout = {count, own, tables, tables + count, tables + 2 * count},
                          .holds = 1,
                          .needs_news = (void *)(tables + 3 * count)};
    list_init(&team->in_retries);
    list_init(&team->in_spares);
    list_init(&team->operations);
    list_init(&team->messages);
    teams_arrange(team);
    lock_acquire(&teams->lock);
    bool is_enlisted = enlist(teams, team);
    lock_release(&teams->lock);
    if (!is_enlisted) {
        free(team);
        return fail_plainly(error, PARCEL_ENOMEM);
    }
    *made = team;
    return 0;
}
