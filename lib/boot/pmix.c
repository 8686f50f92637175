/* PMIx, as Open MPI's mpirun and `srun --mpi=pmix` serve it. libpmix is loaded only when one of
 * them has started us. Its macros are avoided, since some releases make them calls into it. */
#include "base/clock.h"
#include "base/error.h"
#include "base/library.h"
#include "boot/bootstrap.h"

#include <dlfcn.h>
#include <pmix.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct pmix {
    struct bootstrap bootstrap;
    pmix_proc_t self;
    pmix_info_t collects;
    int fence_is_over; /* an eventfd */
    _Atomic pmix_status_t fence_status;
    bool is_in_fence; /* so libpmix may yet call back with this struct */

    __typeof__(PMIx_Init) *init;
    __typeof__(PMIx_Put) *put;
    __typeof__(PMIx_Commit) *commit;
    __typeof__(PMIx_Fence_nb) *fence;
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

static void on_fence(pmix_status_t status, void *arg)
{
    struct pmix *pmix = arg;
    pmix->fence_status = status;
    eventfd_write(pmix->fence_is_over, 1);
}

static int fence(struct pmix *pmix, parcel_error *error)
{
    pmix_status_t status = pmix->fence(NULL, 0, &pmix->collects, 1, on_fence, pmix);
    if (status != PMIX_SUCCESS)
        return status == PMIX_OPERATION_SUCCEEDED ? 0 : check(pmix, "PMIx_Fence", status, error);
    pmix->is_in_fence = await_descriptor(pmix->fence_is_over, POLLIN, pmix->bootstrap.limit) < 0 ||
                        eventfd_read(pmix->fence_is_over, &(eventfd_t){0}) < 0;
    if (pmix->is_in_fence && wait_is_aborted(pmix->bootstrap.limit))
        return fail_aborted(error);
    if (pmix->is_in_fence)
        return fail(error, PARCEL_ETIMEDOUT,
                    "timed out waiting for the launcher (PMIx): have all %zu ranks started a port?",
                    pmix->bootstrap.ranks);
    return check(pmix, "PMIx_Fence", pmix->fence_status, error);
}

/* The caller frees *value. */
static int get(const struct pmix *pmix, pmix_rank_t rank, const char *key, pmix_value_t **value,
               parcel_error *error)
{
    pmix_proc_t owner = pmix->self;
    pmix_key_t padded = "";
    owner.rank = rank;
    snprintf(padded, sizeof padded, "%s", key);
    return check(pmix, "PMIx_Get", pmix->get(&owner, padded, NULL, 0, value), error);
}

static int get_contribution(const struct pmix *pmix, const struct gather_request *request,
                            const char *key, size_t rank, parcel_error *error)
{
    pmix_value_t *value = NULL;
    int status = get(pmix, (pmix_rank_t)rank, key, &value, error);
    if (status < 0)
        return status;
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
    struct pmix *pmix = container_of(bootstrap, struct pmix, bootstrap);
    pmix_value_t mine = {PMIX_BYTE_OBJECT, {.bo = {without_const(request->mine), request->size}}};
    pmix_key_t key = "";
    int status = 0;
    snprintf(key, sizeof key, "parcel.%s", request->topic);
    if (bootstrap->rank < request->senders &&
        (status = check(pmix, "PMIx_Put", pmix->put(PMIX_GLOBAL, key, &mine), error)) == 0)
        status = check(pmix, "PMIx_Commit", pmix->commit(), error);
    if (status == 0)
        status = fence(pmix, error);
    for (size_t rank = 0; status == 0 && request->all && rank < request->senders; rank++)
        status = get_contribution(pmix, request, key, rank, error);
    return status;
}

static void close_pmix(struct bootstrap *bootstrap, bool has_succeeded)
{
    struct pmix *pmix = container_of(bootstrap, struct pmix, bootstrap);
    if (has_succeeded)
        pmix->finalize(NULL, 0);
    if (pmix->is_in_fence)
        return;
    close(pmix->fence_is_over);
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
                  {&pmix->fence, "PMIx_Fence_nb"},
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
    pmix_value_t *size = NULL;
    if (!pmix)
        return fail_plainly(error, PARCEL_ENOMEM);
    *pmix = (struct pmix){{.limit = limit, .gather = gather, .close = close_pmix},
                          .collects = {PMIX_COLLECT_DATA, .value = {PMIX_BOOL, {.flag = true}}}};
    pmix->fence_is_over = eventfd(0, EFD_CLOEXEC);
    if (pmix->fence_is_over < 0) {
        fail_errno(error, PARCEL_ESYSTEM, "cannot wait for the launcher");
        free(pmix);
        return PARCEL_ESYSTEM;
    }
    int status = load(pmix, error);

    if (status < 0 ||
        (status = check(pmix, "PMIx_Init", pmix->init(&pmix->self, NULL, 0), error)) < 0 ||
        (status = get(pmix, PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, &size, error)) < 0) {
        close_pmix(&pmix->bootstrap, false);
        return status;
    }
    pmix->bootstrap.rank = pmix->self.rank;
    pmix->bootstrap.ranks = size->data.uint32;
    free(size);
    *bootstrap = &pmix->bootstrap;
    return 0;
}
