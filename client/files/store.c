#include "client/files/store.h"

#include "client/files/npy_strings.h"
#include "client/tensor_meta.h"
#include "common/dtype.h"

static bool write_npy(struct sink *sink, const struct tensord_tensor *tensor,
                      struct bytes user_data, struct error *error)
{
    struct tensor_meta meta = meta_of_tensor(tensor);
    const void *data = tensor->data;
    if (meta.dtype == DTYPE_STRING)
        return npy_strings_write(sink, &meta, data,
                                 bytes_equal(user_data, bytes_of_string(NPY_BYTES_MARK)), error);

    const struct dtype *type = dtype_by_id(meta.dtype);
    if (!type || !type->numpy)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         ".npy cannot hold %s; use %s--format raw", tensor_meta_text(&meta).text,
                         type && type->safetensors ? "a .safetensors file or " : "");
    struct npy_preamble preamble = npy_preamble(type->numpy, &meta);
    return sink_write(sink, preamble.data, preamble.size, error) &&
           sink_write(sink, data, meta.bytes, error);
}

static bool write_tensor(const tensord_output *output, const struct tensord_tensor *tensor,
                         const char *name, struct bytes user_data, struct error *error)
{
    struct safetensors_entry entry = {name, meta_of_tensor(tensor), .data = tensor->data};
    switch (output->format) {
    case TENSORD_FORMAT_RAW:
        return sink_write(output->file, tensor->data, tensor->bytes, error);
    case TENSORD_FORMAT_SAFETENSORS:
        return safetensors_write(output->file, &entry, 1, NULL, error);
    case TENSORD_FORMAT_SHARDS:
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "%s is a folder, and \"%s\" is one tensor; name a file", output->path,
                         name);
    default:
        output_warn_of_ending(output, ".npy");
        return write_npy(output->file, tensor, user_data, error);
    }
}

bool store_tensor(tensord_output *output, const struct tensord_tensor *tensor, const char *name,
                  struct bytes user_data, struct error *error)
{
    meter_start(&output->sinks.meter, tensor->bytes);
    return write_tensor(output, tensor, name, user_data, error) &&
           sink_set_commit(&output->sinks, error);
}
