/* Buffers, DLPack capsules, element types, references and string tensors. */
#include "client/python/native/native.h"

#include "common/dtype.h"

#include <dlpack/dlpack.h>

PyObject *native_address(PyObject *module, PyObject *buffer)
{
    (void)module;
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_STRIDES) < 0)
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

/* DLPack 1's DLManagedTensorVersioned, which the header of version 0.6 lacks. */
struct versioned_tensor {
    uint32_t major;
    uint32_t minor;
    void *manager_context;
    void (*deleter)(struct versioned_tensor *);
    uint64_t flags;
    DLTensor tensor;
};

/* Each number times `scale`, and then `last` unless that is 0. */
static PyObject *tuple_of(const int64_t *numbers, int32_t count, int64_t scale, int64_t last)
{
    PyObject *tuple = PyTuple_New(count + (last != 0));
    for (int32_t i = 0; tuple && i < count + (last != 0); i++) {
        PyObject *number = PyLong_FromLongLong(i < count ? numbers[i] * scale : last);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The lanes of a vector type become one more dimension. */
static PyObject *describe_dlpack(const DLTensor *tensor, uint64_t flags)
{
    const struct dtype *type = dtype_by_dlpack(tensor->dtype.code, tensor->dtype.bits);
    if (!type || !tensor->dtype.lanes)
        return PyErr_Format(PyExc_TypeError, "DLPack type %d of %d bits in %d lanes is unknown",
                            tensor->dtype.code, tensor->dtype.bits, tensor->dtype.lanes);
    bool is_pairs = type == dtype_by_name("float4_e2m1fn") && tensor->dtype.lanes == 2;
    int64_t lanes = is_pairs ? 1 : tensor->dtype.lanes;
    return Py_BuildValue("KINNK", (unsigned long long)(uintptr_t)tensor->data + tensor->byte_offset,
                         is_pairs ? FLOAT4_PAIRS : type->id,
                         tuple_of(tensor->shape, tensor->ndim, 1, lanes > 1 ? lanes : 0),
                         tensor->strides ? tuple_of(tensor->strides, tensor->ndim, lanes, lanes > 1)
                                         : Py_NewRef(Py_None),
                         (unsigned long long)flags);
}

/* The capsule is left unconsumed, so it keeps the memory alive for as long as it lives itself. */
PyObject *native_dlpack(PyObject *module, PyObject *capsule)
{
    (void)module;
    if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
        const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
        return managed ? describe_dlpack(&managed->dl_tensor, 0) : NULL;
    }
    const struct versioned_tensor *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->major != 1)
        return PyErr_Format(PyExc_TypeError, "DLPack %u is unknown", managed->major);
    return describe_dlpack(&managed->tensor, managed->flags);
}

PyObject *native_dtypes(PyObject *module, PyObject *Py_UNUSED(unused))
{
    (void)module;
    PyObject *list = PyList_New(0);
    const struct dtype *type;
    for (size_t i = 0; list && (type = dtype_at(i)); i++) {
        PyObject *row = Py_BuildValue("IsIz", type->id, type->name, type->bits, type->numpy);
        if (!row || PyList_Append(list, row) < 0)
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

PyObject *native_parse_reference(PyObject *module, PyObject *args)
{
    (void)module;
    const char *text;
    if (!PyArg_ParseTuple(args, "s:Ref", &text))
        return NULL;
    struct tensord_reference parsed;
    tensord_error *error = NULL;
    if (tensord_reference_parse(text, &parsed, &error) != TENSORD_OK)
        return raise_error(error);
    return Py_BuildValue("sssLKK", parsed.address, parsed.space, parsed.name, parsed.step,
                         parsed.boot, parsed.publication);
}

static PyObject *encode_strings(PyObject *shape, PyObject *list, struct arena *arena)
{
    const uint64_t *dims;
    uint32_t rank;
    Py_ssize_t count = PyList_Size(list);
    struct tensord_string *strings = scratch(arena, count, sizeof(*strings));
    if (!strings || !parse_shape(shape, arena, &dims, &rank))
        return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyArg_Parse(PyList_GetItem(list, i), "s#", &strings[i].data, &strings[i].size))
            return NULL;
    size_t size = tensord_strings_encode(dims, rank, strings, NULL, 0);
    PyObject *encoded = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (encoded)
        tensord_strings_encode(dims, rank, strings, PyBytes_AsString(encoded), size);
    return encoded;
}

PyObject *native_encode_strings(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *shape, *list;
    if (!PyArg_ParseTuple(args, "OO!", &shape, &PyList_Type, &list))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    PyObject *encoded = encode_strings(shape, list, &arena);
    arena_release(&arena);
    return encoded;
}

static PyObject *list_of_strings(const struct tensord_string *strings, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *item = PyBytes_FromStringAndSize(strings[i].data, (Py_ssize_t)strings[i].size);
        if (!item || PyList_SetItem(list, i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *native_decode_strings(PyObject *module, PyObject *args)
{
    (void)module;
    const char *data;
    Py_ssize_t size, count;
    if (!PyArg_ParseTuple(args, "y#n", &data, &size, &count))
        return NULL;
    /* No more strings than bytes can be there, so a false shape cannot make this allocate more. */
    count = MIN(count, size + 1);
    struct tensord_string *strings = calloc(count + 1, sizeof(*strings));
    if (!strings)
        return PyErr_NoMemory();
    tensord_error *error = NULL;
    PyObject *list = tensord_strings_decode(data, size, strings, count, &error) == TENSORD_OK
                         ? list_of_strings(strings, count)
                         : raise_error(error);
    free(strings);
    return list;
}
