/* Finding the job: by hand, across hosts, and under the launchers that clusters have. */
#include "run.h"

#include <stdio.h>
#include <string.h>

/* Shell for the commands below. `by_hand N PROGRAM...` starts N ranks that rank 0 must serve. */
#define BY_HAND                                                                                    \
    "export PARCEL_KEY=key PARCEL_STORE=${STORE:-@parcel-test-$$}; by_hand() { n=$1; shift; "      \
    "parcel-run -n $n --keep-going env PARCEL_KEY=key PARCEL_STORE=$PARCEL_STORE \"$@\"; }; "
/* Put before a rank's program, it gives the rank a host of its own. */
#define APART "sh -c 'exec nsenter --net=$TEST_HOSTS/$PARCEL_RANK \"$@\"' sh "
#define SOAK "parcel-bench soak --seconds 1"
#define STORES "$BUILD/test/scenarios every_port_reaches_a_store"

Test(by_hand, alone_is_a_job_of_one)
{
    expect(run("$BUILD/examples/hello && " STORES), 0, "rank 0 says hello");
    expect(run("SLURM_PROCID=0 SLURM_NTASKS=4 RANK=major $BUILD/examples/hello"), 0,
           "rank 0 says hello");
}

Test(by_hand, a_sites_own_variables_are_no_misspelt_options)
{
    expect(run("PARCEL_ROOT=/opt/parcel PARCEL_DIR=/opt/parcel PARCEL_VERSION=1 "
               "$BUILD/examples/hello"),
           0, "hello");
    expect(run("PARCEL_LANSE=2 $BUILD/examples/hello"), 1, "PARCEL_LANSE");
}

/* The copy in the program's run path is no libfabric, so taking it shows as a failure. */
Test(by_hand, libfabric_is_looked_for_in_the_programs_run_path)
{
    expect(run("cd $TEST_DIRECTORY; cc -shared -x c /dev/null -o libfabric.so.1 && cc "
               "-I$SOURCE/include $SOURCE/examples/hello.c -L$BUILD/lib -lparcel "
               "-Wl,--enable-new-dtags,-rpath,$PWD:$BUILD/lib && LD_LIBRARY_PATH= "
               "PARCEL_PROVIDER=tcp ./a.out"),
           1, "cannot load libfabric");
}

Test(by_hand, half_a_job_is_an_error)
{
    static const char *const cases[][2] = {
        {"PARCEL_SIZE=4", "PARCEL_SIZE is set but PARCEL_RANK is not"},
        {"PARCEL_RANK=0", "PARCEL_RANK is set but PARCEL_SIZE is not"},
        {"PARCEL_STORE=@x PARCEL_KEY=k", "PARCEL_STORE is set but PARCEL_RANK is not"},
        {"PARCEL_SIZE=2 PARCEL_RANK=0 PARCEL_STORE=@x", "but PARCEL_KEY is not"},
        {"PARCEL_SIZE=4 PARCEL_RANK=4 PARCEL_STORE=@x PARCEL_KEY=k", "from 0 to 3"},
        {"PARCEL_SIZE=2 PARCEL_RANK=0 PARCEL_STORE=1.2.3.4 PARCEL_KEY=k", "is not an address"},
        {"WORLD_SIZE=4", "WORLD_SIZE is set but RANK is not"},
        {"WORLD_SIZE=4 RANK=1", "one of 4 ranks, but not how to find the others"},
        {"SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1", "srun with --mpi=pmix"},
        {"OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=1", "one of 4 ranks"},
        {"PMI_SIZE=4", "but PMI_RANK is not"},
        {"PMI_PORT=localhost:1 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", "but PMI_RANK is not"},
        {"PMI_SIZE=4 PMI_RANK=1 PMI_FD=0", "cannot talk to the launcher"},
        {"PMIX_NAMESPACE=job", "but PMIX_RANK is not"},
    };
    for (size_t i = 0; i < count_of(cases); i++)
        expect(run("%s $BUILD/examples/hello", cases[i][0]), 1, cases[i][1]);
}

/* Each is also given the variables of one that comes later, which would make it a job of 9. */
Test(by_hand, schedulers_variables_make_one_job)
{
    static const char *const pairs[][2] = {{"RANK", "WORLD_SIZE"},
                                           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"}};
    for (size_t i = 0; i < count_of(pairs); i++)
        expect(
            run(BY_HAND
                "by_hand 4 sh -c 'SLURM_PROCID=8 SLURM_STEP_NUM_TASKS=9 %s=$PARCEL_RANK %s=\" 4\" "
                "PARCEL_RANK= PARCEL_SIZE= $BUILD/examples/hello' | sort | cut -c6 | xargs",
                pairs[i][0], pairs[i][1]),
            0, "0 1 2 3");
    expect(run(BY_HAND
               "by_hand 2 sh -c 'SLURM_PROCID=$PARCEL_RANK SLURM_STEP_NUM_TASKS=2 PARCEL_RANK= "
               "PARCEL_SIZE= $BUILD/examples/hello'"),
           0, "rank 1 says hello");
    expect(run("WORLD_SIZE=9 RANK=8 parcel-run -n 2 $BUILD/examples/hello"), 0,
           "rank 1 says hello");
}

Test(by_hand, rank_zero_serves_the_store_for_as_long_as_needed)
{
    expect(run(BY_HAND "by_hand 4 " STORES), 0, "");
    cr_assert_str_empty(
        run(BY_HAND "by_hand 4 $BUILD/test/scenarios store_outlasts_rank_zero || echo no")->output);
    expect(run(BY_HAND
               "by_hand 3 $BUILD/test/scenarios waiters_hear_that_the_store_has_died | uniq -c"),
           0, "2 survived");
}

Test(by_hand, missing_ranks_are_named_by_every_rank)
{
    expect(run(BY_HAND
               "by_hand 8 sh -c 'case $PARCEL_RANK in 2|5) ;; *) exec $BUILD/test/scenarios "
               "start_without_some;; esac' 2>&1 | grep -c 'are missing: 2, 5'"),
           0, "6");
}

Test(by_hand, absent_stopped_and_foreign_stores_time_out)
{
    expect(run("export PARCEL_KEY=k; parcel-store --store @parcel-test-$$ --timeout 100ms get k"),
           3, "no store answered at @parcel-test-");
    expect(run("export PARCEL_KEY=k; cd $TEST_DIRECTORY; mkfifo out; parcel-store serve >out & "
               "read at <out; "
               "kill -STOP $!; until grep -q 'State:.T' /proc/$!/status; do sleep 0.02; done; "
               "PARCEL_RANK=0 PARCEL_SIZE=2 PARCEL_STORE=$at $BUILD/test/scenarios "
               "start_without_some; kill -9 $!"),
           0, "says nothing; and rank 0 cannot serve a store at 127.0.0.1:");
}

Test(by_hand, rank_zero_makes_room_for_every_rank)
{
    expect(run(BY_HAND "ulimit -Sn 40; by_hand 40 $BUILD/examples/hello | wc -l"), 0, "40");
}

Test(by_hand, many_jobs_at_once_stay_apart)
{
    for (uint64_t round = 0; round < quick_or_thorough(1, 20); round++)
        expect(run("for job in 1 2 3 4 5 6 7 8; do parcel-run -n 2 $BUILD/examples/hello & done | "
                   "sort | uniq -c | xargs"),
               0, "8 rank 0 says hello 8 rank 1 says hello");
}

/* ---- Across hosts ---- */

Test(hosts, three_need_only_the_stores_address_and_key)
{
    const struct outcome *outcome =
        run_on_hosts("TEST_DECOY=1 STORE=10.88.0.1:7000 PARCEL_LOG=info", 3,
                     BY_HAND "by_hand 3 " APART SOAK " && by_hand 3 " APART STORES);
    expect(outcome, 0, "every byte checked");
    expect(outcome, 0, " on wire, libfabric");
    cr_assert(!strstr(outcome->output, "on decoy") && !strstr(outcome->output, "on lo,"));
}

Test(hosts, wrong_interface_is_named_with_both_addresses)
{
    const struct outcome *outcome =
        run_on_hosts("TEST_DECOY=1 STORE=10.88.0.1:7000 PARCEL_INTERFACE=decoy", 2,
                     BY_HAND "by_hand 2 " APART "$BUILD/examples/hello");
    expect(outcome, 1, "rank 1 is at 10.1.0.1:");
    expect(outcome, 1, "cannot be reached from 10.1.0.1:");
    expect(run_on_hosts("STORE=10.88.0.1:7000 PARCEL_INTERFACE=lo", 2,
                        BY_HAND "by_hand 2 " APART "$BUILD/examples/hello"),
           1, "reaches no other host");
    expect(run_on_hosts("STORE=10.88.0.1:7000 PARCEL_PROVIDER=local", 2,
                        BY_HAND "by_hand 2 " APART "$BUILD/examples/hello"),
           1, "provider local reaches no other host");
}

/* Rank 0 reaches its store by loopback, and every name that it could look up leads there too. */
Test(hosts, no_name_is_looked_up_and_loopback_is_not_handed_out)
{
    expect(run_on_hosts(
               "", 2,
               BY_HAND
               "echo \"127.0.0.1 localhost $(hostname)\" >$TEST_DIRECTORY/hosts; "
               "mount --bind $TEST_DIRECTORY/hosts /etc/hosts; export PARCEL_SIZE=2; "
               "PARCEL_RANK=0 PARCEL_STORE=0.0.0.0:7000 nsenter --net=$TEST_HOSTS/0 " SOAK
               " & PARCEL_RANK=1 PARCEL_STORE=10.88.0.1:7000 nsenter --net=$TEST_HOSTS/1 " SOAK
               " && wait $!"),
           0, " on wire, libfabric");
}

Test(hosts, either_address_family_will_do)
{
    static const char *const cases[] = {
        "TEST_FAMILIES=6 STORE=[fd88::1]:7000", "TEST_FAMILIES=both STORE=[fd88::1]:7000",
        "TEST_FAMILIES=both STORE=10.88.0.1:7000", "TEST_FAMILIES=4 STORE=10.88.0.1:7000"};
    for (size_t i = 0; i < count_of(cases); i++) {
        const struct outcome *outcome =
            run_on_hosts(cases[i], 2,
                         BY_HAND "(by_hand 2 " APART
                                 "$BUILD/examples/hello; PARCEL_PROVIDER=tcp parcel-run -n 2 "
                                 "$BUILD/examples/hello) 2>&1 | sort | uniq -c | xargs");
        cr_assert_str_eq(outcome->output, "2 rank 0 says hello 2 rank 1 says hello\n", "%s: %s",
                         cases[i], outcome->output);
    }
}

Test(hosts, each_peer_gets_the_nearest_link)
{
    const struct outcome *outcome =
        run_on_hosts("", 2, "$SOURCE/test/mixed/parcel-run -n 3 --label parcel-info peers");
    expect(outcome, 0, "[0]   rank 1: link tcp");
    expect(outcome, 0, "[0]   rank 2: link local");
}

Test(hosts, guest_finds_the_interface_that_leads_to_its_server)
{
    expect(
        run_on_hosts(
            "TEST_DECOY=1 PARCEL_ACCESS_KEY=k", 2,
            "nsenter --net=$TEST_HOSTS/0 $BUILD/examples/kv-server 10.88.0.1:7000 & "
            "kv() { nsenter --net=$TEST_HOSTS/$1 $BUILD/examples/kv-client 10.88.0.1:7000 $2; }; "
            "kv 0 'put colour red' && kv 1 'get colour' && kv 1 quit && wait $!"),
        0, "red");
}

Test(hosts, thousands_of_clients_join_a_late_store)
{
    expect(run_on_hosts(
               "TEST_STORE=127.0.0.1:7000", 1,
               "sysctl -qw net.core.somaxconn=128; parcel-run -n 4 $BUILD/test/scenarios "
               "thousands_of_clients_join_at_once & job=$!; sleep 1; PARCEL_KEY=key parcel-store "
               "serve $TEST_STORE & wait $job; status=$?; kill $!; exit $status"),
           0, "");
}

Test(hosts, strangers_harm_nothing)
{
    expect(run_on_hosts("STORE=127.0.0.1:7000", 1,
                        BY_HAND "by_hand 2 $BUILD/test/scenarios strangers_harm_nothing"),
           0, "");
}

/* ---- Real launchers. They listen on every interface, so each gets a network of its own. ---- */

/* CI sets TEST_LAUNCHERS, so that it cannot pass without them. */
static void need(const char *check, const char *what)
{
    if (run("PATH=$PATH:/usr/sbin; %s >/dev/null", check)->status == 0)
        return;
    cr_assert_null(getenv("TEST_LAUNCHERS"), "this needs %s", what);
    cr_skip_test("this needs %s", what);
}

/* `wrapper` starts what the launcher needs. The commands share it, since Slurm is slow to start. */
static void try_launcher(const char *wrapper, const char *launcher, const char *with_mpi,
                         const char *crash)
{
    char command[1024];
    snprintf(command, sizeof command,
             "cd $TEST_DIRECTORY; mkdir empty; cd empty; %s sh -ec '%s " SOAK "; %s " STORES
             "; %s %s; "
             "! %s $BUILD/test/scenarios crash; echo files: $(ls) end'",
             wrapper, launcher, launcher, launcher, with_mpi, launcher);
    const struct outcome *outcome = run_on_hosts(
        "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1",
        2, command);
    expect(outcome, 0, "4 ranks, every byte checked");
    expect(outcome, 0, "add up to 6 by parcels, and to 6 by MPI");
    expect(outcome, 0, crash);
    expect(outcome, 0, "files: end");
}

Test(launchers, open_mpi)
{
    need("ls $BUILD/examples/with-openmpi && pkg-config --exists pmix", "Open MPI and PMIx");
    try_launcher("", "mpiexec.openmpi --oversubscribe -n 4", "$BUILD/examples/with-openmpi",
                 "exited on signal 11");
}

Test(launchers, pmix_is_used_beside_the_variables_of_pmi)
{
    need("ls $BUILD/examples/with-openmpi && pkg-config --exists pmix", "Open MPI and PMIx");
    expect(
        run("mpiexec.openmpi --allow-run-as-root --oversubscribe -n 2 sh -c 'PMI_RANK=$PMIX_RANK "
            "PMI_SIZE=2 OMPI_COMM_WORLD_RANK= OMPI_COMM_WORLD_SIZE= exec $BUILD/examples/hello'"),
        0, "rank 1 says hello");
}

Test(launchers, mpich)
{
    need("ls $BUILD/examples/with-mpich", "MPICH");
    try_launcher("", "mpiexec.mpich -n 4", "$BUILD/examples/with-mpich", "(signal 11)");
}

Test(launchers, mpich_across_hosts)
{
    need("command -v mpiexec.mpich", "MPICH");
    expect(run_on_hosts("TEST_DECOY=1", 2,
                        "mpiexec.mpich -n 4 sh -c 'exec nsenter --net=$TEST_HOSTS/$((PMI_RANK % "
                        "2)) sh -c \"$0\"' "
                        "'PARCEL_LOG=info " STORES " 2>&1' | grep -c 'on wire'"),
           0, "12");
}

static void need_slurm(void)
{
    need("command -v slurmctld && command -v slurmd && command -v srun && [ $(id -u) = 0 ] && "
         "ls $BUILD/examples/with-openmpi $BUILD/examples/with-mpich",
         "Slurm, both MPIs, and root");
}

Test(launchers, slurm_with_pmix)
{
    need_slurm();
    try_launcher("$SOURCE/test/slurm", "srun -K --mpi=pmix -n 4", "$BUILD/examples/with-openmpi",
                 "task 1: Segmentation fault");
}

Test(launchers, slurm_with_pmi2)
{
    need_slurm();
    try_launcher("$SOURCE/test/slurm", "srun -K --mpi=pmi2 -n 4", "$BUILD/examples/with-mpich",
                 "task 1: Segmentation fault");
}

Test(launchers, slurm_with_no_pmi_needs_only_a_key)
{
    need_slurm();
    expect(run_on_hosts(
               "PARCEL_KEY=k", 1,
               "$SOURCE/test/slurm sh -c 'for mpi in none cray_shasta; do srun -K --mpi=$mpi -n 3 "
               "parcel-info --check; done' | grep -c 'arrived intact'"),
           0, "2");
}

Test(launchers, mpich_inside_a_job_of_one_is_one_job)
{
    need("command -v mpiexec.mpich", "MPICH");
    expect(run_on_hosts("", 1, "parcel-run -n 1 mpiexec.mpich -n 2 $BUILD/examples/hello"), 0,
           "rank 1 says hello");
}
