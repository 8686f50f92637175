/* What this process holds, for the tests of many ranks. */
#pragma once

#include "base/files.h"
#include "base/util.h"
#include "results.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

static inline double mebibytes_in(const char *path, const char *field)
{
    char text[4096];
    const char *line = file_read_text(path, text, sizeof text) ? strstr(text, field) : NULL;
    return line ? (double)strtoull(line + strlen(field), NULL, 10) / KIB : 0;
}

static inline void results_add_footprint(struct result *result)
{
    glob_t descriptors = {0};
    glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &descriptors);
    result->extras[0].name = "descriptors";
    result->extras[0].value = (double)descriptors.gl_pathc - 1; /* less glob's own */
    result->extras[1].name = "mapped_mib";
    result->extras[1].value = mebibytes_in("/proc/self/status", "VmSize:");
    result->extras[2].name = "pss_mib";
    result->extras[2].value = mebibytes_in("/proc/self/smaps_rollup", "\nPss:");
    globfree(&descriptors);
}
