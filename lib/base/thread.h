/* Starts the library's own threads. */
#pragma once

#include <parcel/parcel.h>
#include <pthread.h>

/* The thread takes none of the application's asynchronous signals. Fails with ESYSTEM. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg,
                 parcel_error *error);
