/* Loads libfabric, and keeps its side effects out of the process. */
#include "ofi/library.h"

#include "base/error.h"
#include "base/host.h"
#include "base/library.h"
#include "base/text.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

static const int guarded_signals[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGABRT, SIGILL};

/* Signal handlers and the environment belong to the process, so this lock does too. */
static pthread_mutex_t setup_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction dispositions[count_of(guarded_signals)];
static sigset_t signal_mask;

struct ofi_library ofi_library;

static size_t count_paths(const char *pattern)
{
    glob_t found = {0};
    size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

/* ---- Variables ---- */

enum { LARGEST_UNIVERSE = 8192 };

static bool has_asked_for_sharing;

/* libfabric reads the last of these at each set-up, and the rest once, in its first call.
 *
 * FI_TCP_MAX_RX_SIZE: the provider would clear 16 MiB for each lane, in buffers that we never use.
 * FI_UNIVERSE_SIZE: rxm gives its completion queue 256 entries for each of that many peers. Too few
 * overrun it. Software devices (those with a parent interface) allow only 32,767 entries, and mlx5
 * about 4 million.
 * FI_OFI_RXM_MSG_RX_SIZE: the shared receive queue would otherwise pin 64 MiB for each lane.
 * FI_MR_CACHE_MAX_COUNT: on verbs the cache lets peers write to every region, keeps keys alive
 * after they are closed, and cannot register read-only memory. Without it, cxi pins every packet.
 * FI_PSM3_NAME_SERVER: it would listen on every interface, for names that we never ask for.
 * FI_OFI_RXM_USE_SRX: without a shared receive queue, rxm can crash as a connection closes. It
 * posts the buffer of a late packet to the endpoint that it has just freed.
 * RDMAV_FORK_SAFE, CXI_FORK_SAFE: before Linux 5.13, a fork can take pinned pages from the parent,
 * and efa aborts the process. With these a child lacks such pages instead. */
static void suggest_variables(const char *provider, size_t peers)
{
    static char universe[48];
    size_t devices = count_paths("/sys/class/infiniband/*");
    /* Debian's libfabric loads two libraries that would otherwise install signal handlers. */
    variables_suggest("IPATH_NO_BACKTRACE=1");
    variables_suggest("HFI_NO_BACKTRACE=1");
    variables_suggest("FI_TCP_MAX_RX_SIZE=128");
    variables_suggest("FI_PSM3_NAME_SERVER=0");
    if (!host_kernel_is_at_least(5, 13)) {
        variables_suggest("RDMAV_FORK_SAFE=1");
        variables_suggest("CXI_FORK_SAFE=1");
    }
    has_asked_for_sharing = devices > 0 && variables_suggest("FI_OFI_RXM_USE_SRX=1");
    if (devices == 0)
        return;
    bool all_are_software = count_paths("/sys/class/infiniband/*/parent") == devices;
    snprintf(universe, sizeof universe, "FI_UNIVERSE_SIZE=%zu",
             all_are_software ? 120 : min_u64(max_u64(peers, 1024), LARGEST_UNIVERSE));
    variables_suggest(universe);
    variables_suggest("FI_OFI_RXM_MSG_RX_SIZE=512");
    if (!text_is_word(provider, "cxi") &&
        !(text_is_word(provider, "auto") && count_paths("/sys/class/cxi/*") > 0))
        variables_suggest("FI_MR_CACHE_MAX_COUNT=0");
}

bool ofi_library_forgo_sharing(void)
{
    bool had_asked = has_asked_for_sharing;
    if (had_asked)
        unsetenv("FI_OFI_RXM_USE_SRX");
    has_asked_for_sharing = false;
    return had_asked;
}

/* ---- Signals ---- */

/* One that comes meanwhile waits, and then finds the program's own handler. */
static void guard_signals(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, &signal_mask);
    for (size_t i = 0; i < count_of(guarded_signals); i++)
        sigaction(guarded_signals[i], NULL, &dispositions[i]);
}

/* Such a handler was installed by another of the program's threads, and not by libfabric. */
static bool is_the_programs(const struct sigaction *action)
{
    Dl_info handler;
    Dl_info program;
    void *code = NULL;
    memcpy(&code, &action->sa_handler, sizeof code);
    return !dladdr(code, &handler) ||
           (dladdr((void *)getauxval(AT_PHDR), &program) && // NOLINT(*-int-to-ptr)
            handler.dli_fbase == program.dli_fbase);
}

static void restore_handlers(void)
{
    for (size_t i = 0; i < count_of(guarded_signals); i++) {
        struct sigaction now;
        sigaction(guarded_signals[i], NULL, &now);
        if (now.sa_handler != dispositions[i].sa_handler && !is_the_programs(&now))
            sigaction(guarded_signals[i], &dispositions[i], NULL);
    }
}

/* ---- Entering and leaving ---- */

static int load(parcel_error *error)
{
    /* The versions are those of 1.17. A later default would pass structs laid out differently. */
    static uint32_t (*get_version)(void);
    static const struct library_function wanted[] = {
        {&get_version, "fi_version@FABRIC_1.0"},
        {&ofi_library.getinfo, "fi_getinfo@FABRIC_1.3"},
        {&ofi_library.dupinfo, "fi_dupinfo@FABRIC_1.3"},
        {&ofi_library.freeinfo, "fi_freeinfo@FABRIC_1.3"},
        {&ofi_library.fabric, "fi_fabric@FABRIC_1.1"},
        {&ofi_library.strerror, "fi_strerror@FABRIC_1.0"},
    };
    /* Only the first entry writes the functions, since links call them with no lock. */
    if (!ofi_library.version) {
        /* Never unloaded: its providers leave hooks in the C library's mapping functions. */
        if (!library_load_functions("libfabric.so.1", LIBFABRIC_DIRECTORY, wanted,
                                    count_of(wanted)))
            return fail(error, PARCEL_EFABRIC, "cannot load libfabric: %s", dlerror());
        restore_handlers();
        ofi_library.version = get_version();
    }
    if (FI_VERSION_LT(ofi_library.version, FI_VERSION(1, 17)))
        return fail(error, PARCEL_EFABRIC,
                    "libfabric is version %u.%u, but 1.17 or later is needed",
                    FI_MAJOR(ofi_library.version), FI_MINOR(ofi_library.version));
    return 0;
}

int ofi_library_enter(const char *provider, size_t peers, parcel_error *error)
{
    pthread_mutex_lock(&setup_lock);
    guard_signals();
    variables_begin();
    suggest_variables(provider, peers);
    int status = load(error);
    if (status < 0)
        ofi_library_leave();
    return status;
}

void ofi_library_leave(void)
{
    variables_end();
    restore_handlers();
    pthread_sigmask(SIG_SETMASK, &signal_mask, NULL);
    pthread_mutex_unlock(&setup_lock);
}
