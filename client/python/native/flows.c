/* Starts gathers, pulls, broadcasts and streams, and writes and reads streams. */
#include "client/python/native/native.h"

struct subscription_object {
    PyObject ob_base;
    tensord_subscription *subscription;
};

#define SUBSCRIPTION(object) (((struct subscription_object *)(object))->subscription)

static bool parse_sources(PyObject *list, struct arena *arena,
                          struct tensord_gather_options *options)
{
    if (!list)
        return true;
    Py_ssize_t count = PyList_Size(list);
    struct tensord_source *sources = count < 0 ? NULL : scratch(arena, count, sizeof(*sources));
    if (!sources)
        return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "zzz;a peer and a name are strings",
                              &sources[i].peer, &sources[i].name, &sources[i].reference))
            return false;
    options->sources = sources;
    options->source_count = count;
    return true;
}

static bool parse_joins(PyObject *list, struct arena *arena, struct tensord_gather_options *options)
{
    if (!list)
        return true;
    Py_ssize_t count = PyList_Size(list);
    struct tensord_join *joins = count < 0 ? NULL : scratch(arena, count, sizeof(*joins));
    if (!joins)
        return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "zL;`dim` is a number, or maps keys to them",
                              &joins[i].name, &joins[i].dim))
            return false;
    options->joins = joins;
    options->join_count = count;
    return true;
}

NAMED_FUNCTION(connection_gather)
{
    struct tensord_gather_options options = {.size = sizeof(options), .flags = TENSORD_ASYNC};
    PyObject *sources = NULL, *joins = NULL, *opened = NULL, *parts = NULL;
    PyObject *hosts = NULL, *subscription = NULL, *keys = NULL;
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), LOOKUP_ARGUMENTS(options), READER_ARGUMENTS(options),
                     ARGUMENT("sources", as_object, &sources), ARGUMENT("joins", as_object, &joins),
                     ARGUMENT("hosts", as_object, &hosts), ARGUMENT("keys", as_object, &keys),
                     ARGUMENT("subscription", as_object, &subscription),
                     ARGUMENT("opened", as_object, &opened), ARGUMENT("parts", as_object, &parts),
                     FENCE_ARGUMENT(options)))
        return NULL;
    if (opened && !Py_IS_TYPE(opened, op_type))
        return PyErr_Format(PyExc_TypeError, "`opened` is no operation");
    if (subscription && !Py_IS_TYPE(subscription, subscription_type))
        return PyErr_Format(PyExc_TypeError, "`subscription` is none");
    options.subscription = subscription ? SUBSCRIPTION(subscription) : NULL;
    options.opened = opened ? OP(opened) : NULL;
    if (options.mode == TENSORD_READ)
        options.flags |= TENSORD_CONFIRM_LATER;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_sources(sources, &arena, &options) && parse_joins(joins, &arena, &options) &&
        parse_strings(hosts, "hosts", &arena, &options.hosts, &options.host_count) &&
        parse_strings(keys, "keys", &arena, &options.keys, &options.key_count) &&
        parse_parts(parts, &arena, &options.parts, &options.part_count) &&
        parse_picks(parts, &arena, &options.picks, &options.pick_count))
        result = START(tensord_gather_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    return op_as_receive(result, options.mode, parts);
}

static PyObject *subscribe(PyObject *self, const struct tensord_subscribe_options *options)
{
    PyObject *object = PyType_GenericAlloc(subscription_type, 0);
    tensord_error *error = NULL;
    if (!object ||
        tensord_subscribe(CLIENT(self), options, &SUBSCRIPTION(object), &error) == TENSORD_OK)
        return object;
    Py_DECREF(object);
    return raise_error(error);
}

NAMED_FUNCTION(connection_subscribe)
{
    struct tensord_subscribe_options options = {.size = sizeof(options)};
    PyObject *hosts = NULL;
    if (!PARSE_NAMED(ARGUMENT("namespace", as_text, &options.space),
                     ARGUMENT("name", as_text, &options.name),
                     ARGUMENT("hosts", as_object, &hosts)))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_strings(hosts, "hosts", &arena, &options.hosts, &options.host_count))
        result = subscribe(self, &options);
    arena_release(&arena);
    return result;
}

static void subscription_free(PyObject *self)
{
    tensord_subscription_free(SUBSCRIPTION(self));
    object_free(self);
}

PyType_Spec subscription_spec = {
    .name = "tensord._native.Subscription",
    .basicsize = sizeof(struct subscription_object),
    .flags = OBJECT_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, subscription_free}, {0}},
};

NAMED_FUNCTION(connection_pull)
{
    struct tensord_pull_options options = {.size = sizeof(options),
                                           .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER};
    struct {
        uint64_t flags;
    } left_open = {0};
    PyObject *hosts = NULL;
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), ARGUMENT("hosts", as_object, &hosts),
                     READER_ARGUMENTS(options), FLAG("no_wait", options, TENSORD_NO_WAIT),
                     FLAG("is_left_open", left_open, 1), FLAG("for_gpu", options, TENSORD_GPU)))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_strings(hosts, "hosts", &arena, &options.hosts, &options.host_count))
        result = START(tensord_pull_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    if (result)
        OP_OBJECT(result)->is_left_open = left_open.flags;
    return op_as_receive(result, TENSORD_READ, NULL);
}

NAMED_FUNCTION(connection_receive_broadcast)
{
    struct tensord_broadcast_options options = {.size = sizeof(options),
                                                .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER};
    PyObject *hosts = Py_None, *parts = NULL;
    const char *source = NULL;
    uint32_t position = 0;
    if (!PARSE_NAMED(KEY_ARGUMENTS(options), ARGUMENT("source", as_text, &source),
                     READER_ARGUMENTS(options), ARGUMENT("hosts", as_object, &hosts),
                     ARGUMENT("position", as_uint32, &position),
                     ARGUMENT("patience", as_duration, &options.patience_ns),
                     ARGUMENT("parts", as_object, &parts), FENCE_ARGUMENT(options)))
        return NULL;
    *(options.name ? &options.peer : &options.reference) = source;
    options.position = position;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_strings(hosts, "hosts", &arena, &options.hosts, &options.host_count) &&
        parse_parts(parts, &arena, &options.parts, &options.part_count))
        result = START(tensord_receive_broadcast_at, NO_C_SITE, CLIENT(self), &options);
    arena_release(&arena);
    return op_as_receive(result, TENSORD_READ, parts);
}

NAMED_FUNCTION(connection_publish_stream)
{
    struct tensord_stream_options options = {.size = sizeof(options)};
    if (!PARSE_NAMED(STREAM_WRITER_ARGUMENTS(options)))
        return NULL;
    return START(tensord_publish_stream_at, NO_C_SITE, CLIENT(self), &options);
}

NAMED_FUNCTION(connection_receive_stream)
{
    struct tensord_stream_options options = {.size = sizeof(options)};
    if (!PARSE_NAMED(STREAM_READER_ARGUMENTS(options), FLAG("for_gpu", options, TENSORD_GPU)))
        return NULL;
    return START(tensord_receive_stream_at, NO_C_SITE, CLIENT(self), &options);
}

NAMED_FUNCTION(op_write)
{
    const char *key = NULL;
    PyObject *view = Py_None;
    int64_t stream = -1;
    if (!PARSE_NAMED(ARGUMENT("key", as_text, &key), ARGUMENT("view", as_object, &view),
                     ARGUMENT("stream", as_int64, &stream)))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    struct tensord_item item;
    PyObject *result = NULL;
    if (parse_view(view, &arena, &item)) {
        uint64_t flags = item.copy ? 0 : TENSORD_HAND_OVER;
        item.name = key;
        tensord_error *error = NULL;
        tensord_status status;
        WITHOUT_GIL(status = stream == -1 ? tensord_stream_write(OP(self), &item, flags, &error)
                                          : tensord_stream_write_gpu(
                                                OP(self), &item, (void *)(intptr_t)stream, &error));
        result = status == TENSORD_OK ? Py_NewRef(Py_None) : raise_error(error);
    }
    arena_release(&arena);
    return result;
}

PyObject *op_read(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tensord_op *piece = NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_stream_read(OP(self), &piece, &error));
    if (status != TENSORD_OK)
        return raise_error(error);
    return piece ? wrap_op(piece) : Py_NewRef(Py_None);
}
