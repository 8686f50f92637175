/* PMIx, as Open MPI's mpirun and `srun --mpi=pmix` serve it. libpmix is loaded only when one of
 * them has started us. Its macros are avoided, since some releases make them calls into it. */
#include "base/error.h"
#include "base/library.h"
#include "job/boot/bootstrap.h"

#include <dlfcn.h>
#include <pmix.h>
#include <stdlib.h>
#include <string.h>

struct pmix {
    struct bootstrap bootstrap;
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
};

static int check(const struct pmix *pmix, const char *call, pmix_status_t status,
                 parcel_error *error)
{
    return status == PMIX_SUCCESS ? 0
                                  : fail(error, PARCEL_EJOB, "%s failed under this launcher: %s",
                                         call, pmix->explain(status));
}

static struct pmix *pmix_of(struct bootstrap *bootstrap)
{
    return container_of(bootstrap, struct pmix, bootstrap);
}

static int call(struct pmix *pmix, bootstrap_step *step, const char *name, parcel_error *error)
{
    int status = bootstrap_call(&pmix->bootstrap, step, name, error);
    return status < 0 ? status : check(pmix, name, pmix->bootstrap.call.result, error);
}

static int init(struct bootstrap *bootstrap)
{
    return pmix_of(bootstrap)->init(&pmix_of(bootstrap)->self, NULL, 0);
}

static int commit(struct bootstrap *bootstrap)
{
    return pmix_of(bootstrap)->commit();
}

static int fence(struct bootstrap *bootstrap)
{
    pmix_info_t collects = {PMIX_COLLECT_DATA, .value = {PMIX_BOOL, {.flag = true}}};
    return pmix_of(bootstrap)->fence(NULL, 0, &collects, 1);
}

static int get_value(struct bootstrap *bootstrap)
{
    struct pmix *pmix = pmix_of(bootstrap);
    return pmix->get(&pmix->owner, pmix->key, NULL, 0, &pmix->value);
}

static int finalize(struct bootstrap *bootstrap)
{
    return pmix_of(bootstrap)->finalize(NULL, 0);
}

/* The caller frees pmix->value. */
static int get(struct pmix *pmix, pmix_rank_t rank, const char *key, parcel_error *error)
{
    pmix->owner = pmix->self;
    pmix->owner.rank = rank;
    snprintf(pmix->key, sizeof pmix->key, "%s", key);
    return call(pmix, get_value, "PMIx_Get", error);
}

static int get_contribution(struct pmix *pmix, const struct gather_request *request,
                            const char *key, size_t rank, parcel_error *error)
{
    int status = get(pmix, (pmix_rank_t)rank, key, error);
    if (status < 0)
        return status;
    pmix_value_t *value = pmix->value;
    if (value->type == PMIX_BYTE_OBJECT && value->data.bo.size == request->size)
        memcpy((char *)request->all + rank * request->size, value->data.bo.bytes, request->size);
    else
        status =
            fail(error, PARCEL_EJOB, "the launcher (PMIx) garbled what rank %zu had said", rank);
    if (value->type == PMIX_BYTE_OBJECT)
        free(value->data.bo.bytes);
    free(value);
    return status;
}

static int gather(struct bootstrap *bootstrap, const struct gather_request *request,
                  parcel_error *error)
{
    struct pmix *pmix = pmix_of(bootstrap);
    pmix_value_t mine = {PMIX_BYTE_OBJECT, {.bo = {without_const(request->mine), request->size}}};
    pmix_key_t key = "";
    int status = 0;
    snprintf(key, sizeof key, "parcel.%s", request->topic);
    if (bootstrap->rank < request->senders &&
        (status = check(pmix, "PMIx_Put", pmix->put(PMIX_GLOBAL, key, &mine), error)) == 0)
        status = call(pmix, commit, "PMIx_Commit", error);
    if (status == 0)
        status = call(pmix, fence, "PMIx_Fence", error);
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++)
        status = get_contribution(pmix, request, key, rank, error);
    return status;
}

static void close_pmix(struct bootstrap *bootstrap, bool has_succeeded)
{
    struct pmix *pmix = pmix_of(bootstrap);
    if (has_succeeded)
        call(pmix, finalize, "PMIx_Finalize", NULL);
    if (!bootstrap->call.is_given_up)
        free(pmix);
}

static int load(struct pmix *pmix, parcel_error *error)
{
    const struct {
        void *slot;
        const char *name;
    } wanted[] = {{&pmix->init, "PMIx_Init"},
                  {&pmix->put, "PMIx_Put"},
                  {&pmix->commit, "PMIx_Commit"},
                  {&pmix->fence, "PMIx_Fence"},
                  {&pmix->get, "PMIx_Get"},
                  {&pmix->finalize, "PMIx_Finalize"},
                  {&pmix->explain, "PMIx_Error_string"}};
    void *handle = library_load("libpmix.so.2", PMIX_DIRECTORY);
    for (size_t i = 0; i < count_of(wanted); i++) {
        void *function = handle ? dlsym(handle, wanted[i].name) : NULL;
        if (!function) {
            fail(error, PARCEL_EJOB, "the launcher speaks PMIx, but: %s", dlerror());
            return PARCEL_EJOB;
        }
        memcpy(wanted[i].slot, &function, sizeof function);
    }
    return 0;
}

int bootstrap_open_pmix(struct wait_limit limit, struct bootstrap **bootstrap, parcel_error *error)
{
    struct pmix *pmix = malloc(sizeof *pmix);
    if (!pmix)
        return fail_plainly(error, PARCEL_ENOMEM);
    *pmix = (struct pmix){.bootstrap = {.limit = limit, .gather = gather, .close = close_pmix}};
    int status = load(pmix, error);
    if (status < 0 || (status = call(pmix, init, "PMIx_Init", error)) < 0 ||
        (status = get(pmix, PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, error)) < 0) {
        close_pmix(&pmix->bootstrap, false);
        return status;
    }
    pmix->bootstrap.rank = pmix->self.rank;
    pmix->bootstrap.ranks = pmix->value->data.uint32;
    free(pmix->value);
    *bootstrap = &pmix->bootstrap;
    return 0;
}
