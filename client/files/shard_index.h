/* The index of a checkpoint in shards: {"metadata": {...}, "weight_map": {TENSOR: FILE}}. */
#pragma once

#include "common/error.h"

#include <jansson.h>

#define SHARD_INDEX_SUFFIX ".safetensors.index.json"
#define USUAL_SHARD_INDEX "model" SHARD_INDEX_SUFFIX
#define SHARD_INDEX_MAX (64 * MIB)

/* A group made from shards has this key in its metadata. Its value is a string of JSON:
 * {"index_name": FILE, "index": the index, "metadata": {FILE: that shard's own}}. */
#define SHARDS_METADATA_KEY "tensord.shards"

/* Takes UTF-8, with or without a byte-order mark, and UTF-16 with one. NULL on failure. */
json_t *shard_index_parse(struct bytes text, struct error *error);

/* Requires a weight_map whose files all pass shard_name_check. */
bool shard_index_check(json_t *index, struct error *error);

/* Requires a plain, visible file name with that ending, so that a name from an index or a peer can
 * neither leave its folder nor replace a file of another kind. */
bool shard_name_check(const char *name, const char *suffix, struct error *error);

/* X.safetensors.index.json, or that with a variant such as "fp16" before or after "index". */
bool is_shard_index_name(const char *name);
bool shard_index_name_check(const char *name, struct error *error);

/* Loaders that find both X.safetensors and X.safetensors.index.json take only one of them, so one
 * that an earlier checkpoint left could stand in for the other. False for any other path. */
bool shard_twin(const char *path, char *twin, size_t capacity);
bool shard_refuse_twin(const char *folder, const char *twin, struct error *error);
