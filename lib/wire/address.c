/* Writes and checks address records. */
#include "wire/address.h"

#include "base/error.h"

#include <string.h>

static bool append_16_bits(struct bytes *record, size_t number)
{
    return bytes_append(record, &(uint16_t){(uint16_t)number}, sizeof(uint16_t));
}

bool wire_append_field(struct bytes *record, enum wire_field type, const void *value, size_t size)
{
    return append_16_bits(record, type) && append_16_bits(record, size) &&
           bytes_append(record, value, size);
}

bool wire_append_names(struct bytes *record, enum wire_field type, const struct wire_name *names,
                       size_t count)
{
    struct bytes list = {0};
    bool fits = true;
    for (size_t i = 0; i < count && fits; i++)
        fits = append_16_bits(&list, names[i].size) &&
               bytes_append(&list, names[i].bytes, names[i].size);
    fits = fits && wire_append_field(record, type, list.data, list.size);
    bytes_clear(&list);
    return fits;
}

/* These two take something from the front of `rest`. False if it is not all there. */
static bool take_16_bits(struct wire_name *rest, uint16_t *number)
{
    if (rest->size < sizeof *number)
        return false;
    memcpy(number, rest->bytes, sizeof *number);
    *rest = (struct wire_name){rest->bytes + sizeof *number, rest->size - sizeof *number};
    return true;
}

static bool take_counted(struct wire_name *rest, struct wire_name *taken)
{
    uint16_t length = 0;
    if (!take_16_bits(rest, &length) || length > rest->size)
        return false;
    *taken = (struct wire_name){rest->bytes, length};
    *rest = (struct wire_name){rest->bytes + length, rest->size - length};
    return true;
}

/* False if the fields do not fill the record exactly. */
static bool find_field(const unsigned char *bytes, size_t size, enum wire_field wanted,
                       struct wire_name *found)
{
    struct wire_name rest = {bytes + sizeof(struct wire_address),
                             size - sizeof(struct wire_address)};
    *found = (struct wire_name){bytes, 0};
    while (rest.size > 0) {
        uint16_t type = 0;
        struct wire_name value;
        if (!take_16_bits(&rest, &type) || !take_counted(&rest, &value))
            return false;
        if (type == wanted)
            *found = value;
    }
    return true;
}

struct wire_name wire_address_field(const unsigned char *bytes, size_t size, enum wire_field type)
{
    struct wire_name field = {bytes, 0};
    if (size >= sizeof(struct wire_address))
        find_field(bytes, size, type, &field);
    return field;
}

struct wire_name wire_address_name(const unsigned char *names, unsigned lane)
{
    struct wire_name rest = {names, SIZE_MAX};
    struct wire_name name = {0};
    for (unsigned index = 0; index <= lane; index++)
        take_counted(&rest, &name);
    return name;
}

static bool has_names(const unsigned char *bytes, size_t size, enum wire_field type, unsigned lanes)
{
    struct wire_name rest;
    bool is_whole = find_field(bytes, size, type, &rest);
    for (; is_whole && lanes > 0; lanes--)
        is_whole = take_counted(&rest, &(struct wire_name){0});
    return is_whole;
}

static bool is_sound(const struct wire_address *record)
{
    return record->lanes > 0 && record->channels > 0 && record->packet_size >= WIRE_MIN_PACKET &&
           record->window_log2 >= WIRE_MIN_WINDOW_LOG2 &&
           record->window_log2 <= WIRE_MAX_WINDOW_LOG2 &&
           record->max_parcel >= WIRE_MIN_MAX_PARCEL && record->max_parcel < UINT64_C(1) << 56 &&
           record->fabric[WIRE_FABRIC_SIZE - 1] == '\0';
}

int wire_refuse_version(unsigned version, parcel_error *error)
{
    return fail(error, PARCEL_EJOB, "speaks wire version %u, but this port speaks version %d",
                version, WIRE_VERSION);
}

static int refuse_provider(const struct wire_address *record, const struct wire_address *ours,
                           parcel_error *error)
{
    if (!record->fabric[0] && !ours->fabric[0])
        return fail(error, PARCEL_EJOB,
                    "is on another host or of another user, which provider local cannot reach");
    return fail(error, PARCEL_EJOB, "uses provider %s, but this port uses %s",
                record->fabric[0] ? record->fabric : "local",
                ours->fabric[0] ? ours->fabric : "local");
}

int wire_parse_address(const unsigned char *bytes, size_t size, const struct wire_address *ours,
                       struct wire_address *record, parcel_error *error)
{
    *record = (struct wire_address){0};
    memcpy(record, bytes, min_u64(size, sizeof *record));
    if (record->magic == WIRE_ADDRESS_MAGIC && record->version != WIRE_VERSION)
        return wire_refuse_version(record->version, error);
    if (record->magic == WIRE_ADDRESS_MAGIC && size >= sizeof *record && is_sound(record)) {
        bool is_near = wire_addresses_are_near(record, ours);
        if ((record->features ^ ours->features) & WIRE_ENCRYPTS)
            return fail(error, PARCEL_EJOB, "%s",
                        ours->features & WIRE_ENCRYPTS
                            ? "does not encrypt, and this port has encrypt=on"
                            : "has encrypt=on, and this port does not encrypt");
        if (!is_near && !(record->fabric[0] && strcmp(record->fabric, ours->fabric) == 0))
            return refuse_provider(record, ours, error);
        if (has_names(bytes, size, is_near ? WIRE_FIELD_LOCAL_NAMES : WIRE_FIELD_FABRIC_NAMES,
                      record->lanes))
            return 0;
    }
    return fail(error, PARCEL_EJOB, "sent a malformed address");
}
