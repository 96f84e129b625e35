/* Starts operations. None of these waits for its end: Op.wait does, and answers signals. */
#include "client/python/native/native.h"

/* Every operation's arguments begin with flags, site, namespace, name and step. */
#define KEY_FORMAT "K(IL)zzL"
#define KEY_ARGUMENTS(options)                                                         \
    &(options).flags, &(options).site.table, &(options).site.handle, &(options).space, \
        &(options).name, &(options).step

/* Evaluates to the new Op. The function's own last two arguments are supplied here. */
#define START(function, ...)                                      \
    ({                                                            \
        tensord_op *op = NULL;                                    \
        tensord_error *error = NULL;                              \
        tensord_status status;                                    \
        WITHOUT_GIL(status = function(__VA_ARGS__, &op, &error)); \
        status == TENSORD_OK ? wrap_op(op) : raise_error(error);  \
    })

#define NO_C_SITE NULL, 0, NULL

static bool parse_items(PyObject *dict, struct arena *arena,
                        struct tensord_publish_options *options)
{
    Py_ssize_t count = PyDict_Size(dict);
    struct tensord_item *items = count < 0 ? NULL : scratch(arena, count, sizeof(*items));
    if (!items)
        return false;
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
        const char *name;
        struct view view;
        if (!PyArg_Parse(key, "s;the keys of a group must be strings", &name) ||
            !parse_view(value, arena, &view))
            return false;
        items[options->item_count++] = (struct tensord_item){
            .name = name,
            .dtype = view.dtype,
            .rank = view.rank,
            .dims = view.dims,
            .data = view.data,
            .ranges = view.ranges,
            .range_count = view.range_count,
            .bytes = view.bytes,
            .copy = (options->flags & TENSORD_HAND_OVER) && !view.staged,
        };
    }
    options->items = items;
    return true;
}

static bool parse_content(PyObject *content, struct arena *arena,
                          struct tensord_publish_options *options)
{
    if (options->flags & TENSORD_DEAD)
        return true;
    if (options->flags & TENSORD_GROUP)
        return parse_items(content, arena, options);
    struct view view;
    if (!parse_view(content, arena, &view))
        return false;
    options->dtype = view.dtype;
    options->rank = view.rank;
    options->dims = view.dims;
    options->data = view.data;
    options->ranges = view.ranges;
    options->range_count = view.range_count;
    options->bytes = view.bytes;
    return true;
}

PyObject *connection_publish(PyObject *self, PyObject *args)
{
    struct tensord_publish_options options = {.size = sizeof(options)};
    PyObject *content;
    if (!PyArg_ParseTuple(args, KEY_FORMAT "OIILz#z#:publish", KEY_ARGUMENTS(options), &content,
                          &options.readers, &options.keep_last, &options.ttl_ns, &options.user_data,
                          &options.user_data_size, &options.metadata, &options.metadata_size))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_content(content, &arena, &options))
        result = START(tensord_publish_at, NO_C_SITE, HANDLE(self)->client, &options);
    arena_release(&arena);
    return result;
}

/* Without a selection, the destination's dtype and shape are what the tensor must have. */
static bool parse_destination(PyObject *out, struct arena *arena,
                              struct tensord_receive_options *options)
{
    struct view view;
    if (out == Py_None)
        return true;
    if (!parse_view(out, arena, &view))
        return false;
    options->data = view.data;
    options->bytes = view.data ? view.bytes : 0;
    options->ranges = view.ranges;
    options->range_count = view.range_count;
    if (!options->selection) {
        options->dtype = view.dtype;
        options->rank = view.rank;
        options->dims = view.dims;
    }
    return true;
}

/* The caller frees *ranges. */
static bool parse_selection(PyObject *selection, struct arena *arena,
                            struct tensord_receive_options *options, struct tensord_range **ranges)
{
    static const struct tensord_range nothing;
    if (selection == Py_None)
        return true;
    uint32_t dtype, rank;
    PyObject *shape, *box;
    const uint64_t *dims;
    const struct tensord_slice *slices = NULL;
    size_t count = 0;
    if (!PyArg_ParseTuple(selection, "IOO", &dtype, &shape, &box) ||
        !parse_shape(shape, arena, &dims, &rank) || !parse_box(box, arena, &slices, &count))
        return false;
    tensord_error *error = NULL;
    if (tensord_slice_ranges(dtype, dims, rank, slices, count, NULL, ranges,
                             &options->selection_count, &error) != TENSORD_OK) {
        raise_error(error);
        return false;
    }
    options->selection = *ranges ? *ranges : &nothing;
    return true;
}

static bool parse_parts(PyObject *request, struct arena *arena,
                        struct tensord_receive_options *options)
{
    if (request == Py_None)
        return true;
    PyObject *group, *list;
    if (!PyArg_ParseTuple(request, "O!O!", group_type, &group, &PyList_Type, &list))
        return false;
    Py_ssize_t count = PyList_Size(list);
    struct tensord_part *parts = scratch(arena, count, sizeof(*parts));
    if (!parts)
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        struct tensord_part *part = &parts[i];
        PyObject *box, *out;
        struct view view;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "sOO", &part->name, &box, &out) ||
            !parse_box(box, arena, &part->slices, &part->slice_count) ||
            !parse_view(out, arena, &view))
            return false;
        part->data = view.data;
        part->bytes = view.bytes;
        part->ranges = view.ranges;
        part->range_count = view.range_count;
    }
    options->group = HANDLE(group)->group;
    options->parts = parts;
    options->part_count = count;
    return true;
}

PyObject *connection_receive(PyObject *self, PyObject *args)
{
    struct tensord_receive_options options = {.size = sizeof(options)};
    PyObject *out = Py_None, *selection = Py_None, *parts = Py_None;
    if (!PyArg_ParseTuple(args, KEY_FORMAT "zzIL|OOOL:receive", KEY_ARGUMENTS(options),
                          &options.peer, &options.reference, &options.mode, &options.timeout_ns,
                          &out, &selection, &parts, &options.ttl_ns))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    struct tensord_range *ranges = NULL;
    PyObject *result = NULL;
    if (parse_selection(selection, &arena, &options, &ranges) &&
        parse_destination(out, &arena, &options) && parse_parts(parts, &arena, &options))
        result = START(tensord_receive_at, NO_C_SITE, HANDLE(self)->client, &options);
    if (result)
        HANDLE(result)->arguments = Py_NewRef(args);
    free(ranges);
    arena_release(&arena);
    return result;
}

static bool parse_failure(PyObject *args, struct tensord_fail_options *options)
{
    *options = (struct tensord_fail_options){.size = sizeof(*options)};
    return PyArg_ParseTuple(args, KEY_FORMAT "Is|L:fail", KEY_ARGUMENTS(*options), &options->code,
                            &options->message, &options->ttl_ns);
}

PyObject *connection_fail(PyObject *self, PyObject *args)
{
    struct tensord_fail_options options;
    if (!parse_failure(args, &options))
        return NULL;
    return START(tensord_fail_at, NO_C_SITE, HANDLE(self)->client, &options);
}

PyObject *op_finish(PyObject *self, PyObject *args)
{
    struct tensord_fail_options options;
    if (!parse_failure(args, &options))
        return NULL;
    return START(tensord_finish_at, NO_C_SITE, HANDLE(self)->op, &options);
}

PyObject *connection_remove(PyObject *self, PyObject *args)
{
    struct tensord_key_options options = {.size = sizeof(options)};
    if (!PyArg_ParseTuple(args, KEY_FORMAT ":remove", KEY_ARGUMENTS(options)))
        return NULL;
    return START(tensord_remove_at, NO_C_SITE, HANDLE(self)->client, &options);
}

PyObject *connection_promise(PyObject *self, PyObject *args)
{
    struct tensord_key_options options = {.size = sizeof(options)};
    if (!PyArg_ParseTuple(args, KEY_FORMAT ":promise", KEY_ARGUMENTS(options)))
        return NULL;
    return START(tensord_promise_at, NO_C_SITE, HANDLE(self)->client, &options);
}

PyObject *connection_query(PyObject *self, PyObject *args)
{
    struct tensord_query_options options = {.size = sizeof(options)};
    if (!PyArg_ParseTuple(args, KEY_FORMAT "szL:query", KEY_ARGUMENTS(options), &options.topic,
                          &options.argument, &options.timeout_ns))
        return NULL;
    return START(tensord_query, HANDLE(self)->client, &options);
}
