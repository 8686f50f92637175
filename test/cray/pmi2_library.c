/* Stands in for HPE Cray's libpmi2. Its keys are files in $TEST_DIRECTORY, and $TEST_SIZE is the
 * size of the job. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int PMI2_Init(int *is_spawned, int *size, int *rank, int *application);
int PMI2_KVS_Put(const char *key, const char *value);
int PMI2_KVS_Fence(void);
int PMI2_KVS_Get(const char *job, int source, const char *key, char *value, int most, int *length);
int PMI2_Finalize(void);

static int own_rank, ranks, fences;

static int number_in(const char *name)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : -1;
}

static const char *path_of(const char *key)
{
    static char path[1024];
    snprintf(path, sizeof path, "%s/%s", getenv("TEST_DIRECTORY"), key);
    return path;
}

int PMI2_Init(int *is_spawned, int *size, int *rank, int *application)
{
    *is_spawned = *application = 0;
    *size = ranks = number_in("TEST_SIZE");
    *rank = own_rank = number_in("PALS_RANKID");
    return ranks < 0;
}

int PMI2_KVS_Put(const char *key, const char *value)
{
    return symlink(value, path_of(key));
}

int PMI2_KVS_Get(const char *job, int source, const char *key, char *value, int most, int *length)
{
    (void)job, (void)source;
    memset(value, 0, (size_t)most);
    *length = (int)readlink(path_of(key), value, (size_t)most - 1);
    return *length < 0;
}

int PMI2_KVS_Fence(void)
{
    char key[64];
    char value[8];
    snprintf(key, sizeof key, "fence-%d-%d", ++fences, own_rank);
    int result = PMI2_KVS_Put(key, "here");
    for (int rank = 0; rank < ranks; rank++) {
        snprintf(key, sizeof key, "fence-%d-%d", fences, rank);
        while (PMI2_KVS_Get(NULL, 0, key, value, sizeof value, &(int){0}) != 0)
            usleep(1000);
    }
    return result;
}

int PMI2_Finalize(void)
{
    return 0;
}
