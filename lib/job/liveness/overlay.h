/* Which ranks hold a liveness connection to each other.
 *
 * Every rank holds those 1, 4, 16, ... places ahead of it, and is held by as many behind: 14 in a
 * job of 16,384. So each death is seen at first hand, and its news (news.h) reaches all in a few
 * hops. In a small job a rank also holds each that it contacts. In a large one it dials another
 * only for a moment, to ask why it does not answer or to tell it that it has been given up. */
#pragma once

#include "job/liveness/state.h"

enum { SMALL_JOB = 32 };

static inline bool overlay_is_large(const struct liveness *liveness)
{
    return liveness->context->ranks > SMALL_JOB;
}

void overlay_open(struct liveness *liveness);
/* The next living rank of the ring. Nobody else may be watching it. */
size_t overlay_successor(struct liveness *liveness);
/* Dials the ranks that other threads have asked for, and those that a loss calls for. */
void overlay_review(struct liveness *liveness);
void overlay_tick(struct liveness *liveness, uint64_t tick);
