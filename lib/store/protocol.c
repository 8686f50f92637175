/* Writes, parses and moves the store's frames. */
#include "store/protocol.h"

#include <errno.h>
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

static bool is_passing(int cause)
{
    return cause == EAGAIN || cause == EINTR;
}

bool store_receive_some(int socket, struct bytes *in, size_t most)
{
    /* The buffer grows with what has come, and never by what a header claims. */
    size_t wanted = min_u64(max_u64(in->size, 4 * KIB), most);
    unsigned char *end = bytes_reserve(in, wanted);
    ssize_t got = end ? recv(socket, end, wanted, MSG_DONTWAIT) : 0;
    if (got > 0)
        in->size += (size_t)got;
    return got > 0 || (got < 0 && is_passing(errno));
}

bool store_send_some(int socket, struct bytes *out)
{
    ssize_t sent = out->size ? send(socket, out->data, out->size, MSG_NOSIGNAL | MSG_DONTWAIT) : 0;
    if (sent > 0)
        bytes_consume(out, (size_t)sent);
    return sent >= 0 || is_passing(errno);
}
