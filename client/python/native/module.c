#include "client/python/native/native.h"

PyTypeObject *connection_type, *op_type, *block_type, *output_type, *subscription_type, *fence_type;

void object_free(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Takes over `message`, which may be NULL after a failure. */
static void raise_status(tensord_status status, PyObject *message, const char *report,
                         const char *json)
{
    PyObject *errors = message ? PyImport_ImportModule("tensord.errors") : NULL;
    PyObject *exception =
        errors ? PyObject_CallMethod(errors, "from_library", "iOyy", status, message, report, json)
               : NULL;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(errors);
    Py_XDECREF(message);
}

PyObject *raise_error(tensord_error *error)
{
    if (!error)
        return PyErr_NoMemory();
    if (!PyErr_Occurred())
        raise_status(tensord_error_status(error),
                     PyUnicode_FromFormat("%s", tensord_error_message(error)),
                     tensord_error_report(error), tensord_error_json(error));
    tensord_error_free(error);
    return NULL;
}

bool raise_invalid(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    raise_status(TENSORD_INVALID_ARGUMENT, PyUnicode_FromFormatV(format, arguments), "", "");
    va_end(arguments);
    return false;
}

static const struct {
    const char *name;
    tensord_mode mode;
} modes[] = {
    {"READ", TENSORD_READ},       {"QUICK_READ", QUICK_READ}, {"PEEK", TENSORD_PEEK},
    {"DECLINE", TENSORD_DECLINE}, {"RENEW", TENSORD_RENEW},   {"MAP", TENSORD_MAP},
    {"OPEN", TENSORD_OPEN},       {"STAT", TENSORD_STAT},     {"TIMED", TIMED_MODE},
};

static PyMethodDef functions[] = {
    NAMED_METHOD("connect", native_connect),
    NAMED_METHOD("open_output", native_open_output),
    {"finish_trace", native_finish_trace, METH_O, NULL},
    {"check_apart", native_check_apart, METH_O, NULL},
    {"is_writable", native_is_writable, METH_O, NULL},
    {"copy", native_copy, METH_VARARGS, NULL},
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
    for (size_t i = 0; i < ARRAY_SIZE(modes); i++)
        if (PyModule_AddIntConstant(module, modes[i].name, modes[i].mode) < 0)
            return false;
    return PyModule_AddStringConstant(module, "VERSION", tensord_version()) == 0 &&
           PyModule_AddIntConstant(module, "FLOAT4_PAIRS", FLOAT4_PAIRS) == 0 &&
           add_type(module, &subscription_spec, &subscription_type) &&
           add_type(module, &connection_spec, &connection_type) &&
           add_type(module, &op_spec, &op_type) && add_type(module, &block_spec, &block_type) &&
           add_type(module, &fence_spec, &fence_type) &&
           add_type(module, &output_spec, &output_type);
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && !add_contents(module))
        Py_CLEAR(module);
    return module;
}
