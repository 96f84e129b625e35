/* Where tensors lie: the shapes, ranges, views and parts of _native.pyi as the library's structs.
 */
#include "client/python/native/native.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void *scratch(struct arena *arena, size_t count, size_t size)
{
    size_t bytes = MAX(count, 1) * size;
    void *memory = arena_allocate(arena, bytes);
    return memory ? memset(memory, 0, bytes) : PyErr_NoMemory();
}

bool parse_shape(PyObject *shape, struct arena *arena, const uint64_t **dims, uint32_t *rank)
{
    Py_ssize_t count = PyTuple_Size(shape);
    uint64_t *sizes = count < 0 ? NULL : scratch(arena, count, sizeof(*sizes));
    if (!sizes)
        return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        sizes[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(shape, i));
        if (sizes[i] == UINT64_MAX && PyErr_Occurred())
            return false;
    }
    *dims = sizes;
    *rank = count;
    return true;
}

static bool parse_range(PyObject *tuple, struct tensord_range *range)
{
    unsigned long long address, length, count, stride;
    const char *indexes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(tuple, "KKKKz#", &address, &length, &count, &stride, &indexes, &size))
        return false;
    *range = (struct tensord_range){.base = (void *)(uintptr_t)address,
                                    .length = length,
                                    .count = count,
                                    .stride = stride,
                                    .indexes = (const void *)indexes};
    return true;
}

bool parse_ranges(PyObject *list, struct arena *arena, const struct tensord_range **ranges,
                  size_t *count)
{
    Py_ssize_t size = PyList_Size(list);
    struct tensord_range *parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    for (Py_ssize_t i = 0; i < size; i++)
        if (!parse_range(PyList_GetItem(list, i), &parsed[i]))
            return false;
    *ranges = parsed;
    *count = size;
    return true;
}

static bool parse_box(PyObject *box, struct arena *arena, const struct tensord_slice **slices,
                      size_t *count)
{
    if (box == Py_None)
        return true;
    Py_ssize_t size = PyTuple_Size(box);
    struct tensord_slice *parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    *slices = parsed;
    for (Py_ssize_t i = 0; i < size; i++) {
        PyObject *ends = PyTuple_GetItem(box, i);
        unsigned long long start, stop;
        if (PyList_Check(ends))
            continue; /* it is a pick */
        if (!PyArg_ParseTuple(ends, "KK", &start, &stop))
            return false;
        parsed[(*count)++] = (struct tensord_slice){.dim = i, .start = start, .stop = stop};
    }
    return true;
}

/* Makes a view of FLOAT4_PAIRS one that counts elements. */
static bool unpair(struct tensord_item *item)
{
    if (!item->rank)
        return raise_invalid("a float4_e2m1fn_x2 tensor needs a dimension for its pairs");
    item->dtype = tensord_dtype_by_name("float4_e2m1fn");
    ((uint64_t *)item->dims)[item->rank - 1] *= 2;
    return true;
}

static uint64_t contiguous_bytes(const struct tensord_item *item)
{
    uint64_t bits = tensord_dtype_bits(item->dtype);
    for (uint32_t i = 0; i < item->rank; i++)
        bits *= item->dims[i];
    return (bits + 7) / 8;
}

/* A group has thousands of views and parts, so these two do without PyArg_ParseTuple. */
bool parse_view(PyObject *view, struct arena *arena, struct tensord_item *item)
{
    PyObject *owner = PyTuple_GetItem(view, 3);
    if (!owner)
        return false;
    PyObject *where = PyTuple_GetItem(view, 0);
    *item = (struct tensord_item){.dtype = PyLong_AsUnsignedLongMask(PyTuple_GetItem(view, 1)),
                                  .copy = !Py_IS_TYPE(owner, block_type)};
    if (!parse_shape(PyTuple_GetItem(view, 2), arena, &item->dims, &item->rank) ||
        (item->dtype == FLOAT4_PAIRS && !unpair(item)))
        return false;
    if (PyLong_Check(where)) {
        item->data = PyLong_AsVoidPtr(where);
        item->bytes = contiguous_bytes(item);
        return !PyErr_Occurred();
    }
    if (!parse_ranges(where, arena, &item->ranges, &item->range_count))
        return false;
    for (size_t i = 0; i < item->range_count; i++)
        item->bytes += item->ranges[i].length * item->ranges[i].count;
    return true;
}

static bool parse_part(PyObject *tuple, struct arena *arena, struct tensord_part *part)
{
    PyObject *view = PyTuple_GetItem(tuple, 2);
    struct tensord_item out = {0};
    if (!view || (view != Py_None && !parse_view(view, arena, &out)))
        return false;
    *part = (struct tensord_part){.data = (void *)out.data,
                                  .ranges = out.ranges,
                                  .range_count = out.range_count,
                                  .bytes = out.bytes};
    const struct parameter name = ARGUMENT("keys", as_text, &part->name);
    return as_text(&name, PyTuple_GetItem(tuple, 0)) &&
           parse_box(PyTuple_GetItem(tuple, 1), arena, &part->slices, &part->slice_count);
}

bool parse_parts(PyObject *list, struct arena *arena, const struct tensord_part **parts,
                 size_t *count)
{
    if (!list)
        return true;
    Py_ssize_t size = PyList_Size(list);
    struct tensord_part *parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    for (Py_ssize_t i = 0; i < size; i++)
        if (!parse_part(PyList_GetItem(list, i), arena, &parsed[i]))
            return false;
    *parts = parsed;
    *count = size;
    return true;
}

static bool parse_pick(PyObject *list, struct arena *arena, struct tensord_pick *pick)
{
    PyObject *positions = PyList_AsTuple(list);
    uint32_t count = 0;
    bool ok = positions && parse_shape(positions, arena, &pick->indexes, &count);
    Py_XDECREF(positions);
    pick->count = count;
    return ok;
}

bool parse_picks(PyObject *parts, struct arena *arena, const struct tensord_pick **picks,
                 size_t *count)
{
    Py_ssize_t size = parts ? PyList_Size(parts) : 0;
    struct tensord_pick *parsed = NULL;
    for (Py_ssize_t part = 0; part < size; part++) {
        PyObject *box = PyTuple_GetItem(PyList_GetItem(parts, part), 1);
        for (Py_ssize_t dim = 0; box != Py_None && dim < PyTuple_Size(box); dim++) {
            PyObject *list = PyTuple_GetItem(box, dim);
            if (!PyList_Check(list))
                continue;
            if (!parsed && !(*picks = parsed = scratch(arena, size, sizeof(*parsed))))
                return false;
            parsed[*count] = (struct tensord_pick){.part = part, .dim = dim};
            if (!parse_pick(list, arena, &parsed[(*count)++]))
                return false;
            break; /* a part has at most one */
        }
    }
    return true;
}

bool parse_strings(PyObject *list, const char *name, struct arena *arena,
                   const char *const **strings, size_t *count)
{
    if (!list)
        return true;
    Py_ssize_t size = PyList_Size(list);
    const char **parsed = size < 0 ? NULL : scratch(arena, size, sizeof(*parsed));
    if (!parsed)
        return false;
    for (Py_ssize_t i = 0; i < size; i++) {
        const struct parameter each = ARGUMENT(name, as_text, &parsed[i]);
        if (!as_text(&each, PyList_GetItem(list, i)))
            return false;
        if (!parsed[i]) {
            PyErr_Format(PyExc_TypeError, "`%s` cannot hold None", name);
            return false;
        }
    }
    *strings = parsed;
    *count = size;
    return true;
}

PyObject *native_check_apart(PyObject *module, PyObject *list)
{
    (void)module;
    struct arena arena;
    arena_init(&arena, SIZE_MAX / 2);
    const struct tensord_range *ranges;
    size_t count;
    PyObject *result = NULL;
    if (parse_ranges(list, &arena, &ranges, &count)) {
        tensord_error *error = NULL;
        tensord_status status;
        WITHOUT_GIL(status = tensord_ranges_apart(ranges, count, &error));
        result = status == TENSORD_OK ? Py_NewRef(Py_None) : raise_error(error);
    }
    arena_release(&arena);
    return result;
}

/* Has the kernel add 0 to the word at the address, atomically. Where a write of our own would be a
 * segmentation fault, that fails with EFAULT. */
static bool is_writable(const void *address)
{
    uintptr_t word = (uintptr_t)address & ~(sizeof(uint32_t) - 1);
    uint32_t no_waiters = 0;
    return syscall(SYS_futex, &no_waiters, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 1)) >= 0 ||
           errno != EFAULT;
}

PyObject *native_is_writable(PyObject *module, PyObject *address)
{
    (void)module;
    void *memory = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_writable(memory));
}

PyObject *connection_is_writable(PyObject *self, PyObject *address)
{
    void *memory = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    return PyBool_FromLong(tensord_is_shared(CLIENT(self), memory, 1) || is_writable(memory));
}

PyObject *native_copy(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long to, from, size;
    if (!PyArg_ParseTuple(args, "KKK:copy", &to, &from, &size))
        return NULL;
    WITHOUT_GIL(memcpy((void *)(uintptr_t)to, (void *)(uintptr_t)from, size));
    Py_RETURN_NONE;
}
