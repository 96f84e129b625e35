/* Shapes as people type them. */
#pragma once

#include "common/error.h"

/* "2,3", "2x3", "(2, 3)" or "[2 3]"; a scalar is "" or "()". `dims` holds TENSOR_DIMS_MAX. */
bool shape_parse(const char *text, uint64_t *dims, size_t *rank, struct error *error);
