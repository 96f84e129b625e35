#include "client/lib/tensor/manifest.h"

#include "client/lib/base/hash.h"
#include "common/tensor.h"
#include "common/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAGIC "\x89tensord group\r\n"
#define VERSION 1
#define WORD sizeof(uint64_t)

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "manifests are read in place");

struct header {
    uint32_t version;
    uint32_t count;
    uint64_t metadata_size; /* it comes last */
};

/* The dimensions follow, then the name with a NUL, padded to a whole word. */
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

static size_t entry_size(size_t rank, size_t name_size)
{
    return sizeof(struct entry) + rank * WORD + roundup(name_size + 1, WORD);
}

size_t manifest_size(const struct tensord_tensor *tensors, size_t count, size_t metadata_size)
{
    size_t size = sizeof(struct header) + metadata_size;
    for (size_t i = 0; i < count; i++)
        size += entry_size(tensors[i].rank, strlen(tensors[i].name));
    return size;
}

void manifest_write(const struct tensord_tensor *tensors, size_t count, struct bytes metadata,
                    uint8_t *output)
{
    struct header header = {VERSION, (uint32_t)count, metadata.size};
    output = mempcpy(output, &header, sizeof(header));
    for (const struct tensord_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        struct entry entry = {tensor->dtype, (uint16_t)tensor->rank, (uint16_t)strlen(tensor->name),
                              tensor->offset, tensor->bytes};
        size_t size = entry_size(entry.rank, entry.name_size);
        uint8_t *end = mempcpy(memset(output, 0, size), &entry, sizeof(entry));
        if (entry.rank)
            end = mempcpy(end, tensor->dims, entry.rank * WORD);
        memcpy(end, tensor->name, entry.name_size);
        output += size;
    }
    if (metadata.size)
        memcpy(output, metadata.data, metadata.size);
}

static bool cut_short(struct error *error)
{
    return error_set(error, STATUS_DATA_LOSS, "it is cut short");
}

/* Reads from the start of `rest`, which is aligned, and passes the entry. */
static bool read_entry(const struct manifest *manifest, struct bytes *rest,
                       struct tensord_tensor *tensor, struct error *error)
{
    struct entry entry;
    if (rest->size < sizeof(entry))
        return cut_short(error);
    memcpy(&entry, rest->data, sizeof(entry));
    size_t size = entry_size(entry.rank, entry.name_size);
    if (rest->size < size)
        return cut_short(error);
    const uint64_t *dims = (const void *)(rest->data + sizeof(entry));
    const char *name = (const char *)(dims + entry.rank);
    *rest = (struct bytes){rest->data + size, rest->size - size};
    *tensor = (struct tensord_tensor){name,        entry.dtype, entry.rank,  dims,
                                      entry.bytes, NULL,        entry.offset};

    if (strnlen(name, entry.name_size + 1U) != entry.name_size ||
        !utf8_is_valid(bytes_of_string(name)))
        return error_set(error, STATUS_DATA_LOSS, "a tensor's name is not valid UTF-8");
    struct tensor_meta meta;
    if (!tensor_meta_init(&meta, entry.dtype, dims, entry.rank, entry.bytes, error))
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
    for (size_t i = 0; i < manifest->count; i++) {
        if (!read_entry(manifest, &rest, &manifest->tensors[i], error))
            return false;
        manifest->by_name[i] = &manifest->tensors[i];
    }
    if (rest.size)
        return error_set(error, STATUS_DATA_LOSS, "it has %zu bytes too many", rest.size);
    qsort(manifest->by_name, manifest->count, sizeof(void *), compare_names);
    for (size_t i = 1; i < manifest->count; i++)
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
    if (header->version != VERSION)
        return error_set(error, STATUS_UNIMPLEMENTED, "its version is %" PRIu32 ", and not %d",
                         header->version, VERSION);
    size_t left = input.size - sizeof(*header);
    return (header->metadata_size <= left &&
            header->count <= (left - header->metadata_size) / entry_size(0, 0)) ||
           cut_short(error);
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
    manifest->metadata = (struct bytes){manifest->bytes + end, header.metadata_size};
    if (read_entries(manifest,
                     (struct bytes){manifest->bytes + sizeof(header), end - sizeof(header)}, error))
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
