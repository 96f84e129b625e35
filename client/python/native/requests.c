/* Starts the operations that are one request each. */
#include "client/python/native/native.h"

static bool parse_item(PyObject *tuple, struct arena *arena, struct tensord_item *item,
                       struct tensord_shard *shard)
{
    PyObject *whole = PyTuple_GetItem(tuple, 2);
    if (!whole || !parse_view(PyTuple_GetItem(tuple, 1), arena, item) ||
        !PyArg_Parse(PyTuple_GetItem(tuple, 0), "s", &item->name))
        return false;
    uint32_t rank;
    return whole == Py_None || !shard ||
           (parse_shape(PyTuple_GetItem(whole, 0), arena, &shard->shape, &rank) &&
            parse_shape(PyTuple_GetItem(whole, 1), arena, &shard->offset, &rank));
}

static bool parse_items(PyObject *list, struct arena *arena,
                        struct tensord_publish_options *options)
{
    Py_ssize_t count = PyList_Size(list);
    struct tensord_item *items = scratch(arena, count, sizeof(*items));
    struct tensord_shard *shards = NULL;
    if (!items || (options->shard_ranks && !(shards = scratch(arena, count, sizeof(*shards)))))
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!parse_item(PyList_GetItem(list, i), arena, &items[i], shards ? &shards[i] : NULL))
            return false;
        if (options->flags & TENSORD_LEND)
            items[i].copy = false;
        else if (!items[i].copy)
            options->flags |= TENSORD_HAND_OVER;
    }
    options->items = items;
    options->item_count = count;
    options->shards = shards;
    return true;
}

static bool parse_group(PyObject *group, struct arena *arena,
                        struct tensord_publish_options *options)
{
    PyObject *items, *membership;
    options->flags |= TENSORD_GROUP;
    return PyArg_ParseTuple(group, "O!z#z#O", &PyList_Type, &items, &options->metadata,
                            &options->metadata_size, &options->tree, &options->tree_size,
                            &membership) &&
           (membership == Py_None ||
            PyArg_ParseTuple(membership, "IIs;`run` is a string", &options->shard_rank,
                             &options->shard_ranks, &options->run)) &&
           parse_items(items, arena, options);
}

static bool parse_content(PyObject *content, PyObject *group, struct arena *arena,
                          struct tensord_publish_options *options)
{
    if (group)
        return parse_group(group, arena, options);
    if (!content) {
        options->flags |= TENSORD_DEAD;
        return true;
    }
    struct tensord_item item;
    if (!parse_view(content, arena, &item))
        return false;
    if (!item.copy && !(options->flags & TENSORD_LEND))
        options->flags |= TENSORD_HAND_OVER;
    options->dtype = item.dtype;
    options->rank = item.rank;
    options->dims = item.dims;
    options->data = item.data;
    options->ranges = item.ranges;
    options->range_count = item.range_count;
    options->bytes = item.bytes;
    return true;
}

static PyObject *publish_file(PyObject *self, PyObject *file, struct arena *arena,
                              struct tensord_publish_options *options)
{
    struct tensord_file_options input = file_options();
    PyObject *shape;
    if (!PyArg_ParseTuple(file, "yIOI", &input.path, &options->dtype, &shape, &input.format) ||
        (shape != Py_None && !parse_shape(shape, arena, &options->dims, &options->rank)))
        return NULL;
    return START(tensord_publish_file_at, NO_C_SITE, CLIENT(self), options, &input);
}

/* What a publish and a push have in common. */
#define CONTENT_ARGUMENTS(options, content, group)                                               \
    KEY_ARGUMENTS(options), ARGUMENT("content", as_object, &(content)),                          \
        ARGUMENT("group", as_object, &(group)), ARGUMENT("ttl", as_duration, &(options).ttl_ns), \
        FLAG("lend", options, TENSORD_LEND),                                                     \
        {"metadata", as_bytes, &(options).user_data, {.size = &(options).user_data_size}},       \
        FLAG("checksum", options, TENSORD_CHECKSUM)

NAMED_FUNCTION(connection_publish)
{
    struct tensord_publish_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    PyObject *content = NULL, *group = NULL, *file = NULL;
    if (!PARSE_NAMED(CONTENT_ARGUMENTS(options, content, group), ARGUMENT("file", as_object, &file),
                     READERS(options), FLAG("keep", options, TENSORD_KEEP),
                     ARGUMENT("keep_last", as_uint32, &options.keep_last),
                     FLAG("more", options, TENSORD_MORE), FLAG("delta", options, TENSORD_DELTA),
                     FENCE_ARGUMENT(options)))
        return NULL;
    if (options.readers == 1)
        options.readers = 0; /* the default, which alone goes with `keep` */
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (file)
        result = publish_file(self, file, &arena, &options);
    else if (parse_content(content, group, &arena, &options))
        result = START(tensord_publish_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    return result;
}

NAMED_FUNCTION(connection_push)
{
    struct tensord_publish_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    PyObject *content = NULL, *group = NULL;
    if (!PARSE_NAMED(CONTENT_ARGUMENTS(options, content, group),
                     ARGUMENT("max_unread", as_uint32, &options.max_unread),
                     ARGUMENT("timeout", as_duration, &options.timeout_ns),
                     FENCE_ARGUMENT(options)))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_content(content, group, &arena, &options))
        result = START(tensord_push_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    return result;
}

/* The destination's dtype and shape are what the tensor must have. */
static bool parse_destination(PyObject *out, struct arena *arena,
                              struct tensord_receive_options *options)
{
    struct tensord_item item;
    if (!parse_view(out, arena, &item))
        return false;
    options->data = (void *)item.data;
    options->bytes = item.data ? item.bytes : 0;
    options->ranges = item.ranges;
    options->range_count = item.range_count;
    options->dtype = item.dtype;
    options->rank = item.rank;
    options->dims = item.dims;
    return true;
}

NAMED_FUNCTION(connection_receive)
{
    struct tensord_receive_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    const char *source = NULL;
    PyObject *out = NULL;
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), ARGUMENT("source", as_text, &source),
                     ARGUMENT("out", as_object, &out), LOOKUP_ARGUMENTS(options),
                     READER_ARGUMENTS(options), FLAG("more", options, TENSORD_MORE),
                     ARGUMENT("ttl", as_duration, &options.ttl_ns), FENCE_ARGUMENT(options)))
        return NULL;
    *(options.name ? &options.peer : &options.reference) = source;
    options.flags |= options.mode & TIMED_MODE ? TENSORD_TIMED : 0;
    options.mode &= ~TIMED_MODE;
    if (options.mode == QUICK_READ) {
        options.mode = TENSORD_READ;
        options.flags |= TENSORD_CONFIRM_LAZILY;
    }
    if (options.mode == TENSORD_READ)
        options.flags |= TENSORD_CONFIRM_LATER;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (!out || parse_destination(out, &arena, &options))
        result = START(tensord_receive_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    return op_as_receive(result, options.mode, out);
}

#define FAILURE_ARGUMENTS(options)                        \
    ARGUMENT("code", as_uint32, &(options).code),         \
        ARGUMENT("message", as_text, &(options).message), \
        ARGUMENT("origin", as_text, &(options).origin)

NAMED_FUNCTION(connection_fail)
{
    struct tensord_fail_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), FAILURE_ARGUMENTS(options),
                     FLAG("is_prefix", options, TENSORD_PREFIX),
                     ARGUMENT("ttl", as_duration, &options.ttl_ns)))
        return NULL;
    return START(tensord_fail_at, NO_C_SITE, CLIENT(self), &options);
}

NAMED_FUNCTION(op_finish)
{
    struct tensord_fail_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    if (!PARSE_NAMED(ARGUMENT("site", as_site, &options.site), FAILURE_ARGUMENTS(options)))
        return NULL;
    return START(tensord_finish_at, NO_C_SITE, OP(self), &options);
}

NAMED_FUNCTION(connection_remove)
{
    struct tensord_key_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), FLAG("is_prefix", options, TENSORD_PREFIX),
                     FLAG("all_steps", options, TENSORD_ALL_STEPS)))
        return NULL;
    return START(tensord_remove_at, NO_C_SITE, CLIENT(self), &options);
}

NAMED_FUNCTION(connection_promise)
{
    struct tensord_key_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    if (!PARSE_NAMED(KEY_ARGUMENTS(options)))
        return NULL;
    return START(tensord_promise_at, NO_C_SITE, CLIENT(self), &options);
}

NAMED_FUNCTION(connection_query)
{
    struct tensord_query_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), ARGUMENT("topic", as_text, &options.topic),
                     ARGUMENT("argument", as_text, &options.argument),
                     ARGUMENT("peer", as_text, &options.peer),
                     ARGUMENT("timeout", as_duration, &options.timeout_ns)))
        return NULL;
    return START(tensord_query, CLIENT(self), &options);
}
