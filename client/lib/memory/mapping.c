#include "client/lib/memory/mapping.h"

#include "common/proto_convert.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct mapping {
    tensord_block block;
    uint64_t epoch;
    uint64_t id;
    SLIST_ENTRY(mapping) links;
    struct range_list *list; /* keeps the index lists */
    struct tensord_range *ranges;
    size_t count;
    struct pages regions[];
};

static void unmap(struct mapping *mapping)
{
    for (size_t i = 0; i < mapping->count; i++)
        pages_unmap(mapping->regions[i]);
    free(mapping->list);
    free(mapping->ranges);
}

static bool map_regions(struct mapping *mapping, struct frames *frames, struct error *error)
{
    /* After a loss, those that did arrive may be another frame's. */
    if (frames->lost_descriptors || frames_descriptor_count(frames) < mapping->count)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "cannot map the tensor: this process has too many open files");
    for (size_t i = 0; i < mapping->count; i++) {
        int fd = frames_take_descriptor(frames);
        size_t size;
        bool ok = pages_measure(fd, &size, error) &&
                  pages_map(fd, size, PROT_READ, &mapping->regions[i], error);
        close(fd);
        if (!ok)
            return false;
    }
    return true;
}

static bool find_region(void *context, uint32_t region, void **memory, uint64_t *size,
                        struct error *error)
{
    struct mapping *mapping = context;
    if (!region || region > mapping->count)
        return error_set(error, STATUS_INTERNAL, "tensord named a region that it did not send");
    *memory = mapping->regions[region - 1].base;
    *size = mapping->regions[region - 1].size;
    return true;
}

static bool read_ranges(struct mapping *mapping, const Pb__Done *done, struct error *error)
{
    mapping->list = ranges_from_proto(done->mapped, done->n_mapped, find_region, mapping, error);
    if (!mapping->list)
        return false;
    mapping->ranges = calloc(mapping->list->count + 1, sizeof(*mapping->ranges));
    if (!mapping->ranges)
        return error_no_memory(error);
    for (size_t i = 0; i < mapping->list->count; i++) {
        const struct range *range = &mapping->list->ranges[i];
        mapping->ranges[i] = (struct tensord_range){range->memory, range->offset, range->length,
                                                    range->count,  range->stride, range->indexes};
    }
    if (mapping->list->pieces == 1) {
        struct piece piece =
            range_walk_at(&(struct range_walk){.layout = mapping->list}, 0, UINT64_MAX);
        mapping->block.data = (uint8_t *)piece.memory + piece.offset;
        mapping->block.size = piece.length;
    }
    return true;
}

tensord_block *mapping_open(struct mappings *mappings, uint64_t id, const Pb__Done *done,
                            struct tensord_result *result, struct error *error)
{
    struct mapping *mapping =
        calloc(1, sizeof(*mapping) + done->descriptors * sizeof(struct pages));
    if (!mapping) {
        error_no_memory(error);
        return NULL;
    }
    child_watch_open(&mappings->children);
    mapping->block = (tensord_block){.kind = BLOCK_MAPPED, .forks = forks_count()};
    mapping->epoch = mappings->connection->epoch;
    mapping->id = id;
    mapping->count = done->descriptors;
    if (!map_regions(mapping, &mappings->connection->frames, error) ||
        !read_ranges(mapping, done, error)) {
        unmap(mapping);
        free(mapping);
        return NULL;
    }
    mappings->count++;
    result->received = mapping->list->bytes;
    result->mapped = mapping->ranges;
    result->mapped_count = mapping->list->count;
    return &mapping->block;
}

static void confirm(struct mappings *mappings, struct mapping *mapping)
{
    if (connection_is(mappings->connection, mapping->epoch))
        connection_finish(mappings->connection, mapping->id, &(struct op_outcome){0});
    free(mapping);
}

void mapping_free(struct mappings *mappings, tensord_block *block)
{
    struct mapping *mapping = CONTAINER_OF(block, struct mapping, block);
    unmap(mapping);
    mappings->count--;
    if (block->forks == forks_count())
        confirm(mappings, mapping);
    else
        SLIST_INSERT_HEAD(&mappings->in_children, mapping, links);
}

void mappings_collect(struct mappings *mappings, bool all)
{
    if (SLIST_EMPTY(&mappings->in_children) ||
        (!all && child_watch_has_children(&mappings->children)))
        return;
    for (struct mapping *mapping; (mapping = SLIST_FIRST(&mappings->in_children));) {
        SLIST_REMOVE_HEAD(&mappings->in_children, links);
        confirm(mappings, mapping);
    }
}
