/* parcel-info: what a port would find here. */
#include <parcel/parcel.h>

#include <getopt.h>
#include <stdlib.h>

static const char usage[] =
    "usage: parcel-info [--provider P] [TOPIC...]\n"
    "\n"
    "Topics: providers, topology, options and counters; the first three by default.\n"
    "PARCEL_* variables apply as they would to a program. The exit status is 1 if a port\n"
    "could not start with them.\n";

/* The reports use a port that has not started, so that they show "auto" as it was asked for. */
static bool can_start(const char *provider)
{
    parcel_error error = {.text = "out of memory"};
    parcel_port *port = parcel_create();
    bool started = port && (!provider || parcel_set(port, "provider", provider, &error) == 0) &&
                   parcel_start(port, 10000, &error) == 0;
    if (!started)
        fprintf(stderr, "parcel-info: a port cannot start: %s\n", error.text);
    parcel_close(port, 10000, NULL);
    return started;
}

static int report(const char *provider, const char *const *topics, int count)
{
    parcel_port *port = parcel_create();
    int status = port ? 0 : 1;
    if (port && provider)
        parcel_set(port, "provider", provider, NULL); /* can_start reports a bad one */
    for (int i = 0; status == 0 && i < count; i++) {
        printf("%s%s:\n", i > 0 ? "\n" : "", topics[i]);
        if (parcel_report(port, topics[i], stdout) < 0) {
            fprintf(stderr, "parcel-info: there is no topic \"%s\"\n%s", topics[i], usage);
            status = 2;
        }
    }
    fflush(stdout);
    parcel_close(port, 0, NULL);
    return status == 0 && !can_start(provider) ? 1 : status;
}

int main(int argc, char **argv)
{
    static const struct option flags[] = {
        {"provider", required_argument, NULL, 'p'}, {"help", no_argument, NULL, 'h'}, {0}};
    static const char *const usual[] = {"providers", "topology", "options"};
    const char *provider = NULL;
    for (int flag; (flag = getopt_long(argc, argv, "p:h", flags, NULL)) != -1;) {
        if (flag != 'p') {
            fputs(usage, flag == 'h' ? stdout : stderr);
            return flag == 'h' ? 0 : 2;
        }
        provider = optarg;
    }
    return optind < argc ? report(provider, (const char *const *)argv + optind, argc - optind)
                         : report(provider, usual, 3);
}
