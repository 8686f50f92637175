/* parcel-info: what a port would find here. */
#include "attach.h"
#include "base/text.h"
#include "check.h"
#include "command_line.h"

#include <getopt.h>
#include <limits.h>

static const char usage[] =
    "usage: parcel-info [--provider P] [TOPIC...]\n"
    "       parcel-info [--provider P] --check\n"
    "       parcel-info --attach PID [TOPIC...]\n"
    "\n"
    "Topics: providers, topology, options, counters, peers, advice and state; the first three by\n"
    "default. --check, under any launcher, passes verified traffic between the ranks, and says "
    "what\n"
    "is slower than it should be. Put its output in a bug report.\n"
    "--attach asks a running program's port instead, by default for its state, which leads with "
    "the\n"
    "likely causes of a hang. It also takes the topics causes, json and trace.\n"
    "Under a launcher, peers shows the link that each rank uses for each other.\n"
    "PARCEL_* variables apply as they would to a program. The exit status is 1 if a port\n"
    "could not start with them.\n";

enum { PATIENCE_MS = 60000 };

/* Most reports use a port that has not started, so that they show "auto" as it was asked for. */
static int report(const char *provider, const char *const *topics, int count)
{
    parcel_error error;
    parcel_port *unstarted = parcel_create();
    parcel_port *started = parcel_create();
    if (!unstarted || !started)
        tool_fail(1, "out of memory");
    int status = provider ? parcel_set(started, "provider", provider, &error) : 0;
    if (status == 0 && provider)
        parcel_set(unstarted, "provider", provider, NULL);
    if (status == 0)
        status = parcel_start(started, PATIENCE_MS, &error);
    for (int i = 0; i < count; i++) {
        if (!text_is_word(topics[i], "json"))
            printf("%s%s:\n", i > 0 ? "\n" : "", topics[i]);
        bool is_live = text_is_word(topics[i], "peers") || text_is_word(topics[i], "state") ||
                       text_is_word(topics[i], "advice") || text_is_word(topics[i], "causes") ||
                       text_is_word(topics[i], "json");
        if (parcel_report(is_live ? started : unstarted, topics[i], stdout) < 0) {
            fprintf(stderr, "parcel-info: there is no topic \"%s\"\n", topics[i]);
            usage_exit(usage, false);
        }
    }
    fflush(stdout);
    parcel_close(unstarted, 0, NULL);
    parcel_close(started, PATIENCE_MS, NULL);
    if (status < 0)
        tool_fail(1, "a port cannot start: %s", error.text);
    return 0;
}

static int check(const char *provider)
{
    parcel_error error;
    parcel_port *port = parcel_create();
    if (!port)
        tool_fail(1, "out of memory");
    if (provider && parcel_set(port, "provider", provider, &error) < 0)
        tool_fail(1, "%s", error.text);
    return check_job(port);
}

static int attach(pid_t pid, const char *const *topics, int count)
{
    for (int i = 0; i < count; i++) {
        struct bytes text = {0};
        parcel_error error;
        int status = attach_ask(pid, topics[i], &text, &error);
        if (text.size > 0)
            fwrite(text.data, 1, text.size, stdout);
        bytes_clear(&text);
        if (status < 0)
            tool_fail(1, "process %d %s", pid, error.text);
    }
    return 0;
}

int main(int argc, char **argv)
{
    static const struct option flags[] = {{"provider", required_argument, NULL, 'p'},
                                          {"attach", required_argument, NULL, 'a'},
                                          {"check", no_argument, NULL, 'c'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    static const char *const usual[] = {"providers", "topology", "options"};
    const char *provider = NULL;
    bool checks = false;
    pid_t pid = 0;
    for (int flag; (flag = getopt_long(argc, argv, "p:h", flags, NULL)) != -1;) {
        if (flag == 'p')
            provider = optarg;
        else if (flag == 'a')
            pid = (pid_t)flag_count("--attach", optarg, 1, INT_MAX);
        else if (flag == 'c')
            checks = true;
        else
            usage_exit(usage, flag == 'h');
    }
    if ((checks && optind < argc) || (pid && (checks || provider)))
        usage_exit(usage, false);
    if (pid)
        return optind < argc ? attach(pid, (const char *const *)argv + optind, argc - optind)
                             : attach(pid, &(const char *){"state"}, 1);
    if (checks)
        return check(provider);
    return optind < argc ? report(provider, (const char *const *)argv + optind, argc - optind)
                         : report(provider, usual, 3);
}
