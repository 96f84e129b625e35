/* Element types, by TensorFlow's numbers, with their names in other formats. */
#pragma once

#include "common/util.h"

#define DTYPE_NONE 0
#define DTYPE_UINT8 4
#define DTYPE_STRING 7

/* Types that only DLPack has are numbered from here, clear of TensorFlow's: base + DLPack code. */
#define DTYPE_EXTENDED_BASE 1000

#define DLPACK_NONE (-1)

struct dtype {
    uint32_t id;
    const char *name;
    unsigned bits;           /* per element; below 8 they are packed; 0 for serialised content */
    int dlpack_code;         /* or DLPACK_NONE */
    const char *numpy;       /* kind and size, as "f4"; or NULL */
    const char *safetensors; /* or NULL */
};

/* Each returns NULL for a type that does not exist. */
const struct dtype *dtype_by_id(uint32_t id);
const struct dtype *dtype_by_name(const char *name); /* also "half", "float", "double" */
const struct dtype *dtype_by_numpy(const char *kind_and_size);
const struct dtype *dtype_by_safetensors(const char *name);
const struct dtype *dtype_by_dlpack(int code, unsigned bits);

/* For listing them all: NULL past the last. */
const struct dtype *dtype_at(size_t position);
