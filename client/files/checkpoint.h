/* A group on disk: one .safetensors file, or shards with their index. All headers are read and
 * checked first, so that a fault or a limit is found before any tensor has been read. */
#pragma once

#include "client/files/safetensors.h"
#include "client/lib/tensord.h"

struct checkpoint_file {
    char *label; /* for errors */
    struct source source;
    struct safetensors_header header;
    uint64_t end; /* the size that the header gives the file */
};

/* Set `meter`, leave the rest zero, and close it whatever the result. */
struct checkpoint {
    struct meter *meter;
    struct checkpoint_file *files;
    size_t file_count;
    size_t tensor_count;
    uint64_t data_size;
    char *metadata; /* the group's, as JSON; or NULL */
};

/* Takes over `source`, a single file. */
bool checkpoint_open_file(struct checkpoint *checkpoint, struct source *source, const char *label,
                          struct error *error);

bool checkpoint_open_index(struct checkpoint *checkpoint, const char *path, struct error *error);

/* Reads a file's tensors, in their order. After its last byte, it expects the end. */
bool checkpoint_read(struct checkpoint_file *file, const struct safetensors_entry *entry,
                     void *into, struct error *error);

bool checkpoint_has_file(const struct checkpoint *checkpoint, const char *name);

void checkpoint_close(struct checkpoint *checkpoint);

static inline struct tensord_item item_of_entry(const struct safetensors_entry *entry, void *data)
{
    return (struct tensord_item){.name = entry->name,
                                 .dtype = entry->meta.dtype,
                                 .rank = entry->meta.rank,
                                 .dims = entry->meta.dims,
                                 .data = data};
}
