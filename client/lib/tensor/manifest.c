#include "client/lib/tensor/manifest.h"

#include "client/lib/base/hash.h"
#include "common/tensor.h"
#include "common/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAGIC "\x89tensord group\r\n"
#define VERSION_FLAT 1
#define VERSION_EXTENDED 2
#define WORD sizeof(uint64_t)

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "manifests are read in place");

struct header {
    uint32_t version;
    uint32_t count;
    uint64_t metadata_size; /* it comes last */
};

/* In version 2, this follows the header. */
struct extension {
    uint64_t tree_size; /* it comes before the metadata */
    uint32_t rank;
    uint32_t ranks;
    char run[TENSORD_RUN_MAX + WORD]; /* padded with NULs */
};

/* The dimensions follow. In a rank's manifest, so do the whole tensor's and then the box's offset.
 * Last comes the name with a NUL, padded to a whole word. */
struct entry {
    uint32_t dtype;
    uint16_t rank;
    uint16_t name_size;
    uint64_t offset;
    uint64_t bytes;
};

struct group_mark group_mark_of(struct bytes manifest)
{
    struct group_mark mark = {.manifest_size = manifest.size,
                              .hash = XXH3_64bits(manifest.data, manifest.size)};
    memcpy(mark.magic, MAGIC, sizeof(mark.magic));
    return mark;
}

bool group_mark_read(struct bytes user_data, struct group_mark *mark)
{
    if (user_data.size < sizeof(*mark) || memcmp(user_data.data, MAGIC, sizeof(mark->magic)) != 0)
        return false;
    memcpy(mark, user_data.data, sizeof(*mark));
    return true;
}

static size_t entry_size(const struct manifest_notes *notes, size_t rank, size_t name_size)
{
    return sizeof(struct entry) + rank * WORD * (notes->ranks ? 3 : 1) +
           roundup(name_size + 1, WORD);
}

static bool is_extended(const struct manifest_notes *notes)
{
    return notes->tree.size || notes->ranks;
}

size_t manifest_size(const struct manifest_draft *draft)
{
    const struct manifest_notes *notes = &draft->notes;
    size_t size = sizeof(struct header) + (is_extended(notes) ? sizeof(struct extension) : 0) +
                  notes->tree.size + notes->metadata.size;
    for (size_t i = 0; i < draft->count; i++)
        size += entry_size(notes, draft->tensors[i].rank, strlen(draft->tensors[i].name));
    return size;
}

/* NULL leaves the output as it is. */
static uint8_t *append(uint8_t *output, const void *data, size_t size)
{
    return data && size ? mempcpy(output, data, size) : output + size;
}

static uint8_t *write_entry(const struct manifest_draft *draft, size_t position, uint8_t *output)
{
    const struct tensord_tensor *tensor = &draft->tensors[position];
    struct entry entry = {tensor->dtype, (uint16_t)tensor->rank, (uint16_t)strlen(tensor->name),
                          tensor->offset, tensor->bytes};
    size_t size = entry_size(&draft->notes, entry.rank, entry.name_size);
    uint8_t *end = append(memset(output, 0, size), &entry, sizeof(entry));
    end = append(end, tensor->dims, entry.rank * WORD);
    if (draft->notes.ranks) {
        bool is_box = draft->shards && draft->shards[position].shape;
        end = append(end, is_box ? draft->shards[position].shape : tensor->dims, entry.rank * WORD);
        end = append(end, is_box ? draft->shards[position].offset : NULL, entry.rank * WORD);
    }
    append(end, tensor->name, entry.name_size);
    return output + size;
}

void manifest_write(const struct manifest_draft *draft, uint8_t *output)
{
    const struct manifest_notes *notes = &draft->notes;
    struct header header = {is_extended(notes) ? VERSION_EXTENDED : VERSION_FLAT,
                            (uint32_t)draft->count, notes->metadata.size};
    output = append(output, &header, sizeof(header));
    if (is_extended(notes)) {
        struct extension extension = {notes->tree.size, notes->rank, notes->ranks, ""};
        if (notes->ranks)
            memcpy(extension.run, notes->run, strnlen(notes->run, TENSORD_RUN_MAX));
        output = append(output, &extension, sizeof(extension));
    }
    for (size_t i = 0; i < draft->count; i++)
        output = write_entry(draft, i, output);
    output = append(output, notes->tree.data, notes->tree.size);
    append(output, notes->metadata.data, notes->metadata.size);
}

static bool cut_short(struct error *error)
{
    return error_set(error, STATUS_DATA_LOSS, "it is cut short");
}

static bool check_box(const struct tensord_tensor *tensor, struct error *error)
{
    struct tensord_shard shard = manifest_shard(tensor);
    struct tensor_meta whole;
    if (!tensor_meta_init(&whole, tensor->dtype, shard.shape, tensor->rank, tensor->bytes, error))
        return false;
    for (size_t i = 0; i < tensor->rank; i++) {
        if (shard.offset[i] > shard.shape[i] || tensor->dims[i] > shard.shape[i] - shard.offset[i])
            return error_set(error, STATUS_DATA_LOSS,
                             "%" PRIu64 " elements from %" PRIu64
                             " on do not fit in dimension %zu of %s",
                             tensor->dims[i], shard.offset[i], i, tensor_meta_text(&whole).text);
        if (tensor->dims[i] != shard.shape[i] && !tensord_dtype_bits(tensor->dtype))
            return error_set(error, STATUS_DATA_LOSS, "a %s tensor cannot be split into shards",
                             tensord_dtype_name(tensor->dtype));
    }
    return true;
}

/* Reads from the start of `rest`, which is aligned, and passes the entry. */
static bool read_entry(const struct manifest *manifest, struct bytes *rest,
                       struct tensord_tensor *tensor, struct error *error)
{
    struct entry entry;
    if (rest->size < sizeof(entry))
        return cut_short(error);
    memcpy(&entry, rest->data, sizeof(entry));
    size_t size = entry_size(&manifest->notes, entry.rank, entry.name_size);
    if (rest->size < size)
        return cut_short(error);
    const uint64_t *dims = (const void *)(rest->data + sizeof(entry));
    const char *name = (const char *)rest->data + size - roundup(entry.name_size + 1U, WORD);
    *rest = (struct bytes){rest->data + size, rest->size - size};
    *tensor = (struct tensord_tensor){name,        entry.dtype, entry.rank,  dims,
                                      entry.bytes, NULL,        entry.offset};

    if (strnlen(name, entry.name_size + 1U) != entry.name_size ||
        !utf8_is_valid(bytes_of_string(name)))
        return error_set(error, STATUS_DATA_LOSS, "a tensor's name is not valid UTF-8");
    struct tensor_meta meta;
    if (!tensor_meta_init(&meta, entry.dtype, dims, entry.rank, entry.bytes, error) ||
        (manifest->notes.ranks && !check_box(tensor, error)))
        return error_prefix(error, "\"%s\"", name);
    if (meta.bytes != entry.bytes || entry.offset % GROUP_ALIGNMENT ||
        entry.offset < manifest->mark.manifest_size || entry.offset > manifest->payload_size ||
        entry.bytes > manifest->payload_size - entry.offset)
        return error_set(error, STATUS_DATA_LOSS,
                         "\"%s\", %s, cannot be %" PRIu64 " bytes at %" PRIu64 " of %" PRIu64, name,
                         tensor_meta_text(&meta).text, entry.bytes, entry.offset,
                         manifest->payload_size);
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(const struct tensord_tensor *const *)a)->name,
                  (*(const struct tensord_tensor *const *)b)->name);
}

static bool read_entries(struct manifest *manifest, struct bytes rest, struct error *error)
{
    manifest->layout_hash = XXH3_64bits(rest.data, rest.size);
    for (size_t i = 0; i < manifest->count; i++) {
        if (!read_entry(manifest, &rest, &manifest->tensors[i], error))
            return false;
        manifest->by_name[i] = &manifest->tensors[i];
    }
    if (rest.size)
        return error_set(error, STATUS_DATA_LOSS, "it has %zu bytes too many", rest.size);
    qsort(manifest->by_name, manifest->count, sizeof(void *), compare_names);
    for (size_t i = 1; !manifest->notes.ranks && i < manifest->count; i++)
        if (compare_names(&manifest->by_name[i - 1], &manifest->by_name[i]) == 0)
            return error_set(error, STATUS_DATA_LOSS, "the name \"%s\" is there twice",
                             manifest->by_name[i]->name);
    return true;
}

static bool read_header(struct bytes input, struct header *header, struct error *error)
{
    if (input.size < sizeof(*header))
        return cut_short(error);
    memcpy(header, input.data, sizeof(*header));
    if (header->version != VERSION_FLAT && header->version != VERSION_EXTENDED)
        return error_set(error, STATUS_UNIMPLEMENTED,
                         "its version is %" PRIu32 ", and not %d or %d: upgrade libtensord",
                         header->version, VERSION_FLAT, VERSION_EXTENDED);
    size_t left = input.size - sizeof(*header);
    return (header->metadata_size <= left &&
            header->count <= (left - header->metadata_size) / (sizeof(struct entry) + WORD)) ||
           cut_short(error);
}

/* Takes the extension off the start of `rest`, and the tree off its end. */
static bool read_extension(struct bytes *rest, struct manifest_notes *notes, struct error *error)
{
    const struct extension *extension = (const void *)rest->data;
    if (rest->size < sizeof(*extension) || extension->tree_size > rest->size - sizeof(*extension))
        return cut_short(error);
    *rest = (struct bytes){rest->data + sizeof(*extension),
                           rest->size - sizeof(*extension) - extension->tree_size};
    notes->tree = (struct bytes){rest->data + rest->size, extension->tree_size};
    notes->rank = extension->rank;
    notes->ranks = extension->ranks;
    notes->run = extension->run;
    if (!is_extended(notes) || notes->ranks > TENSORD_RANKS_MAX ||
        notes->rank >= MAX(notes->ranks, 1))
        return error_set(error, STATUS_DATA_LOSS, "it is of rank %" PRIu32 " of %" PRIu32,
                         notes->rank, notes->ranks);
    return (!extension->run[TENSORD_RUN_MAX] && utf8_is_valid(bytes_of_string(notes->run))) ||
           error_set(error, STATUS_DATA_LOSS, "its run is not valid UTF-8");
}

struct manifest *manifest_parse(struct bytes input, uint64_t payload_size, struct error *error)
{
    struct header header = {0};
    if (!read_header(input, &header, error))
        return NULL;
    size_t per_tensor = sizeof(struct tensord_tensor) + sizeof(void *);
    struct manifest *manifest = malloc(sizeof(*manifest) + header.count * per_tensor + input.size);
    if (!manifest) {
        error_no_memory(error);
        return NULL;
    }
    *manifest =
        (struct manifest){.references = 1, .payload_size = payload_size, .count = header.count};
    manifest->by_name = (void *)(manifest->tensors + header.count);
    /* From here on only the copy is read: the input may be memory that others can write. */
    manifest->bytes = memcpy(manifest->by_name + header.count, input.data, input.size);
    manifest->mark = group_mark_of((struct bytes){manifest->bytes, input.size});
    size_t end = input.size - header.metadata_size;
    manifest->notes.metadata = (struct bytes){manifest->bytes + end, header.metadata_size};
    struct bytes rest = {manifest->bytes + sizeof(header), end - sizeof(header)};
    if ((header.version == VERSION_FLAT || read_extension(&rest, &manifest->notes, error)) &&
        read_entries(manifest, rest, error))
        return manifest;
    free(manifest);
    return NULL;
}

const struct tensord_tensor *manifest_find(const struct manifest *manifest, const char *name)
{
    const struct tensord_tensor *wanted = &(struct tensord_tensor){.name = name};
    const struct tensord_tensor **found =
        name ? bsearch(&wanted, manifest->by_name, manifest->count, sizeof(void *), compare_names)
             : NULL;
    return found ? *found : NULL;
}

struct manifest *manifest_ref(struct manifest *manifest)
{
    manifest->references++;
    return manifest;
}

void manifest_unref(struct manifest *manifest)
{
    if (manifest && --manifest->references == 0)
        free(manifest);
}
