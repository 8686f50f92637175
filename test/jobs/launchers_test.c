/* Launchers that are not installed, played by their variables. */
#include "run.h"

#include <string.h>

/* `each N 'VARIABLES' PROGRAM` starts N ranks that see only those variables, in which $R is the
 * rank. Under test/hosts, they go to two hosts in turn. */
#define EACH                                                                                       \
    "each() { parcel-run -n $1 sh -c 'R=$PARCEL_RANK; unset PARCEL_RANK PARCEL_SIZE PARCEL_STORE " \
    "PARCEL_KEY; eval \"export $0\"; exec ${TEST_HOSTS:+nsenter --net=$TEST_HOSTS/$((R & 1))} "    \
    "\"$@\"' \"$2\" $3 $4; }; "
#define HELLO " $BUILD/examples/hello"
#define TORCHRUN "RANK=$R WORLD_SIZE=4 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none "
#define WITH_CRAY_PMI "LD_LIBRARY_PATH=$BUILD/test/cray:$LD_LIBRARY_PATH; "

Test(torchrun, needs_only_a_key)
{
    expect(run_on_hosts("", 2,
                        EACH "each 4 '" TORCHRUN
                             "MASTER_ADDR=10.88.0.1 LOCAL_WORLD_SIZE=2 PARCEL_KEY=k'" HELLO),
           0, "rank 3 says hello");
    expect(run_on_hosts("", 1,
                        EACH "TEST_HOSTS=; each 4 '" TORCHRUN
                             "MASTER_ADDR=nowhere LOCAL_WORLD_SIZE=4 PARCEL_KEY=k'" HELLO),
           0, "rank 3 says hello");
    expect(run(EACH "each 4 '" TORCHRUN "MASTER_ADDR=127.0.0.1'" HELLO), 1, "set PARCEL_KEY");
}

/* Within that range of ports, these two have the same first choice. */
Test(torchrun, jobs_with_one_key_keep_apart)
{
    expect(
        run_on_hosts(
            "", 1,
            "export WORLD_SIZE=2 MASTER_ADDR=10.88.0.1 PARCEL_KEY=k PARCEL_PORT_RANGE=7000-7063; "
            "rank() { MASTER_PORT=$1 RANK=$2 nsenter --net=$TEST_HOSTS/0 $3; }; "
            "ports() { nsenter --net=$TEST_HOSTS/0 ss -Hltn | wc -l; }; "
            "rank 29500 0" HELLO " & until [ $(ports) = 1 ]; do sleep 0.02; done; "
            "rank 29564 0" HELLO " & until [ $(ports) = 2 ]; do sleep 0.02; done; "
            "rank 29564 1" HELLO " && wait $! && rank 29500 1" HELLO " && wait"),
        0, "rank 1 says hello");
}

#define HOLD(port)                                                                                 \
    "PARCEL_KEY=other nsenter --net=$TEST_HOSTS/0 parcel-store serve 0.0.0.0:" #port               \
    " >$TEST_DIRECTORY/held & "                                                                    \
    "trap \"kill $!\" EXIT; until [ -s $TEST_DIRECTORY/held ]; do sleep 0.02; done; "

Test(launchers, keep_the_ports_that_are_theirs)
{
    expect(run_on_hosts("", 2,
                        HOLD(29501) EACH "each 4 '" TORCHRUN
                                         "MASTER_ADDR=10.88.0.1 PARCEL_KEY=k'" HELLO),
           0, "rank 3 says hello");
    expect(run_on_hosts("", 2,
                        HOLD(7000) EACH
                        "each 2 'PMI_RANK=$R PMI_SIZE=2 PMI_CONTROL_PORT=7000 PMI_SHARED_SECRET=1 "
                        "SLURM_STEP_NODELIST=10.88.0.1'" HELLO),
           0, "rank 1 says hello");
}

Test(pmix, that_never_answers_is_timed_out)
{
    const struct outcome *outcome = run("LD_LIBRARY_PATH=$BUILD/test/pmix PMIX_NAMESPACE=job "
                                        "PMIX_RANK=0 $BUILD/test/scenarios start_without_some");
    if (strstr(outcome->output, "built without"))
        cr_skip_test("this build has no PMIx");
    expect(outcome, 0, "timed out in PMIx_Init");
}

Test(inherited, world_size_without_a_rank_yields_to_the_launcher)
{
    expect(run("WORLD_SIZE=8 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2" HELLO), 1, "one of 2 ranks");
}

Test(cray, shasta_meets_on_the_steps_first_host)
{
    expect(
        run_on_hosts(
            "", 2,
            EACH
            "each 4 'PMI_RANK=$R PMI_SIZE=4 PALS_RANKID=$R PMI_SHARED_SECRET=8215 SLURM_JOB_ID=7 "
            "SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=2 "
            "SLURM_STEP_NODELIST=10.[88,90].0.[1-2,5],other'" HELLO),
        0, "rank 3 says hello");
}

Test(cray, pals_is_asked_through_its_library)
{
    expect(run_on_hosts("", 2,
                        EACH WITH_CRAY_PMI "each 3 'PALS_RANKID=$R PMI_RANK=$R TEST_SIZE=3'" HELLO),
           0, "rank 2 says hello");
    expect(
        run(EACH WITH_CRAY_PMI "each 2 'PALS_RANKID=$R PMI_RANK=$R PMI_SIZE=2 TEST_SIZE=2'" HELLO),
        0, "rank 1 says hello");
    expect(run(EACH WITH_CRAY_PMI
               "each 1 'PALS_RANKID=$R TEST_SIZE=2' $BUILD/test/scenarios start_without_some"),
           0, "timed out in PMI2_KVS_Fence");
}

Test(cray, pals_without_its_library_is_refused_by_name)
{
    expect(run("LD_LIBRARY_PATH= PALS_RANKID=1" HELLO), 1, "load the cray-pmi module");
    expect(run("LD_LIBRARY_PATH= PALS_RANKID=0 PALS_LOCAL_SIZE=2" HELLO), 1,
           "load the cray-pmi module");
    expect(run("LD_LIBRARY_PATH= PALS_RANKID=0" HELLO), 0, "rank 0 says hello");
}

Test(flux, without_pmi_takes_a_store)
{
    expect(run(EACH "each 2 \"FLUX_TASK_RANK=\\$R FLUX_JOB_SIZE=2 PARCEL_KEY=k "
                    "PARCEL_STORE=@parcel-test-$$\"" HELLO),
           0, "rank 1 says hello");
    expect(run("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2" HELLO), 1,
           "FLUX_JOB_SIZE says that this is one of 2");
}

Test(inherited, size_of_one_yields_to_the_inner_launcher)
{
    static const char inner[] = "env SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
    expect(run("RANK=0 WORLD_SIZE=1 %s" HELLO, inner), 1, "one of 2 ranks");
    expect(run("parcel-run -n 1 %s" HELLO, inner), 1, "one of 2 ranks");
    expect(run("%s parcel-run -n 1" HELLO, inner), 0, "rank 0 says hello");
    expect(run("%s RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x" HELLO, inner), 0,
           "rank 0 says hello");
}
