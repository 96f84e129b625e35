/* Reads files straight into shared memory, ready to be published. */
#pragma once

#include "client/cli/formats/safetensors.h"
#include "client/lib/tensord.h"

struct shard {
    struct safetensors_header header;
    tensord_block *block;
};

/* One tensor or one group. Set `client`, leave the rest zero, and release it in any case. */
struct payload {
    tensord_client *client;

    struct tensor_meta meta;
    tensord_block *block;
    const char *user_data;

    struct shard *shards;
    size_t shard_count;
    struct tensord_item *items; /* not NULL: it is a group */
    size_t item_count;
    char *metadata;
};

/* A .npy or .safetensors file, told by its first bytes; or shards, by their folder or index. */
bool payload_load(struct payload *payload, const char *path, struct error *error);

/* Plain bytes of `payload->meta`. Without `has_shape`, it has one dimension, as long as the file.
 */
bool payload_load_raw(struct payload *payload, const char *path, bool has_shape,
                      struct error *error);

void payload_release(struct payload *payload);

/* Between load.c and load_group.c. */
void *payload_allocate(struct payload *payload, uint64_t size, tensord_block **block,
                       struct error *error);
bool payload_refuse(const struct source *source, struct error *error);
bool payload_load_safetensors(struct payload *payload, struct source *source, struct error *error);
bool payload_load_index(struct payload *payload, const char *path, struct error *error);
