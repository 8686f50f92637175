/* Writes and parses the store's frames. */
#include "job/store/protocol.h"

#include <string.h>
#include <sys/socket.h>

bool store_write_frame(struct bytes *out, const struct store_frame *frame)
{
    const char *key = frame->key ? frame->key : "";
    struct store_header header = frame->header;
    header.key_size = (uint16_t)strlen(key);
    header.value_size = (uint32_t)frame->size;
    return bytes_reserve(out, store_frame_size(&header)) &&
           bytes_append(out, &header, sizeof header) &&
           bytes_append(out, key, header.key_size + 1U) &&
           bytes_append(out, frame->value, frame->size) && bytes_append(out, "", 1);
}

struct store_frame store_error_frame(enum store_op op, uint32_t tag, const parcel_error *error)
{
    return (struct store_frame){{.op = (uint8_t)op, .tag = tag, .status = error->code},
                                NULL,
                                error->text,
                                strlen(error->text)};
}

enum store_parsing store_parse_frame(const struct bytes *in, size_t most, struct store_frame *frame)
{
    struct store_header *header = &frame->header;
    if (in->size < sizeof *header)
        return STORE_PARTIAL;
    memcpy(header, in->data, sizeof *header);
    if (header->op == 0 || header->op >= STORE_OPS || header->key_size > PARCEL_STORE_MAX_KEY ||
        header->value_size > most)
        return STORE_MALFORMED;
    if (in->size < store_frame_size(header))
        return STORE_PARTIAL;
    frame->key = (const char *)in->data + sizeof *header;
    frame->value = frame->key + header->key_size + 1;
    frame->size = header->value_size;
    bool is_terminated = strnlen(frame->key, header->key_size + 1U) == header->key_size &&
                         in->data[store_frame_size(header) - 1] == '\0';
    return is_terminated ? STORE_WHOLE : STORE_MALFORMED;
}

struct handshake_setup store_handshake(struct credentials *credentials, int family, bool is_client)
{
    static const struct {
        struct store_header header;
        char key[1], value[1];
    } hello = {.header = {.op = STORE_HELLO, .tag = STORE_VERSION, .number = STORE_MAGIC}};
    return (struct handshake_setup){.preamble = &hello,
                                    .preamble_size = store_frame_size(&hello.header),
                                    .credentials[KEY_OF_JOB] = credentials,
                                    .is_client = is_client,
                                    .kind = KEY_OF_JOB,
                                    .is_on_host = family == AF_UNIX,
                                    .checks_user[KEY_OF_JOB] = true};
}
