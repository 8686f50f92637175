/* Gathered bytes as the text that PMI carries. */
#include "boot/bootstrap.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

void bootstrap_write_text(const struct gather_request *request, char text[BOOTSTRAP_TEXT_SIZE])
{
    for (size_t i = 0; i < request->size; i++)
        snprintf(text + 2 * i, 3, "%02x", ((const unsigned char *)request->mine)[i]);
}

int bootstrap_read_text(const struct gather_request *request, size_t rank, const char *text,
                        parcel_error *error)
{
    if (!text || strspn(text, "0123456789abcdef") != 2 * request->size)
        return fail(error, PARCEL_EJOB, "the launcher (PMI) garbled what rank %zu had said", rank);
    for (size_t i = 0; i < request->size; i++)
        ((unsigned char *)request->all)[rank * request->size + i] =
            (unsigned char)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return 0;
}
