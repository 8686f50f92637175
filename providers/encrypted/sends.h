/* Encrypts packets, and sends them on the link beneath. */
#pragma once

#include "encrypted/state.h"

/* Whom a packet is for, and what to do when its send ends. */
struct send_request {
    struct encrypted_peer *peer;
    enum packet_kind kind;
    struct link_op *op; /* the core's, if it waits for an event */
    uint64_t read_id;   /* for the other kinds */
};

/* As a link's `send`. A small packet with no `op` is injected. */
int encrypted_post(struct encrypted *self, const struct send_request *request,
                   const struct iovec *pieces, size_t count);
/* Takes an operation that has ended on the link beneath. The caller must release its peer. */
struct send_request encrypted_end_send(struct encrypted *self, struct link_op *op);
/* After the link beneath has closed. */
void encrypted_free_buffers(struct encrypted *self);
