#include "common/callstack/pickler.h"

#include "common/text.h"

#include <endian.h>
#include <stdlib.h>

#define FIRST_CAPACITY 256

void pickler_append(struct pickler *pickler, struct bytes raw)
{
    if (pickler->failed || raw.size == 0)
        return;
    if (raw.size > pickler->capacity - pickler->size) {
        size_t capacity = MAX(2 * (pickler->size + raw.size), FIRST_CAPACITY);
        uint8_t *data = realloc(pickler->data, capacity);
        if (!data) {
            pickler->failed = true;
            return;
        }
        pickler->data = data;
        pickler->capacity = capacity;
    }
    memcpy(pickler->data + pickler->size, raw.data, raw.size);
    pickler->size += raw.size;
}

void pickler_opcode(struct pickler *pickler, enum pickle_opcode opcode)
{
    uint8_t byte = opcode;
    pickler_append(pickler, (struct bytes){&byte, 1});
}

static void append_number(struct pickler *pickler, uint64_t value, size_t width)
{
    uint64_t little_endian = htole64(value);
    pickler_append(pickler, (struct bytes){(const uint8_t *)&little_endian, width});
}

static void append_with_argument(struct pickler *pickler, enum pickle_opcode opcode,
                                 uint64_t argument, size_t width)
{
    pickler_opcode(pickler, opcode);
    append_number(pickler, argument, width);
}

void pickler_integer(struct pickler *pickler, int64_t value)
{
    if (value >= 0 && value <= UINT8_MAX) {
        append_with_argument(pickler, PICKLE_BININT1, (uint64_t)value, 1);
    } else if (value >= 0 && value <= UINT16_MAX) {
        append_with_argument(pickler, PICKLE_BININT2, (uint64_t)value, 2);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        append_with_argument(pickler, PICKLE_BININT, (uint64_t)value, 4);
    } else {
        append_with_argument(pickler, PICKLE_LONG1, sizeof(value), 1);
        append_number(pickler, (uint64_t)value, sizeof(value));
    }
}

void pickler_string(struct pickler *pickler, struct bytes text)
{
    append_with_argument(pickler, PICKLE_BINUNICODE, text.size, 4);
    size_t at = pickler->size;
    pickler_append(pickler, text);
    while (!pickler->failed && at < pickler->size) {
        size_t valid = utf8_sequence_size((struct bytes){pickler->data + at, pickler->size - at});
        if (valid == 0)
            pickler->data[at] = '?';
        at += MAX(valid, 1);
    }
}

static void append_memo_id(struct pickler *pickler, enum pickle_opcode narrow,
                           enum pickle_opcode wide, uint32_t id)
{
    bool is_narrow = id <= UINT8_MAX;
    append_with_argument(pickler, is_narrow ? narrow : wide, id, is_narrow ? 1 : 4);
}

uint32_t pickler_remember(struct pickler *pickler)
{
    append_memo_id(pickler, PICKLE_BINPUT, PICKLE_LONG_BINPUT, pickler->memo_count);
    return pickler->memo_count++;
}

void pickler_recall(struct pickler *pickler, uint32_t id)
{
    append_memo_id(pickler, PICKLE_BINGET, PICKLE_LONG_BINGET, id);
}
