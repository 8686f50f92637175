/* A link that encrypts another (see docs/security.md).
 *
 * Each packet is encrypted as it is copied into a buffer of this link's, and is decrypted where it
 * lands. No memory of the port's is registered with the link beneath. A read is a request to the
 * peer, which answers in packets, so one piece is encrypted while the last is on its way. */
#pragma once

#include "job/security/keyring.h"
#include "link.h"

enum { ENCRYPTED_OVERHEAD = 32 }; /* bytes in each packet */

/* Puts such a link in the place of one lane's. False if memory is short. */
bool encrypted_wrap(struct link **link, unsigned lane, struct keyring *keyring);
