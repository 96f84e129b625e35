/* The .safetensors format: a size, a JSON header, and the tensors' bytes without gaps. */
#pragma once

#include "client/files/backlog.h"
#include "client/files/source.h"
#include "common/tensor.h"

#include <jansson.h>

#define SAFETENSORS_HEADER_MAX 100000000 /* the format's own limit */

struct safetensors_entry {
    const char *name;
    struct tensor_meta meta;
    uint64_t offset; /* read: where its bytes are in the data */

    /* To be written: from memory, or from a backlog. */
    const void *data;
    struct backlog *backlog;
    uint64_t backlog_offset;
};

struct safetensors_header {
    json_t *json;                      /* holds the names and the metadata */
    json_t *metadata;                  /* an object of strings, or NULL */
    struct safetensors_entry *entries; /* in the order of their bytes */
    size_t count;
    uint64_t data_size;
};

bool safetensors_looks_like(struct bytes start);

/* Reads up to the data. Where the file's size is known, it checks that too. Release the header
 * whatever the result. */
bool safetensors_read_header(struct source *source, struct safetensors_header *header,
                             struct error *error);
void safetensors_header_release(struct safetensors_header *header);

/* Fails if the format has no name for the entry's dtype. */
bool safetensors_check_dtype(const struct safetensors_entry *entry, struct error *error);

/* Writes a whole file, with the entries in the order given, unless that would misalign one: then it
 * sorts them. `metadata` may be NULL. */
bool safetensors_write(struct sink *sink, struct safetensors_entry *entries, size_t count,
                       json_t *metadata, struct error *error);
