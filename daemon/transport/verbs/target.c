#include "daemon/transport/verbs/target.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "proto/rails.pb-c.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

/* A buffer's description gets half of a request's frame, and the selection the other half. */
#define SCATTER_SIZE_MAX (WIRE_FRAME_MAX / 2)
#define PART_SIZE_MIN 4096
/* A range of 4 bytes unpacks to about 200. */
#define UNPACK_BUDGET(size) (64 * (size) + 64 * KIB)

struct target_region {
    uint64_t part_size;
    uint64_t first_part;
    uint64_t end;
    const uint32_t *keys;
};

/* A range's region, sorted so that those of one region lie together. */
struct use {
    const void *memory;
    size_t range;
};

static int compare_uses(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const struct use *)a)->memory;
    uintptr_t second = (uintptr_t)((const struct use *)b)->memory;
    return (first > second) - (first < second);
}

static Pb__ScatterRegion *describe_region(const void *memory, uint64_t start, uint64_t end,
                                          const struct target_keys *keys, struct arena *arena)
{
    Pb__ScatterRegion *region = arena_allocate(arena, sizeof(*region));
    if (!region)
        return NULL;
    pb__scatter_region__init(region);
    region->part_size = keys->part_size(keys, memory);
    region->first_part = start / region->part_size;
    uint64_t parts_end = howmany(end, region->part_size);
    size_t key_count = (parts_end - region->first_part) * (size_t)__builtin_popcount(keys->rails);
    region->keys = arena_allocate(arena, key_count * sizeof(uint32_t));
    for (uint64_t part = region->first_part; region->keys && part < parts_end; part++)
        for (rail_set left = keys->rails; left; left &= left - 1)
            region->keys[region->n_keys++] =
                keys->key_at(keys, memory, part * region->part_size, first_rail(left));
    return region->keys ? region : NULL;
}

static bool describe_regions(Pb__Scatter *scatter, const struct range_list *list,
                             const struct target_keys *keys, struct arena *arena)
{
    struct use *uses = arena_allocate(arena, list->count * sizeof(*uses));
    scatter->regions = arena_allocate(arena, list->count * sizeof(Pb__ScatterRegion *));
    if (!uses || !scatter->regions)
        return false;
    for (size_t i = 0; i < list->count; i++)
        uses[i] = (struct use){list->ranges[i].memory, i};
    qsort(uses, list->count, sizeof(*uses), compare_uses);

    for (size_t i = 0; i < list->count;) {
        const void *memory = uses[i].memory;
        uint64_t start = UINT64_MAX;
        uint64_t end = 0;
        for (; i < list->count && uses[i].memory == memory; i++) {
            const struct range *range = &list->ranges[uses[i].range];
            start = MIN(start, range->offset);
            end = MAX(end, range->end);
            scatter->ranges[uses[i].range]->region = (uint32_t)scatter->n_regions;
        }
        Pb__ScatterRegion *region = describe_region(memory, start, end, keys, arena);
        if (!region)
            return false;
        scatter->regions[scatter->n_regions++] = region;
    }
    return true;
}

static bool pack_scatter(const struct range_list *list, const struct target_keys *keys,
                         struct arena *arena, struct bytes *packed, struct error *error)
{
    Pb__Scatter scatter = PB__SCATTER__INIT;
    scatter.rail_count = (uint32_t)__builtin_popcount(keys->rails);
    scatter.rails = keys->rails == RAIL_BIT(scatter.rail_count) - 1 ? 0 : keys->rails;
    scatter.n_ranges = list->count;
    scatter.ranges = ranges_to_proto(list, arena);
    if (!scatter.ranges || !describe_regions(&scatter, list, keys, arena))
        return error_no_memory(error);
    size_t size = pb__scatter__get_packed_size(&scatter);
    if (size > SCATTER_SIZE_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "describing the buffer's pieces takes %s, and RDMA's limit is %s: use "
                         "strides, or several receives",
                         text_of_size(size).text, text_of_size(SCATTER_SIZE_MAX).text);
    uint8_t *data = malloc(size);
    if (!data)
        return error_no_memory(error);
    *packed = (struct bytes){data, pb__scatter__pack(&scatter, data)};
    return true;
}

/* The usual large tensor needs no more than a key for each rail, and that must be cheap. */
static bool pack_short(struct piece piece, const struct target_keys *keys, struct bytes *packed,
                       struct error *error)
{
    uint32_t *words = malloc((1 + RAILS_MAX) * sizeof(*words));
    if (!words)
        return error_no_memory(error);
    size_t count = 0;
    words[count++] = htole32(keys->rails << 8);
    for (rail_set left = keys->rails; left; left &= left - 1)
        words[count++] = htole32(keys->key_at(keys, piece.memory, piece.offset, first_rail(left)));
    *packed = (struct bytes){(uint8_t *)words, count * sizeof(*words)};
    return true;
}

bool target_describe(const struct range_list *ranges, uint64_t bytes,
                     const struct target_keys *keys, struct wire_target *target,
                     struct error *error)
{
    struct piece first = range_walk_at(&(struct range_walk){.layout = ranges}, 0, bytes);
    *target = (struct wire_target){
        .remote_addr = first.offset,
        .rkey = keys->key_at(keys, first.memory, first.offset, first_rail(keys->rails)),
    };
    uint64_t part_size = keys->part_size(keys, first.memory);
    bool is_one_piece =
        first.length == bytes && quick_quotient(first.offset, part_size) ==
                                     quick_quotient(first.offset + bytes - 1, part_size);
    if (is_one_piece && keys->rails == RAIL_BIT(0))
        return true;
    if (is_one_piece && keys->may_be_short)
        return pack_short(first, keys, &target->scatter, error);
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    bool packed = pack_scatter(ranges, keys, &arena, &target->scatter, error);
    arena_release(&arena);
    return packed;
}

static bool malformed(struct error *error, const char *what)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "%s", what);
}

static bool read_regions(struct target *target, const Pb__Scatter *scatter, struct error *error)
{
    size_t key_count = 0;
    for (size_t i = 0; i < scatter->n_regions; i++)
        key_count += scatter->regions[i]->n_keys;
    if (!scatter->n_regions)
        return malformed(error, "it has no region");
    target->regions =
        malloc(scatter->n_regions * sizeof(*target->regions) + key_count * sizeof(uint32_t));
    if (!target->regions)
        return error_no_memory(error);

    uint32_t *keys = (uint32_t *)(target->regions + scatter->n_regions);
    for (size_t i = 0; i < scatter->n_regions; i++) {
        const Pb__ScatterRegion *region = scatter->regions[i];
        uint64_t end;
        if (!region->n_keys || region->n_keys % target->rail_count)
            return malformed(error, "a region lacks a key for some rail");
        if (region->part_size < PART_SIZE_MIN ||
            __builtin_add_overflow(region->first_part, region->n_keys / target->rail_count, &end) ||
            __builtin_mul_overflow(end, region->part_size, &end))
            return malformed(error, "a region's parts have an impossible size");
        target->regions[i] =
            (struct target_region){region->part_size, region->first_part, end, keys};
        keys = mempcpy(keys, region->keys, region->n_keys * sizeof(uint32_t));
    }
    return true;
}

static bool find_region(void *context, uint32_t number, void **memory, uint64_t *size,
                        struct error *error)
{
    (void)error;
    struct target *target = context;
    *memory = &target->regions[number];
    *size = target->regions[number].end;
    return true;
}

static bool read_scatter(struct target *target, const Pb__Scatter *scatter, struct error *error)
{
    if (!scatter)
        return malformed(error, "it does not parse");
    if (!scatter->rail_count)
        return malformed(error, "it has no rail");
    if (scatter->rail_count > RAILS_MAX || scatter->rails > ALL_RAILS)
        return malformed(error, "it has too many rails");
    target->rails = scatter->rails ? scatter->rails : RAIL_BIT(scatter->rail_count) - 1;
    for (rail_set left = target->rails; left; left &= left - 1)
        target->keys[first_rail(left)] = (uint32_t)target->rail_count++;
    if (!read_regions(target, scatter, error))
        return false;
    for (size_t i = 0; i < scatter->n_ranges; i++) {
        const Pb__Range *range = scatter->ranges[i];
        if (range->region >= scatter->n_regions)
            return malformed(error, "a range is in an unknown region");
        const struct target_region *region = &target->regions[range->region];
        if (range->offset / region->part_size < region->first_part)
            return malformed(error, "a range begins before its region's keys");
    }
    target->ranges =
        ranges_from_proto(scatter->ranges, scatter->n_ranges, find_region, target, error);
    target->walk.layout = target->ranges;
    return target->ranges != NULL;
}

static bool read_short(struct target *target, struct bytes packed, struct error *error)
{
    uint32_t words[1 + RAILS_MAX] = {0};
    memcpy(words, packed.data, MIN(packed.size, sizeof(words)));
    target->rails = le32toh(words[0]) >> 8 & ALL_RAILS;
    for (rail_set left = target->rails; left; left &= left - 1)
        target->keys[first_rail(left)] = le32toh(words[++target->rail_count]);
    return (target->rails && packed.size == (1 + target->rail_count) * sizeof(*words)) ||
           malformed(error, "the reader's description of its buffer lacks a key for some rail");
}

bool target_read(struct target *target, const struct wire_target *description, uint64_t bytes,
                 struct error *error)
{
    *target = (struct target){
        .address = description->remote_addr, .rails = RAIL_BIT(0), .keys = {description->rkey}};
    struct bytes packed = description->scatter;
    uint64_t room = UINT64_MAX - target->address;
    /* No protobuf message begins with a zero. */
    if (packed.size && packed.data[0] == 0) {
        if (!read_short(target, packed, error))
            return false;
    } else if (packed.size) {
        struct arena arena;
        arena_init(&arena, MIN(UNPACK_BUDGET(packed.size), 128 * MIB));
        bool read = read_scatter(
            target, pb__scatter__unpack(&arena.allocator, packed.size, packed.data), error);
        arena_release(&arena);
        if (!read)
            return error_prefix(error, "the reader's description of its buffer");
        room = target->ranges->bytes;
    }
    if (room < bytes)
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "the reader's buffer has room for %" PRIu64 " bytes of %" PRIu64, room,
                         bytes);
    return true;
}

void target_release(struct target *target)
{
    free(target->ranges);
    free(target->regions);
}

struct target_piece target_at(struct target *target, uint64_t position, uint64_t limit, size_t rail)
{
    AUDIT(target->rails & RAIL_BIT(rail));
    if (!target->ranges)
        return (struct target_piece){target->address + position, limit, target->keys[rail]};
    struct piece piece = range_walk_at(&target->walk, position, limit);
    const struct target_region *region = piece.memory;
    uint64_t part = quick_quotient(piece.offset, region->part_size);
    return (struct target_piece){
        .address = piece.offset,
        .length = MIN(piece.length, (part + 1) * region->part_size - piece.offset),
        .key = region->keys[(part - region->first_part) * target->rail_count + target->keys[rail]],
    };
}
