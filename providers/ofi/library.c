/* Loads libfabric, and keeps its side effects out of the process. */
#include "ofi/library.h"

#include "base/error.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static const int guarded_signals[OFI_GUARDED_SIGNALS] = {SIGINT, SIGTERM, SIGSEGV,
                                                         SIGBUS, SIGABRT, SIGILL};

/* Signal handlers and the environment belong to the process, so this lock does too. */
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;

/* The symbol versions are those of 1.17. A later default would pass structs laid out differently.
 */
static bool find_functions(void *handle, struct ofi_library *library)
{
    const struct {
        void *place;
        const char *name, *version;
    } wanted[] = {
        {&library->version, "fi_version", "FABRIC_1.0"},
        {&library->getinfo, "fi_getinfo", "FABRIC_1.3"},
        {&library->dupinfo, "fi_dupinfo", "FABRIC_1.3"},
        {&library->freeinfo, "fi_freeinfo", "FABRIC_1.3"},
        {&library->fabric, "fi_fabric", "FABRIC_1.1"},
        {&library->strerror, "fi_strerror", "FABRIC_1.0"},
    };
    for (size_t i = 0; i < count_of(wanted); i++) {
        void *function = dlvsym(handle, wanted[i].name, wanted[i].version);
        if (!function)
            return false;
        memcpy(wanted[i].place, &function, sizeof function);
    }
    return true;
}

/* Only Soft-RoCE and Soft-iWARP devices have a parent interface. */
static bool has_software_rdma_device(void)
{
    glob_t found;
    int status = glob("/sys/class/infiniband/*/parent", GLOB_NOSORT, NULL, &found);
    globfree(&found);
    return status == 0;
}

/* rxm gives its completion queue 256 entries for each of FI_UNIVERSE_SIZE peers, 1024 by default.
 * Software devices allow 32,767 entries. libfabric reads the variable once, in its first call, and
 * has no hint for it. */
static void initialise(const struct ofi_library *library)
{
    static const char variable[] = "FI_UNIVERSE_SIZE";
    if (getenv(variable) || !has_software_rdma_device())
        return;
    struct fi_info *providers = NULL;
    setenv(variable, "120", 0);
    library->getinfo(OFI_API_VERSION, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers);
    library->freeinfo(providers);
    unsetenv(variable);
}

static int load(struct ofi_library *library, parcel_error *error)
{
    /* Never unloaded: its providers leave hooks in the C library's mapping functions. */
    void *handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
    if (!handle || !find_functions(handle, library))
        return fail(error, PARCEL_EFABRIC, "cannot load libfabric: %s", dlerror());
    uint32_t version = library->version();
    if (FI_VERSION_LT(version, OFI_API_VERSION))
        return fail(error, PARCEL_EFABRIC,
                    "libfabric is version %u.%u, but 1.17 or later is needed", FI_MAJOR(version),
                    FI_MINOR(version));
    initialise(library);
    return 0;
}

int ofi_library_enter(struct ofi_library *library, parcel_error *error)
{
    pthread_mutex_lock(&setup_lock);
    for (int i = 0; i < OFI_GUARDED_SIGNALS; i++)
        sigaction(guarded_signals[i], NULL, &library->dispositions[i]);
    int status = load(library, error);
    if (status < 0)
        ofi_library_leave(library);
    return status;
}

void ofi_library_leave(struct ofi_library *library)
{
    for (int i = 0; i < OFI_GUARDED_SIGNALS; i++) {
        struct sigaction now;
        sigaction(guarded_signals[i], NULL, &now);
        if (now.sa_handler != library->dispositions[i].sa_handler)
            sigaction(guarded_signals[i], &library->dispositions[i], NULL);
    }
    pthread_mutex_unlock(&setup_lock);
}
