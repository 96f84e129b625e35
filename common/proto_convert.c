#include "common/proto_convert.h"

#include <stdlib.h>

bool meta_from_proto(const Pb__Meta *message, struct tensor_meta *meta, struct error *error)
{
    if (!message)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the dtype and shape are missing");
    if (!tensor_meta_init(meta, message->dtype, message->dims, message->n_dims, message->bytes,
                          error))
        return false;
    meta->dead = message->dead;
    meta->bytes = message->bytes;
    return tensor_meta_check(meta, error);
}

Pb__Meta meta_to_proto(const struct tensor_meta *meta)
{
    Pb__Meta message = PB__META__INIT;
    message.dtype = meta->dtype;
    message.n_dims = meta->rank;
    message.dims = (uint64_t *)meta->dims;
    message.dead = meta->dead;
    message.bytes = meta->bytes;
    return message;
}

struct range_list *ranges_from_proto(Pb__Range *const *messages, size_t count, region_finder *find,
                                     void *context, struct error *error)
{
    size_t indexes = 0;
    for (size_t i = 0; i < count; i++)
        indexes += messages[i]->n_indexes;
    struct range_list *list = range_list_new(count, indexes, error);

    for (size_t i = 0; list && i < count; i++) {
        const Pb__Range *message = messages[i];
        struct range range = {
            .offset = message->offset,
            .length = message->length,
            .count = message->n_indexes ? message->n_indexes : MAX(message->count, 1),
            .stride = message->stride,
            .indexes = message->n_indexes ? message->indexes : NULL,
        };
        uint64_t limit = INT64_MAX;
        if ((find && range.length &&
             !find(context, message->region, &range.memory, &limit, error)) ||
            !range_list_add(list, &range, limit, error)) {
            free(list);
            return NULL;
        }
    }
    return list;
}

Pb__Range **ranges_to_proto(const struct range_list *list, struct arena *arena)
{
    Pb__Range **pointers = arena_allocate(arena, list->count * sizeof(Pb__Range *));
    Pb__Range *messages = arena_allocate(arena, list->count * sizeof(*messages));
    if (!pointers || !messages)
        return NULL;
    for (size_t i = 0; i < list->count; i++) {
        const struct range *range = &list->ranges[i];
        Pb__Range *message = pointers[i] = &messages[i];
        pb__range__init(message);
        message->offset = range->offset;
        message->length = range->length;
        message->stride = range->stride;
        if (range->indexes) {
            message->n_indexes = range->count;
            message->indexes = (uint32_t *)range->indexes;
        } else if (range->count > 1) {
            message->count = range->count;
        }
    }
    return pointers;
}
