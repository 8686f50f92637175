/* Parses and prints quantities with units. */
#include "base/text.h"

#include "base/clock.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SPELLINGS = 4 };
static const char spaces[] = " \t\n\v\f\r";

struct unit {
    uint64_t scale;
    const char *names[SPELLINGS]; /* the first is the one printed */
};

/* Smallest first, and ended by a scale of 0. */
static const struct unit count_units[] = {{1, {""}}, {0}};
static const struct unit size_units[] = {
    {1, {"B", "", "byte", "bytes"}},        {KIB, {"KiB", "K", "KB", "Ki"}},
    {MIB, {"MiB", "M", "MB", "Mi"}},        {GIB, {"GiB", "G", "GB", "Gi"}},
    {1024 * GIB, {"TiB", "T", "TB", "Ti"}}, {0}};
static const struct unit duration_units[] = {{1, {"ns"}},
                                             {MICROSECOND, {"us", "\xc2\xb5s", "usec"}},
                                             {MILLISECOND, {"ms", "msec"}},
                                             {SECOND, {"s", "sec", "second", "seconds"}},
                                             {60 * SECOND, {"min", "minute", "minutes"}},
                                             {0}};

static bool is_digit(char letter)
{
    return letter >= '0' && letter <= '9';
}

char text_lower(char letter)
{
    return (char)(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
}

char text_upper(char letter)
{
    return (char)(letter >= 'a' && letter <= 'z' ? letter - 'a' + 'A' : letter);
}

const char *text_after(const char *text, const char *prefix)
{
    for (; *prefix; text++, prefix++)
        if (text_lower(*text) != text_lower(*prefix))
            return NULL;
    return text;
}

bool text_is_word(const char *text, const char *word)
{
    const char *rest = text_after(text, word);
    return rest && *rest == '\0';
}

bool text_trim(const char *text, char *trimmed, size_t size)
{
    text += strspn(text, spaces);
    size_t length = strlen(text);
    while (length > 0 && strchr(spaces, text[length - 1]))
        length--;
    if (length >= size)
        return false;
    memcpy(trimmed, text, length);
    trimmed[length] = '\0';
    return true;
}

void text_make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == '\x7f')
            *text = '?';
}

static uint64_t scale_of(const char *name, const struct unit *units)
{
    for (; units->scale; units++)
        for (int i = 0; i < SPELLINGS && units->names[i]; i++)
            if (text_is_word(name, units->names[i]))
                return units->scale;
    return 0;
}

/* Appends the digits at *text to *value, and multiplies *weight by ten for each. */
static bool read_digits(const char **text, uint64_t *value, uint64_t *weight)
{
    if (!is_digit(**text))
        return false;
    for (; is_digit(**text); ++*text)
        if (__builtin_mul_overflow(*value, 10U, value) ||
            __builtin_add_overflow(*value, (uint64_t)(**text - '0'), value) ||
            (weight && __builtin_mul_overflow(*weight, 10U, weight)))
            return false;
    return true;
}

/* Not strtod, whose decimal point follows the application's locale. */
static bool parse_quantity(const char *text, const struct unit *units, uint64_t *result)
{
    char trimmed[64];
    const char *at = trimmed;
    uint64_t digits = 0;
    uint64_t divisor = 1;
    if (!text_trim(text, trimmed, sizeof trimmed) || !read_digits(&at, &digits, NULL))
        return false;
    if (*at == '.') {
        at++;
        if (!read_digits(&at, &digits, &divisor))
            return false;
    }
    at += strspn(at, " \t");
    uint64_t scale = digits == 0 && *at == '\0' ? 1 : scale_of(at, units);
    /* "1.000" may be one or a thousand, so a fraction needs a unit that can be split. */
    if (scale == 0 || (scale == 1 && divisor > 1) || __builtin_mul_overflow(digits, scale, &digits))
        return false;
    *result = digits / divisor;
    return true;
}

bool text_parse_count(const char *text, uint64_t *count)
{
    return parse_quantity(text, count_units, count);
}

bool text_parse_size(const char *text, uint64_t *bytes)
{
    return parse_quantity(text, size_units, bytes);
}

bool text_parse_duration(const char *text, uint64_t *nanoseconds)
{
    return parse_quantity(text, duration_units, nanoseconds);
}

bool text_parse_switch(const char *text, bool *on)
{
    static const struct unit positions[] = {
        {1, {"off", "false", "no", "0"}}, {2, {"on", "true", "yes", "1"}}, {0}};
    char trimmed[8];
    uint64_t position = text_trim(text, trimmed, sizeof trimmed) ? scale_of(trimmed, positions) : 0;
    *on = position == 2;
    return position != 0;
}

const char *text_variable(const char *name)
{
    const char *value = name ? getenv(name) : NULL;
    return value && value[strspn(value, spaces)] ? value : NULL;
}

uint64_t text_variable_count(const char *name, uint64_t fallback)
{
    uint64_t count = 0;
    return text_variable(name) && text_parse_count(text_variable(name), &count) ? count : fallback;
}

static struct words print_quantity(uint64_t value, const struct unit *unit)
{
    while (value != 0 && unit[1].scale != 0 && value % unit[1].scale == 0)
        unit++;
    struct words words;
    snprintf(words.text, sizeof words.text, "%" PRIu64 " %s", value / unit->scale, unit->names[0]);
    return words;
}

struct words text_of_size(uint64_t bytes)
{
    return print_quantity(bytes, size_units);
}

struct words text_of_duration(uint64_t nanoseconds)
{
    return print_quantity(nanoseconds, duration_units);
}
