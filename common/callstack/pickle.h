/* Reads the pickles of PyTorch's debug records as plain data. It runs nothing and never recurses.
 * A tuple is made from finished values and a list holds only integers, so there are no cycles. */
#pragma once

#include "common/arena.h"
#include "common/error.h"

#define PICKLE_DEPTH_MAX 16384
#define PICKLE_MEMORY_MAX (512 * MIB)

enum value_type {
    VALUE_NONE,
    VALUE_INTEGER,
    VALUE_STRING,
    VALUE_TUPLE,
    VALUE_INT_LIST,
    /* These are never part of a result. */
    VALUE_MARK,
    VALUE_GLOBAL,
    VALUE_OPEN_LIST,
    VALUE_LIST_ARGUMENT,
};

struct value {
    uint8_t type;
    uint16_t depth;
    uint32_t size; /* bytes of a string; items of a tuple or list */
    union {
        int64_t integer;
        const uint8_t *text;       /* in the input */
        struct sequence *sequence; /* the same for every use of a shared tuple */
    };
};

struct sequence {
    /* The caller's, and at first zero: what it made of this tuple, so that it does that once. */
    const void *decoded;
    int decoded_as;
    struct value items[];
};

static inline bool value_is_tuple(const struct value *value, size_t size)
{
    return value->type == VALUE_TUPLE && value->size == size;
}

static inline struct bytes value_text(const struct value *string)
{
    return (struct bytes){string->text, string->size};
}

/* The result points into `input` and `arena`, whose budget bounds all the memory used. */
bool pickle_read(struct bytes input, struct arena *arena, struct value *result,
                 struct error *error);
