/* Commands that start operations. With "count", a publish or receive is repeated at the following
 * steps, and a publish with the following seeds. With "same_step", the step stays 0. */
#include "tests/integration/driver/driver.h"

#include <stdio.h>

#define FLAG(name)            \
    {                         \
#name, TENSORD_##name \
    }

static const struct {
    const char *name;
    uint64_t value;
} flag_names[] = {
    FLAG(ASYNC),     FLAG(MORE),      FLAG(CHECKSUM),      FLAG(LEND),
    FLAG(HAND_OVER), FLAG(KEEP),      FLAG(DEAD),          FLAG(NEWEST),
    FLAG(NO_WAIT),   FLAG(FAIL_FAST), FLAG(CONFIRM_LATER), FLAG(MAY_ALLOCATE),
    FLAG(PREFIX),    FLAG(ALL_STEPS), FLAG(LOW_PRIORITY),  FLAG(WAIT_FOR_PEER),
};

static uint64_t flags_of(json_t *arguments)
{
    uint64_t flags = 0;
    for (size_t i = 0; i < ARRAY_SIZE(flag_names); i++) {
        if (json_is_true(json_object_get(arguments, flag_names[i].name)))
            flags |= flag_names[i].value;
    }
    return flags;
}

#define COMMON_OPTIONS(arguments)                                                   \
    .flags = flags_of(arguments), .space = text_field(arguments, "space"),          \
    .name = text_field(arguments, "name"), .step = number_field(arguments, "step"), \
    .site = {(uint32_t)number_field(arguments, "table"), number_field(arguments, "handle")}

static uint32_t dtype_of(json_t *arguments)
{
    const char *name = text_field(arguments, "dtype");
    return name ? tensord_dtype_by_name(name) : (uint32_t)number_field(arguments, "dtype");
}

static const uint64_t *numbers_of(struct driver *driver, json_t *arguments, const char *key,
                                  uint32_t *rank)
{
    json_t *shape = json_object_get(arguments, key);
    *rank = (uint32_t)json_array_size(shape);
    uint64_t *dims = scratch_alloc(driver, *rank * sizeof(*dims));
    for (size_t i = 0; i < *rank; i++)
        dims[i] = json_integer_value(json_array_get(shape, i));
    return dims;
}

static struct tensord_range range_of(struct driver *driver, json_t *object)
{
    struct buffer *buffer = buffer_field(driver, object);
    struct tensord_range range = {
        .base = buffer ? buffer->data : NULL,
        .offset = number_field(object, "offset"),
        .length = number_field(object, "length"),
        .count = number_field(object, "count"),
        .stride = number_field(object, "stride"),
    };
    json_t *list = json_object_get(object, "indexes");
    if (list) {
        range.count = json_array_size(list);
        uint32_t *indexes = scratch_alloc(driver, range.count * sizeof(*indexes));
        for (size_t i = 0; i < range.count; i++)
            indexes[i] = (uint32_t)json_integer_value(json_array_get(list, i));
        range.indexes = indexes;
    }
    return range;
}

static const struct tensord_range *ranges_of(struct driver *driver, json_t *arguments,
                                             const char *key, size_t *count)
{
    json_t *list = json_object_get(arguments, key);
    if (!list)
        return NULL;
    *count = json_array_size(list);
    struct tensord_range *ranges = scratch_alloc(driver, *count * sizeof(*ranges));
    for (size_t i = 0; i < *count; i++)
        ranges[i] = range_of(driver, json_array_get(list, i));
    return ranges;
}

/* Keeps `op`, and answers with its number, and with its result if it has ended. */
static json_t *started(struct driver *driver, tensord_status status, tensord_op *op,
                       tensord_error *error)
{
    if (status)
        return outcome(status, error);
    json_t *answer = tensord_op_done(op) ? describe_op(op) : json_object();
    json_object_set_new(answer, "op", json_integer((json_int_t)handles_add(&driver->ops, op)));
    return answer;
}

/* With "numbered", each step has a name of its own. */
static const char *name_at(json_t *arguments, int64_t step, char room[TENSORD_NAME_MAX + 1])
{
    const char *name = text_field(arguments, "name");
    if (!json_object_get(arguments, "NUMBERED"))
        return name;
    snprintf(room, TENSORD_NAME_MAX + 1, "%s%lld", name, (long long)step);
    return room;
}

/* With "ranks", the tensor is the box at "offset" of "w", whose shape is "whole". With "queue", it
 * is pushed. */
static tensord_status publish(struct driver *driver, json_t *arguments,
                              struct tensord_publish_options options, tensord_op **op,
                              tensord_error **error)
{
    uint32_t rank;
    struct tensord_item item = {"w", options.dtype, options.rank, options.dims,
                                .data = options.data};
    struct tensord_shard shard;
    if (json_object_get(arguments, "QUEUE"))
        return tensord_push(driver->client, &options, op, error);
    if ((options.shard_ranks = number_field(arguments, "ranks"))) {
        shard = (struct tensord_shard){numbers_of(driver, arguments, "whole", &rank),
                                       numbers_of(driver, arguments, "offset", &rank)};
        options.flags |= TENSORD_GROUP;
        options.items = &item;
        options.item_count = 1;
        options.shards = &shard;
        options.shard_rank = number_field(arguments, "rank");
        options.run = text_field(arguments, "run");
    }
    return tensord_publish(driver->client, &options, op, error);
}

json_t *do_publish(struct driver *driver, json_t *arguments)
{
    struct bytes user_data = hex_field(driver, arguments, "user_data");
    struct tensord_publish_options *options = TENSORD_OPTIONS(
        publish, COMMON_OPTIONS(arguments), .dtype = dtype_of(arguments),
        .data = hex_field(driver, arguments, "data").data, .bytes = number_field(arguments, "size"),
        .readers = number_field(arguments, "readers"),
        .keep_last = number_field(arguments, "keep_last"), .ttl_ns = number_field(arguments, "ttl"),
        .user_data = user_data.data, .user_data_size = user_data.size);
    options->dims = numbers_of(driver, arguments, "shape", &options->rank);
    options->ranges = ranges_of(driver, arguments, "ranges", &options->range_count);
    struct buffer *buffer = buffer_field(driver, arguments);
    uint8_t *generated = NULL;
    if (buffer)
        options->data = buffer->data;
    else if (!options->data && !options->ranges && options->bytes)
        options->data = generated = scratch_alloc(driver, options->bytes);

    uint64_t seed = number_field(arguments, "seed");
    char name[TENSORD_NAME_MAX + 1];
    int64_t number = options->step;
    for (int64_t left = number_field(arguments, "count");; left--, number++, seed++) {
        options->name = name_at(arguments, number, name);
        options->step = json_object_get(arguments, "SAME_STEP") ? 0 : number;
        if (generated)
            pattern_fill(generated, options->bytes, seed);
        tensord_op *op = NULL;
        tensord_error *error = NULL;
        tensord_status status = publish(driver, arguments, *options, &op, &error);
        if (status || left <= 1)
            return started(driver, status, op, error);
        handles_add(&driver->ops, op);
    }
}

json_t *do_receive(struct driver *driver, json_t *arguments)
{
    struct buffer *buffer = buffer_field(driver, arguments);
    struct tensord_receive_options *options = TENSORD_OPTIONS(
        receive, COMMON_OPTIONS(arguments), .peer = text_field(arguments, "peer"),
        .reference = text_field(arguments, "reference"),
        .mode = (tensord_mode)number_field(arguments, "mode"),
        .timeout_ns = number_field(arguments, "timeout"), .ttl_ns = number_field(arguments, "ttl"),
        .data = buffer ? buffer->data : NULL, .bytes = buffer ? buffer->size : 0,
        .dtype = dtype_of(arguments));
    options->dims = numbers_of(driver, arguments, "shape", &options->rank);
    options->ranges = ranges_of(driver, arguments, "ranges", &options->range_count);
    options->selection = ranges_of(driver, arguments, "selection", &options->selection_count);

    int64_t stride = !json_object_get(arguments, "SAME_STEP");
    for (int64_t left = number_field(arguments, "count");; left--, options->step += stride) {
        tensord_op *op = NULL;
        tensord_error *error = NULL;
        tensord_status status = tensord_receive(driver->client, options, &op, &error);
        if (status || left <= 1)
            return started(driver, status, op, error);
        handles_add(&driver->ops, op);
    }
}

static const char *const *hosts_of(struct driver *driver, json_t *arguments)
{
    json_t *list = json_object_get(arguments, "hosts");
    const char **hosts = scratch_alloc(driver, json_array_size(list) * sizeof(*hosts));
    for (size_t i = 0; i < json_array_size(list); i++)
        hosts[i] = json_string_value(json_array_get(list, i));
    return hosts;
}

#define HOST_OPTIONS(arguments)                                                                    \
    COMMON_OPTIONS(arguments), .hosts = hosts_of(driver, arguments),                               \
                               .host_count = json_array_size(json_object_get(arguments, "hosts")), \
                               .timeout_ns = number_field(arguments, "timeout")

/* Reads the box of "w" that has "shape" and "offset" into the buffer. */
json_t *do_gather(struct driver *driver, json_t *arguments)
{
    uint32_t rank;
    const uint64_t *dims = numbers_of(driver, arguments, "shape", &rank);
    const uint64_t *offset = numbers_of(driver, arguments, "offset", &rank);
    struct tensord_slice *slices = scratch_alloc(driver, rank * sizeof(*slices));
    for (size_t i = 0; i < rank; i++)
        slices[i] = (struct tensord_slice){i, offset[i], offset[i] + dims[i]};
    struct buffer *buffer = buffer_field(driver, arguments);
    struct tensord_part part = {"w", slices, rank, buffer->data, .bytes = buffer->size};
    tensord_op *op = NULL;
    tensord_error *error = NULL;
    tensord_status status = tensord_gather(
        driver->client,
        TENSORD_OPTIONS(gather, HOST_OPTIONS(arguments), .parts = &part, .part_count = 1), &op,
        &error);
    return started(driver, status, op, error);
}

#define FAIL_OPTIONS(arguments)                                                                   \
    TENSORD_OPTIONS(                                                                              \
        fail, COMMON_OPTIONS(arguments), .code = (tensord_status)number_field(arguments, "code"), \
        .message = text_field(arguments, "message"), .ttl_ns = number_field(arguments, "ttl"))

/* A command that makes one call, given all of its arguments but the last two. */
#define SIMPLE_COMMAND(name, ...)                                         \
    json_t *do_##name(struct driver *driver, json_t *arguments)           \
    {                                                                     \
        tensord_op *op = NULL;                                            \
        tensord_error *error = NULL;                                      \
        tensord_status status = tensord_##name(__VA_ARGS__, &op, &error); \
        return started(driver, status, op, error);                        \
    }

SIMPLE_COMMAND(fail, driver->client, FAIL_OPTIONS(arguments))
SIMPLE_COMMAND(remove, driver->client, TENSORD_OPTIONS(key, COMMON_OPTIONS(arguments)))
SIMPLE_COMMAND(promise, driver->client, TENSORD_OPTIONS(key, COMMON_OPTIONS(arguments)))
SIMPLE_COMMAND(finish, *handles_at(&driver->ops, number_field(arguments, "op")),
               FAIL_OPTIONS(arguments))
SIMPLE_COMMAND(pull, driver->client, TENSORD_OPTIONS(pull, HOST_OPTIONS(arguments)))
SIMPLE_COMMAND(query, driver->client,
               TENSORD_OPTIONS(query, COMMON_OPTIONS(arguments),
                               .peer = text_field(arguments, "peer"),
                               .topic = text_field(arguments, "topic"),
                               .argument = text_field(arguments, "argument"),
                               .timeout_ns = number_field(arguments, "timeout")))
