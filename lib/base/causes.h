/* The likely causes of a hang, of which the likeliest few are kept. */
#pragma once

#include "base/util.h"

/* A root cause explains others' waits, and so comes before them in a report. */
enum likelihood {
    CAUSE_IDLE = 1, /* a wait that says nothing of why */
    CAUSE_SYMPTOM,  /* a wait for a named peer */
    CAUSE_SUSPECT,  /* often harmless */
    CAUSE_ABSENCE,  /* a rank has not come to where others wait */
    CAUSE_NO_PROGRESS,
    CAUSE_ROOT,
};

enum { MOST_CAUSES = 12 };

struct causes {
    size_t count;
    struct cause {
        enum likelihood likelihood;
        char text[320]; /* a sentence whose subject, the port, is left out */
    } of[MOST_CAUSES];  /* the likeliest first */
};

void causes_add(struct causes *causes, enum likelihood likelihood, const char *format, ...)
    PRINTF_LIKE(3, 4);
