/* Files to publish and to write, through libtensord-files. */
#include "client/python/native/native.h"

#include <unistd.h>

struct output_object {
    PyObject ob_base;
    tensord_output *output; /* NULL once it is closed */
    pid_t process;          /* a forked child must leave its parent's unfinished file alone */
};

#define OUTPUT_OBJECT(object) ((struct output_object *)(object))

/* Runs signal handlers during a call that let go of the GIL. An exception stays set. */
static bool is_interrupted(void *Py_UNUSED(context))
{
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return has_raised;
}

/* An interrupt meanwhile stays set, as in is_interrupted. */
void log_warning(void *Py_UNUSED(context), const char *text)
{
    PyGILState_STATE state = PyGILState_Ensure();
    if (!PyErr_Occurred()) {
        PyObject *files = PyImport_ImportModule("tensord._files");
        PyObject *result = files ? PyObject_CallMethod(files, "log_warning", "y", text) : NULL;
        Py_XDECREF(result);
        Py_XDECREF(files);
    }
    PyGILState_Release(state);
}

struct tensord_file_options file_options(void)
{
    return (struct tensord_file_options){.size = sizeof(struct tensord_file_options),
                                         .should_stop = is_interrupted,
                                         .on_warning = log_warning};
}

static PyObject *none_or_raise(tensord_status status, tensord_error *error)
{
    return status == TENSORD_OK ? Py_NewRef(Py_None) : raise_error(error);
}

NAMED_FUNCTION(native_open_output)
{
    (void)self;
    struct tensord_file_options options = file_options();
    if (!PARSE_NAMED(ARGUMENT("path", as_path, &options.path),
                     ARGUMENT("format", as_uint32, &options.format)))
        return NULL;
    struct output_object *object = (void *)PyType_GenericAlloc(output_type, 0);
    if (!object)
        return NULL;
    object->process = getpid();
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_output_open(&options, &object->output, &error));
    if (status == TENSORD_OK)
        return &object->ob_base;
    Py_DECREF(&object->ob_base);
    return raise_error(error);
}

/* An output takes one result, so each use closes it. The caller frees what this returns. */
static tensord_output *take_output(PyObject *object)
{
    if (!Py_IS_TYPE(object, output_type) || !OUTPUT_OBJECT(object)->output) {
        PyErr_SetString(PyExc_ValueError, "the output is not open");
        return NULL;
    }
    tensord_output *output = OUTPUT_OBJECT(object)->output;
    OUTPUT_OBJECT(object)->output = NULL;
    return output;
}

NAMED_FUNCTION(op_store)
{
    PyObject *object = Py_None;
    const char *name = NULL;
    if (!PARSE_NAMED(ARGUMENT("output", as_object, &object), ARGUMENT("name", as_text, &name)))
        return NULL;
    tensord_output *output = take_output(object);
    if (!output)
        return NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_output_store(output, OP(self), name, &error),
                tensord_output_free(output));
    return none_or_raise(status, error);
}

NAMED_FUNCTION(connection_publish_file_stream)
{
    struct tensord_stream_options options = {.size = sizeof(options)};
    struct tensord_file_options input = file_options();
    if (!PARSE_NAMED(STREAM_WRITER_ARGUMENTS(options), ARGUMENT("path", as_path, &input.path),
                     ARGUMENT("format", as_uint32, &input.format)))
        return NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(
        status = tensord_publish_file_stream_at(NO_C_SITE, CLIENT(self), &options, &input, &error));
    return none_or_raise(status, error);
}

NAMED_FUNCTION(connection_receive_file_stream)
{
    struct tensord_stream_options options = {.size = sizeof(options)};
    PyObject *object = Py_None;
    if (!PARSE_NAMED(STREAM_READER_ARGUMENTS(options), ARGUMENT("output", as_object, &object)))
        return NULL;
    tensord_output *output = take_output(object);
    if (!output)
        return NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(
        status = tensord_receive_file_stream_at(NO_C_SITE, CLIENT(self), &options, output, &error),
        tensord_output_free(output));
    return none_or_raise(status, error);
}

#define TRACE_CAPSULE "tensord.trace"

/* The capsule keeps its connection alive. */
static void free_trace(PyObject *capsule)
{
    tensord_trace_free(PyCapsule_GetPointer(capsule, TRACE_CAPSULE));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

NAMED_FUNCTION(connection_trace)
{
    struct tensord_trace_options options = {.size = sizeof(options)};
    struct tensord_file_options file = {.size = sizeof(file), .on_warning = log_warning};
    PyObject *peers = NULL;
    if (!PARSE_NAMED(ARGUMENT("path", as_path, &file.path), ARGUMENT("peers", as_object, &peers)))
        return NULL;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    tensord_trace *trace = NULL;
    tensord_error *error = NULL;
    bool is_parsed = parse_strings(peers, "peers", &arena, &options.peers, &options.peer_count);
    if (is_parsed)
        WITHOUT_GIL(tensord_trace_start(CLIENT(self), &options, &file, &trace, &error));
    arena_release(&arena);
    if (!trace)
        return is_parsed ? raise_error(error) : NULL;
    PyObject *capsule = PyCapsule_New(trace, TRACE_CAPSULE, free_trace);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(self));
    else
        tensord_trace_free(trace);
    return capsule;
}

PyObject *native_finish_trace(PyObject *Py_UNUSED(module), PyObject *recording)
{
    tensord_trace *trace = PyCapsule_GetPointer(recording, TRACE_CAPSULE);
    if (!trace)
        return NULL;
    tensord_error *error = NULL;
    tensord_status status;
    WITHOUT_GIL(status = tensord_trace_finish(trace, &error));
    return none_or_raise(status, error);
}

static void output_free(PyObject *self)
{
    if (OUTPUT_OBJECT(self)->process == getpid())
        tensord_output_free(OUTPUT_OBJECT(self)->output);
    object_free(self);
}

PyType_Spec output_spec = {
    .name = "tensord._native.Output",
    .basicsize = sizeof(struct output_object),
    .flags = OBJECT_FLAGS,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, output_free}, {0}},
};
