/* Writes and checks cards. */
#include "wire/card.h"

#include "base/error.h"

#include <string.h>

size_t wire_write_card(unsigned char *bytes, const struct wire_card *card,
                       const struct wire_name *names)
{
    size_t size = sizeof *card;
    if (bytes)
        memcpy(bytes, card, sizeof *card);
    for (unsigned index = 0; index < 2U * card->lanes; index++) {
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

struct wire_name wire_card_name(const unsigned char *names, unsigned index)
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

static bool is_sound(const struct wire_card *card)
{
    return card->lanes > 0 && card->channels > 0 && card->packet_size >= WIRE_MIN_PACKET &&
           card->window_log2 >= WIRE_MIN_WINDOW_LOG2 && card->window_log2 <= WIRE_MAX_WINDOW_LOG2 &&
           card->max_parcel < UINT64_C(1) << 56 && card->fabric[WIRE_FABRIC_SIZE - 1] == '\0';
}

int wire_parse_card(const unsigned char *bytes, size_t size, const struct wire_card *ours,
                    struct wire_card *card, parcel_error *error)
{
    *card = (struct wire_card){0};
    memcpy(card, bytes, min_u64(size, sizeof *card));
    if (card->magic == WIRE_CARD_MAGIC && card->version != WIRE_VERSION)
        return fail(error, PARCEL_EJOB, "speaks wire version %u, but this port speaks version %d",
                    card->version, WIRE_VERSION);
    if (card->magic != WIRE_CARD_MAGIC || size < sizeof *card || !is_sound(card) ||
        !names_fill(bytes + sizeof *card, size - sizeof *card, 2U * card->lanes))
        return fail(error, PARCEL_EJOB, "sent a malformed address");
    if (wire_cards_are_near(card, ours) ||
        (card->fabric[0] && strcmp(card->fabric, ours->fabric) == 0))
        return 0;
    if (!card->fabric[0] && !ours->fabric[0])
        return fail(error, PARCEL_EJOB,
                    "is on another host or of another user, which provider local cannot reach");
    return fail(error, PARCEL_EJOB, "uses provider %s, but this port uses %s",
                card->fabric[0] ? card->fabric : "local", ours->fabric[0] ? ours->fabric : "local");
}
