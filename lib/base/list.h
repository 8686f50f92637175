/* Intrusive doubly linked lists. A node on no list points to itself, as an empty list does. */
#pragma once

#include "base/util.h"

#include <stdbool.h>

struct list {
    struct list *next, *previous;
};

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline bool list_linked(const struct list *node)
{
    return node->next != node;
}

static inline void list_insert_before(struct list *place, struct list *node)
{
    node->next = place;
    node->previous = place->previous;
    place->previous->next = node;
    place->previous = node;
}

static inline void list_append(struct list *list, struct list *node)
{
    list_insert_before(list, node);
}

static inline void list_prepend(struct list *list, struct list *node)
{
    list_insert_before(list->next, node);
}

/* Appends a node unless it is on a list already. */
static inline void list_append_once(struct list *list, struct list *node)
{
    if (!list_linked(node))
        list_append(list, node);
}

/* Harmless for a node on no list. */
static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* The list must not be empty. */
static inline struct list *list_pop(struct list *list)
{
    struct list *node = list->next;
    list->next = node->next;
    node->next->previous = list;
    list_init(node);
    return node;
}

/* Makes `to` a list of all that `from` held. */
static inline void list_move(struct list *to, struct list *from)
{
    list_init(to);
    if (list_empty(from))
        return;
    list_insert_before(from, to);
    list_remove(from);
}

static inline size_t list_length(const struct list *list)
{
    size_t length = 0;
    for (const struct list *node = list->next; node != list; node = node->next)
        length++;
    return length;
}

/* The struct that has the node after `node` at `offset`; or NULL at the list's end. */
static inline void *list_item_after(const struct list *list, const struct list *node, size_t offset)
{
    // NOLINTNEXTLINE(*unix.Malloc): it cannot tell that an item leaves its list before it is freed
    return node->next == list ? NULL : (char *)node->next - offset;
}

/* Visits each `type` on a list, whose node is its `member`. The body may remove the one that it is
 * visiting, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here
#define list_each(type, item, list, member)                                                        \
    for (type *item = list_item_after(list, list, offsetof(type, member)), *item##_after;          \
         item &&                                                                                   \
         (item##_after = list_item_after(list, &item->member, offsetof(type, member)), true);      \
         item = item##_after)
// NOLINTEND(bugprone-macro-parentheses)
