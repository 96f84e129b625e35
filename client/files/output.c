/* The public calls that store a result. */
#include "client/files/api.h"
#include "client/files/paths.h"
#include "client/files/store.h"
#include "client/tensor_meta.h"

#include <stdlib.h>

static bool open_output(const struct tensord_file_options *options, tensord_output **result,
                        struct error *error)
{
    bool is_chosen = options->format && options->format != TENSORD_FORMAT_FILES;
    tensord_format format = is_chosen ? options->format : format_of_path(options->path);
    if (format == TENSORD_FORMAT_SHARDS && strcmp(options->path, "-") == 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "shards cannot go to standard output");
    tensord_output *output = calloc(1, sizeof(*output));
    if (!output)
        return error_no_memory(error);
    output->format = format;
    sink_set_init(&output->sinks, meter_for(options));
    *result = output; /* before any file is made, for tensord_output_abandon */

    if (!(output->path = strdup(options->path)))
        return error_no_memory(error);
    if (format != TENSORD_FORMAT_SHARDS)
        output->file = sink_open(&output->sinks, output->path, error);
    return format == TENSORD_FORMAT_SHARDS || output->file;
}

tensord_status tensord_output_open(const struct tensord_file_options *options,
                                   tensord_output **output, tensord_error **error)
{
    struct error fault;
    struct tensord_file_options checked;
    *output = NULL;
    if (files_read_options(&checked, options, &fault) && open_output(&checked, output, &fault))
        return TENSORD_OK;
    tensord_output *unfinished = *output;
    *output = NULL;
    tensord_output_free(unfinished);
    return files_fail(&fault, error);
}

bool output_begin(tensord_output *output, struct error *error)
{
    if (output->is_used)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "an output takes one result; open %s again", output->path);
    output->is_used = true;
    return true;
}

void output_warn_of_ending(const tensord_output *output, const char *format)
{
    const char *name = basename(output->path);
    const char *ending = strrchr(name, '.');
    if (output->format == TENSORD_FORMAT_AUTO && ending && ending != name &&
        sink_folder(output->file))
        meter_warn(&output->sinks.meter,
                   "%s gets a %s header, whatever its name says; to move a file unchanged, put it "
                   "with --files",
                   output->path, format);
}

static bool refuse_incomplete(struct error *error)
{
    return error_set(error, STATUS_FAILED_PRECONDITION,
                     "the result does not have whole tensors, each in one piece of memory");
}

static bool is_in_one_piece(const struct tensord_tensor *tensor)
{
    return tensor->data || tensor->bytes == 0;
}

static bool list_parts(const tensord_op *op, const tensord_group *group,
                       struct group_contents *contents, struct error *error)
{
    contents->is_whole = group && contents->count == tensord_group_count(group);
    for (size_t i = 0; i < contents->count; i++) {
        const struct tensord_tensor *part = tensord_op_part(op, i);
        if (!is_in_one_piece(part))
            return refuse_incomplete(error);
        const struct tensord_tensor *listed = group ? tensord_group_find(group, part->name) : NULL;
        contents->is_whole &= listed && listed->bytes == part->bytes;
        contents->entries[i] =
            (struct safetensors_entry){part->name, meta_of_tensor(part), .data = part->data};
    }
    return true;
}

static bool list_whole_group(const struct tensord_result *result, const tensord_group *group,
                             struct group_contents *contents, struct error *error)
{
    const uint8_t *payload = result->tensor->data;
    if (contents->count > 0 && (!payload || result->received != result->tensor->bytes))
        return refuse_incomplete(error);
    contents->is_whole = true;
    for (size_t i = 0; i < contents->count; i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        contents->entries[i] = (struct safetensors_entry){tensor->name, meta_of_tensor(tensor),
                                                          .data = payload + tensor->offset};
    }
    return true;
}

static bool store_files(tensord_output *output, const struct tensord_result *result,
                        const tensord_group *group, struct error *error)
{
    const uint8_t *payload = result->tensor->data;
    if (listing_says_streamed(group))
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "these files are being streamed; receive them as a stream");
    if (tensord_group_count(group) > 0 && (!payload || result->received != result->tensor->bytes))
        return refuse_incomplete(error);
    return unpack_begin(output, group, error) && unpack_group(output, group, payload, error) &&
           unpack_commit(output, error);
}

static bool store_tensors(tensord_output *output, tensord_op *op, const tensord_group *group,
                          struct error *error)
{
    const struct tensord_result *result = tensord_op_result(op);
    bool has_parts = tensord_op_part(op, 0) != NULL;
    struct group_contents contents = {.count =
                                          has_parts ? result->count : tensord_group_count(group)};
    if (group)
        contents.metadata.data = tensord_group_metadata(group, &contents.metadata.size);
    contents.entries = calloc(contents.count + 1, sizeof(*contents.entries));
    bool is_listed = !contents.entries ? error_no_memory(error)
                     : has_parts       ? list_parts(op, group, &contents, error)
                                       : list_whole_group(result, group, &contents, error);
    bool is_stored = is_listed && store_group(output, &contents, error);
    free(contents.entries);
    return is_stored;
}

static bool store_group_result(tensord_output *output, tensord_op *op, struct error *error)
{
    bool has_parts = tensord_op_part(op, 0) != NULL;
    tensord_group *group = NULL;
    tensord_error *failure;
    /* Parts can be stored without their group, which would only add its metadata. */
    if (tensord_op_group(op, &group, has_parts ? NULL : &failure) != TENSORD_OK && !has_parts)
        return files_adopt_failure(failure, error);

    bool is_stored = !has_parts && listing_is_in(group)
                         ? store_files(output, tensord_op_result(op), group, error)
                         : store_tensors(output, op, group, error);
    tensord_group_free(group);
    return is_stored;
}

static bool store_result(tensord_output *output, tensord_op *op, const char *name,
                         struct error *error)
{
    const struct tensord_result *result = op ? tensord_op_result(op) : NULL;
    if (!result || (!result->dead && !result->tensor))
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "only a receive that succeeded can be stored");
    if (result->dead)
        return error_set(error, STATUS_FAILED_PRECONDITION, "the step is dead: it has no value");
    const struct tensord_tensor *part = tensord_op_part(op, 0);
    bool is_named = part && part->name && *part->name;
    bool is_picked_alone = part && result->count == 1 && output_holds_one_tensor(output);
    if ((result->is_group || is_named) && !is_picked_alone)
        return store_group_result(output, op, error);

    const struct tensord_tensor *tensor = part ? part : result->tensor;
    if (part ? result->count != 1 : result->received != tensor->bytes)
        return refuse_incomplete(error);
    struct bytes user_data = {result->user_data, result->user_data_size};
    return is_in_one_piece(tensor)
               ? store_tensor(output, tensor, name ? name : "tensor", user_data, error)
               : refuse_incomplete(error);
}

tensord_status tensord_output_store(tensord_output *output, tensord_op *op, const char *name,
                                    tensord_error **error)
{
    struct error fault;
    return output_begin(output, &fault) && store_result(output, op, name, &fault)
               ? TENSORD_OK
               : files_fail(&fault, error);
}

void tensord_output_abandon(tensord_output *output)
{
    if (!output)
        return;
    staging_abandon(&output->unpacking.staging);
    sink_set_abandon(&output->sinks);
}

void tensord_output_free(tensord_output *output)
{
    if (!output)
        return;
    staging_release(&output->unpacking.staging);
    listing_release(&output->unpacking.listing);
    sink_set_release(&output->sinks);
    free(output->path);
    free(output);
}
