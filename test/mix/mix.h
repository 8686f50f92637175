/* What every part of the random mix shares: the job, the dice, the board and the checks. */
#pragma once

#include "pattern.h"
#include "support/setting.h"

#include <parcel/parcel.h>
#include <stdatomic.h>

#define PATIENCE_MS (1000 * patience_seconds())

enum { MOST_RANKS = 8, WORKERS = 3, TEAMS = 2, CHANNELS = 8 };
/* Each rank has a lasting window in its own memory, and one in the library's. */
enum { OWN_WINDOW, ALLOCATED_WINDOW, WINDOWS };

/* What befalls the victim. From KILL on, the job loses it. */
enum fault { NO_FAULT, PAUSE, KILL, STOP, EVICT, ABORT, FAULTS };

extern parcel_port *port;
extern parcel_peer me, victim;
extern size_t ranks;
extern enum fault fault;

/* Whether the rank is to be lost, sooner or later. */
static inline bool is_doomed(parcel_peer rank)
{
    return rank == victim && fault >= KILL;
}

/* ---- Dice: each thread has its own ---- */

void dice_seed(uint64_t seed);
uint64_t below(uint64_t bound);
bool one_in(uint64_t odds);

/* ---- The board: memory that the ranks share, so that no check relies on the library ---- */

/* A round lasts until each of these has happened. */
enum kind {
    COPIED_PARCEL,
    LENT_PARCEL,
    GIVEN_PARCEL,
    WITHDRAWAL,
    FLUSH,
    DELIVERED_CHUNKS,
    DECLINED_CHUNKS,
    FETCH,
    RANGE_FETCH,
    KEPT_PARCEL,
    DETACHED_PARCEL,
    ANSWERED_CALL,
    REJECTED_CALL,
    IGNORED_CALL,
    CANCELED_CALL,
    TIMED_OUT_CALL,
    PUT,
    GET,
    NOTIFICATION,
    FETCH_ADD,
    SWAP,
    REVOCATION,
    LATE_TRANSFER,
    BARRIER,
    BROADCAST,
    REDUCE,
    ALLREDUCE,
    ALLGATHER,
    ALLTOALL,
    KINDS
};

/* The job's. It is STRUCK from just before a loss until every survivor has heard of it. */
enum stage { CALM, STRUCK, RECOVERING, OVER };
/* A rank's. */
enum milestone { BEGUN, READY, QUIET, SERVED, SETTLED, CHECKED };

/* What one worker has had to do with one peer. */
struct account {
    atomic_ulong accepted, handled; /* parcels that must arrive */
    atomic_ulong confirmed,
        spotted; /* those that could be withdrawn: said to arrive, and seen to */
    atomic_ulong notices_asked, notices_heard;
};

struct board {
    _Atomic enum stage stage;
    atomic_ulong tallies[KINDS];
    struct place {
        atomic_int pid;
        _Atomic enum milestone milestone;
        atomic_bool knows_of_loss;
        atomic_ulong steps[WORKERS];
        struct account accounts[WORKERS][MOST_RANKS];
        atomic_ulong adds_tried[WINDOWS], adds_done[WINDOWS];
        atomic_ulong revoking, revoked; /* the numbers of its latest such windows */
    } of[MOST_RANKS];
};

extern struct board *board;

void board_open(void);
const char *kind_name(enum kind kind);
void tally(enum kind kind);
/* Whether this rank's threads should start anything more. */
bool is_running(void);
/* Makes progress until every rank that is not yet lost has got as far. */
void meet(enum milestone milestone);

/* ---- Checks ---- */

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The same, with the library's account of what is stuck. */
_Noreturn void fail_stuck(const char *what, const char *why);

#define REQUIRE(claim, ...) ((claim) ? (void)0 : fail(__VA_ARGS__))

/* A set of error codes that an operation may end with, even though its peer lives. */
#define EXCUSE(code) (UINT32_C(1) << -(code))

/* Whether the fault has come between this rank and `peer`. */
bool is_cut_off(parcel_peer peer);
/* Fails the test for an error that neither `excuses` nor the fault explains. `error` may be NULL.
 */
bool succeeded(const char *what, parcel_peer peer, uint32_t excuses, int status,
               const parcel_error *error);
/* For what no fault explains. */
void must(const char *what, int status, const parcel_error *error);

uint64_t now_ms(void);
/* Moves the port along, and sees to kept parcels. */
void serve(void);

/* The board cannot wake a thread, so this polls. `what` is evaluated only on failure. */
#define AWAIT(condition, what)                                                                     \
    for (uint64_t deadline = now_ms() + (uint64_t)PATIENCE_MS; !(condition); serve())              \
    now_ms() < deadline ? (void)0 : fail_stuck(what, "it never came")
