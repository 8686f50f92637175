/* What members send each other, all on channel 0 so that it stays in order.
 *
 * A *stream* is the items of one route to one queue. The producer numbers its streams, and both
 * ends count each stream's items from 0.
 *
 *   producer -> consumer   OPEN, then items, then CLOSE once all have had their outcomes
 *   consumer -> producer   answers, ACK for each run of items, and RESET if it will take no more */
#pragma once

#include <stdint.h>

enum { FLOW_VERSION = 3, NAME_SIZE = 64, TEXT_SIZE = 400 };

enum flow_action {
    ACTION_ITEM,
    ACTION_BATCH,
    ACTION_ANSWER,
    ACTION_CONTROL,
    ACTION_SCHEDULED,
    FLOW_ACTIONS
};

/* A batch is items of one size, each a body and a key, and then one trailer. */
enum { MOST_BATCHED = 32, MOST_BATCHED_BODY = 104 };

/* It follows the body of an item or an answer, which so keeps its alignment. */
struct trailer {
    uint64_t key; /* for an answer, the number of its item; for a batch, the size of a body */
    uint32_t stream;
    uint16_t epoch; /* how often the route's set had been cleared */
    uint8_t hops;
    uint8_t is_redelivered;
};

enum control_kind { CONTROL_OPEN = 1, CONTROL_CLOSE, CONTROL_ACK, CONTROL_RESET };

struct control {
    uint32_t kind, stream;
    uint64_t first, count; /* ACK. For OPEN, `first` is the queue's serial number */
    uint32_t window;       /* ACK: how many unfinished items the stream may have from now on */
    /* ACK: 0, ECANCELED, EREMOTE, or EPEER if it was passed on and its next member was lost.
     * RESET, of the items that have had none: EAGAIN if they were never taken, ECLOSED if that is
     * because the input has ended, EPEER if some may have been taken, or EREFUSED. */
    int32_t status;
    union { /* sent only if needed */
        char text[TEXT_SIZE];
        struct {
            char producer[NAME_SIZE], set[NAME_SIZE];
        };
    };
};
