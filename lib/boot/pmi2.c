/* The PMI-2 library, as HPE Cray's launchers have it. Their ranks find each other through that
 * library alone, by a protocol of its own. Its calls have no time-out, so a thread makes them. */
#include "base/error.h"
#include "base/files.h"
#include "base/library.h"
#include "base/thread.h"
#include "boot/bootstrap.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

enum { NO_SOURCE = -1 }; /* PMI2_ID_NULL */

struct pmi2 {
    struct bootstrap bootstrap;
    int (*init)(int *is_spawned, int *size, int *rank, int *application);
    int (*put)(const char *key, const char *value);
    int (*fence)(void);
    int (*get)(const char *job, int source, const char *key, char *value, int most, int *length);
    int (*finalize)(void);

    /* The rest is the thread's while it runs. After a time-out it keeps all of this for good. */
    int (*step)(struct pmi2 *pmi2);
    int result, done;
    bool is_given_up;
    int rank, size;
    char key[64], value[BOOTSTRAP_TEXT_SIZE];
};

static void *run_step(void *arg)
{
    struct pmi2 *pmi2 = arg;
    pmi2->result = pmi2->step(pmi2);
    eventfd_write(pmi2->done, 1);
    return NULL;
}

static int call(struct pmi2 *pmi2, int (*step)(struct pmi2 *), const char *name,
                parcel_error *error)
{
    pthread_t thread;
    pmi2->step = step;
    int status = thread_start(&thread, "parcel-pmi2", run_step, pmi2, error);
    if (status < 0)
        return status;
    if ((status = await_descriptor(pmi2->done, POLLIN, pmi2->bootstrap.limit)) < 0) {
        pmi2->is_given_up = true;
        pthread_detach(thread);
        return status == PARCEL_EABORTED
                   ? fail_aborted(error)
                   : fail(error, PARCEL_ETIMEDOUT,
                          "timed out in %s: have all ranks started a port?", name);
    }
    pthread_join(thread, NULL);
    eventfd_read(pmi2->done, &(eventfd_t){0});
    return pmi2->result == 0 ? 0 : fail(error, PARCEL_EJOB, "%s returned %d", name, pmi2->result);
}

static int init(struct pmi2 *pmi2)
{
    return pmi2->init(&(int){0}, &pmi2->size, &pmi2->rank, &(int){0});
}

static int put_and_fence(struct pmi2 *pmi2)
{
    int result = pmi2->value[0] ? pmi2->put(pmi2->key, pmi2->value) : 0;
    return result == 0 ? pmi2->fence() : result;
}

static int get(struct pmi2 *pmi2)
{
    return pmi2->get(NULL, NO_SOURCE, pmi2->key, pmi2->value, sizeof pmi2->value, &(int){0});
}

static int finalize(struct pmi2 *pmi2)
{
    return pmi2->finalize();
}

static int gather(struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    struct pmi2 *pmi2 = container_of(bootstrap, struct pmi2, bootstrap);
    snprintf(pmi2->key, sizeof pmi2->key, "parcel-%s-%" PRIu64, request->topic, bootstrap->rank);
    pmi2->value[0] = '\0';
    if (bootstrap->rank < request->senders)
        bootstrap_write_text(request, pmi2->value);
    int status = call(pmi2, put_and_fence, "PMI2_KVS_Fence", error);
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++) {
        snprintf(pmi2->key, sizeof pmi2->key, "parcel-%s-%zu", request->topic, rank);
        if ((status = call(pmi2, get, "PMI2_KVS_Get", error)) == 0)
            status = bootstrap_read_text(request, rank, pmi2->value, error);
    }
    return status;
}

static void close_pmi2(struct bootstrap *bootstrap, bool has_succeeded)
{
    struct pmi2 *pmi2 = container_of(bootstrap, struct pmi2, bootstrap);
    if (has_succeeded)
        call(pmi2, finalize, "PMI2_Finalize", NULL);
    if (pmi2->is_given_up)
        return;
    close_if_open(pmi2->done);
    free(pmi2);
}

static bool find_functions(struct pmi2 *pmi2)
{
    const struct {
        void *place;
        const char *name;
    } wanted[] = {{&pmi2->init, "PMI2_Init"},
                  {&pmi2->put, "PMI2_KVS_Put"},
                  {&pmi2->fence, "PMI2_KVS_Fence"},
                  {&pmi2->get, "PMI2_KVS_Get"},
                  {&pmi2->finalize, "PMI2_Finalize"}};
    void *handle = library_load("libpmi2.so.0", "/opt/cray/pe/lib64");
    for (size_t i = 0; i < count_of(wanted); i++) {
        void *function = handle ? dlsym(handle, wanted[i].name) : NULL;
        if (!function)
            return false;
        memcpy(wanted[i].place, &function, sizeof function);
    }
    return true;
}

static int open_library(struct pmi2 *pmi2, const char *marker, parcel_error *error)
{
    if (!find_functions(pmi2))
        return fail(error, PARCEL_ENOENT,
                    "%s says that an HPE Cray launcher started this rank, but its PMI library "
                    "cannot be loaded (%s): load the cray-pmi module, have the launcher serve "
                    "PMIx, or set PARCEL_RANK, PARCEL_SIZE, PARCEL_STORE and PARCEL_KEY",
                    marker, dlerror());
    if (dlsym(RTLD_DEFAULT, "PMPI_Init"))
        return fail(error, PARCEL_EJOB,
                    "this program has MPI, which needs the launcher's PMI library: give "
                    "parcel_set_job a callback that calls MPI_Allgather");
    if ((pmi2->done = eventfd(0, EFD_CLOEXEC)) < 0)
        return fail_errno(error, PARCEL_ESYSTEM, "cannot make a descriptor");
    return call(pmi2, init, "PMI2_Init", error);
}

int bootstrap_open_pmi2(const struct environment *environment, struct wait_limit limit,
                        struct bootstrap **bootstrap, parcel_error *error)
{
    struct pmi2 *pmi2 = malloc(sizeof *pmi2);
    if (!pmi2)
        return fail_plainly(error, PARCEL_ENOMEM);
    *pmi2 = (struct pmi2){{0, 0, limit, gather, close_pmi2}, .done = -1};
    int status = open_library(pmi2, environment->marker, error);
    if (status < 0) {
        close_pmi2(&pmi2->bootstrap, false);
        return status;
    }
    pmi2->bootstrap.rank = (parcel_peer)pmi2->rank;
    pmi2->bootstrap.ranks = (size_t)pmi2->size;
    *bootstrap = &pmi2->bootstrap;
    return 0;
}
