/* Scenarios: what each rank of a test job does. jobs/ starts them by name, under parcel-run. */
#pragma once

#include "base/util.h"
#include "support/cargo.h"
#include "support/setting.h"

#include <parcel/parcel.h>
#include <stdatomic.h>
#include <string.h>

/* For waits that must succeed; and for those that must not. */
#define PATIENCE_MS (1000 * patience_seconds())
enum { BRIEF_MS = 100 };

struct scenario {
    const char *name;
    void (*run)(void);
    struct scenario *next;
};

void scenario_add(struct scenario *scenario);

#define SCENARIO(name)                                                                             \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        static struct scenario scenario = {#name, name, NULL};                                     \
        scenario_add(&scenario);                                                                   \
    }                                                                                              \
    static void name(void)

/* The scenario's port, and what its last call on this thread reported. */
extern parcel_port *port;
extern parcel_peer rank;
extern size_t ranks;
extern _Thread_local parcel_error error;

_Noreturn void fail_at(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
_Noreturn void skip(const char *why);
void check_status(const char *file, int line, const char *call, int status, int wanted,
                  const char *words);
void check_order(const char *file, int line, const char *claim, uint64_t low, uint64_t high,
                 bool must_be_equal);

#define CHECK(claim) ((claim) ? (void)0 : fail_at(__FILE__, __LINE__, "%s", #claim))
#define CHECK_EQUAL(a, b) check_order(__FILE__, __LINE__, #a " == " #b, a, b, true)
#define CHECK_AT_MOST(a, b) check_order(__FILE__, __LINE__, #a " <= " #b, a, b, false)
#define OK(call) check_status(__FILE__, __LINE__, #call, call, 0, NULL)
/* The call must fail with `code`, and unless `words` is NULL, `error` must contain them. */
#define FAILS(call, code, words) check_status(__FILE__, __LINE__, #call, call, code, words)

/* Makes `port`. Settings are like "lanes=2,batching=off". */
void create(const char *settings);
void start(void);
/* Closes the port, if the scenario has not. */
void finish(void);
void barrier(void);
void drain(void);

static inline bool is_news_of_closing(const parcel_event *event)
{
    return event->kind == PARCEL_EVENT_CLOSING || event->kind == PARCEL_EVENT_RANK_LEFT ||
           event->kind == PARCEL_EVENT_CLOSED;
}

uint64_t counter(const char *name);
/* How many this port has sent, in any way. */
uint64_t packets(void);
uint64_t size_option(const char *name);
/* Makes progress until the count is reached. */
void await_count(atomic_ulong *count, uint64_t wanted);
/* A handler that adds one to the atomic_ulong at `arg`; and a completion that does, on success. */
void count_parcel(parcel *p, void *count);
parcel_completion count_success(atomic_ulong *count);
/* Waits for room if need be. */
void post(parcel_message message);
/* Stays out of the library, as a rank that is computing does. */
void compute_for(uint64_t milliseconds);

/* How many names in the directory contain `part`; and a field of /proc/self/status. */
uint64_t entries_in(const char *path, const char *part);
uint64_t status_bytes(const char *field);

/* Ranks signal each other through files, so that one can wait without making progress. */
void signal_outside(const char *name);
void await_outside(const char *name);
/* The same, while making progress. */
void await_inside(const char *name);
bool was_signalled(const char *name);
/* Every rank calls it, and `last` makes progress until all have. A rank that dies any sooner can
 * fail what the others were still finishing. */
void let_others_go_first(parcel_peer last);
