/* From slices of a row-major tensor to byte ranges. Any thread. */
#pragma once

#include "client/lib/tensord.h"
#include "common/tensor.h"

/* All zeros is empty. Its owner frees `items`. */
struct range_array {
    struct tensord_range *items;
    size_t count;
    size_t capacity;
};

bool range_array_append(struct range_array *ranges, struct tensord_range range,
                        struct error *error);

/* The elements of a slice, along each of a tensor's dimensions. */
struct box {
    uint64_t starts[TENSOR_DIMS_MAX];
    uint64_t extents[TENSOR_DIMS_MAX];
};

/* Checks slices of `tensor`, which must be valid itself. */
bool slice_box(const struct tensord_tensor *tensor, const struct tensord_slice *slices,
               size_t count, struct box *box, struct error *error);

/* Appends the ranges of a box of `tensor`, which lies at its `offset`, and gives their size. */
bool box_select(const struct tensord_tensor *tensor, const struct box *box,
                struct range_array *ranges, uint64_t *bytes, struct error *error);
