/* The PMI-2 library, as HPE Cray's launchers have it. Their ranks find each other through that
 * library alone, by a protocol of its own. */
#include "base/error.h"
#include "base/library.h"
#include "job/boot/bootstrap.h"

#include <dlfcn.h>
#include <inttypes.h>

enum { NO_SOURCE = -1 }; /* PMI2_ID_NULL */

static struct {
    int (*init)(int *is_spawned, int *size, int *rank, int *application);
    int (*put)(const char *key, const char *value);
    int (*fence)(void);
    int (*get)(const char *job, int source, const char *key, char *value, int most, int *length);
    int (*finalize)(void);

    int rank, size;
    char key[64], value[BOOTSTRAP_TEXT_SIZE];
} pmi2;

static int init(void)
{
    return pmi2.init(&(int){0}, &pmi2.size, &pmi2.rank, &(int){0});
}

static int put_and_fence(void)
{
    int result = pmi2.value[0] ? pmi2.put(pmi2.key, pmi2.value) : 0;
    return result == 0 ? pmi2.fence() : result;
}

static int get(void)
{
    return pmi2.get(NULL, NO_SOURCE, pmi2.key, pmi2.value, sizeof pmi2.value, &(int){0});
}

static int gather(const struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    snprintf(pmi2.key, sizeof pmi2.key, "parcel-%s-%" PRIu64, request->topic, bootstrap->rank);
    pmi2.value[0] = '\0';
    if (bootstrap->rank < request->senders)
        bootstrap_write_text(request, pmi2.value);
    int status = bootstrap_call(bootstrap, put_and_fence, "PMI2_KVS_Fence", error);
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++) {
        snprintf(pmi2.key, sizeof pmi2.key, "parcel-%s-%zu", request->topic, rank);
        if ((status = bootstrap_call(bootstrap, get, "PMI2_KVS_Get", error)) == 0)
            status = bootstrap_read_text(request, rank, pmi2.value, error);
    }
    return status;
}

static void close_pmi2(const struct bootstrap *bootstrap, bool has_succeeded)
{
    if (has_succeeded)
        bootstrap_call(bootstrap, pmi2.finalize, "PMI2_Finalize", NULL);
}

int bootstrap_open_pmi2(const char *marker, struct bootstrap *bootstrap, parcel_error *error)
{
    static const struct library_function wanted[] = {{&pmi2.init, "PMI2_Init"},
                                                     {&pmi2.put, "PMI2_KVS_Put"},
                                                     {&pmi2.fence, "PMI2_KVS_Fence"},
                                                     {&pmi2.get, "PMI2_KVS_Get"},
                                                     {&pmi2.finalize, "PMI2_Finalize"}};
    if (!library_load_functions("libpmi2.so.0", "/opt/cray/pe/lib64", wanted, count_of(wanted)))
        return fail(error, PARCEL_ENOENT,
                    "%s says that an HPE Cray launcher started this rank, but its PMI library "
                    "cannot be loaded (%s): load the cray-pmi module, have the launcher serve "
                    "PMIx, or set PARCEL_RANK, PARCEL_SIZE, PARCEL_STORE and PARCEL_KEY",
                    marker, dlerror());
    if (dlsym(RTLD_DEFAULT, "PMPI_Init"))
        return fail(error, PARCEL_EJOB,
                    "this program has MPI, which needs the launcher's PMI library: give "
                    "parcel_set_job a callback that calls MPI_Allgather");
    int status = bootstrap_call(bootstrap, init, "PMI2_Init", error);
    if (status == 0)
        *bootstrap = (struct bootstrap){(parcel_peer)pmi2.rank, (size_t)pmi2.size, bootstrap->limit,
                                        gather, .close = close_pmi2};
    return status;
}
