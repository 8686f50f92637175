/* Writes the lanes' events in the Trace Event format, which Perfetto opens. All ranks add to one
 * JSON array, each in its turn under a lock on the file. */
#include "base/error.h"
#include "base/files.h"
#include "base/hash.h"
#include "core/core.h"
#include "port/port.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#define ENDING "\n]\n"
#define TIME "%" PRIu64 ".%03" PRIu64
#define IN_MICROSECONDS(time) (time) / 1000, (time) % 1000

/* A slice lies on its thread's track. What overlaps others has tracks of its own. */
static const struct {
    const char *name, *category;
    bool is_slice;
} kinds[TRACE_KINDS] = {
    [TRACE_SEND] = {"send", "parcel", true},
    [TRACE_HANDLER] = {"handler", "parcel", true},
    [TRACE_LENT] = {"send in flight", "transfer", false},
    [TRACE_CALL] = {"call", "transfer", false},
    [TRACE_FETCH] = {"fetch", "transfer", false},
    [TRACE_READ] = {"read", "transfer", false},
    [TRACE_NO_CREDIT] = {"waits for credit", "stall", false},
    [TRACE_NO_ROOM] = {"backlog full", "stall", true},
    [TRACE_NO_MEMORY] = {"receive_budget full", "stall", true},
    [TRACE_LINK_BUSY] = {"link busy", "stall", true},
    [TRACE_BARRIER] = {"barrier", "sync", true},
    [TRACE_DRAIN] = {"drain", "sync", true},
};

struct writer {
    FILE *out;
    uint64_t process; /* the rank + 1, since 0 is the kernel's */
    uint64_t offset;  /* from the monotonic clock to the trace's */
};

/* Both ends know each other's slots, and count a stream's parcels alike. */
static uint64_t arrow_of(const struct trace_event *event)
{
    uint64_t theirs = (uint32_t)event->peer;
    uint64_t ours = event->our_slot;
    uint64_t pair = event->kind == TRACE_SEND ? ours << 32 | theirs : theirs << 32 | ours;
    return hash_pair(pair, event->ordinal << 16 | event->stream);
}

static void write_start(const struct writer *writer, const struct trace_event *event, char phase,
                        uint64_t time)
{
    fprintf(writer->out,
            ",\n{\"ph\":\"%c\",\"cat\":\"%s\",\"pid\":%" PRIu64 ",\"tid\":%" PRId32 ",\"ts\":" TIME,
            phase, kinds[event->kind].category, writer->process, event->thread,
            IN_MICROSECONDS(time + writer->offset));
}

static void write_name(const struct trace_event *event, FILE *out)
{
    fprintf(out, ",\"name\":\"%s", kinds[event->kind].name);
    if (event->stream % STREAM_KINDS == STREAM_REPLIES && event->kind <= TRACE_HANDLER)
        fputs(" reply", out);
    else if (event->kind <= TRACE_HANDLER)
        fprintf(out, " %" PRIu32, event->action);
    fputc('"', out);
}

static void write_details(const struct trace_event *event, FILE *out)
{
    if (event->peer == PARCEL_NO_PEER)
        return;
    fprintf(out, ",\"args\":{\"peer\":%" PRIu64 ",\"channel\":%d", event->peer,
            event->stream / STREAM_KINDS);
    if (event->kind <= TRACE_CALL)
        fprintf(out, ",\"action\":%" PRIu32, event->action);
    if (event->size > 0)
        fprintf(out, ",\"bytes\":%" PRIu64, event->size);
    fputc('}', out);
}

static void write_event(const struct writer *writer, const struct trace_event *event)
{
    FILE *out = writer->out;
    uint64_t began = event->began ? event->began : event->ended;
    uint64_t id = hash_pair(began, event->ended);
    write_start(writer, event, kinds[event->kind].is_slice ? 'X' : 'b', began);
    write_name(event, out);
    write_details(event, out);
    if (event->kind <= TRACE_HANDLER)
        fprintf(out, ",\"bind_id\":\"0x%" PRIx64 "\",\"flow_%s\":true", arrow_of(event),
                event->kind == TRACE_SEND ? "out" : "in");
    if (kinds[event->kind].is_slice) {
        fprintf(out, ",\"dur\":" TIME "}", IN_MICROSECONDS(event->ended - began));
        return;
    }
    fprintf(out, ",\"id2\":{\"local\":\"0x%" PRIx64 "\"}}", id);
    write_start(writer, event, 'e', event->ended);
    write_name(event, out);
    fprintf(out, ",\"id2\":{\"local\":\"0x%" PRIx64 "\"}}", id);
}

/* The events are copied first, so that a slow disk holds no lane up. Returns how many were lost. */
static uint64_t write_lane(const struct writer *writer, struct lane *lane)
{
    struct trace *trace = lane->trace;
    struct trace_event *events = malloc(trace->capacity * sizeof *events);
    if (!events || !inspect_lock(lane)) {
        free(events);
        return trace->capacity;
    }
    uint64_t count = trace->count;
    uint64_t kept = min_u64(count, trace->capacity);
    memcpy(events, trace->events, kept * sizeof *events);
    trace->count = 0;
    lane_unlock(lane);
    for (uint64_t i = count - kept; i < count; i++)
        write_event(writer, &events[i % trace->capacity]);
    free(events);
    return count - kept;
}

static int refuse_file(const char *path, parcel_error *error)
{
    char doing[400];
    snprintf(doing, sizeof doing, "cannot write the trace to %s", path);
    return fail_errno(error, PARCEL_ESYSTEM, doing);
}

/* Anyone who can open it can lock it. */
int timeline_create(const char *path, parcel_error *error)
{
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0660);
    close_if_open(file);
    return file < 0 ? refuse_file(path, error) : 0;
}

/* Ranks take turns. Whoever has the lock is waited for beyond the deadline only while it writes. */
static bool lock_file(int file, uint64_t deadline)
{
    for (off_t seen = -1; flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
        off_t size = lseek(file, 0, SEEK_END);
        deadline = size == seen ? deadline : max_u64(deadline, clock_now() + SECOND);
        seen = size;
        if (clock_now() >= deadline)
            return false;
        nanosleep(&(struct timespec){.tv_nsec = 2 * MILLISECOND}, NULL);
    }
    return true;
}

int timeline_write(struct context *context, const char *path, uint64_t origin, uint64_t deadline,
                   parcel_error *error)
{
    struct writer writer = {fopen(path, "r+e"), context->rank + 1,
                            clock_time_of_day() - clock_now()};
    uint64_t lost = 0;
    if (!writer.out)
        return refuse_file(path, error);
    writer.offset -= origin;
    if (!lock_file(fileno(writer.out), deadline)) {
        fclose(writer.out);
        return fail(error, PARCEL_ETIMEDOUT,
                    "timed out waiting for another process to unlock %.300s", path);
    }
    bool is_first = fseek(writer.out, -(long)strlen(ENDING), SEEK_END) != 0;
    fprintf(writer.out,
            "%s\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%" PRIu64
            ",\"args\":{\"name\":\"rank %" PRIu64 "\"}}",
            is_first ? "[" : ",", writer.process, context->rank);
    for (unsigned index = 0; index < context->lane_count; index++)
        lost += write_lane(&writer, &context->lanes[index]);
    if (lost > 0)
        fprintf(writer.out,
                ",\n{\"ph\":\"M\",\"name\":\"process_labels\",\"pid\":%" PRIu64
                ",\"args\":{\"labels\":\"%" PRIu64 " earlier events did not fit trace_size\"}}",
                writer.process, lost);
    fputs(ENDING, writer.out);
    bool has_failed = ferror(writer.out);
    return fclose(writer.out) != 0 || has_failed ? refuse_file(path, error) : 0;
}
