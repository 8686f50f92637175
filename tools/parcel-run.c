/* parcel-run: starts a job on this host. */
#include "command_line.h"
#include "launch.h"

#include <getopt.h>
#include <limits.h>

enum { MAX_RANKS = 4096 };

static const char usage[] =
    "usage: parcel-run -n N [FLAG...] [--] PROGRAM [ARGUMENT...]\n"
    "\n"
    "Starts N ranks of PROGRAM on this host, each with PARCEL_RANK and PARCEL_SIZE set.\n"
    "If one fails, the rest are ended and its exit status is returned.\n"
    "\n"
    "  -n, --ranks N     the number of ranks, from 1 to 4096\n"
    "      --bind        give each rank its own share of the cores\n"
    "      --label       pass on output in whole lines, each after its [rank]\n"
    "      --keep-going  let the other ranks run on when one fails\n"
    "      --timeout T   end the job after T (30, 500ms, 10min), with status 124\n"
    "      --report-on-timeout  first say why the job is stuck, and print every rank's state\n"
    "      --grace T     the time from SIGTERM to SIGKILL; default: 2 s\n";

int main(int argc, char **argv)
{
    static const struct option flags[] = {
        {"ranks", required_argument, NULL, 'n'},
        {"bind", no_argument, NULL, 'b'},
        {"label", no_argument, NULL, 'l'},
        {"keep-going", no_argument, NULL, 'k'},
        {"timeout", required_argument, NULL, 't'},
        {"grace", required_argument, NULL, 'g'},
        {"report-on-timeout", no_argument, NULL, 'R'},
        {"r", required_argument, NULL, 'n'}, /* which has always been short for --ranks */
        {"help", no_argument, NULL, 'h'},
        {0}};
    struct launch launch = {.name = "parcel-run"};
    for (int flag; (flag = getopt_long(argc, argv, "+n:h", flags, NULL)) != -1;) {
        if (flag == 'n')
            launch.ranks = (unsigned)flag_count("-n", optarg, 1, MAX_RANKS);
        else if (flag == 'b')
            launch.cores_per_rank = UINT_MAX;
        else if (flag == 'l')
            launch.labels = true;
        else if (flag == 'k')
            launch.keeps_going = true;
        else if (flag == 't')
            launch.timeout = flag_duration("--timeout", optarg);
        else if (flag == 'R')
            launch.reports = true;
        else if (flag == 'g')
            launch.grace = max_u64(flag_duration("--grace", optarg), 1);
        else
            usage_exit(usage, flag == 'h');
    }
    if (launch.ranks == 0 || optind == argc) {
        fprintf(stderr, "parcel-run: %s is missing\n", launch.ranks == 0 ? "-n" : "the program");
        usage_exit(usage, false);
    }
    if (launch.reports && launch.timeout == 0)
        tool_fail(STATUS_USAGE, "--report-on-timeout needs a --timeout");
    launch.program = argv[optind];
    launch.argv = argv + optind;
    return launch_job(&launch);
}
