/* tensord._native: libtensord's handles as Python objects, on the limited API.
 *
 * Policy lives in the Python package, and _native.pyi is the contract with it. Addresses come in as
 * plain integers, so only that package may call this one. Every call that can wait or copy lets go
 * of the GIL. A function that fails has set an exception. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "client/lib/tensord.h"
#include "common/arena.h"
#include "common/util.h"

#include <stdlib.h>

/* The layout of all four types. Each owns one reference to its handle. */
struct handle {
    PyObject ob_base;
    union {
        void *any;
        tensord_client *client;
        tensord_op *op;
        tensord_block *block;
        tensord_group *group;
    };
    bool read_only;      /* a block */
    PyObject *arguments; /* a receive: they keep its destination alive */
};

extern PyType_Spec connection_spec, op_spec, block_spec, group_spec;
extern PyTypeObject *connection_type, *op_type, *block_type, *group_type;

#define HANDLE(object) ((struct handle *)(object))
#define HANDLE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* Runs a statement that touches no Python object. */
#define WITHOUT_GIL(...)                             \
    do {                                             \
        PyThreadState *thread = PyEval_SaveThread(); \
        __VA_ARGS__;                                 \
        PyEval_RestoreThread(thread);                \
    } while (0)

/* module.c */
PyObject *handle_new(PyTypeObject *type, void *pointer); /* a failure leaves `pointer` unowned */
void handle_free(PyObject *self);
PyObject *raise_error(tensord_error *error); /* frees `error`, and returns NULL */

/* results.c: these take over their argument, even when they fail. */
PyObject *wrap_op(tensord_op *op);
PyObject *wrap_block(tensord_block *block, bool read_only);

/* arguments.c: what these give lives as long as the arena and the Python object. */
struct view {
    void *data; /* NULL if it is in `ranges` */
    uint32_t dtype;
    uint32_t rank;
    const uint64_t *dims;
    const struct tensord_range *ranges;
    size_t range_count;
    uint64_t bytes;
    bool staged; /* in a block that was made for this call */
};
void *scratch(struct arena *arena, size_t count, size_t size); /* zeroed */
bool parse_shape(PyObject *shape, struct arena *arena, const uint64_t **dims, uint32_t *rank);
bool parse_ranges(PyObject *list, struct arena *arena, const struct tensord_range **ranges,
                  size_t *count);
bool parse_box(PyObject *box, struct arena *arena, const struct tensord_slice **slices,
               size_t *count);
bool parse_view(PyObject *tuple, struct arena *arena, struct view *view);

/* transfers.c: methods of a connection. */
PyObject *connection_publish(PyObject *self, PyObject *args);
PyObject *connection_receive(PyObject *self, PyObject *args);
PyObject *connection_fail(PyObject *self, PyObject *args);
PyObject *connection_remove(PyObject *self, PyObject *args);
PyObject *connection_promise(PyObject *self, PyObject *args);
PyObject *connection_query(PyObject *self, PyObject *args);
PyObject *op_finish(PyObject *self, PyObject *args);

/* connection.c */
PyObject *native_connect(PyObject *module, PyObject *args);

/* stacks.c */
PyObject *native_stack_key(PyObject *module, PyObject *module_call);
PyObject *connection_intern_stack(PyObject *self, PyObject *list);

/* formats.c */
PyObject *native_address(PyObject *module, PyObject *buffer);
PyObject *native_dlpack(PyObject *module, PyObject *capsule);
PyObject *native_dtypes(PyObject *module, PyObject *unused);
PyObject *native_parse_reference(PyObject *module, PyObject *args);
PyObject *native_encode_strings(PyObject *module, PyObject *args);
PyObject *native_decode_strings(PyObject *module, PyObject *args);
