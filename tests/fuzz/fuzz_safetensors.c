/* The input is tried as a .safetensors file, an index of shards and a list of files. */
#include "client/files/listing.h"
#include "client/files/safetensors.h"
#include "client/files/shard_index.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_file(const uint8_t *data, size_t size, struct error *error)
{
    struct source source;
    struct safetensors_header header = {0};
    if (source_adopt(&source, fmemopen((void *)data, size, "r"), NULL, error) &&
        safetensors_read_header(&source, &header, error)) {
        for (size_t i = 0; i < header.count; i++) {
            const struct safetensors_entry *entry = &header.entries[i];
            assert(tensor_meta_check(&entry->meta, error));
            assert(entry->offset <= header.data_size);
            assert(entry->meta.bytes <= header.data_size - entry->offset);
        }
    }
    safetensors_header_release(&header);
    source_close(&source);
}

static void read_index(const uint8_t *data, size_t size, struct error *error)
{
    json_t *index = shard_index_parse((struct bytes){data, size}, error);
    const char *tensor;
    json_t *file;
    json_object_foreach (json_object_get(index, "weight_map"), tensor, file)
        assert(!strchr(json_string_value(file), '/'));
    json_decref(index);
}

static void read_listing(const uint8_t *data, size_t size, struct error *error)
{
    struct listing listing = {0};
    if (listing_decode((struct bytes){data, size}, &listing, error)) {
        for (size_t i = 0; i < listing.count; i++) {
            char enclosed[PATH_MAX + 2];
            snprintf(enclosed, sizeof(enclosed), "/%s/", listing.entries[i].path);
            assert(!strstr(enclosed, "/../") && !strstr(enclosed, "//"));
        }
    }
    listing_release(&listing);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error;
    read_file(data, size, &error);
    read_index(data, size, &error);
    read_listing(data, size, &error);
    return 0;
}
