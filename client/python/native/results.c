/* Operations, and the blocks and groups that they give. */
#include "client/python/native/native.h"

/* A signal that another thread took, or that came just before the wait, interrupts nothing. */
#define SIGNAL_CHECK_INTERVAL (100 * MILLISECOND)

PyObject *wrap_block(tensord_block *block, bool read_only)
{
    PyObject *self = handle_new(block_type, block);
    if (self)
        HANDLE(self)->read_only = read_only;
    else
        tensord_block_free(block);
    return self;
}

static void block_free(PyObject *self)
{
    tensord_block_free(HANDLE(self)->block);
    handle_free(self);
}

static int block_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
    tensord_block *block = HANDLE(self)->block;
    return PyBuffer_FillInfo(buffer, self, tensord_block_data(block),
                             (Py_ssize_t)tensord_block_size(block), HANDLE(self)->read_only, flags);
}

static PyObject *block_region(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tensord_block *region = tensord_block_region(HANDLE(self)->block);
    return region ? wrap_block(region, HANDLE(self)->read_only) : PyErr_NoMemory();
}

static PyMethodDef block_methods[] = {{"region", block_region, METH_NOARGS, NULL}, {0}};

PyType_Spec block_spec = {
    .name = "tensord._native.Block",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, block_free},
                             {Py_tp_methods, block_methods},
                             {Py_bf_getbuffer, block_buffer},
                             {0}},
};

static PyObject *shape_of(const struct tensord_tensor *tensor)
{
    PyObject *shape = PyTuple_New(tensor->rank);
    for (uint32_t i = 0; shape && i < tensor->rank; i++) {
        PyObject *size = PyLong_FromUnsignedLongLong(tensor->dims[i]);
        if (!size || PyTuple_SetItem(shape, i, size) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *entry_of(const struct tensord_tensor *tensor)
{
    return Py_BuildValue("INKK", tensor->dtype, shape_of(tensor), tensor->bytes, tensor->offset);
}

static void group_free(PyObject *self)
{
    tensord_group_free(HANDLE(self)->group);
    handle_free(self);
}

static PyObject *group_entries(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const tensord_group *group = HANDLE(self)->group;
    PyObject *entries = PyDict_New();
    for (size_t i = 0; entries && i < tensord_group_count(group); i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        PyObject *entry = entry_of(tensor);
        if (!entry || PyDict_SetItemString(entries, tensor->name, entry) < 0)
            Py_CLEAR(entries);
        Py_XDECREF(entry);
    }
    return entries;
}

static PyObject *group_metadata(PyObject *self, PyObject *Py_UNUSED(unused))
{
    size_t size = 0;
    const void *data = tensord_group_metadata(HANDLE(self)->group, &size);
    return PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
}

static PyMethodDef group_methods[] = {
    {"entries", group_entries, METH_NOARGS, NULL},
    {"metadata", group_metadata, METH_NOARGS, NULL},
    {0},
};

PyType_Spec group_spec = {
    .name = "tensord._native.Group",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, group_free}, {Py_tp_methods, group_methods}, {0}},
};

PyObject *wrap_op(tensord_op *op)
{
    PyObject *self = handle_new(op_type, op);
    if (!self)
        tensord_op_free(op);
    return self;
}

static void op_free(PyObject *self)
{
    tensord_op_free(HANDLE(self)->op);
    Py_XDECREF(HANDLE(self)->arguments);
    handle_free(self);
}

static PyObject *wait_with_signals(PyObject *self, PyObject *args,
                                   tensord_wait_result (*wait)(tensord_op *, int64_t))
{
    long long left = DURATION_MAX;
    if (!PyArg_ParseTuple(args, "|L:wait", &left))
        return NULL;
    int64_t deadline = monotonic_now() + MIN(left, DURATION_MAX);
    do {
        tensord_wait_result result;
        WITHOUT_GIL(result = wait(HANDLE(self)->op, MIN(MAX(left, 0), SIGNAL_CHECK_INTERVAL)));
        if (result == TENSORD_READY)
            Py_RETURN_TRUE;
        if (PyErr_CheckSignals() < 0)
            return NULL;
        left = deadline - monotonic_now();
    } while (left > 0);
    Py_RETURN_FALSE;
}

static PyObject *op_wait(PyObject *self, PyObject *args)
{
    if (tensord_op_done(HANDLE(self)->op))
        Py_RETURN_TRUE;
    return wait_with_signals(self, args, tensord_wait);
}

static PyObject *op_wait_released(PyObject *self, PyObject *args)
{
    return wait_with_signals(self, args, tensord_wait_released);
}

static PyObject *op_done(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(tensord_op_done(HANDLE(self)->op));
}

static PyObject *op_release(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(tensord_op_release(HANDLE(self)->op));
}

static PyObject *op_id(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromVoidPtr(HANDLE(self)->op);
}

static PyObject *op_cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    WITHOUT_GIL(tensord_cancel(HANDLE(self)->op));
    Py_RETURN_NONE;
}

/* NULL, with the operation's failure raised, unless it succeeded. */
static const struct tensord_result *result_of(PyObject *self)
{
    tensord_error *error = NULL;
    if (tensord_op_status(HANDLE(self)->op, &error) == TENSORD_OK)
        return tensord_op_result(HANDLE(self)->op);
    raise_error(error);
    return NULL;
}

static PyObject *op_check(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return result_of(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *op_entry(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    return result->dead ? Py_NewRef(Py_None) : entry_of(result->tensor);
}

static PyObject *op_details(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    return Py_BuildValue(
        "LN", result->step,
        PyBytes_FromStringAndSize(result->user_data, (Py_ssize_t)result->user_data_size));
}

static PyObject *op_count(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyLong_FromUnsignedLongLong(result->count) : NULL;
}

static PyObject *op_json(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyBytes_FromString(result->json) : NULL;
}

static PyObject *op_reference(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return result_of(self) ? Py_BuildValue("z", tensord_op_reference(HANDLE(self)->op)) : NULL;
}

static PyObject *op_group(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    if (!result->is_group)
        Py_RETURN_NONE;
    tensord_group *group = NULL;
    tensord_error *error = NULL;
    if (tensord_op_group(HANDLE(self)->op, &group, &error) != TENSORD_OK)
        return raise_error(error);
    PyObject *object = handle_new(group_type, group);
    if (!object)
        tensord_group_free(group);
    return object;
}

/* A tensor that was mapped in pieces has no address, so it is copied after all. */
static PyObject *join_pieces(const struct tensord_result *result)
{
    Py_ssize_t size = result->mapped_count ? (Py_ssize_t)result->tensor->bytes : 0;
    PyObject *joined = PyByteArray_FromStringAndSize(NULL, size);
    if (!joined)
        return NULL;
    char *next = PyByteArray_AsString(joined);
    for (size_t i = 0; i < result->mapped_count; i++) {
        const struct tensord_range *range = &result->mapped[i];
        uint64_t count = range->indexes ? range->count : MAX(range->count, 1);
        for (uint64_t piece = 0; piece < count; piece++) {
            uint64_t index = range->indexes ? range->indexes[piece] : piece;
            next = mempcpy(next, (char *)range->base + range->offset + range->stride * index,
                           range->length);
        }
    }
    return joined;
}

static PyObject *op_memory(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    tensord_block *block = tensord_op_block(HANDLE(self)->op);
    if (!block || !result->tensor->data)
        return Py_BuildValue("Ni", join_pieces(result), 0);
    Py_ssize_t offset = (char *)result->tensor->data - (char *)tensord_block_data(block);
    return Py_BuildValue("Nn", wrap_block(tensord_block_ref(block), result->mapped_count > 0),
                         offset);
}

static PyMethodDef op_methods[] = {
    {"wait", op_wait, METH_VARARGS, NULL},
    {"wait_released", op_wait_released, METH_VARARGS, NULL},
    {"finish", op_finish, METH_VARARGS, NULL},
    {"done", op_done, METH_NOARGS, NULL},
    {"release", op_release, METH_NOARGS, NULL},
    {"id", op_id, METH_NOARGS, NULL},
    {"cancel", op_cancel, METH_NOARGS, NULL},
    {"check", op_check, METH_NOARGS, NULL},
    {"entry", op_entry, METH_NOARGS, NULL},
    {"details", op_details, METH_NOARGS, NULL},
    {"count", op_count, METH_NOARGS, NULL},
    {"json", op_json, METH_NOARGS, NULL},
    {"reference", op_reference, METH_NOARGS, NULL},
    {"group", op_group, METH_NOARGS, NULL},
    {"memory", op_memory, METH_NOARGS, NULL},
    {0},
};

PyType_Spec op_spec = {
    .name = "tensord._native.Op",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, op_free}, {Py_tp_methods, op_methods}, {0}},
};
