/* The public calls that publish. */
#include "client/files/api.h"
#include "client/files/load.h"

static bool check_leaves_contents(const struct tensord_publish_options *options,
                                  struct error *error)
{
    bool has_contents = options->data || options->ranges || options->items || options->metadata ||
                        (options->flags & (TENSORD_LEND | TENSORD_DEAD | TENSORD_GROUP));
    return !has_contents ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "the file is the contents: leave out data, ranges, items and metadata, and "
                     "TENSORD_LEND, TENSORD_DEAD and TENSORD_GROUP");
}

tensord_status tensord_publish_file_at(const char *file, int line, const char *function,
                                       tensord_client *client,
                                       const struct tensord_publish_options *options,
                                       const struct tensord_file_options *input, tensord_op **op,
                                       tensord_error **error)
{
    struct error fault;
    struct tensord_publish_options publish;
    struct tensord_file_options from;
    if (op)
        *op = NULL;
    if (!files_copy_options(&publish, sizeof(publish), options, &fault) ||
        !files_read_options(&from, input, &fault) || !check_leaves_contents(&publish, &fault))
        return files_fail(&fault, error);

    struct file_input opened = {.is_raw = publish.dtype != 0};
    struct payload payload = {.client = client};
    tensord_status status =
        input_open(&opened, &from, &fault) && payload_load(&payload, &opened, &publish, &fault)
            ? tensord_publish_at(file, line, function, client, &publish, op, error)
            : files_fail(&fault, error);
    payload_release(&payload);
    input_close(&opened);
    return status;
}
