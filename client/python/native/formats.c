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

static PyObject *tuple_of(const int64_t *numbers, int32_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* The capsule is left unconsumed, so it keeps the memory alive for as long as it lives itself. */
PyObject *native_dlpack(PyObject *module, PyObject *capsule)
{
    (void)module;
    const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
    if (!managed)
        return NULL;
    const DLTensor *tensor = &managed->dl_tensor;
    const struct dtype *type = dtype_by_dlpack(tensor->dtype.code, tensor->dtype.bits);
    if (!type || tensor->dtype.lanes != 1)
        return PyErr_Format(PyExc_TypeError, "DLPack type %d of %d bits in %d lanes is unknown",
                            tensor->dtype.code, tensor->dtype.bits, tensor->dtype.lanes);
    return Py_BuildValue("KINN", (unsigned long long)(uintptr_t)tensor->data + tensor->byte_offset,
                         type->id, tuple_of(tensor->shape, tensor->ndim),
                         tensor->strides ? tuple_of(tensor->strides, tensor->ndim)
                                         : Py_NewRef(Py_None));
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
