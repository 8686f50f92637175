/* A rank that has peers and liveness, and no link: all that the liveness code needs. */
#pragma once

#include "job/liveness/frames.h"
#include "job/liveness/liveness.h"
#include "port/context.h"

struct watched_rank {
    struct context context;
    struct host host;
    struct liveness *liveness;
    struct liveness_setup setup;
    struct credentials *credentials;
};

static inline void watched_rank_wake(struct host *host)
{
    (void)host;
}

static inline void watched_rank_contacted(struct host *host, struct peer *peer, bool is_doubted)
{
    liveness_watch_rank(container_of(host, struct watched_rank, host)->liveness, peer, is_doubted);
}

static inline void watched_rank_review(struct host *host)
{
    liveness_review(container_of(host, struct watched_rank, host)->liveness);
}

static inline union net_address watched_rank_address(size_t rank)
{
    return (union net_address){.v4 = {.sin_family = AF_INET,
                                      .sin_port = htons((uint16_t)(1 + rank)),
                                      .sin_addr = {htonl(INADDR_LOOPBACK)}}};
}

/* Appends a rank's address record. Its incarnation is its number + 1. */
static inline bool watched_rank_record(const struct watched_rank *like, size_t rank,
                                       struct bytes *record)
{
    struct wire_address address = like->context.address;
    address.incarnation = rank + 1;
    return bytes_append(record, &address, sizeof address) &&
           wire_append_names(record, WIRE_FIELD_FABRIC_NAMES,
                             &(struct wire_name){(const void *)"x", 1}, 1);
}

static inline int watched_rank_meet(void *arg, parcel_peer rank, const unsigned char *record,
                                    size_t size, parcel_error *error)
{
    struct watched_rank *own = arg;
    union net_address address = watched_rank_address(rank);
    liveness_set_rank(own->liveness, rank, &address);
    return peers_introduce(own->context.peers, rank, record, size, error);
}

static inline bool watched_rank_open(struct watched_rank *own, size_t rank, size_t ranks,
                                     bool is_lazy)
{
    struct context *context = &own->context;
    own->host = (struct host){.wake = watched_rank_wake,
                              .contacted = watched_rank_contacted,
                              .peers_changed = watched_rank_review};
    bool is_open = context_init(context, &own->host) &&
                   (own->liveness = liveness_create(context, &own->setup)) != NULL;
    context->options.pool_max = 64 * KIB;
    is_open =
        is_open &&
        context_open(context, &(struct context_setup){rank, ranks, rank + 1, false}, NULL) == 0 &&
        liveness_expect_ranks(own->liveness, ranks, NULL) == 0;
    is_open = is_open && credentials_create(&(struct credentials_request){.key = "key"},
                                            &own->credentials, NULL) == 0;
    own->setup = (struct liveness_setup){.credentials = {own->credentials, own->credentials}};
    context->address.fabric[0] = 'x';
    context->address.packet_size = WIRE_MIN_PACKET;
    struct bytes record = {0};
    for (size_t ahead = 0, stride = 1; is_open && ahead < ranks; ahead++, bytes_clear(&record)) {
        size_t other = (rank + ahead) % ranks;
        bool is_known = !is_lazy || ahead == 0 || ahead == stride;
        stride *= ahead == stride ? LIVENESS_STRIDE_FACTOR : 1;
        is_open = is_known ? watched_rank_record(own, other, &record) &&
                                 watched_rank_meet(own, other, record.data, record.size, NULL) == 0
                           : peers_presume(context->peers, other, other + 1) == 0;
    }
    if (is_open && (is_open = watched_rank_record(own, rank, &record)))
        own->setup.lookup = (struct lookup_setup){record, watched_rank_meet, own};
    return is_open;
}

static inline void watched_rank_close(struct watched_rank *own)
{
    own->host.peers_changed = NULL;
    liveness_close(own->liveness, true);
    context_destroy(&own->context);
    credentials_drop(own->credentials);
}
