#include "client/lib/tensor/item.h"

#include <inttypes.h>

bool item_describe(const struct tensord_item *item, struct tensor_meta *meta, struct error *error)
{
    if (item->rank && !item->dims)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the rank is %" PRIu32 " but dims is NULL",
                         item->rank);
    if (!tensor_meta_init(meta, item->dtype, item->dims, item->rank, item->bytes, error))
        return false;
    if (item->bytes)
        meta->bytes = item->bytes;
    return tensor_meta_check(meta, error);
}
