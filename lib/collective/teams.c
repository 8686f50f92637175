/* Makes teams, and routes messages and events to them. */
#include "collective/teams.h"

#include "base/error.h"
#include "base/hash.h"
#include "collective/runner.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static parcel_team *team_at(struct list *node)
{
    return container_of(node, parcel_team, in_teams);
}

static bool is_for(const parcel_team *team, const struct message_header *header)
{
    return team->id.family == header->family && team->id.serial == header->serial;
}

static struct family *find_family(struct teams *teams, uint64_t id)
{
    list_each (node, &teams->families)
        if (container_of(node, struct family, in_teams)->id == id)
            return container_of(node, struct family, in_teams);
    return NULL;
}

/* ---- Messages ---- */

/* One that has all its bytes gives its credit back, so that it holds up no other parcel. */
static bool keep(struct list *messages, const struct message_header *header, parcel *p)
{
    struct message *message = malloc(sizeof *message);
    parcel *kept = message ? parcel_keep(p) : NULL;
    if (!kept) {
        free(message);
        return false;
    }
    if (parcel_chunk_count(kept) == 0)
        parcel_detach(kept);
    *message = (struct message){.header = *header, .kept = kept};
    list_append(messages, &message->node);
    return true;
}

static void deliver(parcel_team *team, const struct message_header *header, parcel *p)
{
    parcel_error error;
    if (header->signature == 0) {
        error = (parcel_error){0};
        memcpy(&error, (const char *)parcel_body(p) + sizeof *header,
               min_u64(parcel_body_size(p) - sizeof *header, sizeof error - 1));
        error.code = error.code < 0 ? error.code : PARCEL_EINVAL;
        runner_break(team, &error);
    } else if (!runner_take(team, header, p) && !keep(&team->messages, header, p)) {
        fail_plainly(&error, PARCEL_ENOMEM);
        runner_break(team, &error);
    }
}

/* Its team has yet to be made here, or has been freed. */
static void take_stray(struct teams *teams, const struct message_header *header, parcel *p)
{
    const struct family *family = find_family(teams, header->family);
    bool was_freed = family && header->serial < family->made;
    parcel_peer own = parcel_rank(teams->port);
    parcel_error error;
    if (!was_freed && keep(&teams->early, header, p))
        return;
    fail_peer(&error, was_freed ? PARCEL_EINVAL : PARCEL_ENOMEM, own, "rank %" PRIu64 " %s", own,
              was_freed ? "has freed the team" : "is out of memory");
    if (was_freed && family->failure)
        error = *family->failure;
    if (header->signature != 0)
        runner_tell(teams, (struct team_id){header->family, header->serial}, parcel_source(p),
                    &error);
}

/* A team's callbacks may free any other, so each turn starts from the first again. */
static void retry_all(struct teams *teams)
{
    list_each (node, &teams->live)
        team_at(node)->is_due |= team_at(node)->must_retry;
    for (struct list *node = teams->live.next; node != &teams->live;) {
        parcel_team *team = team_at(node);
        node = node->next;
        if (!team->is_due)
            continue;
        team->is_due = false;
        runner_advance(team, true);
        node = teams->live.next;
    }
}

static void route(struct teams *teams, parcel *p)
{
    struct message_header header;
    memcpy(&header, parcel_body(p), sizeof header);
    list_each (node, &teams->live)
        if (is_for(team_at(node), &header)) {
            deliver(team_at(node), &header, p);
            runner_advance(team_at(node), true);
            return;
        }
    take_stray(teams, &header, p);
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

static bool has_rank(const parcel_team *team, parcel_peer rank)
{
    for (size_t member = 0; member < team->layout.size; member++)
        if (team->ranks[member] == rank)
            return true;
    return false;
}

static void destroy(struct teams *teams)
{
    list_each (node, &teams->live) {
        team_at(node)->holds = 1;
        runner_drop(team_at(node));
    }
    list_each (node, &teams->families) {
        free(container_of(node, struct family, in_teams)->failure);
        free(container_of(node, struct family, in_teams));
    }
    runner_drop_messages(&teams->early);
    free(teams->hosts);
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
    list_each (node, &teams->live)
        if (is_closed ||
            (event->kind == PARCEL_EVENT_PEER_LOST && has_rank(team_at(node), event->peer))) {
            runner_break(team_at(node), is_closed ? &closed : event->error);
            team_at(node)->is_due = true;
        }
    retry_all(teams);
    lock_release(&teams->lock);
    if (is_closed)
        destroy(teams);
}

int teams_open(parcel_port *port, struct teams **teams, parcel_error *error)
{
    struct teams *made = malloc(sizeof *made);
    if (!made)
        return fail_plainly(error, PARCEL_ENOMEM);
    *made = (struct teams){port, parcel_action_named(COLLECTIVE_ACTION_NAME),
                           .rank_count = parcel_ranks(port)};
    char provider[64] = "";
    parcel_get(port, "provider", provider, sizeof provider);
    made->has_local_link = strncmp(provider, "local", strlen("local")) == 0;
    list_init(&made->live);
    list_init(&made->families);
    list_init(&made->early);
    made->hosts = calloc(2 * made->rank_count, sizeof *made->hosts);
    int status = made->hosts ? parcel_watch(port, on_event, made) : PARCEL_ENOMEM;
    if (status == 0 && (status = parcel_on_body(port, made->action, on_parcel, made)) < 0)
        parcel_unwatch(port, on_event, made);
    if (status < 0)
        destroy(made);
    *teams = status == 0 ? made : NULL;
    return status == PARCEL_EEXIST
               ? fail(error, status, "the port has made the team of its job already")
           : status < 0 ? fail_plainly(error, status)
                        : 0;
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
    list_each (node, &team->teams->early) {
        struct message *message = container_of(node, struct message, node);
        if (!is_for(team, &message->header))
            continue;
        if (message->header.signature == 0)
            deliver(team, &message->header, message->kept);
        list_remove(node);
        list_append(&team->messages, node);
    }
    runner_advance(team, false);
}

static bool enlist(struct teams *teams, parcel_team *team)
{
    struct family *family = find_family(teams, team->id.family);
    if (!family) {
        if ((family = calloc(1, sizeof *family)) == NULL)
            return false;
        family->id = team->id.family;
        list_append(&teams->families, &family->in_teams);
    }
    team->family = family;
    team->id.serial = family->made++;
    list_append(&teams->live, &team->in_teams);
    catch_up(team);
    return true;
}

int teams_add(struct teams *teams, const parcel_peer *ranks, size_t count, uint64_t lineage,
              parcel_team **made, parcel_error *error)
{
    size_t own = 0;
    int status = find_own(teams, ranks, count, &own, error);
    parcel_team *team =
        status == 0 ? malloc(sizeof *team + count * (sizeof *ranks + 3 * sizeof(uint32_t))) : NULL;
    if (!team)
        return status < 0 ? status : fail_plainly(error, PARCEL_ENOMEM);
    parcel_peer *members = memcpy(team + 1, ranks, count * sizeof *ranks);
    uint32_t *tables = (void *)(members + count);
    *team = (parcel_team){teams,
                          .id.family = hash_pair(lineage, hash_bytes(ranks, count * sizeof *ranks)),
                          .lineage = lineage,
                          .ranks = members,
                          .layout = {count, own, tables, tables + count, tables + 2 * count},
                          .holds = 1};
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
