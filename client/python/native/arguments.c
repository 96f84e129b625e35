#include "client/python/native/native.h"

void *scratch(struct arena *arena, size_t count, size_t size)
{
    size_t bytes = MAX(count, 1) * size;
    void *memory = arena_allocate(arena, bytes);
    return memory ? memset(memory, 0, bytes) : PyErr_NoMemory();
}

bool parse_shape(PyObject *shape, struct arena *arena, const uint64_t **dims, uint32_t *rank)
{
    Py_ssize_t count = PyTuple_Size(shape);
    uint64_t *sizes = count < 0 ? NULL : scratch(arena, count, sizeof(*sizes));
    if (!sizes)
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        sizes[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(shape, i));
        if (sizes[i] == UINT64_MAX && PyErr_Occurred())
            return false;
    }
    *dims = sizes;
    *rank = count;
    return true;
}

static bool parse_range(PyObject *tuple, struct tensord_range *range)
{
    unsigned long long address, length, count, stride;
    const char *indexes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(tuple, "KKKKz#", &address, &length, &count, &stride, &indexes, &size))
        return false;
    *range = (struct tensord_range){.base = (void *)(uintptr_t)address,
                                    .length = length,
                                    .count = count,
                                    .stride = stride,
                                    .indexes = (const void *)indexes};
    return true;
}

bool parse_ranges(PyObject *list, struct arena *arena, const struct tensord_range **ranges,
                  size_t *count)
{
    Py_ssize_t size = PyList_Size(list);
    struct tensord_range *parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    for (Py_ssize_t i = 0; i < size; i++)
        if (!parse_range(PyList_GetItem(list, i), &parsed[i]))
            return false;
    *ranges = parsed;
    *count = size;
    return true;
}

bool parse_box(PyObject *box, struct arena *arena, const struct tensord_slice **slices,
               size_t *count)
{
    if (box == Py_None)
        return true;
    Py_ssize_t size = PyTuple_Size(box);
    struct tensord_slice *parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    for (Py_ssize_t i = 0; i < size; i++) {
        unsigned long long start, stop;
        if (!PyArg_ParseTuple(PyTuple_GetItem(box, i), "KK", &start, &stop))
            return false;
        parsed[i] = (struct tensord_slice){.dim = i, .start = start, .stop = stop};
    }
    *slices = parsed;
    *count = size;
    return true;
}

static uint64_t contiguous_bytes(const struct view *view)
{
    uint64_t bits = tensord_dtype_bits(view->dtype);
    for (uint32_t i = 0; i < view->rank; i++)
        bits *= view->dims[i];
    return (bits + 7) / 8;
}

/* A group has thousands of these, so this does without PyArg_ParseTuple. */
bool parse_view(PyObject *tuple, struct arena *arena, struct view *view)
{
    PyObject *owner = PyTuple_GetItem(tuple, 3);
    if (!owner)
        return false;
    PyObject *where = PyTuple_GetItem(tuple, 0);
    *view = (struct view){.dtype = PyLong_AsUnsignedLongMask(PyTuple_GetItem(tuple, 1)),
                          .staged = Py_IS_TYPE(owner, block_type)};
    if (!parse_shape(PyTuple_GetItem(tuple, 2), arena, &view->dims, &view->rank))
        return false;
    if (PyLong_Check(where)) {
        view->data = PyLong_AsVoidPtr(where);
        view->bytes = contiguous_bytes(view);
        return !PyErr_Occurred();
    }
    if (!parse_ranges(where, arena, &view->ranges, &view->range_count))
        return false;
    for (size_t i = 0; i < view->range_count; i++)
        view->bytes += view->ranges[i].length * view->ranges[i].count;
    return true;
}
