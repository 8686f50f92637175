/* Turns a port's options into its credentials. */
#include "base/error.h"
#include "port/port.h"

#include <string.h>

static int check_options(const struct options *options, bool joined_encrypted, parcel_error *error)
{
    int files =
        !!options->certificate_file[0] + !!options->private_key_file[0] + !!options->ca_file[0];
    if ((options->encrypt == OPTION_ON) != joined_encrypted)
        return fail(error, PARCEL_EINVAL, "encrypt cannot be changed after parcel_join");
    if (files > 0 && (files < 3 || !joined_encrypted))
        return fail(error, PARCEL_EINVAL,
                    "certificates need encrypt=on, certificate_file, private_key_file and ca_file");
    if (!!options->access_key[0] + !!options->access_key_file[0] + (files > 0) > 1)
        return fail(error, PARCEL_EINVAL,
                    "set only one of access_key, access_key_file and certificate_file");
    return 0;
}

int port_open_keys(parcel_port *port, parcel_error *error)
{
    struct options *options = &port->context.options;
    struct job *job = &port->job;
    struct certificate_files files = {options->certificate_file, options->private_key_file,
                                      options->ca_file};
    struct credentials_request request = {
        .key = options->access_key,
        .key_file = options->access_key_file[0] ? options->access_key_file : NULL,
        .encrypts = options->encrypt == OPTION_ON,
        .certificates = files.certificate[0] ? &files : NULL};
    int status = check_options(options, port->given_job.encrypts, error);
    if (status < 0 || (status = credentials_create(&request, &port->guest_credentials, error)) < 0)
        return status;
    /* All that a report needs is to know that there is one. */
    memset(options->access_key, '*', strlen(options->access_key));
    if (request.encrypts && (port->keyring = keyring_create(&job->fabric_secret, job->info.rank,
                                                            job->info.ranks)) == NULL)
        return fail_plainly(error, PARCEL_ENOMEM);
    port->liveness_setup = (struct liveness_setup){
        .credentials = {[KEY_OF_JOB] = job->credentials, [KEY_OF_GUESTS] = port->guest_credentials},
        .keyring = port->keyring,
        .host = job->host_id};
    return 0;
}

void port_close_keys(parcel_port *port)
{
    credentials_drop(port->guest_credentials);
    keyring_free(port->keyring);
}
