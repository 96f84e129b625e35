/* Writes what a receive brought. When these succeed, the files are whole, synced and in place. */
#pragma once

#include "client/cli/formats/format.h"
#include "client/cli/formats/sink.h"
#include "client/lib/tensord.h"

struct destination {
    const char *path;
    enum format format; /* FORMAT_UNKNOWN: whatever suits what comes */
    struct sink *sink;  /* open already, unless the format is FORMAT_SHARDS */
};

/* `name` is what a single tensor is called inside a .safetensors file. */
bool store_tensor(const struct destination *destination, const struct tensord_result *result,
                  const char *name, struct error *error);

bool store_group(const struct destination *destination, tensord_op *op, struct error *error);
