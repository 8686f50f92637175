/* libfabric's entry points, loaded at run time.
 *
 * Loading it, and opening some providers, installs signal handlers that exit the process. Linking
 * to it would run that code before main, where nothing could undo it. */
#pragma once

#include <parcel/parcel.h>
#include <rdma/fabric.h>

extern struct ofi_library {
    uint32_t version; /* 0 until it is loaded */
    int (*getinfo)(uint32_t version, const char *node, const char *service, uint64_t flags,
                   const struct fi_info *hints, struct fi_info **info);
    struct fi_info *(*dupinfo)(const struct fi_info *info);
    void (*freeinfo)(struct fi_info *info);
    int (*fabric)(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context);
    const char *(*strerror)(int code);
} ofi_library;

/* Brackets all set-up, one thread at a time. Leaving puts the process's signal handlers back, and
 * must follow a successful entry. The functions stay valid afterwards. */
int ofi_library_enter(const char *provider, size_t peers, parcel_error *error);
void ofi_library_leave(void);
/* Stops asking rxm for a shared receive queue, which some devices lack. False if none was asked
 * for. Only between the two above. */
bool ofi_library_forgo_sharing(void);

/* variables.c: environment variables that last for one set-up, since some things can be asked of
 * libfabric in no other way. One thread at a time may use these. */
void variables_begin(void);
/* Adds "NAME=value", which must never be freed, unless the user has set NAME. Returns whether. */
bool variables_suggest(const char *assignment);
void variables_end(void);
