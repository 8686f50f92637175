/* Reads launchers' variables. */
#include "job/boot/environment.h"

#include "base/error.h"
#include "base/text.h"
#include "job/store/protocol.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

struct convention {
    const char *rank, *size;
    const char *channel; /* if this is set too, the launcher can be talked to */
    enum launcher launcher;
    const char *markers[4]; /* it applies if any of these is set */
};

/* A launcher that runs inside another's allocation comes before it. RANK could be anything, and a
 * batch script has SLURM_PROCID without being a rank, so neither is a marker. */
static const struct convention conventions[] = {
    {"PARCEL_RANK", "PARCEL_SIZE", NULL, LAUNCHER_VARIABLES, {"PARCEL_RANK", "PARCEL_SIZE"}},
    {"RANK", "WORLD_SIZE", NULL, LAUNCHER_VARIABLES, {"WORLD_SIZE"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "PMIX_NAMESPACE",
     LAUNCHER_PMIX,
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}},
    {"PMI_RANK",
     "PMI_SIZE",
     "PMI_FD",
     LAUNCHER_PMI,
     {"PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"}},
    {"PMIX_RANK",
     "PMIX_NAMESPACE",
     "PMIX_NAMESPACE",
     LAUNCHER_PMIX,
     {"PMIX_RANK", "PMIX_NAMESPACE"}},
    {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", NULL, LAUNCHER_VARIABLES, {"FLUX_JOB_SIZE"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL, LAUNCHER_VARIABLES, {"SLURM_STEP_NUM_TASKS"}},
};

/* Ranks from launchers that may set nothing above: PALS, ALPS, Flux, MVAPICH and jsrun. */
static const char *const foreign_ranks[] = {"PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK",
                                            "MV2_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK"};

static int refuse_half(const char *set, const char *unset, parcel_error *error)
{
    return fail(error, PARCEL_EJOB,
                "%s is set but %s is not: set both, or neither for a job of one", set, unset);
}

static int read_number(const char *name, uint64_t least, uint64_t most, uint64_t *number,
                       parcel_error *error)
{
    if (text_parse_count(text_variable(name), number) && *number >= least && *number <= most)
        return 0;
    return fail(error, PARCEL_EJOB,
                "%s cannot be \"%.40s\": it takes a number from %" PRIu64 " to %" PRIu64, name,
                text_variable(name), least, most);
}

static int read_position(const struct convention *convention, struct environment *environment,
                         parcel_error *error)
{
    uint64_t ranks = 0;
    if (read_number(convention->size, 1, STORE_MAX_RANKS, &ranks, error) < 0 ||
        read_number(convention->rank, 0, ranks - 1, &environment->rank, error) < 0)
        return PARCEL_EJOB;
    environment->ranks = ranks;
    return 0;
}

/* A variable that only HPE Cray's launchers, and Slurm and Flux in imitation, set; or NULL. */
static const char *cray_marker(void)
{
    return text_variable("PALS_RANKID")        ? "PALS_RANKID"
           : text_variable("PMI_CONTROL_PORT") ? "PMI_CONTROL_PORT"
                                               : NULL;
}

static bool is_row_of(const struct convention *convention, const char *size)
{
    return strcmp(convention->size, size) == 0;
}

/* A job of one needs no store, and so no key. */
static int find_first_host(const struct convention *convention, struct environment *environment,
                           parcel_error *error)
{
    bool is_of_torch = is_row_of(convention, "WORLD_SIZE");
    bool is_of_slurm = is_row_of(convention, "SLURM_STEP_NUM_TASKS") ||
                       (is_row_of(convention, "PMI_SIZE") && cray_marker());
    if (environment->store || !(is_of_torch ? first_host_of_torchrun(environment)
                                            : is_of_slurm && first_host_of_slurm(environment)))
        return 0;
    if (!environment->key && environment->has_key_file)
        environment->key = "";
    environment->is_key_the_launchers = !environment->key && is_of_slurm;
    if (environment->is_key_the_launchers)
        environment->key = text_variable("PMI_SHARED_SECRET");
    if (environment->key)
        environment->store = environment->first_host;
    if (environment->key || !is_of_torch || environment->ranks == 1)
        return 0;
    return fail(error, PARCEL_EJOB,
                "torchrun gives its ranks no secret: set PARCEL_KEY to the same on every host, as "
                "in `export PARCEL_KEY=$(parcel-store key)`");
}

static int read_store(const struct convention *convention, struct environment *environment,
                      parcel_error *error)
{
    if (find_first_host(convention, environment, error) < 0)
        return PARCEL_EJOB;
    if (environment->store && !environment->key && environment->has_key_file)
        environment->key = "";
    if (environment->store && environment->key)
        return 0;
    if (!environment->store && environment->ranks > 1 && cray_marker()) {
        environment->launcher = LAUNCHER_CRAY;
        return 0;
    }
    if (environment->store || environment->key)
        return refuse_half(environment->store ? "PARCEL_STORE" : "PARCEL_KEY",
                           environment->store ? "PARCEL_KEY" : "PARCEL_STORE", error);
    environment->launcher = LAUNCHER_NONE;
    if (environment->ranks == 1)
        return 0;
    return fail(error, PARCEL_EJOB,
                "%s says that this is one of %zu ranks, but not how to find the others: set "
                "PARCEL_STORE and PARCEL_KEY, or use parcel-run, mpirun, or srun with --mpi=pmix "
                "or --mpi=pmi2",
                convention->size, environment->ranks);
}

static int follow(const struct convention *convention, struct environment *environment,
                  parcel_error *error)
{
    uint64_t socket = 0;
    environment->launcher =
        text_variable(convention->channel) ? convention->launcher : LAUNCHER_VARIABLES;
    if (!text_variable(convention->rank) || !text_variable(convention->size))
        return refuse_half(environment->marker,
                           text_variable(convention->rank) ? convention->size : convention->rank,
                           error);
    if (environment->launcher == LAUNCHER_PMIX)
        return 0;
    if (read_position(convention, environment, error) < 0)
        return PARCEL_EJOB;
    if (environment->launcher == LAUNCHER_VARIABLES)
        return read_store(convention, environment, error);
    int status = read_number(convention->channel, 0, INT_MAX, &socket, error);
    environment->pmi_socket = (int)socket;
    return status;
}

static const char *marker_of(const struct convention *convention)
{
    for (size_t i = 0; i < count_of(convention->markers); i++)
        if (text_variable(convention->markers[i]))
            return convention->markers[i];
    return NULL;
}

/* Whether a launcher of a later row speaks PMI or PMIx, or has started several ranks. */
static bool has_later_launcher(const struct convention *convention)
{
    while (++convention < conventions + count_of(conventions))
        if (marker_of(convention) &&
            (text_variable(convention->channel) || text_variable_count(convention->size, 0) > 1))
            return true;
    return cray_marker() != NULL;
}

/* A size of 1 that is passed on to every rank of another launcher would make each a job of one.
 * Container images set WORLD_SIZE=1 for PyTorch, and a script may run under `parcel-run -n 1`.
 * A script may also export WORLD_SIZE of any size, and leave RANK to the program. */
static bool is_leftover(const struct convention *convention, const struct environment *environment)
{
    if (is_row_of(convention, "WORLD_SIZE") && !text_variable(convention->rank))
        return has_later_launcher(convention);
    bool may_be_outer =
        is_row_of(convention, "WORLD_SIZE")
            ? !environment->store && !text_variable("TORCHELASTIC_RUN_ID")
            : is_row_of(convention, "PARCEL_SIZE") && text_variable(OUTERMOST_VARIABLE);
    return may_be_outer && text_variable_count(convention->size, 0) == 1 &&
           has_later_launcher(convention);
}

/* PMIx sets PMI's variables too, for MPICH's sake, and so do Cray's launchers beside it. */
static bool yields_to_pmix(const struct convention *convention,
                           const struct environment *environment)
{
    return convention->launcher == LAUNCHER_PMI && !text_variable(convention->channel) &&
           !environment->store && text_variable("PMIX_NAMESPACE") && text_variable("PMIX_RANK");
}

static int check_is_alone(parcel_error *error)
{
    for (size_t i = 0; i < count_of(foreign_ranks) && !text_variable("PARCEL_SIZE"); i++) {
        uint64_t rank = text_variable_count(foreign_ranks[i], 0);
        if (rank > 0)
            return fail(error, PARCEL_EJOB,
                        "%s says that this is rank %" PRIu64 " of a job, but not how to find the "
                        "others: have the launcher serve PMI or PMIx, or set PARCEL_RANK, "
                        "PARCEL_SIZE, PARCEL_STORE and PARCEL_KEY; for a job of one, set "
                        "PARCEL_RANK=0 and PARCEL_SIZE=1",
                        foreign_ranks[i], rank);
    }
    return 0;
}

/* PALS names no size, so only its library can tell whether rank 0 has company. */
static int follow_pals(struct environment *environment)
{
    environment->launcher = LAUNCHER_CRAY;
    environment->marker = "PALS_RANKID";
    environment->may_be_alone = text_variable_count("PALS_RANKID", 1) == 0 &&
                                text_variable_count("PALS_LOCAL_SIZE", 1) == 1;
    return 0;
}

static bool is_under_pals_alone(const struct environment *environment)
{
    return text_variable("PALS_RANKID") && !text_variable("PMI_SIZE") && !text_variable("PMI_FD") &&
           !environment->store;
}

int environment_read(struct environment *environment, bool has_key_file, struct port_range ports,
                     parcel_error *error)
{
    int status = 0;
    *environment = (struct environment){.ranks = 1,
                                        .store = text_variable("PARCEL_STORE"),
                                        .key = text_variable("PARCEL_KEY"),
                                        .has_key_file = has_key_file,
                                        .ports = ports};
    if (is_leftover(conventions, environment))
        environment->store = environment->key = NULL; /* they are those of parcel-run's job */
    for (const struct convention *row = conventions;
         row < conventions + count_of(conventions) && !environment->marker; row++) {
        const char *marker = marker_of(row);
        if (!marker || is_leftover(row, environment) || yields_to_pmix(row, environment))
            continue;
        if (row->launcher == LAUNCHER_PMI && is_under_pals_alone(environment))
            continue;
        environment->marker = marker;
        status = follow(row, environment, error);
    }
    if (!environment->marker && is_under_pals_alone(environment))
        return follow_pals(environment);
    if (!environment->marker && (environment->store || environment->key))
        return refuse_half(environment->store ? "PARCEL_STORE" : "PARCEL_KEY", "PARCEL_RANK",
                           error);
    return status == 0 && environment->launcher == LAUNCHER_NONE ? check_is_alone(error) : status;
}
