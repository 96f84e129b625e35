/* Writes pickle opcodes to a growing buffer, in the forms that PyTorch's reader accepts. */
#pragma once

#include "common/callstack/opcodes.h"
#include "common/util.h"

/* All zeros is an empty one. The owner frees `data`. */
struct pickler {
    uint8_t *data;
    size_t size;
    size_t capacity;
    uint32_t memo_count;
    bool failed; /* memory ran out; later writes do nothing */
};

static inline struct bytes pickler_bytes(const struct pickler *pickler)
{
    return (struct bytes){pickler->data, pickler->size};
}

void pickler_append(struct pickler *pickler, struct bytes raw);
void pickler_opcode(struct pickler *pickler, enum pickle_opcode opcode);
void pickler_integer(struct pickler *pickler, int64_t value);

/* Python refuses invalid UTF-8, so each stray byte becomes '?', which keeps offsets right. */
void pickler_string(struct pickler *pickler, struct bytes text);

/* Memoises the value just written, and returns the id for pickler_recall. */
uint32_t pickler_remember(struct pickler *pickler);
void pickler_recall(struct pickler *pickler, uint32_t id);
