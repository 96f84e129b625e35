/* From slices of a row-major tensor to byte ranges. Any thread. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

/* All zeros is empty. Its owner frees `items`. */
struct range_array {
    struct tensord_range *items;
    size_t count;
    size_t capacity;
};

/* Appends the ranges of a slice of `tensor`, a valid one that lies at its `offset`. Gives the
 * slice's size, and its shape unless `dims` is NULL. */
bool slice_select(const struct tensord_tensor *tensor, const struct tensord_slice *slices,
                  size_t count, struct range_array *ranges, uint64_t *dims, uint64_t *bytes,
                  struct error *error);
