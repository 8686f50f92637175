/* PMIx, as Open MPI's mpirun and `srun --mpi=pmix` serve it. libpmix is loaded only when one of
 * them has started us. Its macros are avoided, since some releases make them calls into it. */
#include "base/error.h"
#include "base/library.h"
#include "job/boot/bootstrap.h"

#include <dlfcn.h>
#include <pmix.h>
#include <stdlib.h>
#include <string.h>

static struct {
    pmix_proc_t self;
    pmix_proc_t owner; /* of the next two */
    pmix_key_t key;
    pmix_value_t *value;

    __typeof__(PMIx_Init) *init;
    __typeof__(PMIx_Put) *put;
    __typeof__(PMIx_Commit) *commit;
    __typeof__(PMIx_Fence) *fence;
    __typeof__(PMIx_Get) *get;
    __typeof__(PMIx_Finalize) *finalize;
    __typeof__(PMIx_Error_string) *explain;
} pmix;

static int init(void)
{
    return pmix.init(&pmix.self, NULL, 0);
}

static int fence(void)
{
    pmix_info_t collects = {PMIX_COLLECT_DATA, .value = {PMIX_BOOL, {.flag = true}}};
    return pmix.fence(NULL, 0, &collects, 1);
}

static int get_value(void)
{
    return pmix.get(&pmix.owner, pmix.key, NULL, 0, &pmix.value);
}

static int finalize(void)
{
    return pmix.finalize(NULL, 0);
}

/* The caller frees pmix.value. */
static int get(const struct bootstrap *bootstrap, pmix_rank_t rank, const char *key,
               parcel_error *error)
{
    pmix.owner = pmix.self;
    pmix.owner.rank = rank;
    snprintf(pmix.key, sizeof pmix.key, "%s", key);
    return bootstrap_call(bootstrap, get_value, "PMIx_Get", error);
}

/* Frees pmix.value. */
static int take_value(const struct gather_request *request, size_t rank, parcel_error *error)
{
    pmix_byte_object_t given = {0};
    if (pmix.value->type == PMIX_BYTE_OBJECT)
        given = pmix.value->data.bo;
    bool is_whole = given.bytes && given.size == request->size;
    if (is_whole)
        memcpy((char *)request->all + rank * request->size, given.bytes, request->size);
    free(given.bytes);
    free(pmix.value);
    if (is_whole)
        return 0;
    return fail(error, PARCEL_EJOB, "the launcher (PMIx) garbled what rank %zu had said", rank);
}

static int gather(const struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    pmix_value_t mine = {PMIX_BYTE_OBJECT, {.bo = {without_const(request->mine), request->size}}};
    pmix_key_t key = "";
    snprintf(key, sizeof key, "parcel.%s", request->topic);
    bool is_sender = bootstrap->rank < request->senders;
    pmix_status_t result = is_sender ? pmix.put(PMIX_GLOBAL, key, &mine) : PMIX_SUCCESS;
    if (result != PMIX_SUCCESS)
        return fail(error, PARCEL_EJOB, "PMIx_Put failed under this launcher: %s",
                    pmix.explain(result));
    int status = is_sender ? bootstrap_call(bootstrap, pmix.commit, "PMIx_Commit", error) : 0;
    if (status == 0)
        status = bootstrap_call(bootstrap, fence, "PMIx_Fence", error);
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++)
        if ((status = get(bootstrap, (pmix_rank_t)rank, key, error)) == 0)
            status = take_value(request, rank, error);
    return status;
}

static void close_pmix(const struct bootstrap *bootstrap, bool has_succeeded)
{
    if (has_succeeded)
        bootstrap_call(bootstrap, finalize, "PMIx_Finalize", NULL);
}

int bootstrap_open_pmix(struct bootstrap *bootstrap, parcel_error *error)
{
    static const struct library_function wanted[] = {{&pmix.init, "PMIx_Init"},
                                                     {&pmix.put, "PMIx_Put"},
                                                     {&pmix.commit, "PMIx_Commit"},
                                                     {&pmix.fence, "PMIx_Fence"},
                                                     {&pmix.get, "PMIx_Get"},
                                                     {&pmix.finalize, "PMIx_Finalize"},
                                                     {&pmix.explain, "PMIx_Error_string"}};
    if (!library_load_functions("libpmix.so.2", PMIX_DIRECTORY, wanted, count_of(wanted)))
        return fail(error, PARCEL_EJOB, "the launcher speaks PMIx, but: %s", dlerror());
    bootstrap->explain = pmix.explain;
    int status = bootstrap_call(bootstrap, init, "PMIx_Init", error);
    if (status < 0 || (status = get(bootstrap, PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, error)) < 0)
        return status;
    *bootstrap =
        (struct bootstrap){pmix.self.rank, pmix.value->data.uint32, bootstrap->limit, gather,
                           close_pmix,     .explain = pmix.explain};
    free(pmix.value);
    return 0;
}
