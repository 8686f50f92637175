/* The key-value service's client. It may be started before the server.
 *
 *     kv-client ADDRESS put KEY VALUE | get KEY | quit */
#include "protocol.h"

#include <parcel/parcel.h>
#include <string.h>

static bool parse(int count, char **words, parcel_message *request, parcel_chunk *value)
{
    if (count == 3 && strcmp(words[0], "put") == 0) {
        *value = (parcel_chunk){.data = words[2], .size = strlen(words[2])};
        *request = (parcel_message){.action = KV_PUT, .chunks = value, .chunk_count = 1};
    } else if (count == 2 && strcmp(words[0], "get") == 0) {
        request->action = KV_GET;
    } else {
        request->action = KV_QUIT;
        return count == 1 && strcmp(words[0], "quit") == 0;
    }
    request->body = words[1];
    request->body_size = strlen(words[1]);
    return true;
}

int main(int argc, char **argv)
{
    parcel_error error = {.text = "usage: kv-client ADDRESS put KEY VALUE | get KEY | quit"};
    parcel_message request = {0};
    parcel_chunk value;
    parcel *reply = NULL;
    parcel_port *port = parcel_create();
    bool succeeded = argc > 2 && parse(argc - 2, argv + 2, &request, &value) &&
                     parcel_start(port, KV_PATIENCE_MS, &error) == 0 &&
                     parcel_connect(port, argv[1], 0, &request.to, KV_PATIENCE_MS, &error) == 0 &&
                     parcel_call_wait(port, &request, &reply, KV_PATIENCE_MS, &error) == 0;
    if (!succeeded)
        fprintf(stderr, "%s\n", error.text);
    if (succeeded && parcel_chunk_count(reply) == 1)
        printf("%.*s\n", (int)parcel_chunks(reply)->size, (const char *)parcel_chunks(reply)->data);
    parcel_release(reply);
    parcel_close(port, KV_PATIENCE_MS, NULL);
    return !succeeded;
}
