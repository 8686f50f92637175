/* Writes and checks address records. */
#include "wire/address.h"

#include "base/error.h"

#include <string.h>

size_t wire_write_address(unsigned char *bytes, const struct wire_address *record,
                          const struct wire_name *names)
{
    size_t size = sizeof *record;
    if (bytes)
        memcpy(bytes, record, sizeof *record);
    for (unsigned index = 0; index < 2U * record->lanes; index++) {
        uint16_t length = (uint16_t)names[index].size;
        if (bytes)
            memcpy(bytes + size, &length, sizeof length);
        if (bytes && length > 0)
            memcpy(bytes + size + sizeof length, names[index].bytes, length);
        size += sizeof length + length;
    }
    return size;
}

static struct wire_name name_at(const unsigned char *at)
{
    uint16_t length;
    memcpy(&length, at, sizeof length);
    return (struct wire_name){at + sizeof length, length};
}

struct wire_name wire_address_name(const unsigned char *names, unsigned index)
{
    struct wire_name name = name_at(names);
    while (index-- > 0)
        name = name_at(name.bytes + name.size);
    return name;
}

static bool names_fill(const unsigned char *at, size_t left, unsigned count)
{
    for (; count > 0; count--) {
        if (left < sizeof(uint16_t) || left - sizeof(uint16_t) < name_at(at).size)
            return false;
        size_t step = sizeof(uint16_t) + name_at(at).size;
        at += step;
        left -= step;
    }
    return left == 0;
}

static bool is_sound(const struct wire_address *record)
{
    return record->lanes > 0 && record->channels > 0 && record->packet_size >= WIRE_MIN_PACKET &&
           record->window_log2 >= WIRE_MIN_WINDOW_LOG2 &&
           record->window_log2 <= WIRE_MAX_WINDOW_LOG2 && record->max_parcel < UINT64_C(1) << 56 &&
           record->fabric[WIRE_FABRIC_SIZE - 1] == '\0';
}

int wire_parse_address(const unsigned char *bytes, size_t size, const struct wire_address *ours,
                       struct wire_address *record, parcel_error *error)
{
    *record = (struct wire_address){0};
    memcpy(record, bytes, min_u64(size, sizeof *record));
    if (record->magic == WIRE_ADDRESS_MAGIC && record->version != WIRE_VERSION)
        return fail(error, PARCEL_EJOB, "speaks wire version %u, but this port speaks version %d",
                    record->version, WIRE_VERSION);
    if (record->magic != WIRE_ADDRESS_MAGIC || size < sizeof *record || !is_sound(record) ||
        !names_fill(bytes + sizeof *record, size - sizeof *record, 2U * record->lanes))
        return fail(error, PARCEL_EJOB, "sent a malformed address");
    if (wire_addresses_are_near(record, ours) ||
        (record->fabric[0] && strcmp(record->fabric, ours->fabric) == 0))
        return 0;
    if (!record->fabric[0] && !ours->fabric[0])
        return fail(error, PARCEL_EJOB,
                    "is on another host or of another user, which provider local cannot reach");
    return fail(error, PARCEL_EJOB, "uses provider %s, but this port uses %s",
                record->fabric[0] ? record->fabric : "local",
                ours->fabric[0] ? ours->fabric : "local");
}
