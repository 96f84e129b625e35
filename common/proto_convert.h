/* Between proto/tensor.proto's messages and our own types. */
#pragma once

#include "common/arena.h"
#include "common/ranges.h"
#include "common/tensor.h"
#include "proto/tensor.pb-c.h"

static inline struct bytes bytes_from_proto(ProtobufCBinaryData field)
{
    return (struct bytes){field.data, field.len};
}

static inline ProtobufCBinaryData bytes_to_proto(struct bytes value)
{
    return (ProtobufCBinaryData){value.size, (uint8_t *)value.data};
}

/* Refuses what tensor_meta_check refuses, and a NULL message. */
bool meta_from_proto(const Pb__Meta *message, struct tensor_meta *meta, struct error *error);

/* The result points into `meta`. */
Pb__Meta meta_to_proto(const struct tensor_meta *meta);

/* Gives a region's memory and size, or fails. */
typedef bool region_finder(void *context, uint32_t region, void **memory, uint64_t *size,
                           struct error *error);

/* With no `find`, the list is a selection. The caller frees it. */
struct range_list *ranges_from_proto(Pb__Range *const *messages, size_t count, region_finder *find,
                                     void *context, struct error *error);

/* `list->count` messages with region 0, which point into `list`. NULL if the arena runs out. */
Pb__Range **ranges_to_proto(const struct range_list *list, struct arena *arena);
