/* Fences, and copies within this process. */
#include "client/python/native/native.h"

struct fence_object {
    PyObject ob_base;
    tensord_fence *fence;
};

#define FENCE(object) (((struct fence_object *)(object))->fence)

static void fence_free(PyObject *self)
{
    tensord_fence_free(FENCE(self));
    object_free(self);
}

PyType_Spec fence_spec = {
    .name = "tensord._native.Fence",
    .basicsize = sizeof(struct fence_object),
    .flags = OBJECT_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, fence_free}, {0}},
};

static bool add_stream(tensord_client *client, PyObject *fence, PyObject *pair)
{
    unsigned long long address, stream;
    if (!PyArg_ParseTuple(pair, "KK", &address, &stream))
        return false;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_fence_add(client, &FENCE(fence), (void *)(uintptr_t)address,
                                           (void *)(uintptr_t)stream, &error));
    return status == TENSORD_OK || raise_error(error);
}

PyObject *connection_fence(PyObject *self, PyObject *streams)
{
    Py_ssize_t count = PyList_Size(streams);
    PyObject *fence = count < 0 ? NULL : PyType_GenericAlloc(fence_type, 0);
    for (Py_ssize_t i = 0; fence && i < count; i++)
        if (!add_stream(CLIENT(self), fence, PyList_GetItem(streams, i)))
            Py_CLEAR(fence);
    return fence;
}

bool as_fence(const struct parameter *parameter, PyObject *value)
{
    if (value == Py_None)
        return true;
    if (!Py_IS_TYPE(value, fence_type)) {
        PyErr_SetString(PyExc_TypeError, "`fence` is none");
        return false;
    }
    *(tensord_fence **)parameter->target = FENCE(value);
    *parameter->flags |= TENSORD_GPU;
    return true;
}

NAMED_FUNCTION(connection_copy)
{
    struct tensord_copy_options options = {.size = sizeof(options)};
    PyObject *to = Py_None, *source = Py_None;
    struct {
        uint64_t flags;
    } blocks = {0};
    if (!PARSE_NAMED(ARGUMENT("to", as_object, &to), ARGUMENT("source", as_object, &source),
                     FENCE_ARGUMENT(options), ARGUMENT("timeout", as_duration, &options.timeout_ns),
                     FLAG("blocks", blocks, 1)))
        return NULL;
    if (blocks.flags)
        options.timeout_ns = DURATION_MAX;
    else
        options.flags |= TENSORD_ASYNC;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *result = NULL;
    if (parse_ranges(to, &arena, &options.to, &options.to_count) &&
        parse_ranges(source, &arena, &options.from, &options.from_count))
        result = START(tensord_copy, CLIENT(self), &options);
    arena_release(&arena);
    return result;
}
