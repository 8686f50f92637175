/* For the links that tests make. */
#pragma once

#include "link.h"

static inline size_t link_size_of(const struct link_piece *pieces, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += pieces[i].size;
    return size;
}
