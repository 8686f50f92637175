/* dlopen alone would use libparcel's run path, and not the program's. */
#include "base/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FLAGS = RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE };

/* These are left to dlopen, which asks the system's cache first. */
static bool is_of_system(const char *directory)
{
    return strncmp(directory, "/lib", strlen("/lib")) == 0 ||
           strncmp(directory, "/usr/lib", strlen("/usr/lib")) == 0;
}

static void *load_from(const char *directory, const char *name)
{
    char path[PATH_MAX];
    return directory[0] && snprintf(path, sizeof path, "%s/%s", directory, name) < PATH_MAX
               ? dlopen(path, FLAGS)
               : NULL;
}

static void *load_as_the_program_would(const char *name)
{
    Dl_serinfo sizes;
    void *handle = NULL;
    void *program = dlopen(NULL, RTLD_LAZY);
    Dl_serinfo *search = program && dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes) == 0
                             ? malloc(sizes.dls_size)
                             : NULL;
    if (search && dlinfo(program, RTLD_DI_SERINFOSIZE, search) == 0 &&
        dlinfo(program, RTLD_DI_SERINFO, search) == 0) {
        const Dl_serpath *paths = search->dls_serpath;
        unsigned count = search->dls_cnt;
        while (count > 0 && is_of_system(paths[count - 1].dls_name))
            count--;
        for (unsigned i = 0; i < count && !handle; i++)
            handle = load_from(paths[i].dls_name, name);
    }
    free(search);
    if (program)
        dlclose(program);
    return handle;
}

static void *load(const char *name, const char *directory)
{
    void *handle = dlopen(name, FLAGS | RTLD_NOLOAD);
    if (!handle)
        handle = load_as_the_program_would(name);
    if (!handle && !is_of_system(directory))
        handle = load_from(directory, name);
    return handle ? handle : dlopen(name, FLAGS);
}

static void *find(void *handle, const char *name)
{
    char plain[64];
    const char *version = strchr(name, '@');
    snprintf(plain, sizeof plain, "%.*s", (int)strcspn(name, "@"), name);
    return version ? dlvsym(handle, plain, version + 1) : dlsym(handle, name);
}

bool library_load_functions(const char *name, const char *directory,
                            const struct library_function *wanted, size_t count)
{
    void *handle = load(name, directory);
    void *function = handle;
    for (size_t i = 0; function && i < count; i++) {
        function = find(handle, wanted[i].name);
        memcpy(wanted[i].pointer, &function, sizeof function);
    }
    return function != NULL;
}
