/* Writing what was sent verbatim. */
#include "client/files/store.h"

static bool open_target(tensord_output *output, struct error *error)
{
    const struct listing *listing = &output->unpacking.listing;
    if (output->file && !listing->is_folder) {
        if (listing->entries->is_executable)
            sink_make_executable(output->file);
        return true;
    }
    if (output->file && !sink_is_new_file(output->file))
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "it is a folder of files, and %s is no folder", output->path);
    sink_close(output->file);
    output->file = NULL;
    return staging_open(&output->unpacking.staging, output->path, listing, error);
}

bool unpack_begin(tensord_output *output, const tensord_group *group, struct error *error)
{
    struct bytes metadata = {0};
    metadata.data = tensord_group_metadata(group, &metadata.size);
    if (!listing_decode(metadata, &output->unpacking.listing, error) || !open_target(output, error))
        return false;
    meter_start(&output->sinks.meter, output->unpacking.listing.bytes);
    return true;
}

/* Makes entries until one of them lacks bytes, or there are no more. */
static bool reach_unwritten(tensord_output *output, struct error *error)
{
    struct unpacking *unpacking = &output->unpacking;
    while (!unpacking->left && unpacking->begun < unpacking->listing.count) {
        unpacking->left = unpacking->listing.entries[unpacking->begun++].size;
        if (!output->file && !staging_make_next(&unpacking->staging, error))
            return false;
    }
    return true;
}

static bool refuse_mismatch(struct error *error)
{
    return error_set(error, STATUS_DATA_LOSS, "the files that came are not those in their list");
}

bool unpack_group(tensord_output *output, const tensord_group *group, const uint8_t *payload,
                  struct error *error)
{
    struct unpacking *unpacking = &output->unpacking;
    for (size_t i = 0; i < tensord_group_count(group); i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        if (!reach_unwritten(output, error))
            return false;
        if (!tensor->bytes || tensor->bytes > unpacking->left ||
            strcmp(tensor->name, unpacking->listing.entries[unpacking->begun - 1].name) != 0)
            return refuse_mismatch(error);
        struct bytes data = {payload + tensor->offset, tensor->bytes};
        if (!(output->file ? sink_write(output->file, data.data, data.size, error)
                           : staging_write(&unpacking->staging, data, &output->sinks.meter, error)))
            return false;
        unpacking->left -= data.size;
    }
    return true;
}

bool unpack_commit(tensord_output *output, struct error *error)
{
    return reach_unwritten(output, error) && (!output->unpacking.left || refuse_mismatch(error)) &&
           (output->file ? sink_set_commit(&output->sinks, error)
                         : staging_commit(&output->unpacking.staging, error));
}
