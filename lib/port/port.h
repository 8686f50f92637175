/* A port: a core, and the threads and descriptors that drive it. */
#pragma once

#include "base/fork.h"
#include "job/boot/job.h"
#include "job/liveness/liveness.h"
#include "ofi/ofi.h"
#include "port/context.h"
#include "port/pusher.h"
#include "port/topology.h"
#include "port/wait.h"

enum port_state {
    PORT_NEW,
    PORT_STARTING,
    PORT_FAILED,
    PORT_RUNNING,
    PORT_CLOSING,
    PORT_INHERITED /* by a child of fork */
};

/* All zeroes is unopened. It is made on demand, since watching a socket slows its traffic. */
struct descriptor {
    struct lock lock;
    struct sleeper *sleeper; /* NULL until opened */
    int epoll, timer;
};

/* All zeroes is none. */
struct pollers {
    struct poller *threads;
    unsigned count;
    atomic_bool must_stop;
};

/* The way in for parcel-info --attach. */
struct attachment {
    struct lock lock; /* a leaf */
    int listener, caller;
    pthread_t thread;
    bool has_thread, is_closed;
    atomic_bool is_answering;
};

// NOLINTNEXTLINE(*.Padding): there is one port, so its fields go by topic
struct parcel_port {
    struct waiting waiting;
    _Atomic enum port_state state;

    atomic_bool is_stopped;
    struct context context;
    struct host host;
    struct pollers pollers;
    struct pusher pusher;
    bool has_met_all_on_host; /* ranks that are met later are on other hosts */
    struct fork_hook fork_hook;
    struct descriptor descriptor;
    struct liveness *liveness; /* NULL once it has closed */
    struct liveness_setup liveness_setup;
    char guest_address[sizeof(struct net_text)]; /* empty unless it takes guests */
    struct attachment attachment;
    struct topology topology;
    struct lock store_lock;
    parcel_store *store; /* once asked for */
    struct lock lock;    /* for the options, and from here to `regions` */
    struct given_job given_job;
    atomic_bool is_start_aborted;
    parcel_error abort_reason; /* for that */
    bool has_local_link;
    atomic_bool has_joined; /* its job, and so knows its rank */
    struct job job;
    struct credentials *guest_credentials;
    struct keyring *keyring;          /* if it encrypts */
    struct guest_link guest_links[2]; /* by whether they encrypt */
    struct options asked;             /* the options as they were before the links filled them in */
    struct ofi_description fabric; /* or else a link for guests; all zeroes until one is opened */
    parcel_error fallback;         /* why tcp stands in for a faster one, if it does */
    uint32_t dead_nics;            /* by their places, of those that the start has left out */
    parcel_error why_dead;
    char trace_path[PATH_MAX];
    struct list regions;
    struct rma *rma; /* the layer above makes its part when it is first needed */
    void (*free_rma)(parcel_port *port);
    _Atomic uint64_t registered_arenas; /* on every lane */
    atomic_bool is_woken;               /* by a parcel_wake that no parcel_progress has answered */
    atomic_uint wakes;
};

static inline bool port_is_running(const parcel_port *port)
{
    return atomic_load_explicit(&port->state, memory_order_acquire) == PORT_RUNNING;
}

/* While it closes, last callbacks may still free memory and read counters. */
static inline bool port_has_started(const parcel_port *port)
{
    return atomic_load(&port->state) >= PORT_RUNNING;
}

/* These fail with ESTATE, and say why. */
int port_check_running(const parcel_port *port, parcel_error *error);
int port_check_may_block(const parcel_port *port, parcel_error *error);

/* links.c */
bool port_may_use_fabric(const struct options *options);
bool port_wants_local(const struct options *options);
void port_report_providers(const struct options *options, struct topology *topology, FILE *out);
/* Opens the core and its links. `own` is our address on the way to our peers, or NULL. */
int port_open_links(parcel_port *port, const union net_address *own, parcel_error *error);
/* The rest need the port's lock. These two open the fabric, or the local link if it is needed for
 * guests, once the port runs. */
int port_add_fabric_late(parcel_port *port, const union net_address *own, parcel_error *error);
int port_add_overflow_late(parcel_port *port, parcel_error *error);
/* Gives each lane a link on tcp, which takes its secrets from `keyring` unless that is NULL. */
int port_add_tcp(parcel_port *port, enum transport transport, const union net_address *own,
                 struct keyring *keyring, struct ofi_description *description, parcel_error *error);

/* guest_links.c. Prepares for guests beyond loopback, by way of our address `own` if it is known.
 * It needs the port's lock. */
int port_go_beyond_loopback(parcel_port *port, const union net_address *own, parcel_error *error);
/* Makes sure that the port has a link that may reach a port at `far`. */
int port_reach_out(parcel_port *port, const union net_address *far, parcel_error *error);
void port_free_guest_links(parcel_port *port);

/* start.c. Starts the liveness thread, unless it runs already. */
int port_start_watching(parcel_port *port, parcel_error *error);

/* descriptor.c. Returns the descriptor, or ESYSTEM. */
int descriptor_open(struct descriptor *descriptor, struct waiting *waiting);
/* The lanes have got more links. Fails with ESYSTEM. */
int descriptor_add_links(struct descriptor *descriptor, const struct waiting *waiting);
/* Fails with EAGAIN, or ESTATE if it is not open. */
int descriptor_arm(struct descriptor *descriptor, struct waiting *waiting);
void descriptor_close(struct descriptor *descriptor, struct waiting *waiting);

/* pollers.c. pollers_stop must follow, even after a failure. */
int pollers_start(parcel_port *port, parcel_error *error);
void pollers_stop(parcel_port *port);

/* attach.c. The first needs the liveness thread. */
void port_allow_attaching(parcel_port *port);
void port_stop_answering(parcel_port *port);

/* inquiry.c. All zeroes before the start. */
struct counters port_read_counters(parcel_port *port);

/* reports.c. From outside, it can also tell whether the program is making progress. */
int port_report(parcel_port *port, const char *name, bool is_from_outside, FILE *out);

/* state.c. False, with the lock not taken, if the lane's thread is stuck with it held. The others
 * take the lanes' locks, and leave out such a lane. */
bool inspect_lock(struct lane *lane);
void inspect_describe_lanes(struct context *context, FILE *out);
void inspect_diagnose(struct context *context, struct causes *causes);

/* json.c. One JSON object. `provider` names the fabric. */
void inspect_write_json(struct context *context, const char *provider, FILE *out);

/* timeline.c. Every rank empties the trace option's file before any writes to it. A write adds the
 * events since the last. `origin` is the time of day that stands for 0, in nanoseconds. */
int timeline_create(const char *path, parcel_error *error);
int timeline_write(struct context *context, const char *path, uint64_t origin, uint64_t deadline,
                   parcel_error *error);

#define PORT_MRS_ARE_WRITABLE                                                                      \
    "Peers that bypass the library could write to all registered memory, since libfabric's own "   \
    "cache is on. Set FI_MR_CACHE_MAX_COUNT=0"

/* advice.c. Prints what makes the port slower than it should be. */
void port_report_advice(parcel_port *port, FILE *out);

/* memory.c */
void port_free_regions(parcel_port *port);
/* With the port's lock held. */
int port_register_regions(parcel_port *port, enum transport transport, parcel_error *error);

/* sending.c. A parcel or a call, and how to try sending it. */
struct attempt {
    int (*send)(struct attempt *attempt);
    parcel_port *port;
    const parcel_message *message;
    parcel_error *error;
    int status;
};
int port_send_when_there_is_room(struct attempt *attempt, int timeout_ms);

/* Whether a send can be tried without that, which then has only refusals to deal with. */
static inline bool port_may_send(const parcel_port *port, int timeout_ms)
{
    return likely(port_is_running(port) && (timeout_ms == 0 || !inside_callback));
}

/* receiving.c. As parcel_reply_error. The caller gets `code` if it is one of the library's layers.
 */
int port_reply_error(parcel *request, int32_t code, const char *text);

/* waiting.c, sync.c and guests.c */
int port_flush(parcel_port *port, parcel_peer peer, int timeout_ms, parcel_error *error);
/* Adds to a time-out's sentence what often lies behind one. Returns `status`. */
int port_add_hints(const parcel_port *port, int status, parcel_error *error);
/* What comes before leaving one guest, or FLUSH_ALL_GUESTS. */
int port_settle_with_guests(parcel_port *port, parcel_peer guest, int timeout_ms,
                            parcel_error *error);
/* The drain and goodbye that come before a close. */
int port_leave_job(parcel_port *port, int timeout_ms, parcel_error *error);

/* keys.c. The first comes after the job has met, and before any link or listener. */
int port_open_keys(parcel_port *port, parcel_error *error);
void port_close_keys(parcel_port *port);
