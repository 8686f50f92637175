/* Turns counts and times into the figures that are printed. */
#include "results.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct figures {
    double latency_us, p50_us, p99_us, msgs_per_s, bytes_per_s;
};

static int by_value(const void *a, const void *b)
{
    uint32_t left = *(const uint32_t *)a;
    uint32_t right = *(const uint32_t *)b;
    return (left > right) - (left < right);
}

static double one_way_us(const struct result *result, size_t percent)
{
    size_t index = (result->sample_count * percent + 99) / 100 - 1;
    return result->samples_ns[index] / 2e3;
}

static struct figures figures_of(const struct settings *settings, const struct result *result)
{
    double seconds = (double)result->nanoseconds / 1e9;
    struct figures figures = {.msgs_per_s = (double)result->parcels / seconds,
                              .bytes_per_s = (double)result->bytes / seconds};
    if (result->sample_count > 0) {
        qsort(result->samples_ns, result->sample_count, sizeof *result->samples_ns, by_value);
        figures.latency_us = result->one_way_ns > 0
                                 ? result->one_way_ns / 1e3
                                 : 1e6 * (double)settings->threads / figures.msgs_per_s;
        figures.p50_us = one_way_us(result, 50);
        figures.p99_us = one_way_us(result, 99);
    }
    return figures;
}

static bool is_checked(const struct settings *settings)
{
    return settings->verify || settings->test == TEST_SOAK || settings->test == TEST_UPDATES;
}

static void print_json_text(const char *name, const char *text)
{
    printf(", \"%s\": \"", name);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            printf("\\u%04x", *at);
        else
            putchar(*at);
    }
    putchar('"');
}

static void begin_json(const struct settings *settings, const struct result *result)
{
    printf("{\"test\": \"%s\"", settings->test_name);
    print_json_text("provider", result->provider);
    print_json_text("fabric", result->fabric);
    printf(", \"ranks\": %zu", result->ranks);
}

static void print_json(const struct settings *settings, const struct result *result,
                       struct figures figures)
{
    begin_json(settings, result);
    if (settings->test != TEST_SOAK)
        printf(", \"size\": %" PRIu64, result->size);
    if (result->sample_count > 0)
        printf(", \"latency_us\": %.4f, \"p50_us\": %.4f, \"p99_us\": %.4f", figures.latency_us,
               figures.p50_us, figures.p99_us);
    printf(", \"msgs_per_s\": %.1f, \"bytes_per_s\": %.1f, \"parcels\": %" PRIu64
           ", \"seconds\": %.6f, \"verified\": %s",
           figures.msgs_per_s, figures.bytes_per_s, result->parcels,
           (double)result->nanoseconds / 1e9, is_checked(settings) ? "true" : "false");
    for (size_t i = 0; result->extras[i].name; i++)
        printf(", \"%s\": %.3f", result->extras[i].name, result->extras[i].value);
    puts("}");
}

static void print_row(const struct settings *settings, const struct result *result,
                      struct figures figures, bool is_first)
{
    bool has_latency = result->sample_count > 0;
    if (is_first) {
        printf("%s over %s (%s), %zu ranks%s\n", settings->test_name, result->provider,
               result->fabric, result->ranks, is_checked(settings) ? ", every byte checked" : "");
        if (has_latency)
            printf("%12s %12s %12s %12s %14s %12s\n", "size", "mean us", "p50 us", "p99 us",
                   settings->test == TEST_CALL  ? "calls/s"
                   : settings->test >= TEST_PUT ? "operations/s"
                                                : "parcels/s",
                   "MB/s");
        else
            printf("%12s %14s %14s %12s\n", "size", "parcels", "parcels/s", "MB/s");
    }
    printf("%12s ", settings->test == TEST_SOAK ? "mixed" : text_of_size(result->size).text);
    if (has_latency)
        printf("%12.3f %12.3f %12.3f", figures.latency_us, figures.p50_us, figures.p99_us);
    else
        printf("%14" PRIu64, result->parcels);
    printf(" %14.0f %12.1f\n", figures.msgs_per_s, figures.bytes_per_s / 1e6);
    for (size_t i = 0; result->extras[i].name; i++)
        printf("%27s %14.1f\n", result->extras[i].name, result->extras[i].value);
}

static void print_idle(const struct settings *settings, const struct result *result)
{
    double percent = 100.0 * (double)result->processor_ns / (double)result->nanoseconds;
    if (!settings->json) {
        printf("idle over %s (%s): %.3f%% of a core\n", result->provider, result->fabric, percent);
        return;
    }
    begin_json(settings, result);
    printf(", \"cpu_percent\": %.4f}\n", percent);
}

void results_print(const struct settings *settings, const struct result *result, bool is_first)
{
    struct figures figures = figures_of(settings, result);
    if (settings->test == TEST_IDLE)
        print_idle(settings, result);
    else if (settings->json)
        print_json(settings, result, figures);
    else
        print_row(settings, result, figures, is_first);
    fflush(stdout);
}
