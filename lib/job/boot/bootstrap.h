/* A bootstrap method: a launcher's own way to pass a few bytes between ranks. It is used only to
 * tell them where the job's store is, so that everything after that is the same under every
 * launcher.
 *
 * A launcher can be asked only once in a process's life, so each method's state is static. */
#pragma once

#include "base/await.h"
#include "job/boot/environment.h"

enum { BOOTSTRAP_MAX_SIZE = 448 }; /* bytes from one rank; twice that must fit in a PMI value */

enum { BOOTSTRAP_TEXT_SIZE = 2 * BOOTSTRAP_MAX_SIZE + 1 };

/* Ranks below `senders` each give `size` bytes. Those that want them get all, in `all`. */
struct gather_request {
    const char *topic;
    const void *mine;
    void *all; /* or NULL */
    size_t size, senders;
};

struct bootstrap {
    parcel_peer rank;
    size_t ranks;
    struct wait_limit limit;
    int (*gather)(const struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error);
    /* Or NULL. Only after success does it say goodbye, so that the launcher sees a failure. */
    void (*close)(const struct bootstrap *bootstrap, bool has_succeeded);
    const char *(*explain)(int result); /* of its library; or NULL */
    const struct given_job *given;      /* for the method that uses parcel_set_job's callback */
};

/* A launcher's library has no time-outs, so a thread takes the step, whose result must be 0.
 * After a failure that thread may still be running, so no other step may follow. */
int bootstrap_call(const struct bootstrap *bootstrap, int (*step)(void), const char *name,
                   parcel_error *error);

/* `mine` as text; and a rank's text, which may be NULL, into its place in `all`. */
void bootstrap_write_text(const struct gather_request *request, char text[BOOTSTRAP_TEXT_SIZE]);
int bootstrap_read_text(const struct gather_request *request, size_t rank, const char *text,
                        parcel_error *error);

/* These fill in all but `limit`. They fail with EJOB, ETIMEDOUT, EABORTED or ESYSTEM. */
int bootstrap_open_pmi(const struct environment *environment, struct bootstrap *bootstrap,
                       parcel_error *error);
int bootstrap_open_pmix(struct bootstrap *bootstrap, parcel_error *error);
/* This one also fails with ENOENT, if there is no such library. */
int bootstrap_open_pmi2(const char *marker, struct bootstrap *bootstrap, parcel_error *error);
