#include "client/python/native/native.h"

PyTypeObject *connection_type, *op_type, *block_type, *group_type;

PyObject *handle_new(PyTypeObject *type, void *pointer)
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self)
        HANDLE(self)->any = pointer;
    return self;
}

void handle_free(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

PyObject *raise_error(tensord_error *error)
{
    if (!error)
        return PyErr_NoMemory();
    PyObject *errors = PyImport_ImportModule("tensord.errors");
    PyObject *exception = NULL;
    if (errors)
        exception = PyObject_CallMethod(errors, "from_library", "iyyy", tensord_error_status(error),
                                        tensord_error_message(error), tensord_error_report(error),
                                        tensord_error_json(error));
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(errors);
    tensord_error_free(error);
    return NULL;
}

#define CONSTANT(name)        \
    {                         \
#name, TENSORD_##name \
    }

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(ASYNC),         CONSTANT(NOTIFY), CONSTANT(MORE),      CONSTANT(CHECKSUM),
    CONSTANT(LEND),          CONSTANT(KEEP),   CONSTANT(HAND_OVER), CONSTANT(DEAD),
    CONSTANT(GROUP),         CONSTANT(NEWEST), CONSTANT(NO_WAIT),   CONSTANT(FAIL_FAST),
    CONSTANT(CONFIRM_LATER), CONSTANT(PREFIX), CONSTANT(ALL_STEPS), CONSTANT(READ),
    CONSTANT(PEEK),          CONSTANT(STAT),   CONSTANT(DECLINE),   CONSTANT(RENEW),
    CONSTANT(MAP),           CONSTANT(OPEN),
};

static PyMethodDef functions[] = {
    {"connect", native_connect, METH_VARARGS, NULL},
    {"stack_key", native_stack_key, METH_O, NULL},
    {"address", native_address, METH_O, NULL},
    {"dlpack", native_dlpack, METH_O, NULL},
    {"dtypes", native_dtypes, METH_NOARGS, NULL},
    {"parse_reference", native_parse_reference, METH_VARARGS, NULL},
    {"encode_strings", native_encode_strings, METH_VARARGS, NULL},
    {"decode_strings", native_decode_strings, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensord._native", .m_size = -1,
                                 .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

static bool add_contents(PyObject *module)
{
    for (size_t i = 0; i < ARRAY_SIZE(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    return PyModule_AddStringConstant(module, "VERSION", tensord_version()) == 0 &&
           add_type(module, &connection_spec, &connection_type) &&
           add_type(module, &op_spec, &op_type) && add_type(module, &block_spec, &block_type) &&
           add_type(module, &group_spec, &group_type);
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_contents(module))
        Py_CLEAR(module);
    return module;
}
