/* What members send each other, all on channel 0 so that it stays in order.
 *
 * A *feed* is the items of one route to one queue. The producer numbers its feeds, and both ends
 * count each feed's items from 0.
 *
 *   producer -> consumer   OPEN, then items, then CLOSE once all have had their outcomes
 *   consumer -> producer   answers, OUTCOME for each run of items, and END if it will take no more
 */
#pragma once

#include <stdint.h>

enum { FLOW_VERSION = 1, NAME_SIZE = 64, TEXT_SIZE = 400 };

enum flow_action { ACTION_ITEM, ACTION_ANSWER, ACTION_NOTICE, ACTION_TICK, FLOW_ACTIONS };

/* It follows the body of an item or an answer, which so keeps its alignment. */
struct trailer {
    uint64_t key; /* for an answer, the number of its item */
    uint32_t feed;
    uint16_t epoch; /* how often the route's set had been cleared */
    uint8_t hops;
    uint8_t is_redelivered;
};

enum notice_kind { NOTICE_OPEN = 1, NOTICE_CLOSE, NOTICE_OUTCOME, NOTICE_END };

struct notice {
    uint32_t kind, feed;
    uint64_t first, count; /* OUTCOME. For OPEN, `first` is the queue's serial number */
    uint32_t window;       /* OUTCOME: how many unfinished items the feed may have from now on */
    /* OUTCOME: 0, ECANCELED or EREMOTE. END, of the items that have had none: EAGAIN if they were
     * never taken, EPEER if some may have been, or EREFUSED. */
    int32_t status;
    union { /* sent only if needed */
        char text[TEXT_SIZE];
        struct {
            char producer[NAME_SIZE], set[NAME_SIZE];
        };
    };
};
