/* Finds a tool's store and key, and waits for a server's signals. */
#include "service.h"

#include "command_line.h"
#include "job/security/credentials.h"

#include <stdio.h>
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

/* As for a rank, the file wins over PARCEL_KEY but for the store of parcel-run, whose key that is.
 */
const char *access_key_or_exit(const char *file)
{
    static struct credentials *from_file;
    parcel_error error;
    const char *key = variable_unless_blank("PARCEL_KEY");
    const char *store = variable_unless_blank("PARCEL_STORE");
    if (!file && !(key && store && store[0] == '@'))
        file = variable_unless_blank("PARCEL_KEY_FILE");
    if (!file && !key)
        tool_fail(STATUS_USAGE, "give the store's key in PARCEL_KEY or with --key-file; "
                                "`parcel-store key` makes one");
    if (file &&
        credentials_create(&(struct credentials_request){.key_file = file}, &from_file, &error) < 0)
        tool_fail(STATUS_USAGE, "%s", error.text);
    return file ? from_file->key : key;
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
