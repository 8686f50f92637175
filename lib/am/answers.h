/* Who wants a received parcel, and what its sender is owed: an ack, and for a call an answer. */
#pragma once

#include "am/state.h"

/* False if the parcel has no handler, or is a reply that nobody wants. */
bool answers_find_action(const struct stream *stream, parcel_action id, uint64_t call,
                         struct action *action);
/* Reserves the ack, and for a call one more message, which makes `p` owe an answer. */
bool answers_reserve(parcel *p, struct wire_tags tags);
/* Sends the reserved ack for the send with this id, or releases it for id 0. */
void answers_ack(struct stream *stream, uint64_t send);
/* Says that the parcel has no more use for its sender's buffers. Harmless if said before. */
void answers_finish_with(struct stream *stream, struct pieces *pieces);

/* An ack that waits for a parcel, and for each fetch of a range of it. */
struct shared_ack {
    uint64_t send;
    size_t holds;
    bool is_withdrawn;
};

void answers_drop_share(struct stream *stream, struct shared_ack *ack);
/* Tells the caller if `p` is a call that will now never be answered. */
void answers_end_call(parcel *p);
