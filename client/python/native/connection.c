#include "client/python/native/native.h"

#define POLL_BATCH 64

PyObject *native_connect(PyObject *module, PyObject *args)
{
    (void)module;
    struct tensord_connect_options options = {.size = sizeof(options)};
    if (!PyArg_ParseTuple(args, "zzzLK:connect", &options.socket, &options.process, &options.space,
                          &options.timeout_ns, &options.idle_bytes))
        return NULL;
    tensord_client *client = NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_connect(&options, &client, &error));
    if (status != TENSORD_OK)
        return raise_error(error);
    PyObject *self = handle_new(connection_type, client);
    if (!self)
        tensord_close(client);
    return self;
}

static void connection_free(PyObject *self)
{
    WITHOUT_GIL(tensord_close(HANDLE(self)->client));
    handle_free(self);
}

static PyObject *connection_call(PyObject *self, void (*function)(tensord_client *))
{
    WITHOUT_GIL(function(HANDLE(self)->client));
    Py_RETURN_NONE;
}

static PyObject *connection_close(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return connection_call(self, tensord_disconnect);
}

static PyObject *connection_flush(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return connection_call(self, tensord_flush);
}

static PyObject *connection_trim(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return connection_call(self, tensord_trim);
}

static PyObject *connection_daemon(PyObject *self, PyObject *Py_UNUSED(unused))
{
    struct tensord_daemon_info info;
    tensord_daemon_info(HANDLE(self)->client, &info);
    return Py_BuildValue("sssN", info.host, info.address, info.user,
                         PyUnicode_DecodeFSDefault(info.socket));
}

static PyObject *connection_memory(PyObject *self, PyObject *Py_UNUSED(unused))
{
    struct tensord_memory_info info;
    tensord_memory_info(HANDLE(self)->client, &info);
    return Py_BuildValue("KKKK", info.regions, info.region_bytes, info.used_bytes,
                         info.regions_made);
}

static PyObject *connection_alloc(PyObject *self, PyObject *size_object)
{
    size_t size = PyLong_AsSize_t(size_object);
    if (PyErr_Occurred())
        return NULL;
    tensord_block *block = NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_alloc(HANDLE(self)->client, size, &block, &error));
    return status == TENSORD_OK ? wrap_block(block, false) : raise_error(error);
}

static PyObject *connection_add_archive(PyObject *self, PyObject *args)
{
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#:add_archive", &data, &size))
        return NULL;
    uint32_t table = 0;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_add_archive(HANDLE(self)->client, -1, data, size, &table, &error));
    return status == TENSORD_OK ? PyLong_FromUnsignedLong(table) : raise_error(error);
}

static PyObject *connection_poll(PyObject *self, PyObject *timeout)
{
    int64_t timeout_ns = PyLong_AsLongLong(timeout);
    if (PyErr_Occurred())
        return NULL;
    struct tensord_event events[POLL_BATCH];
    size_t count;
    WITHOUT_GIL(count = tensord_poll(HANDLE(self)->client, events, POLL_BATCH, timeout_ns));
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *id = PyLong_FromVoidPtr(events[i].op);
        if (!id || PyList_SetItem(list, (Py_ssize_t)i, id) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyMethodDef methods[] = {
    {"publish", connection_publish, METH_VARARGS, NULL},
    {"receive", connection_receive, METH_VARARGS, NULL},
    {"fail", connection_fail, METH_VARARGS, NULL},
    {"remove", connection_remove, METH_VARARGS, NULL},
    {"promise", connection_promise, METH_VARARGS, NULL},
    {"query", connection_query, METH_VARARGS, NULL},
    {"alloc", connection_alloc, METH_O, NULL},
    {"intern_stack", connection_intern_stack, METH_O, NULL},
    {"add_archive", connection_add_archive, METH_VARARGS, NULL},
    {"poll", connection_poll, METH_O, NULL},
    {"daemon", connection_daemon, METH_NOARGS, NULL},
    {"memory", connection_memory, METH_NOARGS, NULL},
    {"flush", connection_flush, METH_NOARGS, NULL},
    {"trim", connection_trim, METH_NOARGS, NULL},
    {"close", connection_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec connection_spec = {
    .name = "tensord._native.Connection",
    .basicsize = sizeof(struct handle),
    .flags = HANDLE_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, connection_free}, {Py_tp_methods, methods}, {0}},
};
