/* What a port's liveness connections are secured with. */
#pragma once

#include "job/security/handshake.h"
#include "job/security/keyring.h"

struct liveness_keys {
    struct credentials *of[KEY_KINDS]; /* a job of one has none of its own */
    struct keyring *keyring;           /* where guests' secrets go; NULL unless the port encrypts */
};
