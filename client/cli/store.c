#include "client/cli/store.h"

#include "client/cli/formats/npy_strings.h"
#include "client/cli/formats/safetensors.h"
#include "client/cli/session.h"
#include "common/dtype.h"

static bool write_npy(struct sink *sink, const struct tensord_result *result, struct error *error)
{
    struct tensor_meta meta = meta_of_tensor(result->tensor);
    const void *data = result->tensor->data;
    if (meta.dtype == DTYPE_STRING) {
        struct bytes user_data = {result->user_data, result->user_data_size};
        return npy_strings_write(sink, &meta, data,
                                 bytes_equal(user_data, bytes_of_string(NPY_BYTES_MARK)), error);
    }

    const struct dtype *type = dtype_by_id(meta.dtype);
    if (!type || !type->numpy)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         ".npy cannot hold %s; use %s--format raw", tensor_meta_text(&meta).text,
                         type && type->safetensors ? "a .safetensors file or " : "");
    struct npy_preamble preamble = npy_preamble(type->numpy, &meta);
    return sink_write(sink, preamble.data, preamble.size, error) &&
           sink_write(sink, data, meta.bytes, error);
}

static bool write_tensor(const struct destination *destination, const struct tensord_result *result,
                         const char *name, struct error *error)
{
    const struct tensord_tensor *tensor = result->tensor;
    struct safetensors_entry entry = {name, meta_of_tensor(tensor), .data = tensor->data};
    switch (destination->format) {
    case FORMAT_RAW:
        return sink_write(destination->sink, tensor->data, tensor->bytes, error);
    case FORMAT_SAFETENSORS:
        return safetensors_write(destination->sink, &entry, 1, NULL, error);
    case FORMAT_SHARDS:
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "%s is a folder, and \"%s\" is one tensor; name a file", destination->path,
                         name);
    default:
        return write_npy(destination->sink, result, error);
    }
}

bool store_tensor(const struct destination *destination, const struct tensord_result *result,
                  const char *name, struct error *error)
{
    return write_tensor(destination, result, name, error) &&
           sinks_commit(&destination->sink, 1, error);
}
