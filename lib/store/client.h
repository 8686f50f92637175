/* A client of the rendezvous store. Every call ends by the client's deadline. */
#pragma once

#include "store/protocol.h"

#include <parcel/parcel.h>

struct store_client {
    int socket;
    uint64_t deadline;
    const char *address;
};

struct store_reply {
    uint32_t tag;
    size_t size;
    unsigned char value[STORE_MAX_VALUE + 1];
};

/* store_disconnect must follow, even after a failure. These fail with ETIMEDOUT or EJOB. */
int store_connect(struct store_client *client, const char *address, const char *job_key,
                  uint64_t deadline, parcel_error *error);
int store_request(struct store_client *client, enum store_op op, uint32_t tag, const char *key,
                  const void *value, size_t size, parcel_error *error);
int store_receive(struct store_client *client, struct store_reply *reply, parcel_error *error);
void store_disconnect(struct store_client *client);
