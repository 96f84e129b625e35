#include "client/lib/tensor/group_read.h"

#include "client/lib/op/allocate.h"
#include "client/lib/tensor/group.h"

static bool check_options(const struct tensord_receive_options *options, struct error *error)
{
    return !(options->data || options->ranges || options->selection) ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "a read from a group has its destinations and slices in its parts");
}

/* The payload is laid out for use already, so it moves in one piece, manifest and all. */
static bool read_all(tensord_op *op, struct plan_source *source, Pb__Receive *receive,
                     struct error *error)
{
    uint64_t size = source->manifest->payload_size;
    struct parts *parts = reading_of(op)->parts = parts_of_payload(op, source->manifest, error);
    return parts &&
           layout_add(&op->layout, &op->client->memory, parts->block->data, size, NULL, 0,
                      PLACE_DESTINATION, error) &&
           reading_send(op, receive, error);
}

bool group_plan_read(tensord_op *op, const struct tensord_receive_options *options,
                     struct plan_source *source, struct parts **parts, struct error *error)
{
    struct plan plan = {source, 1, .wanted = options->parts, .wanted_count = options->part_count};
    return check_options(options, error) && (*parts = plan_describe(&plan, error)) &&
           parts_route(*parts, op->client, purpose_of_parts(op), error) &&
           plan_assign(&plan, *parts, error);
}

static bool read_parts(tensord_op *op, const struct tensord_receive_options *options,
                       struct plan_source *source, Pb__Receive *receive, struct error *error)
{
    if (!group_plan_read(op, options, source, &reading_of(op)->parts, error))
        return false;
    /* Tied destinations are compared after the transfer, which must not have counted by then. */
    if (reading_of(op)->parts->has_comparisons && options->mode == TENSORD_READ && !op->hold)
        op->hold = HOLD_UNTIL_SUCCESS;
    const struct range_array *to = &source->destination;
    return layout_add(&op->layout, &op->client->memory, NULL, 0, to->items, to->count,
                      PLACE_DESTINATION, error) &&
           allocate_stage(op, error) &&
           reading_send_selection(op, receive, source->selection.items, source->selection.count,
                                  error);
}

bool group_start_read(tensord_op *op, const struct tensord_receive_options *options,
                      Pb__Receive *receive, struct error *error)
{
    struct reading *reading = reading_of(op);
    reading->manifest = manifest_ref(options->group->manifest);
    struct plan_source source = {.manifest = reading->manifest};
    bool ok = options->parts
                  ? read_parts(op, options, &source, receive, error)
                  : check_options(options, error) && read_all(op, &source, receive, error);
    plan_source_release(&source);
    return ok;
}
