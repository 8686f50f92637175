/* Parses the benchmarks' flags. */
#include "settings.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/util.h"

#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SIZE (16 * GIB)
#define MAX_ITERATIONS UINT64_C(1000000000000)

static void parse_sizes(struct settings *settings, const char *list)
{
    static const char takes[] = "up to 128 sizes of at most 16 GiB, such as 8,4K,1M";
    settings->size_count = 0;
    for (const char *at = list; *at; at += *at == ',') {
        char item[64];
        size_t length = strcspn(at, ",");
        snprintf(item, sizeof item, "%.*s", (int)length, at);
        at += length;
        if (item[strspn(item, " \t\r\n")] == '\0')
            continue;
        uint64_t size;
        if (settings->size_count == MAX_SIZES || !text_parse_size(item, &size) || size > MAX_SIZE)
            flag_refuse("--sizes", item, takes);
        settings->sizes[settings->size_count++] = size;
    }
    if (settings->size_count == 0)
        flag_refuse("--sizes", list, takes);
}

static void parse_flag(struct settings *settings, int flag, const char *value)
{
    static const char *const memories[] = {"heap", "pool", NULL};
    static const char *const payloads[] = {"auto", "body", "chunk", NULL};
    static const char *const answers[] = {"handler", "loop", NULL};
    switch (flag) {
    case 'p':
        settings->provider = value;
        break;
    case 'P':
        settings->pollers = value;
        break;
    case 's':
        parse_sizes(settings, value);
        break;
    case 'i':
        settings->iterations = flag_count("--iters", value, 1, MAX_ITERATIONS);
        break;
    case 't':
        settings->threads = flag_count("--threads", value, 1, MAX_THREADS);
        break;
    case 'S':
        settings->duration_ns = max_u64(flag_duration("--seconds", value), 1);
        break;
    case 'r':
        settings->seed = flag_count("--seed", value, 0, UINT64_MAX);
        break;
    case 'w':
        settings->window = flag_count("--window", value, 1, MAX_WINDOW);
        break;
    case 'l':
        if (!text_parse_size(value, &settings->load) || settings->load > GIB)
            flag_refuse("--load", value, "a size of at most 1 GiB");
        break;
    case 'm':
        settings->pool_memory = flag_choice("--memory", value, memories) == 1;
        settings->names_heap = !settings->pool_memory;
        break;
    case 'n':
        settings->ranks = flag_count("--ranks", value, 1, 4096);
        break;
    case 'a':
        settings->ack_every = flag_count("--ack-every", value, 1, MAX_WINDOW);
        break;
    case 'g':
        if (!text_parse_size(value, &settings->page) || settings->page < KIB ||
            settings->page > GIB)
            flag_refuse("--pages", value, "a size from 1 KiB to 1 GiB");
        break;
    case 'y':
        settings->payload = (enum payload)flag_choice("--payload", value, payloads);
        break;
    case 'A':
        settings->answers_from_loop = flag_choice("--answer", value, answers) == 1;
        break;
    case 'v':
        settings->verify = true;
        break;
    default:
        settings->json = true;
    }
}

void settings_parse(struct settings *settings, int argc, char **argv, const char *usage)
{
    static const struct option flags[] = {{"provider", required_argument, NULL, 'p'},
                                          {"sizes", required_argument, NULL, 's'},
                                          {"iters", required_argument, NULL, 'i'},
                                          {"threads", required_argument, NULL, 't'},
                                          {"pollers", required_argument, NULL, 'P'},
                                          {"seconds", required_argument, NULL, 'S'},
                                          {"seed", required_argument, NULL, 'r'},
                                          {"memory", required_argument, NULL, 'm'},
                                          {"verify", no_argument, NULL, 'v'},
                                          {"json", no_argument, NULL, 'j'},
                                          {"window", required_argument, NULL, 'w'},
                                          {"load", required_argument, NULL, 'l'},
                                          {"ranks", required_argument, NULL, 'n'},
                                          {"ack-every", required_argument, NULL, 'a'},
                                          {"pages", required_argument, NULL, 'g'},
                                          {"payload", required_argument, NULL, 'y'},
                                          {"answer", required_argument, NULL, 'A'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    static const char *const tests[] = {
        "pingpong", "stream",  "soak",     "idle", "call", "start",  "mixed",     "flow", "updates",
        "threads",  "contend", "alltoall", "put",  "get",  "atomic", "allreduce", NULL};
    *settings = (struct settings){.threads = 1, .ranks = 2, .seed = 1, .window = MAX_WINDOW};
    parse_sizes(settings, "0,8,64,512,4K,16K,64K,256K,1M,4M,16M,64M");
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag == 'h' || flag == '?')
            usage_exit(usage, flag == 'h');
        parse_flag(settings, flag, optarg);
    }
    if (optind != argc - 1) {
        fprintf(stderr, "%s: name one test\n%s", program_invocation_short_name, usage);
        exit(STATUS_USAGE);
    }
    settings->test = (enum test)flag_choice("the test", argv[optind], tests);
    settings->test_name = tests[settings->test];
    if (settings->test == TEST_ATOMIC)
        parse_sizes(settings, "8");
    if (settings->threads > 1 &&
        (settings->test >= TEST_PUT || settings->test == TEST_MIXED || settings->test == TEST_FLOW))
        tool_fail(STATUS_USAGE, "%s takes no --threads", settings->test_name);
    if (settings->verify && settings->test == TEST_MIXED)
        tool_fail(STATUS_USAGE, "mixed takes no --verify");
    if (settings->answers_from_loop &&
        (settings->test != TEST_PINGPONG || settings->threads > 1 || settings->pollers))
        tool_fail(STATUS_USAGE, "--answer loop is for a pingpong with one thread and no pollers");
    if (settings->page && (settings->verify || settings->payload == PAYLOAD_BODY))
        tool_fail(STATUS_USAGE, "--pages goes with neither --verify nor --payload body");
    if (settings->duration_ns == 0)
        settings->duration_ns = settings->test == TEST_SOAK || settings->test == TEST_IDLE
                                    ? 10 * SECOND
                                    : 300 * MILLISECOND;
}

uint64_t settings_warm_up(const struct settings *settings,
                          uint64_t (*round)(void *arg, uint64_t iterations), void *arg)
{
    uint64_t most = settings->iterations ? max_u64(settings->iterations / 8, 1) : MAX_ITERATIONS;
    uint64_t iterations = 1;
    round(arg, 1); /* connects, and touches the buffers */
    uint64_t took = round(arg, iterations);
    while (took < settings->duration_ns / 6 && 2 * iterations <= most) {
        iterations *= 2;
        took = round(arg, iterations);
    }
    return settings->iterations
               ? settings->iterations
               : max_u64((uint64_t)((double)iterations * (double)settings->duration_ns /
                                    (double)(took + 1)),
                         4);
}
