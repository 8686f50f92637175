/* What the scenarios about flows share. */
#pragma once

#include "service.h"

#include "pattern.h"

#include <malloc.h>
#include <parcel/flow.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

extern parcel_flow *flow;
extern atomic_ulong consumed, answered, failed, returned, marked_answers;
extern parcel_error last_failure;
extern parcel_store *store;

void open_flow(void);
void close_flow(void);
parcel_queue *declare(parcel_queue_spec spec);
void hear_back(const parcel_item *item, const parcel_item *answer, const parcel_error *failure,
               void *arg);
parcel_output *output_named(const char *name, parcel_chooser *chooser);
void bind_route(const char *name, const char *output, const char *target, const char *set);
int send_key(parcel_output *output, uint64_t key, int timeout_ms);
void send_keys(parcel_output *output, uint64_t first, uint64_t count);
void flush(void);
parcel_item *pop(parcel_queue *queue);
uint64_t flow_counter(const char *name);
bool report_has(const char *topic, const char *words);
void count_item(parcel_item *item, void *count);
void send_cargoes(parcel_output *output, uint64_t count);
void check_and_answer(parcel_item *item, void *arg);
void send_answer(const parcel_item *item);
