/* Makes a new job's key and address. It is apart from ticket.c, since the tools need it too. */
#include "base/error.h"
#include "base/random.h"
#include "boot/ticket.h"

#include <inttypes.h>

int ticket_invent(struct ticket *ticket, parcel_error *error)
{
    struct random random = {0};
    uint64_t words[3];
    for (size_t i = 0; i < count_of(words); i++)
        if (random_take(&random, &words[i], error) < 0)
            return PARCEL_ESYSTEM;
    snprintf(ticket->store, sizeof ticket->store, "@parcel-%016" PRIx64, words[0]);
    snprintf(ticket->serve_at, sizeof ticket->serve_at, "@parcel-%016" PRIx64, words[0]);
    snprintf(ticket->key, sizeof ticket->key, "%016" PRIx64 "%016" PRIx64, words[1], words[2]);
    return 0;
}
