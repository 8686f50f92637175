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

/* The symbol versions are those of 1.17. A later default would pass structs
 * laid out differently. */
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

static size_t count_paths(const char *pattern)
{
    glob_t found = {0};
    size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

/* Some things that RDMA devices need can only be asked for by variables, which libfabric reads
 * once, in its first call. The user's own values stand.
 *
 * FI_UNIVERSE_SIZE: rxm gives its completion queue 256 entries for each of that many peers. Too few
 * overrun it, and software devices (those with a parent interface) allow only 32,767 entries.
 * FI_OFI_RXM_MSG_RX_SIZE: the shared receive queue would otherwise pin 64 MiB for each lane.
 * FI_MR_CACHE_MAX_COUNT: the cache lets peers write to every region, keeps keys alive after they
 * are closed, and cannot register read-only memory. */
static void initialise(const struct ofi_library *library, size_t peers)
{
    static bool is_initialised;
    size_t devices = is_initialised
                         ? 0
                         : count_paths("/sys/class/infiniband/*") + count_paths("/sys/class/cxi/*");
    is_initialised = true;
    if (devices == 0)
        return;
    char universe[24];
    bool all_are_software = count_paths("/sys/class/infiniband/*/parent") == devices;
    snprintf(universe, sizeof universe, "%zu", all_are_software ? 120 : max_u64(peers, 1024));
    struct {
        const char *name, *value;
    } variables[] = {{"FI_UNIVERSE_SIZE", universe},
                     {"FI_OFI_RXM_MSG_RX_SIZE", "512"},
                     {"FI_MR_CACHE_MAX_COUNT", "0"}};
    for (size_t i = 0; i < count_of(variables); i++)
        if (getenv(variables[i].name) || setenv(variables[i].name, variables[i].value, 0) != 0)
            variables[i].value = NULL;
    struct fi_info *providers = NULL;
    library->getinfo(OFI_API_VERSION, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers);
    library->freeinfo(providers);
    for (size_t i = 0; i < count_of(variables); i++)
        if (variables[i].value)
            unsetenv(variables[i].name);
}

static int load(struct ofi_library *library, size_t peers, parcel_error *error)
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
    initialise(library, peers);
    return 0;
}

/* Without a shared receive queue, rxm can crash as a connection closes: it posts the buffer of a
 * late packet to the endpoint that it has just freed. It reads this variable at each set-up. */
static const char sharing_variable[] = "FI_OFI_RXM_USE_SRX";
static bool has_set_sharing;

static void ask_for_sharing(void)
{
    has_set_sharing = count_paths("/sys/class/infiniband/*") > 0 && !getenv(sharing_variable) &&
                      setenv(sharing_variable, "1", 0) == 0;
}

bool ofi_library_forgo_sharing(void)
{
    bool had_set_it = has_set_sharing;
    if (had_set_it)
        unsetenv(sharing_variable);
    has_set_sharing = false;
    return had_set_it;
}

int ofi_library_enter(struct ofi_library *library, size_t peers, parcel_error *error)
{
    pthread_mutex_lock(&setup_lock);
    for (int i = 0; i < OFI_GUARDED_SIGNALS; i++)
        sigaction(guarded_signals[i], NULL, &library->dispositions[i]);
    int status = load(library, peers, error);
    if (status < 0)
        ofi_library_leave(library);
    else
        ask_for_sharing();
    return status;
}

void ofi_library_leave(struct ofi_library *library)
{
    ofi_library_forgo_sharing();
    for (int i = 0; i < OFI_GUARDED_SIGNALS; i++) {
        struct sigaction now;
        sigaction(guarded_signals[i], NULL, &now);
        if (now.sa_handler != library->dispositions[i].sa_handler)
            sigaction(guarded_signals[i], &library->dispositions[i], NULL);
    }
    pthread_mutex_unlock(&setup_lock);
}
