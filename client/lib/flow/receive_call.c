/* tensord_receive, which is one request unless its destination may be in GPU memory. */
#include "client/lib/flow/gpu_read.h"
#include "client/lib/op/reference.h"
#include "client/lib/tensor/group.h"
#include "client/lib/tensor/receive.h"

static const struct op_type *type_for(const struct tensord_receive_options *options)
{
    bool has_destination = options->data || options->ranges || options->parts;
    return options->flags & TENSORD_GPU && has_destination && mode_moves_bytes(options->mode)
               ? &gpu_read_type.op
               : &receive_type;
}

tensord_status tensord_receive_at(const char *file, int line, const char *function,
                                  tensord_client *client,
                                  const struct tensord_receive_options *given_options,
                                  tensord_op **op, tensord_error **error_out)
{
    struct tensord_receive_options options;
    struct tensord_reference reference;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !receive_check_handle(options.mode == TENSORD_MAP || options.flags & TENSORD_CONFIRM_LATER,
                              op, &error) ||
        (options.reference && !reference_parse(options.reference, &reference, &error)) ||
        (options.group && !group_check_readable(options.group, &error)))
        return api_fail(&error, error_out);

    struct op_key key = {options.peer, options.space, options.name, options.step, 0, 0};
    if (options.group)
        key = options.group->key;
    else if (options.reference)
        key = reference_key(&reference);
    return op_run(client, type_for(&options), (struct source_line){file, line, function}, &options,
                  &key, op, error_out);
}
