/* Starts commands and collects their output. */
#include "run.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

/* The command travels in a variable, so that it needs no quoting. `timeout` ends
 * its whole group. */
static const char wrapper[] =
    "export PATH=\"${TEST_HOSTS:+$SOURCE/test/mixed:}$BUILD/tools:$BUILD/bench:$PATH\" "
    "LD_LIBRARY_PATH=\"$BUILD/lib:$LD_LIBRARY_PATH\" "
    "TEST_DIRECTORY=\"$(mktemp -d)\"; "
    "timeout -k 5 \"$TEST_SECONDS\" sh -c \"$TEST_COMMAND\" 2>&1 </dev/null; "
    "status=$?; rm -rf \"$TEST_DIRECTORY\"; exit $status";

const struct outcome *run(const char *format, ...)
{
    static struct outcome outcome;
    char command[2048];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    cr_assert_lt((size_t)length, sizeof command, "the end of `%s` would not run", command);
    const char *build = getenv("TEST_BUILD");
    setenv("BUILD", build ? build : BUILD_DIRECTORY, 1);
    setenv("SOURCE", SOURCE_DIRECTORY, 1);
    setenv("TEST_COMMAND", command, 1);
    char seconds[16];
    snprintf(seconds, sizeof seconds, "%d", 2 * patience_seconds());
    setenv("TEST_SECONDS", seconds, 0);

    FILE *output = popen(wrapper, "r"); // NOLINT(cert-env33-c): running commands is the point
    cr_assert_not_null(output);
    size_t size = (size_t)snprintf(outcome.output, sizeof outcome.output, "%s", "");
    for (int byte; (byte = fgetc(output)) != EOF;)
        if (size < sizeof outcome.output - 1)
            outcome.output[size++] = (char)byte;
    outcome.output[size] = '\0';
    int status = pclose(output);
    /* WEXITSTATUS is 0 for a shell that was killed. */
    cr_assert(WIFEXITED(status), "the shell that ran `%s` did not exit", command);
    outcome.status = WEXITSTATUS(status);
    return &outcome;
}

void expect(const struct outcome *outcome, int status, const char *words)
{
    bool is_right = outcome->status == status && strstr(outcome->output, words);
    if (!is_right)
        fputs(outcome->output, stderr);
    cr_assert(is_right, "`%s` should exit with %d and say \"%s\"; it exited with %d",
              getenv("TEST_COMMAND"), status, words, outcome->status);
}

void skip_if_asked(const struct outcome *outcome)
{
    if (outcome->status == STATUS_SKIPPED)
        cr_skip_test("%.*s", (int)strcspn(outcome->output, "\n"), outcome->output);
}

void run_scenario(const char *name, unsigned ranks)
{
    const struct outcome *outcome =
        run("parcel-run -n %u \"$BUILD/test/scenarios\" %s", ranks, name);
    skip_if_asked(outcome);
    expect(outcome, 0, "");
    cr_assert_str_empty(outcome->output, "the library must print nothing unasked: %s",
                        outcome->output);
}

const struct outcome *run_on_hosts(const char *variables, unsigned hosts, const char *command)
{
    setenv("TEST_INNER", command, 1);
    const struct outcome *outcome =
        run("%s $SOURCE/test/hosts %u sh -c \"$TEST_INNER\"", variables, hosts);
    skip_if_asked(outcome);
    return outcome;
}
