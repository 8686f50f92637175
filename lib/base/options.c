/* The table of options, and reading and writing them as text. */
#include "base/options.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

enum kind { TEXT, SECRET, COUNT, SIZE, DURATION, SWITCH, SWITCH_OR_AUTO, LEVEL, PORTS };

struct option {
    const char *name;
    size_t offset;
    enum kind kind;
    const char *fallback;
    uint64_t least, most;
    const char *help;
};

#define FIELD(name) #name, offsetof(struct options, name)
#define TIB (1024 * GIB)

static const struct option table[] = {
    {FIELD(provider), TEXT, "auto", 0, 0,
     "auto, local, verbs, tcp, shm, or any other libfabric provider"},
    {FIELD(interface), TEXT, "auto", 0, 0,
     "the network interfaces or devices to choose from, such as ib0 or mlx5_0,mlx5_1"},
    {FIELD(rails), COUNT, "8", 1, 8, "the most NICs that one lane stripes over"},
    {FIELD(listen), TEXT, "none", 0, 0,
     "a host:port at which guests may connect; port 0 takes a free one"},
    {FIELD(access_key), SECRET, "none", 0, 0,
     "a secret that both ends of a guest's connection must share; needed to listen beyond "
     "loopback"},
    {FIELD(access_key_file), TEXT, "none", 0, 0, "a file that holds the access_key"},
    {FIELD(key_file), TEXT, "none", 0, 0,
     "a file that holds the job's key, in place of PARCEL_KEY or one that the launcher carries"},
    {FIELD(encrypt), SWITCH_OR_AUTO, "auto", 0, OPTION_ON,
     "auto encrypts guests' traffic beyond loopback; on encrypts all that crosses a network; off "
     "encrypts only for a guest that does not say off too"},
    {FIELD(certificate_file), TEXT, "none", 0, 0,
     "a PEM certificate to show on guests' connections, in place of an access_key"},
    {FIELD(private_key_file), TEXT, "none", 0, 0, "the PEM private key of that certificate"},
    {FIELD(ca_file), TEXT, "none", 0, 0,
     "the PEM certificates of the authorities that may sign the other end's"},
    {FIELD(port_range), PORTS, "any", 0, 0,
     "the TCP ports that this port and libfabric's tcp may listen at, such as 20000-20099"},
    {FIELD(lanes), COUNT, "1", 1, MAX_LANES,
     "endpoints, each with its own lock; channel c uses lane c mod lanes; auto is one for each "
     "cpu"},
    {FIELD(channels), COUNT, "8", 1, MAX_CHANNELS, "channels to each peer"},
    {FIELD(pollers), COUNT, "0", 0, MAX_LANES,
     "polling threads; with 0, progress comes from the caller alone"},
    {FIELD(bind_pollers), SWITCH, "on", 0, 1,
     "bind each polling thread to a core, if the process has cores to spare"},
    {FIELD(spin), DURATION, "200 us", 0, 10 * SECOND,
     "how long an idle thread polls before it sleeps; 16 times that during a transfer, or while a "
     "peer wakes"},
    {FIELD(batching), SWITCH, "on", 0, 1, "let parcels share packets"},
    {FIELD(auto_push), SWITCH, "on", 0, 1,
     "have a thread send accepted parcels if no progress follows; always so with several lanes"},
    {FIELD(cross_memory), SWITCH, "on", 0, 1,
     "let the local link copy straight between processes, where the kernel allows"},
    {FIELD(membarrier), SWITCH, "on", 0, 1,
     "use that system call, so that a lock which one thread keeps taking costs almost nothing"},
    {FIELD(allow_ptrace), SWITCH, "off", 0, 1,
     "ask Yama to let any process of this user read this one's memory, so that the local link can"},
    {FIELD(backlog), SIZE, "4 MiB", 4 * KIB, TIB,
     "memory for unsent parcels to one peer and channel, before \"try again\""},
    {FIELD(send_budget), SIZE, "128 MiB", 64 * KIB, TIB,
     "memory for all unsent parcels; half of it is for callbacks alone"},
    {FIELD(receive_budget), SIZE, "auto", 64 * KIB, TIB,
     "memory for received and kept parcels; auto is 256 MiB, or more in a large job"},
    {FIELD(pool_max), SIZE, "auto", 64 * KIB, 64 * GIB,
     "the pinned pool's cap, rounded down to a power of two; auto is 512 MiB, or what ulimit -l "
     "allows"},
    {FIELD(mr_cache), SWITCH, "on", 0, 1,
     "keep ordinary memory registered with a NIC between transfers, until it is unmapped"},
    {FIELD(max_parcel), SIZE, "256 GiB", 1 * KIB, 256 * TIB,
     "the largest parcel, body and chunks together, that this port accepts"},
    {FIELD(max_guest_parcel), SIZE, "8 GiB", 1 * KIB, 256 * TIB,
     "the same for a guest's parcels and replies, if it is less"},
    {FIELD(max_guests), COUNT, "65536", 1, 1 << 23,
     "how many guests this port may have before it refuses another"},
    {FIELD(packet_size), SIZE, "auto", 256, MIB,
     "the largest packet; what does not fit is read by the receiver"},
    {FIELD(read_size), SIZE, "auto", 256, GIB, "the largest single remote read"},
    {FIELD(peer_timeout), DURATION, "30 s", 0, 86400 * SECOND,
     "how long a peer may be stopped or cut off before it is lost; 0 is for ever, for debuggers"},
    {FIELD(stall_timeout), DURATION, "30 s", 0, 86400 * SECOND,
     "how long the path to a peer may be stuck before the peer is failed; 0 is for ever"},
    {FIELD(min_ranks), COUNT, "1", 1, 1 << 20,
     "fail the start in a smaller job, such as one whose launcher was not recognised"},
    {FIELD(lazy_ranks), COUNT, "1024", 2, 1 << 30,
     "from this many ranks, an address on another host is looked up only at first contact"},
    {FIELD(timing), SWITCH, "off", 0, 1, "count the time from each send to its completion"},
    {FIELD(print_counters), SWITCH, "off", 0, 1, "print the counters on standard error at close"},
    {FIELD(attach), SWITCH, "on", 0, 1,
     "answer parcel-info --attach from this user, if the port has other ranks or guests"},
    {FIELD(trace), TEXT, "none", 0, 0, "a file for a timeline of all ranks, which Perfetto opens"},
    {FIELD(trace_size), SIZE, "16 MiB", 64 * KIB, 16 * GIB,
     "memory for the latest events of that timeline, at 56 bytes each"},
    {FIELD(log), LEVEL, "off", 0, 3, "what to print on standard error: off, warn, info or debug"},
};

static const char *const levels[] = {"off", "warn", "info", "debug"};
static const char prefix[] = "PARCEL_";
/* These are not options. The first four describe the job, and the rest are what a site's modules
 * set to say where a package is. */
static const char *const other_variables[] = {
    "RANK", "SIZE",    "STORE", "KEY", "ROOT",   "DIR", "HOME",    "PREFIX",
    "PATH", "VERSION", "BIN",   "LIB", "LIBDIR", "INC", "INCLUDE", "INCDIR"};

static bool may_be_auto(const struct option *option)
{
    return strcmp(option->fallback, "auto") == 0 ||
           option->offset == offsetof(struct options, lanes);
}

static uint64_t bit_of(const struct option *option)
{
    return UINT64_C(1) << (option - table);
}

static const struct option *find(const char *name)
{
    char trimmed[OPTION_TEXT_SIZE];
    if (!text_trim(name, trimmed, sizeof trimmed))
        return NULL;
    for (char *dash = strchr(trimmed, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    for (size_t i = 0; i < count_of(table); i++)
        if (text_is_word(trimmed, table[i].name))
            return &table[i];
    return NULL;
}

static bool parse_number(enum kind kind, const char *text, uint64_t *number)
{
    bool on = false;
    switch (kind) {
    case SIZE:
        return text_parse_size(text, number);
    case DURATION:
        return text_parse_duration(text_is_word(text, "off") ? "0" : text, number);
    case SWITCH:
    case SWITCH_OR_AUTO:
        if (!text_parse_switch(text, &on))
            return false;
        *number = kind == SWITCH ? on : on ? OPTION_ON : OPTION_OFF;
        return true;
    case LEVEL:
        for (*number = 0; *number < count_of(levels); ++*number)
            if (text_is_word(text, levels[*number]))
                return true;
        return false;
    default:
        return text_parse_count(text, number);
    }
}

static struct words print_number(enum kind kind, uint64_t number)
{
    struct words words;
    if (kind == SIZE)
        return text_of_size(number);
    if (kind == DURATION)
        return text_of_duration(number);
    if (kind == SWITCH_OR_AUTO)
        number = number == OPTION_ON;
    if (kind == COUNT)
        snprintf(words.text, sizeof words.text, "%" PRIu64, number);
    else
        snprintf(words.text, sizeof words.text, "%s",
                 kind == LEVEL ? levels[number]
                 : number      ? "on"
                               : "off");
    return words;
}

static bool store(struct options *options, const struct option *option, const char *value)
{
    char text[OPTION_TEXT_SIZE];
    char *field = (char *)options + option->offset;
    if (!text_trim(value, text, sizeof text) || text[0] == '\0')
        return false;
    bool is_auto = may_be_auto(option) && text_is_word(text, "auto");
    if (option->kind == TEXT || option->kind == SECRET) {
        bool is_none = strcmp(option->fallback, "none") == 0 && text_is_word(text, "none");
        snprintf(field, OPTION_TEXT_SIZE, "%s", is_auto ? "auto" : is_none ? "" : text);
        explicit_bzero(text, sizeof text); /* it may be a key */
        return true;
    }
    if (option->kind == PORTS)
        return net_parse_port_range(text, &options->port_range);
    uint64_t number = 0;
    if (!is_auto && (!parse_number(option->kind, text, &number) || number < option->least ||
                     number > option->most))
        return false;
    memcpy(field, &number, sizeof number);
    return true;
}

static int refuse_value(const struct option *option, const char *name, const char *value,
                        parcel_error *error)
{
    static const char *const takes[] = {[TEXT] = "1 to 127 characters",
                                        [SECRET] = "1 to 127 characters",
                                        [COUNT] = "a whole number",
                                        [SIZE] = "a size",
                                        [DURATION] = "a time with a unit (us, ms, s)",
                                        [SWITCH] = "on or off",
                                        [SWITCH_OR_AUTO] = "on, off or auto",
                                        [LEVEL] = "off, warn, info or debug",
                                        [PORTS] =
                                            "a range of TCP ports such as 20000-20099, or any"};
    fail(error, PARCEL_EINVAL, "%s cannot be \"%.80s\": it takes %s", name,
         option->kind == SECRET ? "..." : value, takes[option->kind]);
    if (option->kind == COUNT || option->kind == SIZE || option->kind == DURATION)
        error_append(error, " from %s to %s%s", print_number(option->kind, option->least).text,
                     print_number(option->kind, option->most).text,
                     may_be_auto(option) ? ", or auto" : "");
    return PARCEL_EINVAL;
}

static int refuse_name(const char *name, parcel_error *error)
{
    fail(error, PARCEL_EINVAL, "\"%.80s\" names no option; the options are ", name);
    for (size_t i = 0; i < count_of(table); i++)
        error_append(error, "%s%s", i ? ", " : "", table[i].name);
    return PARCEL_EINVAL;
}

void options_init(struct options *options)
{
    *options = (struct options){0};
    for (size_t i = 0; i < count_of(table); i++)
        store(options, &table[i], table[i].fallback);
}

int options_set(struct options *options, const char *name, const char *value, parcel_error *error)
{
    const struct option *option = find(name);
    if (!option)
        return refuse_name(name, error);
    if (!store(options, option, value))
        return refuse_value(option, option->name, value, error);
    options->set_by_caller |= bit_of(option);
    return 0;
}

int options_get(const struct options *options, const char *name, char *value, size_t size)
{
    const struct option *option = find(name);
    if (!option)
        return PARCEL_EINVAL;
    const char *text = (const char *)options + option->offset;
    struct words words;
    if (option->kind == TEXT || option->kind == SECRET) {
        text = text[0] == '\0' ? "none" : option->kind == SECRET ? "(set)" : text;
    } else if (option->kind == PORTS) {
        snprintf(words.text, sizeof words.text, "%u-%u", options->port_range.low,
                 options->port_range.high);
        text = options->port_range.low ? words.text : "any";
    } else {
        uint64_t number;
        memcpy(&number, text, sizeof number);
        words = print_number(option->kind, number);
        text = number == 0 && may_be_auto(option) ? "auto" : words.text;
    }
    return (size_t)snprintf(value, size, "%s", text) < size ? 0 : PARCEL_ETOOBIG;
}

static int read_variable(struct options *options, const char *assignment, parcel_error *error)
{
    char variable[OPTION_TEXT_SIZE];
    size_t length = strcspn(assignment, "=");
    const char *value = assignment + length + (assignment[length] == '=');
    const char *name = variable + strlen(prefix);
    snprintf(variable, sizeof variable, "%.*s", (int)length, assignment);
    for (size_t i = 0; i < count_of(other_variables); i++)
        if (strcmp(name, other_variables[i]) == 0)
            return 0;
    if (value[strspn(value, " \t\r\n")] == '\0')
        return 0; /* `PARCEL_LOG= program` is how people unset a variable */
    const struct option *option = find(name);
    if (!option)
        return refuse_name(variable, error);
    if (options->set_by_caller & bit_of(option) || store(options, option, value))
        return 0;
    return refuse_value(option, variable, value, error);
}

int options_read_environment(struct options *options, parcel_error *error)
{
    int status = 0;
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, prefix, strlen(prefix)) == 0 &&
            read_variable(options, *entry, error) < 0)
            status = PARCEL_EINVAL;
    return status;
}

void options_report(const struct options *options, FILE *out)
{
    for (const struct option *option = table; option < table + count_of(table); option++) {
        char value[OPTION_TEXT_SIZE];
        options_get(options, option->name, value, sizeof value);
        fprintf(out, "  %s = %s  (%s", option->name, value, prefix);
        for (const char *letter = option->name; *letter; letter++)
            fputc(text_upper(*letter), out);
        fprintf(out, ", default %s)\n      %s\n", option->fallback, option->help);
    }
}
