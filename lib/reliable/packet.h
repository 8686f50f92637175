/* One outgoing packet's memory, and its holds. Only this directory may include it. */
#pragma once

#include "reliable/state.h"

/* NULL if memory is short. */
struct packet *packet_create(struct stream *stream, size_t capacity);
void packet_destroy(struct packet *packet);
/* The credit that it will use. */
uint32_t packet_charge(const struct packet *packet);
/* Zeroes take the place of a tail that was returned. False if memory is short. */
bool packet_replace_tail(struct packet *packet);
