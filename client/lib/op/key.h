/* What an operation is about: a key at a peer, and with a publication number a reference. */
#pragma once

#include "common/util.h"

/* NULL reads as empty. */
struct op_key {
    const char *peer;
    const char *space;
    const char *name;
    int64_t step;
    uint64_t boot;
    uint64_t publication;
};

static inline size_t op_key_size(const struct op_key *key)
{
    return bytes_of_string(key->peer).size + bytes_of_string(key->space).size +
           bytes_of_string(key->name).size + 3;
}

/* Copies the strings to `text`, which has room for op_key_size bytes. */
static inline struct op_key op_key_copy(const struct op_key *key, char *text)
{
    struct op_key copy = *key;
    const char **strings[] = {&copy.peer, &copy.space, &copy.name};
    for (size_t i = 0; i < ARRAY_SIZE(strings); i++) {
        const char *original = *strings[i];
        *strings[i] = text;
        text = stpcpy(text, original ? original : "") + 1;
    }
    return copy;
}
