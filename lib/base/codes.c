/* What each error code means. */
#include "base/util.h"

#include <parcel/parcel.h>

static const char *const descriptions[] = {
    [0] = "success",
    [-PARCEL_EAGAIN] = "the backlog is full: make progress, then try again",
    [-PARCEL_ETIMEDOUT] = "timed out",
    [-PARCEL_EINVAL] = "invalid argument",
    [-PARCEL_ESTATE] = "not allowed in the port's present state, or inside a callback",
    [-PARCEL_ENOMEM] = "out of memory",
    [-PARCEL_ETOOBIG] = "the parcel is larger than the receiver's max_parcel option",
    [-PARCEL_EEXIST] = "already registered",
    [-PARCEL_ENOACTION] = "the receiver has no handler for the action",
    [-PARCEL_EPEER] = "the peer is lost, or has left",
    [-PARCEL_EFABRIC] = "the fabric provider is missing or has failed",
    [-PARCEL_EJOB] = "the job's ranks could not be found, or do not match",
    [-PARCEL_ECLOSED] = "the port closed first",
    [-PARCEL_ESTOPPED] = "the port was asked to stop",
    [-PARCEL_ESYSTEM] = "the operating system refused a resource",
    [-PARCEL_EREMOTE] = "the call's handler answered with an error",
    [-PARCEL_ENOREPLY] = "the call's handler gave no answer",
    [-PARCEL_ECANCELED] = "the call was cancelled",
    [-PARCEL_EABORTED] = "the port was aborted",
    [-PARCEL_EREFUSED] = "the other port refused to connect",
    [-PARCEL_ENOENT] = "there is nothing of that name",
    [-PARCEL_EDIFFERS] = "the key holds another value than the one expected",
    [-PARCEL_ESTORE] = "the store is lost",
    [-PARCEL_ELOOP] = "the item has been forwarded too often",
};

const char *parcel_strerror(int code)
{
    bool known = code <= 0 && code > -(int)count_of(descriptions);
    return known ? descriptions[-code] : "unknown error code";
}
