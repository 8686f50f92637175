/* A port's options. One table in options.c gives their names, limits, defaults and help. */
#pragma once

#include "base/net.h"
#include <parcel/parcel.h>

enum { OPTION_TEXT_SIZE = 128, MAX_LANES = 64, MAX_CHANNELS = 128 };

#define USUAL_POOL_MAX ((uint64_t)512 << 20)

/* A number whose default is "auto" is 0 until the port has worked it out. */
enum { OPTION_AUTO, OPTION_OFF, OPTION_ON }; /* for `encrypt` */

struct options {
    char provider[OPTION_TEXT_SIZE];
    char interface[OPTION_TEXT_SIZE];
    char listen[OPTION_TEXT_SIZE];     /* empty for none, */
    char access_key[OPTION_TEXT_SIZE]; /* and so is this */
    char trace[OPTION_TEXT_SIZE];      /* and this */
    /* and these */
    char key_file[OPTION_TEXT_SIZE], access_key_file[OPTION_TEXT_SIZE];
    char certificate_file[OPTION_TEXT_SIZE], private_key_file[OPTION_TEXT_SIZE];
    char ca_file[OPTION_TEXT_SIZE];
    struct port_range port_range;
    uint64_t lanes, channels, pollers, bind_pollers, spin, batching, cross_memory;
    uint64_t backlog, send_budget, receive_budget, pool_max, max_parcel, max_guest_parcel,
        max_guests;
    uint64_t mr_cache, packet_size, read_size, peer_timeout, stall_timeout, timing, print_counters,
        log;
    uint64_t min_ranks, lazy_ranks, rails, allow_ptrace, auto_push, attach, trace_size, encrypt,
        membarrier;
    uint64_t set_by_caller; /* a bit for each row of the table */
};

void options_init(struct options *options);
int options_set(struct options *options, const char *name, const char *value, parcel_error *error);
int options_get(const struct options *options, const char *name, char *value, size_t size);
/* Applies every good PARCEL_* variable whose option the caller has not set; reports a bad one. */
int options_read_environment(struct options *options, parcel_error *error);
void options_report(const struct options *options, FILE *out);

static inline uint64_t options_max_parcel(const struct options *options, bool is_of_guest)
{
    return is_of_guest && options->max_guest_parcel < options->max_parcel
               ? options->max_guest_parcel
               : options->max_parcel;
}
