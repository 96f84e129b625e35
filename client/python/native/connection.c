/* A client, and the way from its progress thread into Python. */
#include "client/python/native/native.h"

#define POLL_BATCH 64

static void call_for_each(PyObject *callback, const struct tensord_event *events, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        PyObject *result = PyObject_CallFunction(callback, "K", events[i].tag);
        if (!result)
            PyErr_WriteUnraisable(callback);
        Py_XDECREF(result);
    }
}

/* The connection whose events this thread is delivering. A callback, or a garbage collection
 * during one, can free it: connection_free then sets this to NULL. */
static _Thread_local struct connection_object *delivering;

static void on_events(void *context)
{
    struct connection_object *self = delivering = context;
    struct tensord_event events[POLL_BATCH];
    size_t count;
    while (delivering && (count = tensord_poll(self->client, events, POLL_BATCH, 0))) {
        self->is_in_python = true;
        if (Py_IsInitialized()) {
            PyGILState_STATE state = PyGILState_Ensure();
            PyObject *callback = Py_XNewRef(self->on_event);
            if (callback)
                call_for_each(callback, events, count);
            Py_XDECREF(callback);
            PyGILState_Release(state);
        }
        if (delivering)
            self->is_in_python = false;
    }
    delivering = NULL;
}

static void on_hint(void *context, const char *text)
{
    struct connection_object *self = delivering = context;
    self->is_in_python = true;
    if (Py_IsInitialized())
        log_warning(NULL, text);
    if (delivering)
        self->is_in_python = false;
    delivering = NULL;
}

NAMED_FUNCTION(native_connect)
{
    (void)self;
    struct tensord_connect_options options = {.size = sizeof(options)};
    PyObject *callback = NULL;
    if (!PARSE_NAMED(ARGUMENT("socket", as_text, &options.socket),
                     ARGUMENT("process", as_text, &options.process),
                     ARGUMENT("namespace", as_text, &options.space),
                     ARGUMENT("timeout", as_duration, &options.timeout_ns),
                     ARGUMENT("idle_bytes", as_uint64, &options.idle_bytes),
                     ARGUMENT("on_event", as_object, &callback)))
        return NULL;
    struct connection_object *connection = (void *)PyType_GenericAlloc(connection_type, 0);
    if (!connection)
        return NULL;
    connection->on_event = Py_XNewRef(callback);
    const struct tensord_thread_options *progress =
        TENSORD_OPTIONS(thread, .on_events = on_events, .context = connection, .on_hint = on_hint);
    tensord_error *error = NULL;
    bool ok;
    WITHOUT_GIL(ok = tensord_connect(&options, &connection->client, &error) == TENSORD_OK &&
                     tensord_start_thread(connection->client, progress, &error) == TENSORD_OK);
    if (ok)
        return &connection->ob_base;
    Py_DECREF(&connection->ob_base);
    return raise_error(error);
}

static void connection_free(PyObject *self)
{
    struct connection_object *connection = (void *)self;
    /* An interpreter that is exiting stops any thread that asks for the GIL, so closing would wait
     * for the progress thread for ever. The end of the process closes the socket instead. */
    if (!Py_IsInitialized() && connection->is_in_python) {
        tensord_flush(connection->client);
        return;
    }
    if (delivering == connection)
        delivering = NULL;
    Py_CLEAR(connection->on_event);
    WITHOUT_GIL(tensord_close(connection->client));
    object_free(self);
}

static PyObject *connection_close(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!Py_IsInitialized() && ((struct connection_object *)self)->is_in_python)
        Py_RETURN_NONE; /* as in connection_free */
    for (;;) {
        bool is_quiet;
        WITHOUT_GIL(is_quiet = tensord_disconnect_within(CLIENT(self), SIGNAL_CHECK_INTERVAL));
        if (is_quiet)
            Py_RETURN_NONE;
        if (PyErr_CheckSignals() < 0)
            return NULL;
    }
}

static PyObject *connection_flush(PyObject *self, PyObject *Py_UNUSED(unused))
{
    WITHOUT_GIL(tensord_flush(CLIENT(self)));
    Py_RETURN_NONE;
}

static PyObject *connection_trim(PyObject *self, PyObject *Py_UNUSED(unused))
{
    WITHOUT_GIL(tensord_trim(CLIENT(self)));
    Py_RETURN_NONE;
}

static PyObject *connection_daemon(PyObject *self, PyObject *Py_UNUSED(unused))
{
    struct tensord_daemon_info info;
    tensord_daemon_info(CLIENT(self), &info);
    return Py_BuildValue("sssN", info.host, info.address, info.user,
                         PyUnicode_DecodeFSDefault(info.socket));
}

static PyObject *connection_memory(PyObject *self, PyObject *Py_UNUSED(unused))
{
    struct tensord_memory_info info;
    tensord_memory_info(CLIENT(self), &info);
    return Py_BuildValue("KKKK", info.regions, info.region_bytes, info.used_bytes,
                         info.regions_made);
}

static PyObject *allocate(PyObject *self, PyObject *size_object, __typeof__(tensord_alloc) function)
{
    size_t size = PyLong_AsSize_t(size_object);
    if (PyErr_Occurred())
        return NULL;
    tensord_block *block = NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = function(CLIENT(self), size, &block, &error));
    return status == TENSORD_OK ? wrap_block(block, false) : raise_error(error);
}

static PyObject *connection_alloc(PyObject *self, PyObject *size)
{
    return allocate(self, size, tensord_alloc);
}

static PyObject *connection_alloc_stage(PyObject *self, PyObject *size)
{
    return allocate(self, size, tensord_alloc_stage);
}

static PyObject *connection_is_shared(PyObject *self, PyObject *args)
{
    unsigned long long address, size;
    if (!PyArg_ParseTuple(args, "KK:is_shared", &address, &size))
        return NULL;
    return PyBool_FromLong(tensord_is_shared(CLIENT(self), (void *)(uintptr_t)address, size));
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
    WITHOUT_GIL(status = tensord_add_archive(CLIENT(self), -1, data, size, &table, &error));
    return status == TENSORD_OK ? PyLong_FromUnsignedLong(table) : raise_error(error);
}

static PyMethodDef methods[] = {
    NAMED_METHOD("publish", connection_publish),
    NAMED_METHOD("receive", connection_receive),
    NAMED_METHOD("push", connection_push),
    NAMED_METHOD("pull", connection_pull),
    NAMED_METHOD("subscribe", connection_subscribe),
    NAMED_METHOD("fail", connection_fail),
    NAMED_METHOD("remove", connection_remove),
    NAMED_METHOD("promise", connection_promise),
    NAMED_METHOD("trace", connection_trace),
    NAMED_METHOD("query", connection_query),
    NAMED_METHOD("gather", connection_gather),
    NAMED_METHOD("receive_broadcast", connection_receive_broadcast),
    NAMED_METHOD("publish_stream", connection_publish_stream),
    NAMED_METHOD("receive_stream", connection_receive_stream),
    NAMED_METHOD("publish_file_stream", connection_publish_file_stream),
    NAMED_METHOD("receive_file_stream", connection_receive_file_stream),
    NAMED_METHOD("copy", connection_copy),
    {"fence", connection_fence, METH_O, NULL},
    {"alloc", connection_alloc, METH_O, NULL},
    {"alloc_stage", connection_alloc_stage, METH_O, NULL},
    {"is_shared", connection_is_shared, METH_VARARGS, NULL},
    {"is_writable", connection_is_writable, METH_O, NULL},
    {"intern_stack", connection_intern_stack, METH_O, NULL},
    {"add_archive", connection_add_archive, METH_VARARGS, NULL},
    {"daemon", connection_daemon, METH_NOARGS, NULL},
    {"memory", connection_memory, METH_NOARGS, NULL},
    {"flush", connection_flush, METH_NOARGS, NULL},
    {"trim", connection_trim, METH_NOARGS, NULL},
    {"close", connection_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec connection_spec = {
    .name = "tensord._native.Connection",
    .basicsize = sizeof(struct connection_object),
    .flags = OBJECT_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, connection_free}, {Py_tp_methods, methods}, {0}},
};
