/* parcel-run: starts a job on this host. */
#include "base/text.h"
#include "launch.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>

enum { MAX_RANKS = 4096, STATUS_USAGE = 2 };

static const char usage[] =
    "usage: parcel-run -n N [--bind] [--keep-going] [--] PROGRAM [ARGUMENT...]\n"
    "\n"
    "Starts N ranks of PROGRAM on this host, each with PARCEL_RANK and PARCEL_SIZE set.\n"
    "If one fails, the rest are ended and its exit status is returned.\n"
    "\n"
    "  -n, --ranks N   the number of ranks, from 1 to 4096\n"
    "      --bind      give each rank its own share of the cores\n"
    "      --keep-going  let the other ranks run on when one fails\n";

int main(int argc, char **argv)
{
    static const struct option flags[] = {{"ranks", required_argument, NULL, 'n'},
                                          {"bind", no_argument, NULL, 'b'},
                                          {"keep-going", no_argument, NULL, 'k'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    struct launch launch = {.name = "parcel-run"};
    uint64_t ranks = 0;
    for (int flag; (flag = getopt_long(argc, argv, "+n:h", flags, NULL)) != -1;) {
        if (flag == 'b') {
            launch.cores_per_rank = UINT_MAX;
        } else if (flag == 'k') {
            launch.keeps_going = true;
        } else if (flag != 'n') {
            fputs(usage, flag == 'h' ? stdout : stderr);
            return flag == 'h' ? 0 : STATUS_USAGE;
        } else if (!text_parse_count(optarg, &ranks) || ranks < 1 || ranks > MAX_RANKS) {
            fprintf(stderr, "parcel-run: -n cannot be \"%s\": it takes a number from 1 to %d\n",
                    optarg, MAX_RANKS);
            return STATUS_USAGE;
        }
    }
    if (ranks == 0 || optind == argc) {
        fprintf(stderr, "parcel-run: %s is missing\n%s", ranks == 0 ? "-n" : "the program", usage);
        return STATUS_USAGE;
    }
    launch.ranks = (unsigned)ranks;
    launch.program = argv[optind];
    launch.argv = argv + optind;
    return launch_job(&launch);
}
