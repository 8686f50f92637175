/* Reads launchers' variables. */
#include "boot/environment.h"

#include "base/error.h"
#include "base/text.h"
#include "store/protocol.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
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
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL, LAUNCHER_VARIABLES, {"SLURM_STEP_NUM_TASKS"}},
    {"PARCEL_RANK", "PARCEL_SIZE", NULL, LAUNCHER_VARIABLES, {"PARCEL_STORE", "PARCEL_KEY"}},
};

/* Ranks from launchers that may set nothing above: PALS, ALPS, Flux, MVAPICH and jsrun. */
static const char *const foreign_ranks[] = {"PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK",
                                            "MV2_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK"};

/* A blank one counts as unset. */
static const char *variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

static int refuse_half(const char *set, const char *unset, parcel_error *error)
{
    return fail(error, PARCEL_EJOB,
                "%s is set but %s is not: set both, or neither for a job of one", set, unset);
}

static int read_number(const char *name, uint64_t least, uint64_t most, uint64_t *number,
                       parcel_error *error)
{
    if (text_parse_count(variable(name), number) && *number >= least && *number <= most)
        return 0;
    return fail(error, PARCEL_EJOB,
                "%s cannot be \"%.40s\": it takes a number from %" PRIu64 " to %" PRIu64, name,
                variable(name), least, most);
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

static int read_store(const struct convention *convention, struct environment *environment,
                      parcel_error *error)
{
    if (environment->store && environment->key)
        return 0;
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
        variable(convention->channel) ? convention->launcher : LAUNCHER_VARIABLES;
    if (!variable(convention->rank) || !variable(convention->size))
        return refuse_half(environment->marker,
                           variable(convention->rank) ? convention->size : convention->rank, error);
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
        if (variable(convention->markers[i]))
            return convention->markers[i];
    return NULL;
}

static bool has_channel(void)
{
    for (size_t i = 0; i < count_of(conventions); i++)
        if (variable(conventions[i].channel))
            return true;
    return false;
}

/* Container images and notebooks set WORLD_SIZE=1 for PyTorch, and mpiexec passes it on to every
 * rank, each of which would then be a job of one. */
static bool is_leftover(const char *marker, const struct environment *environment)
{
    uint64_t ranks = 0;
    return strcmp(marker, "WORLD_SIZE") == 0 && text_parse_count(variable(marker), &ranks) &&
           ranks == 1 && !environment->store && has_channel();
}

/* PMIx sets PMI's variables too, for MPICH's sake, and so do Cray's launchers beside it. */
static bool yields_to_pmix(const struct convention *convention,
                           const struct environment *environment)
{
    return convention->launcher == LAUNCHER_PMI && !variable(convention->channel) &&
           !environment->store && variable("PMIX_NAMESPACE") && variable("PMIX_RANK");
}

static int check_is_alone(parcel_error *error)
{
    uint64_t rank = 0;
    for (size_t i = 0; i < count_of(foreign_ranks) && !variable("PARCEL_SIZE"); i++)
        if (variable(foreign_ranks[i]) && text_parse_count(variable(foreign_ranks[i]), &rank) &&
            rank > 0)
            return fail(error, PARCEL_EJOB,
                        "%s says that this is rank %" PRIu64 " of a job, but not how to find the "
                        "others: have the launcher serve PMI or PMIx, or set PARCEL_RANK, "
                        "PARCEL_SIZE, PARCEL_STORE and PARCEL_KEY; for a job of one, set "
                        "PARCEL_RANK=0 and PARCEL_SIZE=1",
                        foreign_ranks[i], rank);
    return 0;
}

int environment_read(struct environment *environment, parcel_error *error)
{
    int status = 0;
    *environment = (struct environment){
        .ranks = 1, .store = variable("PARCEL_STORE"), .key = variable("PARCEL_KEY")};
    for (size_t i = 0; i < count_of(conventions) && !environment->marker; i++) {
        const char *marker = marker_of(&conventions[i]);
        if (marker && !is_leftover(marker, environment) &&
            !yields_to_pmix(&conventions[i], environment)) {
            environment->marker = marker;
            status = follow(&conventions[i], environment, error);
        }
    }
    return status == 0 && environment->launcher == LAUNCHER_NONE ? check_is_alone(error) : status;
}
