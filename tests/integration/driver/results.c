/* Commands about operations that have started. */
#include "tests/integration/driver/driver.h"

static json_t *describe_tensor(const struct tensord_tensor *tensor)
{
    json_t *shape = json_array();
    for (size_t i = 0; i < tensor->rank; i++)
        json_array_append_new(shape, json_integer((json_int_t)tensor->dims[i]));
    return json_pack("{ss?sosI}", "dtype", tensord_dtype_name(tensor->dtype), "shape", shape,
                     "size", tensor->bytes);
}

json_t *describe_op(tensord_op *op)
{
    tensord_error *error = NULL;
    tensord_status status = tensord_op_status(op, &error);
    json_t *answer = outcome(status, error);
    const struct tensord_result *result = tensord_op_result(op);
    if (!result)
        return answer;
    json_object_update_new(answer,
                           json_pack("{sIsIsbsIsoss?so?}", "received", result->received, "step",
                                     result->step, "dead", result->dead, "count", result->count,
                                     "user_data", hex_of(result->user_data, result->user_data_size),
                                     "reference", tensord_op_reference(op), "json",
                                     result->json ? json_loads(result->json, 0, NULL) : NULL));
    if (result->tensor)
        json_object_update_new(answer, describe_tensor(result->tensor));
    return answer;
}

static void **op_field(struct driver *driver, json_t *arguments)
{
    return handles_at(&driver->ops, number_field(arguments, "op"));
}

json_t *do_wait(struct driver *driver, json_t *arguments)
{
    tensord_op *op = *op_field(driver, arguments);
    tensord_wait(op, number_field(arguments, "timeout"));
    return tensord_op_done(op) ? describe_op(op) : json_object();
}

static const char *verdict(tensord_op *op, json_t *arguments, uint64_t position)
{
    if (!tensord_op_done(op))
        return "PENDING";
    const struct tensord_result *result = tensord_op_result(op);
    if (result && json_object_get(arguments, "seed") &&
        (result->received != (uint64_t)number_field(arguments, "size") ||
         pattern_difference(result->tensor->data, result->received,
                            number_field(arguments, "seed") + position, 0) >= 0))
        return "WRONG_BYTES";
    return tensord_status_name(tensord_op_status(op, NULL));
}

/* Waits for the "count" operations up to "op", frees them, and counts how they ended. */
json_t *do_wait_all(struct driver *driver, json_t *arguments)
{
    uint64_t count = number_field(arguments, "count");
    uint64_t first = number_field(arguments, "op") + 1 - count;
    int64_t deadline = monotonic_now() + number_field(arguments, "timeout");
    json_t *tally = json_object();
    for (uint64_t i = 0; i < count; i++) {
        void **slot = handles_at(&driver->ops, first + i);
        int64_t left = deadline - monotonic_now();
        tensord_wait(*slot, MAX(left, 0));
        const char *key = verdict(*slot, arguments, i);
        json_object_set_new(tally, key, json_integer(number_field(tally, key) + 1));
        tensord_op_free(*slot);
        *slot = NULL;
    }
    return tally;
}

json_t *do_released(struct driver *driver, json_t *arguments)
{
    tensord_op *op = *op_field(driver, arguments);
    tensord_wait_released(op, number_field(arguments, "timeout"));
    return json_pack("{si}", "reason", tensord_op_release(op));
}

json_t *do_cancel(struct driver *driver, json_t *arguments)
{
    tensord_cancel(*op_field(driver, arguments));
    return json_object();
}

json_t *do_forget(struct driver *driver, json_t *arguments)
{
    void **slot = op_field(driver, arguments);
    tensord_op_free(*slot);
    *slot = NULL;
    return json_object();
}
