/* parcel-info --check. */
#pragma once

#include <parcel/parcel.h>

/* Starts the port, checks the job, and closes the port. Returns the exit status. */
int check_job(parcel_port *port);
