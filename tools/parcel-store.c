/* parcel-store: serves a store, and lets scripts use one. */
#include "base/clock.h"
#include "base/text.h"
#include "command_line.h"
#include "job/boot/job_info.h"
#include "service.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char usage[] =
    "usage: parcel-store [FLAG...] COMMAND [ARGUMENT...]\n"
    "\n"
    "  key                        print a new random access key\n"
    "  serve [ADDRESS]            print the address, and serve until SIGTERM or SIGINT\n"
    "                             default: --store, PARCEL_STORE, or else 127.0.0.1:0\n"
    "  set KEY VALUE              a VALUE of - is standard input\n"
    "  get KEY                    print the value as it is\n"
    "  add KEY NUMBER             print the sum\n"
    "  cas KEY [EXPECTED] VALUE   set it if it holds EXPECTED, or with none is absent\n"
    "  delete KEY\n"
    "  list [PREFIX]              print a line for each key: the key, a tab and the value\n"
    "  wait KEY...                until each has been set\n"
    "  barrier NAME RANK RANKS    until all the ranks are there\n"
    "  watch [PREFIX]             as list, and then each change; a deletion has no tab\n"
    "\n"
    "  --store ADDRESS   host:port, a UNIX socket's path, or @name; default: PARCEL_STORE\n"
    "  --key-file FILE   holds the access key; default: the key in PARCEL_KEY\n"
    "  --timeout T       such as 30, 500ms or 10min; default: 30 s, and none once watching\n"
    "  --capacity SIZE   for serve: the most that it holds; default: 1 GiB\n"
    "\n"
    "The exit status is 1 for an absent or differing key, 2 for a wrong command line, 3 for a\n"
    "time-out, and 4 for other errors. A watch that reaches its --timeout exits with 0.\n";

enum { STATUS_NO = 1, STATUS_LATE = 3, STATUS_FAILED = 4 };

static struct {
    const char *address, *key_file;
    uint64_t timeout, capacity, deadline;
    bool has_timeout;
    parcel_store *store;
    parcel_error error;
} tool = {.timeout = 30 * SECOND};

static int time_left(void)
{
    return milliseconds_until(tool.deadline);
}

/* ---- Commands that need no store ---- */

static int make_key(char **words, int count)
{
    (void)words, (void)count;
    struct job_info info;
    int status = job_info_invent(&info, &tool.error);
    if (status == 0)
        puts(info.key);
    return status;
}

static int serve(char **words, int count)
{
    const char *given = count > 0 ? words[0] : tool.address;
    const char *address = given || variable_unless_blank("PARCEL_STORE")
                              ? store_address_or_exit(given)
                              : "127.0.0.1:0";
    struct rlimit files;
    sigset_t endings = block_endings();
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int status = parcel_store_serve(address, access_key_or_exit(tool.key_file), tool.capacity,
                                    &tool.store, &tool.error);
    if (status < 0)
        return status;
    announce_and_await(parcel_store_address(tool.store), &endings);
    return 0;
}

/* ---- Commands that do ---- */

static const void *value_of(const char *word, size_t *size)
{
    static char input[PARCEL_STORE_MAX_VALUE + 1]; /* one more, so that the store refuses it */
    *size = strcmp(word, "-") == 0 ? fread(input, 1, sizeof input, stdin) : strlen(word);
    tool.deadline = clock_now() + tool.timeout; /* the input's pace is not the store's */
    if (ferror(stdin))
        tool_fail(STATUS_FAILED, "cannot read standard input: %s", strerror(errno));
    return strcmp(word, "-") == 0 ? input : word;
}

static int set(char **words, int count)
{
    (void)count;
    size_t size;
    const void *value = value_of(words[1], &size);
    return parcel_store_set(tool.store, words[0], value, size, time_left(), &tool.error);
}

static int get(char **words, int count)
{
    (void)count;
    void *value;
    size_t size;
    int status = parcel_store_get(tool.store, words[0], &value, &size, time_left(), &tool.error);
    if (status == 0 && fwrite(value, 1, size, stdout) == size && isatty(STDOUT_FILENO))
        putchar('\n');
    free(value);
    return status;
}

static int add(char **words, int count)
{
    (void)count;
    char *end;
    int64_t sum;
    errno = 0;
    int64_t amount = strtoll(words[1], &end, 10);
    if (errno != 0 || end == words[1] || end[strspn(end, " \t\r\n")])
        flag_refuse("the amount", words[1], "a whole number of up to 64 bits");
    int status = parcel_store_add(tool.store, words[0], amount, &sum, time_left(), &tool.error);
    if (status == 0)
        printf("%" PRId64 "\n", sum);
    return status;
}

static int compare_and_set(char **words, int count)
{
    size_t size;
    const void *value = value_of(words[count - 1], &size);
    const char *expected = count == 3 ? words[1] : NULL;
    return parcel_store_compare_set(tool.store, words[0], expected, expected ? strlen(expected) : 0,
                                    value, size, time_left(), &tool.error);
}

static int delete_key(char **words, int count)
{
    (void)count;
    return parcel_store_delete(tool.store, words[0], time_left(), &tool.error);
}

/* So that no key or value can forge a line or a column. */
static void print_escaped(const unsigned char *bytes, size_t size)
{
    for (const unsigned char *at = bytes; at < bytes + size; at++) {
        if (*at < ' ' || *at == '\\' || *at == '\x7f')
            printf("\\x%02x", *at);
        else
            putchar(*at);
    }
}

static void print_entry(const char *key, const void *value, size_t size, void *arg)
{
    (void)arg;
    print_escaped((const unsigned char *)key, strlen(key));
    if (value) {
        putchar('\t');
        print_escaped(value, size);
    }
    putchar('\n');
}

static int list(char **words, int count)
{
    return parcel_store_list(tool.store, count ? words[0] : "", print_entry, NULL, time_left(),
                             &tool.error);
}

static int wait_for(char **words, int count)
{
    return parcel_store_wait(tool.store, (const char *const *)words, (size_t)count, time_left(),
                             &tool.error);
}

static int barrier(char **words, int count)
{
    (void)count;
    uint64_t ranks = flag_count("the number of ranks", words[2], 1, STORE_MAX_RANKS);
    return parcel_store_barrier(tool.store, words[0],
                                flag_count("the rank", words[1], 0, ranks - 1), ranks, time_left(),
                                &tool.error);
}

static int watch(char **words, int count)
{
    int status = parcel_store_watch(tool.store, count ? words[0] : "", time_left(), &tool.error);
    if (status < 0)
        return status;
    while (status == 0 && fflush(stdout) == 0 && (!tool.has_timeout || time_left() > 0))
        status = parcel_store_changes(tool.store, print_entry, NULL,
                                      tool.has_timeout ? time_left() : PARCEL_FOREVER, &tool.error);
    return status == PARCEL_ETIMEDOUT ? 0 : status;
}

/* ---- The command line ---- */

static const struct command {
    const char *name;
    int least, most;
    bool needs_store;
    int (*run)(char **words, int count);
} commands[] = {
    {"key", 0, 0, false, make_key},
    {"serve", 0, 1, false, serve},
    {"set", 2, 2, true, set},
    {"get", 1, 1, true, get},
    {"add", 2, 2, true, add},
    {"cas", 2, 3, true, compare_and_set},
    {"delete", 1, 1, true, delete_key},
    {"list", 0, 1, true, list},
    {"wait", 1, INT32_MAX, true, wait_for},
    {"barrier", 3, 3, true, barrier},
    {"watch", 0, 1, true, watch},
};

/* Flags may come anywhere, but a word such as -5 is not one. Returns how many words are left. */
static int take_flags(int argc, char **argv)
{
    static const struct option flags[] = {{"store", required_argument, NULL, 's'},
                                          {"key-file", required_argument, NULL, 'k'},
                                          {"timeout", required_argument, NULL, 't'},
                                          {"capacity", required_argument, NULL, 'c'},
                                          {"key", required_argument, NULL, 'K'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    int count = 0;
    for (bool takes_flags = true; optind < argc;) {
        if (!takes_flags ||
            (strncmp(argv[optind], "--", 2) != 0 && strcmp(argv[optind], "-h") != 0)) {
            argv[1 + count++] = argv[optind++];
            continue;
        }
        int flag = getopt_long(argc, argv, "+h", flags, NULL);
        takes_flags = flag != -1;
        tool.has_timeout |= flag == 't';
        if (flag == 's')
            tool.address = optarg;
        else if (flag == 'k')
            tool.key_file = optarg;
        else if (flag == 'K')
            flag_refuse_key();
        else if (flag == 't')
            tool.timeout = flag_duration("--timeout", optarg);
        else if (flag == 'c' && !text_parse_size(optarg, &tool.capacity))
            flag_refuse("--capacity", optarg, "a size, such as 64M");
        else if (flag == 'h' || flag == '?')
            usage_exit(usage, flag == 'h');
    }
    return count;
}

int main(int argc, char **argv)
{
    int count = take_flags(argc, argv) - 1;
    const struct command *command = commands;
    if (count < 0)
        usage_exit(usage, false);
    while (!text_is_word(argv[1], command->name))
        if (++command == commands + count_of(commands))
            tool_fail(STATUS_USAGE, "there is no command \"%s\": see --help", argv[1]);
    if (count < command->least || count > command->most)
        tool_fail(STATUS_USAGE, "%s cannot take %d arguments: see --help", command->name, count);
    tool.deadline = clock_now() + tool.timeout;
    int status = command->needs_store ? parcel_store_connect(store_address_or_exit(tool.address),
                                                             access_key_or_exit(tool.key_file),
                                                             &tool.store, time_left(), &tool.error)
                                      : 0;
    if (status == 0)
        status = command->run(argv + 2, count);
    parcel_store_close(tool.store, 0, NULL);
    if (fflush(stdout) != 0)
        tool_fail(STATUS_FAILED, "cannot write its output: %s", strerror(errno));
    if (status == PARCEL_ENOENT || status == PARCEL_EDIFFERS)
        tool_fail(STATUS_NO, "%s", tool.error.text);
    if (status < 0)
        tool_fail(status == PARCEL_ETIMEDOUT ? STATUS_LATE : STATUS_FAILED, "%s", tool.error.text);
    return 0;
}
