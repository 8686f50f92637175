/* The rendezvous store's protocol. Each frame is this header, a key and a value. A reply has the
 * tag of its request and no key; replies to waits come in any order. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { STORE_VERSION = 1, STORE_MAX_KEY = 256, STORE_MAX_VALUE = 64 * 1024 };

enum store_op {
    STORE_HELLO = 1, /* must come first. The tag is the version, and the value is the job's key */
    STORE_SET,       /* has no reply */
    STORE_WAIT,      /* replies with the value, once there is one */
    STORE_COUNT,     /* adds one to a 64-bit value, and replies with the sum */
    STORE_REPLY,
    STORE_REFUSAL, /* the value is a phrase that says why, and the connection ends */
};

struct store_frame {
    uint16_t op;
    uint16_t key_size;
    uint32_t tag;
    uint32_t value_size;
};

/* "@name" is an abstract UNIX socket. Returns the address's length, or 0 if `text` is not one. */
socklen_t store_parse_address(const char *text, struct sockaddr_un *address);
