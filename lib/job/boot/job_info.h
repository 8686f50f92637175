/* Job info: all that a process needs in order to join its job, whichever launcher started it. */
#pragma once

#include "base/await.h"
#include "base/options.h"
#include "job/store/address.h"
#include "job/store/protocol.h"
#include "job/store/server.h"

#include <limits.h>

struct job_info {
    parcel_peer rank;
    size_t ranks;
    char store[STORE_ADDRESS_SIZE];    /* empty for a job of one that has none yet */
    char serve_at[STORE_ADDRESS_SIZE]; /* rank 0 serves it at the first free one of these */
    char key[MAX_ACCESS_KEY + 1];      /* empty if it is in the key file */
    uint64_t directory; /* file_identity() of that in which a relative `store` was given */
    uint64_t job;       /* see struct environment */
    const struct given_job *given;
    const char *issuer; /* for the log */
};

/* What the port says of its start. The first four are from parcel_set_job. */
struct given_job {
    parcel_peer rank;
    size_t ranks; /* 0 if none was given */
    parcel_gather *gather;
    void *arg;
    struct port_range ports; /* for the store's listener */
    size_t lazy_ranks;       /* the smallest job that looks addresses up at first contact */
    bool names_network;      /* the interface or listen option is set */
    char key_file[PATH_MAX]; /* or empty */
    bool encrypts;
    const atomic_bool *is_aborted; /* or NULL; once set, the start fails with EABORTED */
};

/* Rank 0 may get a running `server` with it, even after a failure. */
int job_info_obtain(const struct given_job *given, uint64_t deadline, struct job_info *info,
                    struct store_server **server, parcel_error *error);
int job_info_credentials(const struct job_info *info, struct credentials **credentials,
                         parcel_error *error);
/* Starts a server with the job's key and ports; "*:port" is every interface. Fails as
 * store_server_open does. */
int job_info_open_server(const struct job_info *info, const char *address,
                         struct store_server **server, parcel_error *error);
/* Gives it a new key, and an address on this host that nobody could have guessed. */
int job_info_invent(struct job_info *info, parcel_error *error);
