/* Parses and prints a store's address. */
#include "job/store/address.h"

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

#include <string.h>

static const char *without_scheme(const char *text, const char *scheme)
{
    const char *rest = text_after(text, scheme);
    return rest ? rest : text;
}

int store_address_parse(const char *text, struct store_address *address, parcel_error *error)
{
    char trimmed[STORE_ADDRESS_SIZE];
    memset(address, 0, sizeof *address);
    if (!text_trim(text, trimmed, sizeof trimmed))
        return fail(error, PARCEL_EINVAL, "\"%.60s...\" is too long for an address", text);
    const char *path = without_scheme(without_scheme(trimmed, "unix://"), "unix:");
    if (path == trimmed && path[0] != '@' && path[0] != '/' && path[0] != '.') {
        int status =
            net_resolve(without_scheme(without_scheme(trimmed, STORE_TLS_SCHEME), "tcp://"),
                        &address->ip, error);
        address->size = net_size(&address->ip);
        return status;
    }
    size_t length = strlen(path);
    if (length < 2 || length >= sizeof address->local.sun_path)
        return fail(error, PARCEL_EINVAL,
                    "\"%s\" is not an address: a UNIX socket's name takes 2 to %zu bytes", trimmed,
                    sizeof address->local.sun_path - 1);
    char absolute[PATH_MAX]; /* of use only if it fits, and a list of addresses could hold it */
    file_absolute_path(path, absolute);
    if (path[0] != '@' && !strchr(absolute, ',') &&
        strlen(absolute) < sizeof address->local.sun_path) {
        path = absolute;
        length = strlen(absolute);
    }
    address->local.sun_family = AF_UNIX;
    memcpy(address->local.sun_path, path, length);
    if (path[0] == '@')
        address->local.sun_path[0] = '\0';
    address->size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    return 0;
}

void store_address_print(const struct store_address *address, char text[STORE_ADDRESS_SIZE])
{
    const char *path = address->local.sun_path;
    if (address->any.sa_family != AF_UNIX)
        snprintf(text, STORE_ADDRESS_SIZE, "%s", net_print(&address->ip).text);
    else if (store_address_is_file(address))
        snprintf(text, STORE_ADDRESS_SIZE, "%s%s", strchr("/.", path[0]) ? "" : "./", path);
    else
        snprintf(text, STORE_ADDRESS_SIZE, "@%s", path + 1);
}
