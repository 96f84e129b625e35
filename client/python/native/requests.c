/* Starts the operations that are one request each. */
#include "client/python/native/native.h"

static bool parse_group(PyObject *dict, struct arena *arena,
                        struct tensord_publish_options *options)
{
    struct tensord_item *items = scratch(arena, PyDict_Size(dict), sizeof(*items));
    if (!items)
        return false;
    options->flags |= TENSORD_GROUP;
    options->items = items;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        struct tensord_item *item = &items[options->item_count++];
        if (!parse_view(value, arena, item) ||
            !PyArg_Parse(key, "s;the keys of a group must be strings", &item->name))
            return false;
        if (options->flags & TENSORD_LEND)
            item->copy = false;
        else if (!item->copy)
            options->flags |= TENSORD_HAND_OVER;
    }
    return true;
}

static bool parse_content(PyObject *content, struct arena *arena,
                          struct tensord_publish_options *options)
{
    if (content && PyDict_Check(content))
        return parse_group(content, arena, options);
    if (options->metadata)
        return raise_invalid("only a mapping of tensors has `group_metadata`");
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
    if (!PyArg_ParseTuple(file, "yIO", &input.path, &options->dtype, &shape) ||
        (shape != Py_None && !parse_shape(shape, arena, &options->dims, &options->rank)))
        return NULL;
    return START(tensord_publish_file_at, NO_C_SITE, CLIENT(self), options, &input);
}

NAMED_FUNCTION(connection_publish)
{
    struct tensord_publish_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    PyObject *content = NULL, *file = NULL;
    if (!PARSE_NAMED(
            KEY_ARGUMENTS(options), ARGUMENT("content", as_object, &content),
            ARGUMENT("file", as_object, &file), READERS(options),
            FLAG("keep", options, TENSORD_KEEP),
            ARGUMENT("keep_last", as_uint32, &options.keep_last),
            ARGUMENT("ttl", as_duration, &options.ttl_ns), FLAG("lend", options, TENSORD_LEND),
            {"metadata", as_bytes, &options.user_data, {.size = &options.user_data_size}},
            {"group_metadata", as_bytes, &options.metadata, {.size = &options.metadata_size}},
            FLAG("checksum", options, TENSORD_CHECKSUM), FLAG("more", options, TENSORD_MORE)))
        return NULL;
    if (options.readers == 1)
        options.readers = 0; /* the default, which alone goes with `keep` */
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (file)
        result = publish_file(self, file, &arena, &options);
    else if (parse_content(content, &arena, &options))
        result = START(tensord_publish_at, NO_C_SITE, CLIENT(self), &options);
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
                     ARGUMENT("ttl", as_duration, &options.ttl_ns)))
        return NULL;
    *(options.name ? &options.peer : &options.reference) = source;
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

#define FAILURE_ARGUMENTS(options) \
    ARGUMENT("code", as_uint32, &(options).code), ARGUMENT("message", as_text, &(options).message)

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
                     ARGUMENT("timeout", as_duration, &options.timeout_ns)))
        return NULL;
    return START(tensord_query, CLIENT(self), &options);
}
