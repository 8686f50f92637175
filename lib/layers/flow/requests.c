/* Keeps each item until it has had its outcome on every route, and reports that. */
#include "base/error.h"
#include "layers/flow/consumer.h"
#include "layers/flow/producer.h"

#include <stdlib.h>
#include <string.h>

/* ---- Creating ---- */

static void copy_chunks(struct request *request, const struct send_args *args, unsigned char *room)
{
    for (size_t i = 0; i < request->chunk_count; i++) {
        parcel_chunk *chunk = &request->chunks[i];
        *chunk = args->item->chunks[i];
        if (args->copied > 0 && chunk->size > 0) {
            *chunk =
                (parcel_chunk){.data = memcpy(room, chunk->data, chunk->size), .size = chunk->size};
            room += round_up(chunk->size, PARCEL_ALIGNMENT);
        }
    }
}

struct request *request_create(const struct send_args *args, size_t routes)
{
    parcel_flow *flow = args->output->flow;
    const parcel_item *item = args->item;
    size_t chunks_at = sizeof(struct request) + routes * sizeof(struct delivery);
    size_t body_at =
        round_up(chunks_at + item->chunk_count * sizeof(parcel_chunk), PARCEL_ALIGNMENT);
    size_t copies_at =
        body_at + round_up(item->body_size + sizeof(struct trailer), PARCEL_ALIGNMENT);
    struct request *request = flow_alloc(flow, copies_at + args->copied);
    if (!request)
        return NULL;
    unsigned char *block = (unsigned char *)request;
    *request = (struct request){.output = args->output,
                                .serial = ++flow->last_request,
                                .key = item->key,
                                .size = copies_at + args->copied,
                                .body_size = item->body_size,
                                .chunk_count = item->chunk_count,
                                .body = block + body_at,
                                .chunks = (void *)(block + chunks_at),
                                .completion = item->completion,
                                .origin = args->origin,
                                .pending = (unsigned)routes,
                                .hops = (uint8_t)(args->origin ? item->hops + 1 : 0),
                                .leaves_now = item->flags & PARCEL_NOW};
    list_init(&request->in_completed);
    list_append(&flow->requests, &request->in_flow);
    args->output->requests++;
    flow->pending_sends += !args->origin;
    if (item->body_size > 0)
        memcpy(request->body, item->body, item->body_size);
    copy_chunks(request, args, block + copies_at);
    return request;
}

/* ---- Reporting ---- */

parcel_item request_item(const struct request *request)
{
    return (parcel_item){.key = request->key,
                         .body = request->body,
                         .body_size = request->body_size,
                         .chunks = request->chunks,
                         .chunk_count = request->chunk_count,
                         .completion = request->completion,
                         .producer = request->output->flow->member,
                         .hops = request->hops};
}

static _Thread_local const struct request *being_reported;

const struct request *request_being_reported(void)
{
    return being_reported;
}

static void note_reported(struct request *request)
{
    if (!list_linked(&request->in_flow))
        return;
    list_remove(&request->in_flow);
    request->output->requests--;
    request->output->flow->pending_sends -= !request->origin;
}

static void request_destroy(struct request *request)
{
    note_reported(request);
    if (request->failure)
        free(request->failure);
    flow_free(request->output->flow, request, request->size);
}

/* A failure is told while the port still has the chunks only if a `release` can follow. */
static void review(struct request *request)
{
    parcel_flow *flow = request->output->flow;
    bool has_callback =
        has_completion(&request->completion) || request->origin || request->status != 0;
    bool reports_early = request->status != 0 && !request->is_reported && !request->origin &&
                         (request->completion.release || !request->completion.done);
    if (request->pending > 0 || (request->references > 0 && !reports_early))
        return;
    if (likely(!has_callback)) {
        request_destroy(request);
        return;
    }
    list_append_once(&flow->completed, &request->in_completed);
    flow_schedule(flow);
}

void request_note_outcome(struct request *request, const parcel_error *failure)
{
    if (unlikely(failure) && request->status == 0) {
        request->status = failure->code;
        if ((request->failure = malloc(sizeof *failure)) != NULL)
            *request->failure = *failure;
    }
    request->pending--;
    review(request);
}

void request_release(struct request *request)
{
    request->references--;
    review(request);
}

static void tell_outcome(const struct request *request, const parcel_error *failure)
{
    const parcel_output_spec *spec = &request->output->spec;
    parcel_item item = request_item(request);
    if (failure && spec->listener)
        spec->listener(&item, NULL, failure, spec->arg);
    if (request->completion.done)
        request->completion.done(failure, request->completion.arg);
    if (request->origin)
        received_finish(request->origin, request->status, failure ? failure->text : NULL);
}

static void report(parcel_flow *flow, struct request *request)
{
    parcel_error plain;
    const parcel_error *failure = request->failure;
    if (request->status != 0 && !failure) {
        fail_plainly(&plain, request->status);
        failure = &plain;
    }
    bool is_first = !request->is_reported;
    bool is_last = request->references == 0;
    bool has_recipient =
        request->output->spec.listener || request->completion.done || request->origin;
    if (is_first && failure && !has_recipient && failure->code != PARCEL_ECANCELED &&
        request->output->unheard.code == 0)
        request->output->unheard = *failure;
    request->is_reported = true;
    request->references++;
    flow_enter_callback(flow);
    being_reported = request;
    if (is_first)
        tell_outcome(request, failure);
    if (is_last && request->completion.release)
        request->completion.release(request->completion.arg);
    being_reported = NULL;
    flow_leave_callback(flow);
    note_reported(request);
    if (is_last)
        request_destroy(request);
    else
        request_release(request);
}

void requests_report(parcel_flow *flow)
{
    while (!list_empty(&flow->completed))
        report(flow, container_of(list_pop(&flow->completed), struct request, in_completed));
}
