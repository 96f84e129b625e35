/* NumPy's .npy format, versions 1 to 3. */
#pragma once

#include "client/files/source.h"
#include "common/tensor.h"

#define NPY_HEADER_MAX (1 * MIB)

struct npy_header {
    struct tensor_meta meta; /* strings have DTYPE_STRING, and the size of their padded items */
    char kind;               /* NumPy's letter; 'S' and 'U' are strings */
    uint64_t item_size;
    bool is_swapped; /* not in this machine's byte order */
    bool is_fortran;
};

bool npy_has_magic(struct bytes start);

/* Reads up to the data. Where the file's size is known, it checks that too. */
bool npy_read_header(struct source *source, struct npy_header *header, struct error *error);

/* Fills `meta.bytes` bytes, in C order and this machine's byte order, and expects the end. */
bool npy_read_data(struct source *source, const struct npy_header *header, void *into,
                   struct error *error);

/* What goes before the data of an array in C order. `type` is NumPy's kind and size, as "f4". */
struct npy_preamble {
    char data[1024];
    size_t size;
};
struct npy_preamble npy_preamble(const char *type, const struct tensor_meta *meta);
