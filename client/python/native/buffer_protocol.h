/* The buffer protocol joined the limited API in Python 3.11. Python 3.10 has the same functions and
 * the same layout, which can no longer change, but its limited headers leave them out. */
#pragma once

#include <Python.h>

typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

PyAPI_FUNC(int) PyObject_GetBuffer(PyObject *exporter, Py_buffer *view, int flags);
PyAPI_FUNC(int) PyBuffer_FillInfo(Py_buffer *view, PyObject *exporter, void *data, Py_ssize_t size,
                                  int is_read_only, int flags);
PyAPI_FUNC(void) PyBuffer_Release(Py_buffer *view);

#define PyBUF_STRIDES 0x18
#ifndef Py_bf_getbuffer
#define Py_bf_getbuffer 1
#endif
