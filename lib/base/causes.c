/* Keeps the list in order. */
#include "base/causes.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

void causes_add(struct causes *causes, enum likelihood likelihood, const char *format, ...)
{
    if (causes->count == MOST_CAUSES && causes->of[MOST_CAUSES - 1].likelihood >= likelihood)
        return;
    causes->count += causes->count < MOST_CAUSES;
    struct cause *cause = &causes->of[causes->count - 1];
    for (; cause > causes->of && cause[-1].likelihood < likelihood; cause--)
        *cause = cause[-1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause->text, sizeof cause->text, format, arguments);
    va_end(arguments);
    text_make_printable(cause->text);
    cause->likelihood = likelihood;
}
