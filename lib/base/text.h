/* Numbers, sizes and durations as people type and read them. Parsers ignore case
 * and outer space. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Short text returned by value, for use as a printf argument. */
struct words {
    char text[40];
};

/* These know only ASCII, so that the program's locale cannot change what a word means. */
char text_lower(char letter);
char text_upper(char letter);
/* Whether they are equal, ignoring case. */
bool text_is_word(const char *text, const char *word);
/* What follows `prefix` at the start of `text`, ignoring case; or NULL. */
const char *text_after(const char *text, const char *prefix);

/* Copies `text` without its outer space. False if that does not fit. */
bool text_trim(const char *text, char *trimmed, size_t size);
/* Turns control characters into '?', so that foreign text cannot forge a line. */
void text_make_printable(char *text);

bool text_parse_count(const char *text, uint64_t *count);
/* "4096", "64k", "64 KiB", "1.5MB". Every unit is a power of 1024. */
bool text_parse_size(const char *text, uint64_t *bytes);
/* "200us", "1.5 s". Only 0 may go without a unit. */
bool text_parse_duration(const char *text, uint64_t *nanoseconds);
/* on/off, true/false, yes/no, 1/0 */
bool text_parse_switch(const char *text, bool *on);

/* An environment variable. It is NULL if it is unset or blank, or if `name` is NULL. */
const char *text_variable(const char *name);
uint64_t text_variable_count(const char *name, uint64_t fallback);

/* Exact, in the largest unit that divides the value. */
struct words text_of_size(uint64_t bytes);
struct words text_of_duration(uint64_t nanoseconds);
