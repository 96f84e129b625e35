#include "client/lib/memory/layout.h"

#include "client/lib/base/api.h"
#include "client/lib/memory/spans.h"

#include <inttypes.h>
#include <stdlib.h>

static bool append(struct layout *layout, struct segment segment, struct error *error)
{
    uint64_t bytes = segment_bytes(&segment);
    if (bytes > INT64_MAX / 2 - MAX(layout->bytes, layout->stage_bytes))
        return error_set(error, STATUS_OUT_OF_RANGE, "the ranges' sizes overflow");
    if (!layout->count) {
        layout->segments = &layout->first;
    } else if (layout->count >= layout->capacity) {
        struct segment *segments = layout->capacity ? layout->segments : NULL;
        if (!array_reserve(&segments, &layout->capacity, layout->count + 1, sizeof(segment), error))
            return false;
        if (layout->count == 1)
            segments[0] = layout->first;
        layout->segments = segments;
    }
    segment.stage_offset = layout->stage_bytes;
    layout->segments[layout->count++] = segment;
    layout->bytes += bytes;
    layout->stage_bytes += segment.block ? 0 : bytes;
    return true;
}

/* A staged receive uses its index list long after the call. */
static bool append_staged(struct layout *layout, struct segment segment, bool keeps_indexes,
                          struct error *error)
{
    uint32_t *indexes = NULL;
    if (keeps_indexes && segment.range.indexes) {
        size_t size = segment.range.count * sizeof(uint32_t);
        indexes = malloc(size);
        if (!indexes)
            return error_no_memory(error);
        segment.range.indexes = memcpy(indexes, segment.range.indexes, size);
        segment.owns_indexes = true;
    }
    layout->has_copies = true;
    if (append(layout, segment, error))
        return true;
    free(indexes);
    return false;
}

/* `finder` is NULL for memory that is known to be the host's. */
static bool add_range(struct layout *layout, struct memory *memory, struct gpu_finder *finder,
                      struct tensord_range range, enum placement placement, struct error *error)
{
    struct span span;
    if (!span_of(&range, &span, error))
        return false;
    struct segment segment = {.range = range};
    if (!span.bytes)
        return true;
    if (!memory_find(memory, &span, &segment.block, error) ||
        (finder && !segment.block && !gpu_find(finder, span.low, span.high, &segment.gpu, error)))
        return false;
    if (segment.gpu) {
        *(placement == PLACE_STAGED ? &layout->stages_gpu : &layout->leaves_gpu) = true;
        segment.block = &memory->on_gpu.whole;
    }
    if (!segment.block && placement == PLACE_SHARED)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "only this client's shared memory can be lent: allocate or attach it, or "
                         "publish a copy");
    if (!segment.block || placement == PLACE_STAGED) {
        segment.block = NULL;
        return append_staged(layout, segment, placement == PLACE_DESTINATION, error);
    }
    if (!append(layout, segment, error))
        return false;
    layout->has_shared |= !segment.block->is_private;
    block_ref(segment.block);
    return true;
}

bool layout_add(struct layout *layout, struct memory *memory, const void *data, uint64_t bytes,
                const struct tensord_range *ranges, size_t count, enum placement placement,
                struct error *error)
{
    struct gpu_finder own_finder = {.gpus = &memory->gpus};
    struct gpu_finder *finder = placement & PLACE_MAY_BE_GPU ? &own_finder : NULL;
    placement &= ~PLACE_MAY_BE_GPU;
    if (!ranges)
        return add_range(layout, memory, finder,
                         (struct tensord_range){(void *)data, .length = bytes}, placement, error);
    if (data)
        return error_set(error, STATUS_INVALID_ARGUMENT, "give either data or ranges, not both");
    for (size_t i = 0; i < count; i++)
        if (!add_range(layout, memory, finder, ranges[i], placement, error))
            return false;
    return true;
}

bool layout_check_size(uint64_t added, uint64_t bytes, struct error *error)
{
    return added == bytes ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "the ranges hold %" PRIu64 " bytes, and the tensor has %" PRIu64, added,
                     bytes);
}

bool layout_add_space(struct layout *layout, uint64_t bytes, size_t alignment, struct error *error)
{
    layout->stage_bytes = roundup(layout->stage_bytes, alignment);
    return !bytes ||
           append(layout, (struct segment){.range = {.length = bytes, .count = 1}}, error);
}

struct region *layout_region(const struct layout *layout, size_t position)
{
    const tensord_block *block = layout->segments[position].block;
    return (block ? block : layout->stage)->region;
}

const tensord_error *layout_refusal(const struct layout *layout)
{
    for (size_t i = 0; i < layout->count; i++)
        if (layout_region(layout, i)->refusal)
            return layout_region(layout, i)->refusal;
    return NULL;
}

struct message_list {
    Pb__Range **pointers;
    Pb__Range *messages;
    size_t count;
};

static bool list_init(struct message_list *list, size_t capacity, struct arena *arena,
                      struct error *error)
{
    list->pointers = arena_allocate(arena, capacity * sizeof(Pb__Range *));
    list->messages = arena_allocate(arena, capacity * sizeof(Pb__Range));
    list->count = 0;
    return (list->pointers && list->messages) || error_no_memory(error);
}

/* Joins it to the one before, if both are single pieces that touch. */
static void list_add(struct message_list *list, uint32_t region, uint64_t offset,
                     const struct tensord_range *range)
{
    Pb__Range *last = list->count ? &list->messages[list->count - 1] : NULL;
    bool is_single = !range->indexes && range->count == 1;
    if (is_single && last && !last->count && !last->n_indexes && last->region == region &&
        last->offset + last->length == offset) {
        last->length += range->length;
        return;
    }
    Pb__Range *message = list->pointers[list->count] = &list->messages[list->count];
    list->count++;
    *message = (Pb__Range)PB__RANGE__INIT;
    message->region = region;
    message->offset = offset;
    message->length = range->length;
    if (is_single)
        return;
    message->stride = range->stride;
    message->indexes = (uint32_t *)range->indexes;
    message->n_indexes = range->indexes ? range->count : 0;
    message->count = range->indexes ? 0 : range->count;
}

bool layout_to_proto(const struct layout *layout, struct arena *arena, Pb__Range ***messages,
                     size_t *count, struct error *error)
{
    struct message_list list;
    if (!list_init(&list, layout->count, arena, error))
        return false;
    for (size_t i = 0; i < layout->count; i++) {
        struct tensord_range range = layout_shared_range(layout, &layout->segments[i]);
        const struct region *region = layout_region(layout, i);
        uintptr_t start = (uintptr_t)range.base + range.offset;
        if (start < (uintptr_t)region->pages.base)
            return error_set(error, STATUS_OUT_OF_RANGE, "a range's base is not in its block");
        list_add(&list, region->number, start - (uintptr_t)region->pages.base, &range);
    }
    *messages = list.pointers;
    *count = list.count;
    return true;
}

bool selection_to_proto(const struct tensord_range *ranges, size_t range_count, struct arena *arena,
                        Pb__Range ***messages, size_t *count, uint64_t *bytes, struct error *error)
{
    struct message_list list;
    if (!list_init(&list, range_count, arena, error))
        return false;
    *bytes = 0;
    for (size_t i = 0; i < range_count; i++) {
        struct tensord_range range = ranges[i];
        struct span span;
        if (range.base)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "a selection has offsets, but no base");
        if (!span_of(&range, &span, error))
            return false;
        if (__builtin_add_overflow(*bytes, span.bytes, bytes))
            return error_set(error, STATUS_OUT_OF_RANGE, "the selection's size overflows");
        if (span.bytes)
            list_add(&list, 0, range.offset, &range);
    }
    *messages = list.pointers;
    *count = list.count;
    return true;
}

void layout_release(struct layout *layout)
{
    for (size_t i = 0; i < layout->count; i++) {
        block_unref(layout->segments[i].block);
        if (layout->segments[i].owns_indexes)
            free((uint32_t *)layout->segments[i].range.indexes);
    }
    block_unref(layout->stage);
    if (layout->capacity)
        free(layout->segments);
    *layout = (struct layout){0};
}
