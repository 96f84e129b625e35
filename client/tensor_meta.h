/* From the library's description of a tensor to the one that common/ works on. */
#pragma once

#include "client/lib/tensord.h"
#include "common/tensor.h"

static inline struct tensor_meta meta_of_tensor(const struct tensord_tensor *tensor)
{
    struct tensor_meta meta = {.dtype = tensor->dtype, .bytes = tensor->bytes};
    for (; meta.rank < MIN(tensor->rank, TENSOR_DIMS_MAX); meta.rank++)
        meta.dims[meta.rank] = tensor->dims[meta.rank];
    return meta;
}
