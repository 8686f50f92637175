/* The hash table, against an array that says what it should hold. */
#include "base/hash_table.h"
#include "pattern.h"
#include "support/setting.h"

#include <criterion/criterion.h>

enum { NODES = 3000, KEYS = 1000 };

static struct hash_node nodes[NODES];
static size_t freed;

static void count_freed(struct hash_node *node)
{
    cr_assert_null(node->link);
    freed++;
}

static size_t count_with(const struct hash_table *table, uint64_t key)
{
    size_t count = 0;
    for (struct hash_node *node = hash_table_find(table, key); node;
         node = hash_table_find_next(node))
        count += node->key == key ? 1 : NODES;
    return count;
}

Test(hash_table, finds_every_node_of_a_key_as_it_grows)
{
    static size_t expected[KEYS];
    struct hash_table table = {0};
    uint64_t state = test_seed();
    for (int step = 0; step < 20 * NODES; step++) {
        size_t index = pattern_below(&state, NODES);
        uint64_t key = index % KEYS;
        if (nodes[index].link) {
            hash_table_remove(&table, &nodes[index]);
            hash_table_remove(&table, &nodes[index]);
            expected[key]--;
        } else {
            hash_table_add(&table, &nodes[index], key << 40);
            expected[key]++;
        }
        cr_assert_eq(count_with(&table, key << 40), expected[key]);
    }
    size_t count = table.count;
    cr_assert(count > NODES / 3 && count <= (size_t)1 << table.bits);
    hash_table_clear(&table, count_freed);
    cr_assert(freed == count && !hash_table_find(&table, 0));
}
