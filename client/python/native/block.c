/* Shared memory, with the buffer protocol. */
#include "client/python/native/native.h"

#define BLOCK_OBJECT(object) ((struct block_object *)(object))

PyObject *wrap_block(tensord_block *block, bool read_only)
{
    PyObject *self = PyType_GenericAlloc(block_type, 0);
    if (!self) {
        tensord_block_free(block);
        return NULL;
    }
    BLOCK_OBJECT(self)->block = block;
    BLOCK_OBJECT(self)->read_only = read_only;
    return self;
}

static void block_free(PyObject *self)
{
    tensord_block_free(BLOCK_OBJECT(self)->block);
    object_free(self);
}

static int block_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
    tensord_block *block = BLOCK_OBJECT(self)->block;
    return PyBuffer_FillInfo(buffer, self, tensord_block_data(block),
                             (Py_ssize_t)tensord_block_size(block), BLOCK_OBJECT(self)->read_only,
                             flags);
}

PyType_Spec block_spec = {
    .name = "tensord._native.Block",
    .basicsize = sizeof(struct block_object),
    .flags = OBJECT_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, block_free}, {Py_bf_getbuffer, block_buffer}, {0}},
};
