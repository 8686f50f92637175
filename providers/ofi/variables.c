/* setenv could free the array that another thread's getenv is reading. So `environ` points to a
 * longer copy for a while, and no copy is ever freed. */
#include "base/util.h"
#include "ofi/library.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_SUGGESTIONS = 12 };

static struct copy {
    struct copy *smaller;
    size_t capacity;
    char *entries[];
} * copy;
static char **original;
static size_t original_count;
static const char *suggestions[MOST_SUGGESTIONS];
static size_t suggestion_count;

static bool is_copy_in_use(void)
{
    return copy && environ == copy->entries;
}

void variables_begin(void)
{
    original = environ;
    suggestion_count = 0;
    for (original_count = 0; original && original[original_count];)
        original_count++;
    if (!copy || copy->capacity <= original_count + MOST_SUGGESTIONS) {
        size_t capacity = 2 * (original_count + MOST_SUGGESTIONS);
        struct copy *larger = calloc(1, sizeof *larger + capacity * sizeof(char *));
        if (!larger)
            return;
        *larger = (struct copy){copy, capacity};
        copy = larger;
    }
    for (size_t i = 0; i < copy->capacity; i++)
        copy->entries[i] = i < original_count ? original[i] : NULL;
    __atomic_store_n(&environ, copy->entries, __ATOMIC_RELEASE);
}

static void name_of(const char *assignment, char name[static 64])
{
    snprintf(name, 64, "%.*s", (int)strcspn(assignment, "="), assignment);
}

bool variables_suggest(const char *assignment)
{
    char name[64];
    name_of(assignment, name);
    if (!is_copy_in_use() || getenv(name) || suggestion_count == MOST_SUGGESTIONS)
        return false;
    copy->entries[original_count + suggestion_count] = without_const(assignment);
    suggestions[suggestion_count++] = assignment;
    return true;
}

/* If anything has called setenv meanwhile, its change must stay, and ours go one by one.
 * unsetenv frees nothing. */
void variables_end(void)
{
    for (size_t i = 0; i < suggestion_count; i++) {
        char name[64];
        name_of(suggestions[i], name);
        unsetenv(name);
    }
    if (is_copy_in_use() && original &&
        memcmp(original, copy->entries, (original_count + 1) * sizeof(char *)) == 0)
        __atomic_store_n(&environ, original, __ATOMIC_RELEASE);
}
