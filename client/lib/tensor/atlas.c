#include "client/lib/tensor/atlas.h"

#include "client/lib/base/api.h"
#include "client/lib/base/hash.h"

#include <inttypes.h>
#include <stdlib.h>

#define FIRST_SLOTS 64

static void destroy(struct memo *memo)
{
    struct atlas *atlas = CONTAINER_OF(memo, struct atlas, memo);
    for (size_t i = 0; i < atlas->source_count; i++)
        manifest_unref(atlas->manifests[i]);
    arena_release(&atlas->arena);
    free(atlas->entries);
    free(atlas->slots);
    free(atlas);
}

/* The slot that has the name, or the empty one that it would take. */
static uint32_t *slot_of(const struct atlas *atlas, const char *name)
{
    for (size_t at = XXH3_64bits_withSeed(name, strlen(name), (uintptr_t)atlas);; at++) {
        uint32_t *slot = &atlas->slots[at & (atlas->slot_count - 1)];
        if (!*slot || strcmp(atlas->entries[*slot - 1].tiling.whole.name, name) == 0)
            return slot;
    }
}

const struct atlas_entry *atlas_find(const struct atlas *atlas, const char *name)
{
    uint32_t position = *slot_of(atlas, name);
    return position ? &atlas->entries[position - 1] : NULL;
}

static bool grow_slots(struct atlas *atlas, struct error *error)
{
    free(atlas->slots);
    atlas->slot_count = MAX(4 * atlas->slot_count, FIRST_SLOTS);
    atlas->slots = calloc(atlas->slot_count, sizeof(*atlas->slots));
    if (!atlas->slots)
        return error_no_memory(error);
    for (size_t i = 0; i < atlas->count; i++)
        *slot_of(atlas, atlas->entries[i].tiling.whole.name) = (uint32_t)i + 1;
    return true;
}

/* A manifest has checked that this exists. */
static struct tensord_tensor whole_of(const struct tensord_tensor *shard)
{
    struct tensord_tensor whole = *shard;
    struct tensor_meta meta;
    struct error ignored;
    whole.dims = manifest_shard(shard).shape;
    tensor_meta_init(&meta, whole.dtype, whole.dims, whole.rank, whole.bytes, &ignored);
    whole.bytes = meta.bytes;
    return whole;
}

/* Counts the tensor as a shard of its name, and gives that name's position. */
static bool count_shard(struct atlas *atlas, const struct tensord_tensor *tensor,
                        uint32_t *position, struct error *error)
{
    if (2 * atlas->count >= atlas->slot_count && !grow_slots(atlas, error))
        return false;
    uint32_t *slot = slot_of(atlas, tensor->name);
    if (!*slot) {
        if (!array_reserve(&atlas->entries, &atlas->capacity, atlas->count + 1,
                           sizeof(*atlas->entries), error))
            return false;
        atlas->entries[atlas->count++] = (struct atlas_entry){.tiling.whole = whole_of(tensor)};
        *slot = (uint32_t)atlas->count;
    }
    *position = *slot - 1;
    atlas->entries[*position].shard_count++;
    return true;
}

static void add_shard(struct atlas_entry *entry, const struct tensord_tensor *tensor, size_t source)
{
    const struct tensord_tensor *whole = &entry->tiling.whole;
    struct tensord_shard box = manifest_shard(tensor);
    struct shard *shard = &entry->shards[entry->shard_count++];
    *shard = (struct shard){tensor, tensor->dims, box.offset, source};
    if (!entry->dissenter && (tensor->dtype != whole->dtype || tensor->rank != whole->rank ||
                              memcmp(box.shape, whole->dims, whole->rank * sizeof(uint64_t)) != 0))
        entry->dissenter = shard;
}

/* `positions` has room for every tensor of every source. */
static bool sort_shards(struct atlas *atlas, uint32_t *positions, struct error *error)
{
    uint32_t *position = positions;
    for (size_t i = 0; i < atlas->source_count; i++)
        for (size_t j = 0; j < atlas->manifests[i]->count; j++)
            if (!count_shard(atlas, &atlas->manifests[i]->tensors[j], position++, error))
                return false;
    for (size_t i = 0; i < atlas->count; i++) {
        struct atlas_entry *entry = &atlas->entries[i];
        entry->shards = arena_allocate(&atlas->arena, entry->shard_count * sizeof(struct shard));
        entry->shard_count = 0;
        if (!entry->shards)
            return error_no_memory(error);
    }
    position = positions;
    for (size_t i = 0; i < atlas->source_count; i++)
        for (size_t j = 0; j < atlas->manifests[i]->count; j++)
            add_shard(&atlas->entries[*position++], &atlas->manifests[i]->tensors[j], i);
    return true;
}

static bool make_tilings(struct atlas *atlas, struct error *error)
{
    for (size_t i = 0; i < atlas->count; i++) {
        struct atlas_entry *entry = &atlas->entries[i];
        if (entry->dissenter)
            identity_add(&entry->tiling.identity, &i, sizeof(i));
        else if (!tiling_make(&entry->tiling, entry->shards, entry->shard_count, &atlas->arena,
                              error))
            return error_prefix(error, "\"%s\"", entry->tiling.whole.name);
    }
    return true;
}

static bool pack_offsets(struct atlas *atlas, struct error *error)
{
    struct parts *parts = parts_new(error);
    bool ok = parts && parts_reserve(parts, atlas->count, error);
    for (size_t i = 0; ok && i < atlas->count; i++) {
        const struct tiling *tiling = &atlas->entries[i].tiling;
        parts->items[i] = (struct part){.tensor = tiling->whole, .source = tiling->identity};
        identity_add(&parts->items[i].source, &tiling->whole.bytes, sizeof(uint64_t));
    }
    ok = ok && parts_pack_offsets(parts, error);
    for (size_t i = 0; ok && i < atlas->count; i++) {
        struct tensord_tensor *whole = &atlas->entries[i].tiling.whole;
        whole->offset = parts->items[i].tensor.offset;
        atlas->packed_size = MAX(atlas->packed_size, MIN(whole->offset + whole->bytes, INT64_MAX));
    }
    parts_free(parts);
    return ok;
}

static bool fill(struct atlas *atlas, struct manifest *const *manifests, size_t count,
                 struct error *error)
{
    size_t total = 0;
    atlas->manifests = arena_allocate(&atlas->arena, count * sizeof(struct manifest *));
    if (!atlas->manifests)
        return error_no_memory(error);
    for (size_t i = 0; i < count; i++) {
        atlas->manifests[atlas->source_count++] = manifest_ref(manifests[i]);
        total += manifests[i]->count;
    }
    uint32_t *positions = total < UINT32_MAX ? calloc(total + 1, sizeof(*positions)) : NULL;
    if (!positions)
        return error_no_memory(error);
    bool ok = grow_slots(atlas, error) && sort_shards(atlas, positions, error);
    free(positions);
    return ok && make_tilings(atlas, error) && pack_offsets(atlas, error);
}

struct atlas *atlas_new(struct manifest *const *manifests, size_t count, struct error *error)
{
    struct atlas *atlas = calloc(1, sizeof(*atlas));
    if (!atlas) {
        error_no_memory(error);
        return NULL;
    }
    atlas->memo = (struct memo){.references = 1, .destroy = destroy};
    arena_init(&atlas->arena, SIZE_MAX);
    if (fill(atlas, manifests, count, error))
        return atlas;
    destroy(&atlas->memo);
    return NULL;
}

bool atlas_fits(const struct atlas *atlas, struct manifest *const *manifests, size_t count)
{
    bool fits = count == atlas->source_count &&
                strcmp(manifests[0]->notes.run, atlas->manifests[0]->notes.run) == 0;
    for (size_t i = 0; fits && i < count; i++)
        fits = manifests[i]->layout_hash == atlas->manifests[i]->layout_hash &&
               manifests[i]->notes.rank == atlas->manifests[i]->notes.rank;
    return fits;
}

bool atlas_check_agreement(const struct atlas *atlas, const struct atlas_entry *entry,
                           struct error *error)
{
    if (!entry->dissenter)
        return true;
    struct tensord_tensor other = whole_of(entry->dissenter->tensor);
    return error_set(
        error, STATUS_FAILED_PRECONDITION,
        "rank %" PRIu32 " says that it is %s, and rank %" PRIu32 " that it is %s",
        atlas->manifests[entry->shards->source]->notes.rank, tensor_text(&entry->tiling.whole).text,
        atlas->manifests[entry->dissenter->source]->notes.rank, tensor_text(&other).text);
}

static bool check_cells(const struct tiling *tiling, struct error *error)
{
    for (size_t i = 0; i < tiling->cell_count; i++)
        if (!tiling->cells[i].holder_count)
            return error_set(error, STATUS_NOT_FOUND, "\"%s\"%s", tiling->whole.name,
                             bounds_text(tiling->cells[i].bounds, tiling->whole.rank).text);
    return true;
}

bool atlas_check_coverage(const struct atlas *atlas, const char *name, struct error *error)
{
    if (name) {
        const struct atlas_entry *entry = atlas_find(atlas, name);
        return entry ? check_cells(&entry->tiling, error)
                     : error_set(error, STATUS_NOT_FOUND, "all of \"%s\"", name);
    }
    for (size_t i = 0; i < atlas->count; i++)
        if (!check_cells(&atlas->entries[i].tiling, error))
            return false;
    return true;
}

struct manifest *atlas_describe(const struct atlas *atlas, const struct manifest_notes *notes,
                                struct error *error)
{
    struct tensord_tensor *tensors = calloc(atlas->count + 1, sizeof(*tensors));
    for (size_t i = 0; tensors && i < atlas->count; i++)
        tensors[i] = atlas->entries[i].tiling.whole;
    struct manifest_draft draft = {
        tensors, NULL, atlas->count, {.metadata = notes->metadata, .tree = notes->tree}};
    size_t size = tensors ? manifest_size(&draft) : 0;
    uint8_t *bytes = tensors ? malloc(size) : NULL;
    struct manifest *manifest = NULL;
    if (bytes) {
        uint64_t first = roundup(size, GROUP_ALIGNMENT);
        for (size_t i = 0; i < atlas->count; i++)
            tensors[i].offset += first;
        manifest_write(&draft, bytes);
        manifest = manifest_parse((struct bytes){bytes, size}, first + atlas->packed_size, error);
    } else {
        error_no_memory(error);
    }
    free(tensors);
    free(bytes);
    return manifest;
}
