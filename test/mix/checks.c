/* Decides which errors are allowed, and ends the rank at any other. */
#include "parts.h"

#include <inttypes.h>
#include <stdarg.h>
#include <time.h>
#include <unistd.h>

void fail(const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %" PRIu64 ", TEST_SEED=%" PRIu64 ": %s\n", me, test_seed(), text);
    _exit(1);
}

void fail_stuck(const char *what, const char *why)
{
    if (port)
        parcel_report(port, "state", stderr);
    fail("waited too long for %s: %s", what, why);
}

bool is_cut_off(parcel_peer peer)
{
    return (is_doomed(me) || is_doomed(peer)) && board->stage != CALM;
}

static uint32_t excuses_of_fault(parcel_peer peer)
{
    if (!is_cut_off(peer))
        return 0;
    if (!is_doomed(me))
        return EXCUSE(PARCEL_EPEER);
    return EXCUSE(PARCEL_EPEER) | EXCUSE(fault == ABORT ? PARCEL_EABORTED : PARCEL_ECLOSED);
}

static const char *text_of(int status, const parcel_error *error)
{
    return error ? error->text : parcel_strerror(status);
}

bool succeeded(const char *what, parcel_peer peer, uint32_t excuses, int status,
               const parcel_error *error)
{
    if (status >= 0)
        return true;
    REQUIRE(!error || error->code == status, "%s gave %d, but its error has %d", what, status,
            error->code);
    if (status > -32 && (excuses | excuses_of_fault(peer)) & EXCUSE(status))
        return false;
    if (status == PARCEL_ETIMEDOUT)
        fail_stuck(what, text_of(status, error));
    fail("%s, with rank %" PRIu64 ", gave %d: %s", what, peer, status, text_of(status, error));
}

void must(const char *what, int status, const parcel_error *error)
{
    REQUIRE(status >= 0, "%s gave %d: %s", what, status, text_of(status, error));
}

uint64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void serve(void)
{
    serve_kept();
    succeeded("progress", me, 0, parcel_progress(port, 1), NULL);
}
