/* The kinds of file that put reads and get writes. */
#pragma once

#include "common/error.h"

enum format {
    FORMAT_UNKNOWN,
    FORMAT_NPY,
    FORMAT_SAFETENSORS,
    FORMAT_SHARDS,
    FORMAT_RAW,
};

/* What a name promises. A folder, or a name that ends in a slash, is FORMAT_SHARDS. */
enum format format_of_path(const char *path);

bool format_parse(const char *name, enum format *format, struct error *error);

/* In any letter case. */
bool has_suffix(const char *text, const char *suffix);

/* "2,3", "2x3", "(2, 3)" or "[2 3]"; a scalar is "" or "()". `dims` holds TENSOR_DIMS_MAX. */
bool shape_parse(const char *text, uint64_t *dims, size_t *rank, struct error *error);
