#include "client/lib/mapping.h"

#include "client/lib/client.h"
#include "client/lib/receive.h"
#include "common/proto_convert.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct mapping {
    tensord_block block;
    uint64_t epoch;
    uint64_t id;
    struct range_list *list; /* keeps the index lists */
    struct tensord_range *ranges;
    size_t count;
    struct pages regions[];
};

static void destroy(struct mapping *mapping)
{
    for (size_t i = 0; i < mapping->count; i++)
        pages_unmap(mapping->regions[i]);
    free(mapping->list);
    free(mapping->ranges);
    free(mapping);
}

static bool map_regions(struct mapping *mapping, struct stream *stream, struct error *error)
{
    /* After a loss, those that did arrive may be another frame's. */
    if (stream->lost_descriptors || stream->incoming_count < mapping->count)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "cannot map the tensor: this process has too many open files");
    for (size_t i = 0; i < mapping->count; i++) {
        int fd = stream_take_descriptor(stream);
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

bool mapping_open(tensord_op *op, const Pb__Done *done, struct error *error)
{
    tensord_client *client = op->client;
    struct mapping *mapping =
        calloc(1, sizeof(*mapping) + done->descriptors * sizeof(struct pages));
    if (!mapping)
        return error_no_memory(error);
    mapping->block = (tensord_block){.client = client, .kind = BLOCK_MAPPED};
    mapping->epoch = op_epoch(op);
    mapping->id = op_id(op);
    mapping->count = done->descriptors;
    if (!map_regions(mapping, &client->connection.stream, error) ||
        !read_ranges(mapping, done, error)) {
        destroy(mapping);
        return false;
    }
    client->mappings++;
    op->block = block_ref(&mapping->block);
    op->reading->data = mapping->block.data;
    op->result.received = mapping->list->bytes;
    op->result.mapped = mapping->ranges;
    op->result.mapped_count = mapping->list->count;
    return true;
}

void mapping_free(tensord_block *block)
{
    struct mapping *mapping = CONTAINER_OF(block, struct mapping, block);
    tensord_client *client = block->client;
    if (connection_is(client, mapping->epoch))
        connection_finish(client, mapping->id, STATUS_OK, NULL);
    client->mappings--;
    destroy(mapping);
}
