/* tensord._native: libtensord's handles as Python objects, on the limited API.
 *
 * Policy lives in the Python package, and _native.pyi is the contract with it. Addresses come in as
 * plain integers, so only that package may call this one. Every call that can wait or copy lets go
 * of the GIL. A function that fails has set an exception. */
#pragma once

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "client/files/tensord_files.h"
#include "client/lib/tensord.h"
#include "client/python/native/buffer_protocol.h"
#include "common/arena.h"
#include "common/util.h"

/* A mode beside tensord_mode's: a read that needs no work in Python, and so confirms lazily. */
#define QUICK_READ 100
#define TIMED_MODE 0x100 /* added to a receive's mode, it stands for TENSORD_TIMED */

#include <stdatomic.h>
#include <stdlib.h>

/* Each object owns one reference to its handle. */
struct connection_object {
    PyObject ob_base;
    tensord_client *client;
    PyObject *on_event;       /* NULL once the object is being freed */
    atomic_bool is_in_python; /* the progress thread has the GIL, or is waiting for it */
};

struct op_object {
    PyObject ob_base;
    tensord_op *op;
    PyObject *destination; /* keeps the memory that a receive writes to alive */
    bool holds_share;      /* a read that counts only once it is confirmed */
    bool is_left_open;     /* and that only its caller's own finish confirms */
    bool is_mapping;       /* a receive that counts once its memory is freed */
    bool has_events;
    bool has_owner; /* a blocking call or a future has taken it over */
};

struct block_object {
    PyObject ob_base;
    tensord_block *block;
    bool read_only;
};

extern PyType_Spec connection_spec, op_spec, block_spec, output_spec, subscription_spec, fence_spec;
extern PyTypeObject *connection_type, *op_type, *block_type, *output_type, *subscription_type,
    *fence_type;

#define CLIENT(object) (((struct connection_object *)(object))->client)
#define OP_OBJECT(object) ((struct op_object *)(object))
#define OP(object) (OP_OBJECT(object)->op)
#define OBJECT_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* Runs a statement that touches no Python object. */
#define WITHOUT_GIL(...)                             \
    do {                                             \
        PyThreadState *thread = PyEval_SaveThread(); \
        __VA_ARGS__;                                 \
        PyEval_RestoreThread(thread);                \
    } while (0)

/* Evaluates to the new Op. The function's own last two arguments are supplied here. */
#define START(function, ...)                                      \
    ({                                                            \
        tensord_op *op = NULL;                                    \
        tensord_error *error = NULL;                              \
        tensord_status status;                                    \
        WITHOUT_GIL(status = function(__VA_ARGS__, &op, &error)); \
        status == TENSORD_OK ? wrap_op(op) : raise_error(error);  \
    })

/* A dtype of views alone: float4_e2m1fn, with a last dimension that counts pairs. */
#define FLOAT4_PAIRS (1U << 20)

/* In place of TENSORD_HERE: the options have the Python stack. */
#define NO_C_SITE NULL, 0, NULL

/* Waits end this often to run signal handlers, because a signal does not interrupt a wait if
 * another thread took it, or if it came just before. */
#define SIGNAL_CHECK_INTERVAL (100 * MILLISECOND)

/* ---- module.c ---- */

void object_free(PyObject *self);
/* Frees `error`, and returns NULL. An exception that is set already stays: it caused the error. */
PyObject *raise_error(tensord_error *error);
bool raise_invalid(const char *format, ...); /* PyUnicode_FromFormat's format; returns false */

/* ---- arguments.c: named arguments, parsed straight into the library's options ---- */

/* A function that takes only named arguments, and its entry in a table of methods. */
#define NAMED_FUNCTION(function) \
    PyObject *function(PyObject *self, PyObject *const *values, Py_ssize_t unnamed, PyObject *names)
#define NAMED_METHOD(name, function)                                                     \
    {                                                                                    \
        name, (PyCFunction)(void (*)(void))function, METH_FASTCALL | METH_KEYWORDS, NULL \
    }

struct parameter {
    const char *name;
    bool (*parse)(const struct parameter *parameter, PyObject *value);
    void *target;
    union {
        uint64_t flag;   /* as_flag: the bit to set */
        uint64_t least;  /* as_uint32: the smallest value allowed */
        uint64_t *flags; /* as_fence: where TENSORD_GPU goes */
        size_t *size;    /* as_bytes: where the length goes */
    };
};

/* The types of `target`. Where None is allowed, it leaves the target as it is. */
bool as_object(const struct parameter *, PyObject *);   /* PyObject *, borrowed; or None */
bool as_text(const struct parameter *, PyObject *);     /* const char *; or None */
bool as_path(const struct parameter *, PyObject *);     /* const char *, from bytes */
bool as_bytes(const struct parameter *, PyObject *);    /* const void *; or None */
bool as_flag(const struct parameter *, PyObject *);     /* uint64_t, from any object's truth */
bool as_priority(const struct parameter *, PyObject *); /* uint64_t: flags */
bool as_int64(const struct parameter *, PyObject *);
bool as_uint32(const struct parameter *, PyObject *);
bool as_uint64(const struct parameter *, PyObject *);
bool as_duration(const struct parameter *, PyObject *); /* int64_t, from seconds; or None */
bool as_site(const struct parameter *, PyObject *);     /* struct tensord_site */
bool as_fence(const struct parameter *, PyObject *);    /* tensord_fence *; or None */

/* In a NAMED_FUNCTION. An argument that is not given leaves its target as it is. */
#define PARSE_NAMED(...)                                                         \
    ({                                                                           \
        const struct parameter parameters[] = {__VA_ARGS__};                     \
        parse_named(values, unnamed, names, parameters, ARRAY_SIZE(parameters)); \
    })
bool parse_named(PyObject *const *values, Py_ssize_t unnamed, PyObject *names,
                 const struct parameter *parameters, size_t count);

/* clang-format off */
#define ARGUMENT(name, parse, target) {name, parse, target, {0}}
#define FLAG(name, options, bit) {name, as_flag, &(options).flags, {.flag = (bit)}}
#define FENCE_ARGUMENT(options) {"fence", as_fence, &(options).fence, {.flags = &(options).flags}}
#define READERS(options) {"readers", as_uint32, &(options).readers, {.least = 1}}
/* clang-format on */
#define KEY_ARGUMENTS(options)                                                                    \
    ARGUMENT("site", as_site, &(options).site), ARGUMENT("namespace", as_text, &(options).space), \
        ARGUMENT("name", as_text, &(options).name), ARGUMENT("step", as_int64, &(options).step)
/* What receives and flows have in common. */
#define READER_ARGUMENTS(options)                                                           \
    ARGUMENT("timeout", as_duration, &(options).timeout_ns),                                \
        FLAG("checksum", options, TENSORD_CHECKSUM), FLAG("timed", options, TENSORD_TIMED), \
        ARGUMENT("priority", as_priority, &(options).flags),                                \
        FLAG("wait_for_peer", options, TENSORD_WAIT_FOR_PEER)
#define LOOKUP_ARGUMENTS(options)                                                          \
    ARGUMENT("mode", as_uint32, &(options).mode), FLAG("newest", options, TENSORD_NEWEST), \
        FLAG("no_wait", options, TENSORD_NO_WAIT), FLAG("fail_fast", options, TENSORD_FAIL_FAST)
#define STREAM_WRITER_ARGUMENTS(options)                                                        \
    KEY_ARGUMENTS(options), ARGUMENT("window", as_uint64, &(options).window), READERS(options), \
        ARGUMENT("timeout", as_duration, &(options).timeout_ns),                                \
        FLAG("checksum", options, TENSORD_CHECKSUM)
#define STREAM_READER_ARGUMENTS(options) \
    KEY_ARGUMENTS(options), ARGUMENT("peer", as_text, &(options).peer), READER_ARGUMENTS(options)

/* ---- views.c: what these give lives as long as the arena and the Python object ---- */

void *scratch(struct arena *arena, size_t count, size_t size); /* zeroed */
bool parse_shape(PyObject *shape, struct arena *arena, const uint64_t **dims, uint32_t *rank);
bool parse_ranges(PyObject *list, struct arena *arena, const struct tensord_range **ranges,
                  size_t *count);
/* Fills all but `name`. `copy` is false only for a block that was made for this call. */
bool parse_view(PyObject *view, struct arena *arena, struct tensord_item *item);
/* `list` may be NULL, which leaves *parts as it is. */
bool parse_parts(PyObject *list, struct arena *arena, const struct tensord_part **parts,
                 size_t *count);
/* The lists of positions in those parts. */
bool parse_picks(PyObject *parts, struct arena *arena, const struct tensord_pick **picks,
                 size_t *count);
/* `list` may be NULL, as for parse_parts. `name` is the argument's, for errors. */
bool parse_strings(PyObject *list, const char *name, struct arena *arena,
                   const char *const **strings, size_t *count);
PyObject *native_check_apart(PyObject *module, PyObject *list);
PyObject *native_is_writable(PyObject *module, PyObject *address);
PyObject *connection_is_writable(PyObject *self, PyObject *address);
PyObject *native_copy(PyObject *module, PyObject *args);

/* ---- connection.c ---- */

NAMED_FUNCTION(native_connect);

/* ---- requests.c and flows.c start operations, and wait for none ---- */

NAMED_FUNCTION(connection_publish);
NAMED_FUNCTION(connection_push);
NAMED_FUNCTION(connection_receive);
NAMED_FUNCTION(connection_fail);
NAMED_FUNCTION(connection_remove);
NAMED_FUNCTION(connection_promise);
NAMED_FUNCTION(connection_query);
NAMED_FUNCTION(op_finish);

NAMED_FUNCTION(connection_gather);
NAMED_FUNCTION(connection_subscribe);
NAMED_FUNCTION(connection_pull);
NAMED_FUNCTION(connection_receive_broadcast);
NAMED_FUNCTION(connection_publish_stream);
NAMED_FUNCTION(connection_receive_stream);
NAMED_FUNCTION(op_write);
PyObject *op_read(PyObject *self, PyObject *unused);

/* ---- gpu.c ---- */

PyObject *connection_fence(PyObject *self, PyObject *streams);
NAMED_FUNCTION(connection_copy);

/* ---- files.c: these wait, and run signal handlers meanwhile ---- */

struct tensord_file_options file_options(void); /* with no path yet */
NAMED_FUNCTION(native_open_output);
NAMED_FUNCTION(connection_trace);
void log_warning(void *context, const char *text); /* from any thread, without the GIL */
PyObject *native_finish_trace(PyObject *module, PyObject *recording);
NAMED_FUNCTION(op_store);
NAMED_FUNCTION(connection_publish_file_stream);
NAMED_FUNCTION(connection_receive_file_stream);

/* ---- op.c and block.c: wrap_* take over their argument, even when they fail ---- */

PyObject *wrap_op(tensord_op *op);
PyObject *wrap_block(tensord_block *block, bool read_only);
/* Notes how the receive `op` was started, and returns it. Both objects may be NULL. */
PyObject *op_as_receive(PyObject *op, tensord_mode mode, PyObject *destination);

/* ---- results.c: methods of an Op, which raise its failure ---- */

PyObject *op_check(PyObject *self, PyObject *unused);
PyObject *op_entry(PyObject *self, PyObject *unused);
PyObject *op_details(PyObject *self, PyObject *unused);
PyObject *op_count(PyObject *self, PyObject *unused);
PyObject *op_json(PyObject *self, PyObject *unused);
PyObject *op_reference(PyObject *self, PyObject *unused);
PyObject *op_timing(PyObject *self, PyObject *unused);
PyObject *op_traffic(PyObject *self, PyObject *unused);
PyObject *op_warning(PyObject *self, PyObject *unused);
PyObject *op_is_group(PyObject *self, PyObject *unused);
PyObject *op_contents(PyObject *self, PyObject *unused);
PyObject *op_trees(PyObject *self, PyObject *unused);
PyObject *op_origin(PyObject *self, PyObject *unused);
PyObject *op_group_metadata(PyObject *self, PyObject *unused);
PyObject *op_memory(PyObject *self, PyObject *unused);
PyObject *op_parts(PyObject *self, PyObject *unused);
PyObject *op_block(PyObject *self, PyObject *unused);

/* ---- stacks.c ---- */

PyObject *native_stack_key(PyObject *module, PyObject *module_call);
PyObject *connection_intern_stack(PyObject *self, PyObject *list);

/* ---- formats.c ---- */

PyObject *native_address(PyObject *module, PyObject *buffer);
PyObject *native_dlpack(PyObject *module, PyObject *capsule);
PyObject *native_dtypes(PyObject *module, PyObject *unused);
PyObject *native_parse_reference(PyObject *module, PyObject *args);
PyObject *native_encode_strings(PyObject *module, PyObject *args);
PyObject *native_decode_strings(PyObject *module, PyObject *args);
