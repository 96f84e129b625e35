/* An operation in progress: waiting for it, and deciding whether its reader counts. */
#include "client/python/native/native.h"

PyObject *wrap_op(tensord_op *op)
{
    PyObject *self = PyType_GenericAlloc(op_type, 0);
    if (self)
        OP(self) = op;
    else
        tensord_op_free(op);
    return self;
}

PyObject *op_as_receive(PyObject *op, tensord_mode mode, PyObject *destination)
{
    if (op) {
        OP_OBJECT(op)->holds_share = mode == TENSORD_READ;
        OP_OBJECT(op)->is_mapping = mode == TENSORD_MAP;
        OP_OBJECT(op)->destination = Py_XNewRef(destination);
    }
    return op;
}

/* If the daemon cannot be told, it has gone, and its table with it. */
static void give_back(struct op_object *self)
{
    const struct tensord_fail_options *options =
        TENSORD_OPTIONS(fail, .flags = TENSORD_ASYNC, .code = TENSORD_CANCELLED,
                        .message = "the reader did not take it");
    if ((self->holds_share || self->is_mapping) && tensord_op_result(self->op))
        WITHOUT_GIL(tensord_finish_at(NO_C_SITE, self->op, options, NULL, NULL));
}

static void op_free(PyObject *self)
{
    /* Without an owner, an interrupt came just as it started. That must not reach the caller before
     * `out` is quiet, and a mapping that was merely freed would count as read. */
    struct op_object *object = OP_OBJECT(self);
    if (!object->has_owner && (object->destination || object->is_mapping)) {
        WITHOUT_GIL(tensord_cancel(object->op), tensord_wait(object->op, TENSORD_FOREVER));
        give_back(object);
    }
    tensord_op_free(OP(self));
    Py_XDECREF(OP_OBJECT(self)->destination);
    object_free(self);
}

enum awaited {
    AWAIT_END,
    AWAIT_RELEASE,
    AWAIT_STREAM,
};

static tensord_wait_result wait_once(tensord_op *op, enum awaited awaited, uint64_t bytes,
                                     int64_t timeout)
{
    if (awaited == AWAIT_STREAM)
        return tensord_stream_wait(op, bytes, timeout);
    return awaited == AWAIT_END ? tensord_wait(op, timeout) : tensord_wait_released(op, timeout);
}

static PyObject *wait_with_signals(PyObject *self, enum awaited awaited, uint64_t bytes,
                                   int64_t timeout)
{
    int64_t deadline = monotonic_now() + timeout;
    for (int64_t left = timeout; left > 0; left = deadline - monotonic_now()) {
        tensord_wait_result result;
        WITHOUT_GIL(result = wait_once(OP(self), awaited, bytes, MIN(left, SIGNAL_CHECK_INTERVAL)));
        if (result == TENSORD_READY)
            Py_RETURN_TRUE;
        if (PyErr_CheckSignals() < 0)
            return NULL;
    }
    Py_RETURN_FALSE;
}

static NAMED_FUNCTION(op_wait)
{
    int64_t timeout = DURATION_MAX;
    if (!PARSE_NAMED(ARGUMENT("timeout", as_duration, &timeout)))
        return NULL;
    OP_OBJECT(self)->has_owner = true;
    if (tensord_op_done(OP(self)))
        Py_RETURN_TRUE;
    return wait_with_signals(self, AWAIT_END, 0, timeout);
}

static NAMED_FUNCTION(op_wait_released)
{
    int64_t timeout = DURATION_MAX;
    if (!PARSE_NAMED(ARGUMENT("timeout", as_duration, &timeout)))
        return NULL;
    return wait_with_signals(self, AWAIT_RELEASE, 0, timeout);
}

static NAMED_FUNCTION(op_wait_ready)
{
    uint64_t bytes = 0;
    if (!PARSE_NAMED(ARGUMENT("size", as_uint64, &bytes)))
        return NULL;
    return wait_with_signals(self, AWAIT_STREAM, bytes, DURATION_MAX);
}

static PyObject *op_done(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(tensord_op_done(OP(self)));
}

static PyObject *op_release(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(tensord_op_release(OP(self)));
}

static PyObject *op_get_tag(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromVoidPtr(self);
}

static bool check_true(PyObject *value)
{
    if (value != Py_True)
        PyErr_SetString(PyExc_ValueError, "this can only be set to True");
    return value == Py_True;
}

static int op_set_has_events(PyObject *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (!check_true(value))
        return -1;
    if (!OP_OBJECT(self)->has_events)
        tensord_notify(OP(self), (uintptr_t)self);
    OP_OBJECT(self)->has_events = OP_OBJECT(self)->has_owner = true;
    return 0;
}

static PyObject *op_cancel(PyObject *self, PyObject *Py_UNUSED(unused))
{
    WITHOUT_GIL(tensord_cancel(OP(self)));
    Py_RETURN_NONE;
}

static int op_set_confirmed(PyObject *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (!check_true(value))
        return -1;
    OP_OBJECT(self)->has_owner = true;
    if (OP_OBJECT(self)->holds_share && !OP_OBJECT(self)->is_left_open)
        tensord_confirm(OP(self));
    return 0;
}

static PyObject *op_hold(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(OP_OBJECT(self)->is_mapping ||
                           (OP_OBJECT(self)->holds_share && tensord_hold(OP(self))));
}

static PyObject *op_give_back(PyObject *self, PyObject *Py_UNUSED(unused))
{
    give_back(OP_OBJECT(self));
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    NAMED_METHOD("wait", op_wait),
    NAMED_METHOD("wait_released", op_wait_released),
    NAMED_METHOD("wait_ready", op_wait_ready),
    NAMED_METHOD("finish", op_finish),
    NAMED_METHOD("write", op_write),
    NAMED_METHOD("store", op_store),
    {"read", op_read, METH_NOARGS, NULL},
    {"done", op_done, METH_NOARGS, NULL},
    {"release", op_release, METH_NOARGS, NULL},
    {"cancel", op_cancel, METH_NOARGS, NULL},
    {"hold", op_hold, METH_NOARGS, NULL},
    {"give_back", op_give_back, METH_NOARGS, NULL},
    {"check", op_check, METH_NOARGS, NULL},
    {"entry", op_entry, METH_NOARGS, NULL},
    {"details", op_details, METH_NOARGS, NULL},
    {"count", op_count, METH_NOARGS, NULL},
    {"json", op_json, METH_NOARGS, NULL},
    {"reference", op_reference, METH_NOARGS, NULL},
    {"timing", op_timing, METH_NOARGS, NULL},
    {"traffic", op_traffic, METH_NOARGS, NULL},
    {"warning", op_warning, METH_NOARGS, NULL},
    {"is_group", op_is_group, METH_NOARGS, NULL},
    {"contents", op_contents, METH_NOARGS, NULL},
    {"trees", op_trees, METH_NOARGS, NULL},
    {"origin", op_origin, METH_NOARGS, NULL},
    {"group_metadata", op_group_metadata, METH_NOARGS, NULL},
    {"memory", op_memory, METH_NOARGS, NULL},
    {"parts", op_parts, METH_NOARGS, NULL},
    {"block", op_block, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"tag", op_get_tag, NULL, NULL, NULL},
    {"has_events", NULL, op_set_has_events, NULL, NULL},
    {"confirmed", NULL, op_set_confirmed, NULL, NULL},
    {0},
};

PyType_Spec op_spec = {
    .name = "tensord._native.Op",
    .basicsize = sizeof(struct op_object),
    .flags = OBJECT_FLAGS,
    .slots =
        (PyType_Slot[]){
            {Py_tp_dealloc, op_free}, {Py_tp_methods, methods}, {Py_tp_getset, attributes}, {0}},
};
