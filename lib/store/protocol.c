/* Store addresses as text. */
#include "store/protocol.h"

#include <stddef.h>
#include <string.h>

socklen_t store_parse_address(const char *text, struct sockaddr_un *address)
{
    size_t length = strlen(text);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (text[0] != '@' || length < 2 || length > sizeof address->sun_path)
        return 0;
    memcpy(address->sun_path + 1, text + 1, length - 1);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
}
