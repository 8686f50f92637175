/* Finds a tool's store and key, and waits for a server's signals. */
#include "service.h"

#include "base/files.h"
#include "command_line.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

const char *variable_unless_blank(const char *name)
{
    const char *value = getenv(name);
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

const char *store_address_or_exit(const char *given)
{
    const char *address = given ? given : variable_unless_blank("PARCEL_STORE");
    if (!address || !address[0])
        tool_fail(STATUS_USAGE, "say where the store is, with --store or PARCEL_STORE");
    return address;
}

const char *access_key_or_exit(const char *file)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    static char text[1024];
    errno = ENODATA;
    if (file && !file_read_text(file, text, sizeof text))
        tool_fail(STATUS_USAGE, "cannot read a key from %s: %s", file, strerror(errno));
    const char *key = file ? text : getenv("PARCEL_KEY");
    if (!key || !key[0])
        tool_fail(STATUS_USAGE, "give the store's key in PARCEL_KEY or with --key-file; "
                                "`parcel-store key` makes one");
    return strncmp(key, byte_order_mark, 3) == 0 ? key + 3 : key;
}

sigset_t block_endings(void)
{
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    return endings;
}

void announce_and_await(const char *line, const sigset_t *endings)
{
    puts(line);
    fflush(stdout);
    while (sigwaitinfo(endings, NULL) < 0)
        continue;
}
