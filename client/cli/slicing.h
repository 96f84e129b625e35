/* Slices as people type them in Python: "0:2,:,-4:", "...,8:". */
#pragma once

#include "client/lib/tensord.h"
#include "common/tensor.h"

struct slicing {
    struct {
        int64_t start; /* a negative end counts from the dimension's size */
        int64_t stop;
        bool has_stop;
    } spans[TENSOR_DIMS_MAX];
    size_t count;
    size_t leading; /* how many spans stand before "..."; the others end at the last dimension */
};

bool slicing_parse(const char *text, struct slicing *slicing, struct error *error);

/* Fills in `slicing->count` slices. An end outside the tensor is refused, and not clipped. */
bool slicing_resolve(const struct slicing *slicing, const struct tensord_tensor *tensor,
                     struct tensord_slice *slices, struct error *error);
