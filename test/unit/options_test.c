/* Options as people type them. */
#include "base/util.h"

#include <criterion/criterion.h>
#include <parcel/parcel.h>
#include <stdlib.h>
#include <string.h>

Test(options, untidy_values_mean_what_clean_ones_do)
{
    static const char *const cases[][3] = {
        {"backlog", "65536", "64 KiB"},
        {"backlog", "64k", "64 KiB"},
        {" Backlog ", " 64 KiB\r\n", "64 KiB"},
        {"backlog", "64KB", "64 KiB"},
        {"pool-max", "1.5g", "1536 MiB"},
        {"backlog", "5000 bytes", "5000 B"},
        {"spin", "0", "0 ns"},
        {"spin", "1.5 MS", "1500 us"},
        {"spin", "50\xc2\xb5s", "50 us"},
        {"stall_timeout", "2min", "2 min"},
        {"stall_timeout", "off", "0 ns"},
        {"batching", "No", "off"},
        {"timing", "TRUE", "on"},
        {"log", "Debug", "debug"},
        {"lanes", "\t007", "7"},
        {"packet_size", "AUTO", "auto"},
        {"provider", " Auto", "auto"},
    };
    parcel_port *port = parcel_create();
    for (size_t i = 0; i < count_of(cases); i++) {
        char value[64];
        cr_assert_eq(parcel_set(port, cases[i][0], cases[i][1], NULL), 0, "%s", cases[i][1]);
        cr_assert_eq(parcel_get(port, cases[i][0], value, sizeof value), 0);
        cr_assert_str_eq(value, cases[i][2]);
    }
    parcel_close(port, 0, NULL);
}

Test(options, bad_values_are_named_and_change_nothing)
{
    static const char *const cases[][3] = {
        {"backlog", "", "it takes a size from 4 KiB to 1 TiB"},
        {"backlog", "-1", "cannot be \"-1\""},
        {"backlog", "1", "from 4 KiB"},
        {"backlog", "64 kilos", "a size"},
        {"backlog", "10.000", "a size"},
        {"backlog", "10,000", "a size"},
        {"backlog", "99999999999999999999", "a size"},
        {"backlog", "17179869185G", "a size"},
        {"backlog", "auto", "a size"},
        {"backlog", "8k\nforged line", "\"8k?forged line\""},
        {"packet_size", "2M", "or auto"},
        {"spin", "200", "with a unit"},
        {"lanes", "1.5", "a whole number from 1 to 64"},
        {"batching", "maybe", "on or off"},
        {"log", "loud", "off, warn, info or debug"},
        {"backlg", "1M", "\"backlg\" names no option; the options are provider, interface,"},
    };
    parcel_port *port = parcel_create();
    char value[64];
    for (size_t i = 0; i < count_of(cases); i++) {
        parcel_error error;
        cr_assert_eq(parcel_set(port, cases[i][0], cases[i][1], &error), PARCEL_EINVAL, "%s",
                     cases[i][1]);
        cr_assert_not_null(strstr(error.text, cases[i][2]), "%s", error.text);
    }
    cr_assert(parcel_get(port, "backlog", value, sizeof value) == 0 && strcmp(value, "4 MiB") == 0);
    cr_assert_eq(parcel_get(port, "backlog", value, 5), PARCEL_ETOOBIG);
    cr_assert_eq(parcel_counter(port, "no_such_counter", &(uint64_t){0}), PARCEL_EINVAL);
    parcel_close(port, 0, NULL);
}

Test(options, the_caller_overrides_the_environment)
{
    char value[64];
    setenv("PARCEL_LANES", "3", 1);
    setenv("PARCEL_CHANNELS", "nonsense", 1);
    parcel_port *port = parcel_create();
    cr_assert_eq(parcel_set(port, "channels", "5", NULL), 0);
    cr_assert_eq(parcel_set(port, "provider", "tcp", NULL), 0);
    cr_assert_eq(parcel_start(port, 60000, NULL), 0);
    cr_assert(parcel_get(port, "lanes", value, sizeof value) == 0 && strcmp(value, "3") == 0);
    cr_assert(parcel_get(port, "channels", value, sizeof value) == 0 && strcmp(value, "5") == 0);
    cr_assert(parcel_get(port, "interface", value, sizeof value) == 0 && strcmp(value, "lo") == 0);
    cr_assert_eq(parcel_close(port, 60000, NULL), 0);
}

Test(options, every_error_code_has_a_description)
{
    for (int code = PARCEL_EREFUSED; code <= 0; code++)
        cr_assert_str_neq(parcel_strerror(code), parcel_strerror(1));
}
