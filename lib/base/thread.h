/* Starts the library's own threads. */
#pragma once

#include <parcel/parcel.h>
#include <pthread.h>

/* fail_errno for pthread_create and fork, whose EAGAIN can stand for any of several limits. */
int fail_to_spawn(parcel_error *error, const char *doing);

/* The thread takes none of the application's asynchronous signals. Fails with ESYSTEM. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg,
                 parcel_error *error);
