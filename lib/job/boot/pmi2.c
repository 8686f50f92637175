/* The PMI-2 library, as HPE Cray's launchers have it. Their ranks find each other through that
 * library alone, by a protocol of its own. */
#include "base/error.h"
#include "base/library.h"
#include "job/boot/bootstrap.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { NO_SOURCE = -1 }; /* PMI2_ID_NULL */

struct pmi2 {
    struct bootstrap bootstrap;
    int (*init)(int *is_spawned, int *size, int *rank, int *application);
    int (*put)(const char *key, const char *value);
    int (*fence)(void);
    int (*get)(const char *job, int source, const char *key, char *value, int most, int *length);
    int (*finalize)(void);

    int rank, size;
    char key[64], value[BOOTSTRAP_TEXT_SIZE];
};

static struct pmi2 *pmi2_of(struct bootstrap *bootstrap)
{
    return container_of(bootstrap, struct pmi2, bootstrap);
}

static int call(struct pmi2 *pmi2, bootstrap_step *step, const char *name, parcel_error *error)
{
    int status = bootstrap_call(&pmi2->bootstrap, step, name, error);
    if (status < 0 || pmi2->bootstrap.call.result == 0)
        return status;
    return fail(error, PARCEL_EJOB, "%s returned %d", name, pmi2->bootstrap.call.result);
}

static int init(struct bootstrap *bootstrap)
{
    struct pmi2 *pmi2 = pmi2_of(bootstrap);
    return pmi2->init(&(int){0}, &pmi2->size, &pmi2->rank, &(int){0});
}

static int put_and_fence(struct bootstrap *bootstrap)
{
    struct pmi2 *pmi2 = pmi2_of(bootstrap);
    int result = pmi2->value[0] ? pmi2->put(pmi2->key, pmi2->value) : 0;
    return result == 0 ? pmi2->fence() : result;
}

static int get(struct bootstrap *bootstrap)
{
    struct pmi2 *pmi2 = pmi2_of(bootstrap);
    return pmi2->get(NULL, NO_SOURCE, pmi2->key, pmi2->value, sizeof pmi2->value, &(int){0});
}

static int finalize(struct bootstrap *bootstrap)
{
    return pmi2_of(bootstrap)->finalize();
}

static int gather(struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    struct pmi2 *pmi2 = pmi2_of(bootstrap);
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
    struct pmi2 *pmi2 = pmi2_of(bootstrap);
    if (has_succeeded)
        call(pmi2, finalize, "PMI2_Finalize", NULL);
    if (!bootstrap->call.is_given_up)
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
    return call(pmi2, init, "PMI2_Init", error);
}

int bootstrap_open_pmi2(const struct environment *environment, struct wait_limit limit,
                        struct bootstrap **bootstrap, parcel_error *error)
{
    struct pmi2 *pmi2 = malloc(sizeof *pmi2);
    if (!pmi2)
        return fail_plainly(error, PARCEL_ENOMEM);
    *pmi2 = (struct pmi2){.bootstrap = {.limit = limit, .gather = gather, .close = close_pmi2}};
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
