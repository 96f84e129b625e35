/* The part of recording a call site that runs on every call. _sites.py has the rest. */
#include "client/python/native/native.h"

#include <xxhash.h>

#define KEY_WORDS_MAX 2048 /* the outer frames of a deeper stack are hashed into the last */

static PyObject *name_back, *name_lasti, *name_locals, *name_self;

static bool make_names(void)
{
    return (name_back = PyUnicode_InternFromString("f_back")) &&
           (name_lasti = PyUnicode_InternFromString("f_lasti")) &&
           (name_locals = PyUnicode_InternFromString("f_locals")) &&
           (name_self = PyUnicode_InternFromString("self"));
}

/* The identity of the frame's `self`, or 0. */
static uintptr_t self_of(PyObject *frame)
{
    PyObject *locals = PyObject_GetAttr(frame, name_locals);
    PyObject *self = locals ? PyObject_GetItem(locals, name_self) : NULL;
    uintptr_t identity = (uintptr_t)self;
    if (!self)
        PyErr_Clear();
    Py_XDECREF(self);
    Py_XDECREF(locals);
    return identity;
}

/* Two words for each frame: its code, and how far it has got. In nn.Module's own call, the second
 * is the module instead. Other frames' locals are not read: the frame would keep that copy of
 * them, and with it the caller's tensors. */
PyObject *native_stack_key(PyObject *module, PyObject *module_call)
{
    (void)module;
    if (!name_self && !make_names())
        return NULL;
    uintptr_t words[KEY_WORDS_MAX];
    size_t count = 0;
    PyObject *frame = Py_XNewRef((PyObject *)PyEval_GetFrame());
    uintptr_t overflow = 0;
    while (frame && frame != Py_None) {
        if (count == KEY_WORDS_MAX) {
            count -= 2;
            overflow = XXH3_64bits_withSeed(&words[count], 2 * sizeof(words[0]), overflow);
        }
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        words[count++] = (uintptr_t)code;
        if (code == module_call) {
            words[count++] = self_of(frame);
        } else {
            PyObject *position = PyObject_GetAttr(frame, name_lasti);
            words[count++] = position ? PyLong_AsLong(position) : 0;
            Py_XDECREF(position);
        }
        Py_DECREF(code);
        PyObject *caller = PyErr_Occurred() ? NULL : PyObject_GetAttr(frame, name_back);
        Py_DECREF(frame);
        frame = caller;
    }
    Py_XDECREF(frame);
    if (overflow)
        words[count - 1] ^= overflow;
    if (PyErr_Occurred())
        return NULL;
    return PyBytes_FromStringAndSize((const char *)words, (Py_ssize_t)(count * sizeof(words[0])));
}

static bool parse_frames(PyObject *list, struct tensord_frame *frames, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        struct tensord_frame *frame = &frames[i];
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "sssIIIzz", &frame->file, &frame->function,
                              &frame->source, &frame->line, &frame->start, &frame->end,
                              &frame->module_class, &frame->module_instance))
            return false;
    }
    return true;
}

PyObject *connection_intern_stack(PyObject *self, PyObject *list)
{
    Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return NULL;
    struct tensord_frame *frames = calloc(count + 1, sizeof(*frames));
    if (!frames)
        return PyErr_NoMemory();
    PyObject *result = NULL;
    if (parse_frames(list, frames, count)) {
        struct tensord_site site;
        tensord_error *error = NULL;
        tensord_status status;
        WITHOUT_GIL(status = tensord_intern_stack(CLIENT(self), frames, count, &site, &error));
        result = status == TENSORD_OK ? Py_BuildValue("IL", site.table, site.handle)
                                      : raise_error(error);
    }
    free(frames);
    return result;
}
