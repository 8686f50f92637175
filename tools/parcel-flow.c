/* parcel-flow: shows and changes a running flow's wiring. */
#include "base/clock.h"
#include "command_line.h"
#include "job/boot/job_info.h"
#include "service.h"

#include <getopt.h>
#include <parcel/flow.h>

static const char usage[] =
    "usage: parcel-flow [FLAG...] FLOW COMMAND [ARGUMENT...]\n"
    "\n"
    "  routes                     print the routes, with their queues and their producers' ends\n"
    "  bind ROUTE OUTPUT TARGET   add a route to a queue or a group, or replace it\n"
    "  unbind ROUTE\n"
    "  group NAME POLICY          by-key, least-loaded or by-chooser\n"
    "  pause SET, clear SET, resume SET\n"
    "  abort REASON               fail every member's items and waits; the flow's name is spent\n"
    "\n"
    "Each change but abort returns once every member has seen it.\n"
    "\n"
    "  --set SET         for bind: the set that the route is in\n"
    "  --redeliver       for bind: a lost member's items go to another, and do not fail\n"
    "  --store ADDRESS   default: PARCEL_STORE\n"
    "  --key-file FILE   holds the store's key; default: the key in PARCEL_KEY\n"
    "  --timeout T       for each step; default: 30 s\n";

enum command { ROUTES, BIND, UNBIND, GROUP, PAUSE, CLEAR, RESUME, ABORT, COMMANDS };

static parcel_route route;
static int timeout_ms = 30000;

static int obey(parcel_flow *flow, enum command command, char **words, parcel_error *error)
{
    static const char *const policies[] = {"by-key", "least-loaded", "by-chooser", NULL};
    int status = 0;
    switch (command) {
    case ROUTES:
        return parcel_flow_report(flow, "routes", stdout);
    case PAUSE:
        return parcel_flow_pause(flow, words[0], timeout_ms, error);
    case CLEAR:
        return parcel_flow_clear(flow, words[0], timeout_ms, error);
    case RESUME:
        return parcel_flow_resume(flow, words[0], timeout_ms, error);
    case ABORT:
        return parcel_flow_abort(flow, words[0], error);
    case BIND:
        route = (parcel_route){words[0], words[1], words[2], route.set, .flags = route.flags};
        status = parcel_flow_bind(flow, &route, timeout_ms, error);
        break;
    case UNBIND:
        status = parcel_flow_unbind(flow, words[0], timeout_ms, error);
        break;
    default:
        status = parcel_flow_group(
            flow, words[0],
            (parcel_policy)(PARCEL_BY_KEY + flag_choice("the policy", words[1], policies)),
            timeout_ms, error);
    }
    return status < 0 ? status : parcel_flow_settle(flow, timeout_ms, error);
}

int main(int argc, char **argv)
{
    static const char *const commands[] = {"routes", "bind",   "unbind", "group", "pause",
                                           "clear",  "resume", "abort",  NULL};
    static const int word_counts[COMMANDS] = {0, 3, 1, 2, 1, 1, 1, 1};
    static const struct option flags[] = {
        {"set", required_argument, NULL, 'S'},   {"redeliver", no_argument, NULL, 'r'},
        {"store", required_argument, NULL, 's'}, {"key-file", required_argument, NULL, 'k'},
        {"key", required_argument, NULL, 'K'},   {"timeout", required_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},        {0}};
    const char *address = NULL;
    const char *key_file = NULL;
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        if (flag == 'S')
            route.set = optarg;
        else if (flag == 'r')
            route.flags = PARCEL_REDELIVER;
        else if (flag == 's' || flag == 'k')
            *(flag == 's' ? &address : &key_file) = optarg;
        else if (flag == 't')
            timeout_ms = (int)(flag_duration("--timeout", optarg) / MILLISECOND);
        else if (flag == 'K')
            flag_refuse_key();
        else
            usage_exit(usage, flag == 'h');
    }
    if (argc - optind < 2)
        usage_exit(usage, false);
    enum command command = (enum command)flag_choice("the command", argv[optind + 1], commands);
    if (argc - optind - 2 != word_counts[command])
        tool_fail(STATUS_USAGE, "%s takes %d arguments: see --help", commands[command],
                  word_counts[command]);

    parcel_error error = {.text = "out of memory"};
    struct job_info unique;
    parcel_store *store = NULL;
    parcel_flow *flow = NULL;
    parcel_port *port = parcel_create();
    bool is_done =
        port && job_info_invent(&unique, &error) == 0 &&
        parcel_store_connect(store_address_or_exit(address), access_key_or_exit(key_file), &store,
                             timeout_ms, &error) == 0 &&
        parcel_set_job(port, 0, 1, NULL, NULL, &error) == 0 &&
        parcel_set(port, "provider", "local", &error) == 0 &&
        parcel_start(port, timeout_ms, &error) == 0 &&
        parcel_flow_open(port, store, argv[optind], unique.store + 1, &flow, timeout_ms, &error) ==
            0 &&
        obey(flow, command, argv + optind + 2, &error) == 0;
    parcel_flow_close(flow, timeout_ms, NULL);
    parcel_close(port, timeout_ms, NULL);
    parcel_store_close(store, 0, NULL);
    if (!is_done)
        tool_fail(1, "%s", error.text);
    return 0;
}
