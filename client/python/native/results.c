/* What an operation gave. */
#include "client/python/native/native.h"

static PyObject *shape_of(const struct tensord_tensor *tensor)
{
    PyObject *shape = PyTuple_New(tensor->rank);
    for (uint32_t i = 0; shape && i < tensor->rank; i++) {
        PyObject *size = PyLong_FromUnsignedLongLong(tensor->dims[i]);
        if (!size || PyTuple_SetItem(shape, i, size) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *entry_of(const struct tensord_tensor *tensor, uint64_t offset)
{
    return Py_BuildValue("INKK", tensor->dtype, shape_of(tensor), tensor->bytes, offset);
}

/* A failure frees the dict, and sets *entries to NULL. */
static void add_entry(PyObject **entries, const struct tensord_tensor *tensor, uint64_t offset)
{
    PyObject *name = PyUnicode_FromString(tensor->name ? tensor->name : "");
    PyObject *entry = name ? entry_of(tensor, offset) : NULL;
    if (!entry || PyDict_SetItem(*entries, name, entry) < 0)
        Py_CLEAR(*entries);
    Py_XDECREF(entry);
    Py_XDECREF(name);
}

/* NULL, with the operation's failure raised, unless it succeeded. */
static const struct tensord_result *result_of(PyObject *self)
{
    tensord_error *error = NULL;
    if (tensord_op_status(OP(self), &error) == TENSORD_OK)
        return tensord_op_result(OP(self));
    raise_error(error);
    return NULL;
}

PyObject *op_check(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return result_of(self) ? Py_NewRef(Py_None) : NULL;
}

PyObject *op_entry(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    return result->dead ? Py_NewRef(Py_None) : entry_of(result->tensor, 0);
}

PyObject *op_details(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    return Py_BuildValue(
        "LN", result->step,
        PyBytes_FromStringAndSize(result->user_data, (Py_ssize_t)result->user_data_size));
}

PyObject *op_count(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyLong_FromUnsignedLongLong(result->count) : NULL;
}

PyObject *op_json(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyBytes_FromString(result->json) : NULL;
}

PyObject *op_reference(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return result_of(self) ? Py_BuildValue("z", tensord_op_reference(OP(self))) : NULL;
}

PyObject *op_timing(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? Py_BuildValue("LLLLL", result->timing.snapshot_ns,
                                  result->timing.publish_wait_ns, result->timing.buffer_wait_ns,
                                  result->timing.wire_ns, result->timing.copy_ns)
                  : NULL;
}

PyObject *op_traffic(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? Py_BuildValue("KK", result->received, result->saved) : NULL;
}

PyObject *op_warning(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyUnicode_FromFormat("%s", result->warning ? result->warning : "") : NULL;
}

PyObject *op_origin(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    return Py_BuildValue("zzII", result->source, result->run, result->ranks, result->ranks_found);
}

PyObject *op_is_group(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    return result ? PyBool_FromLong(result->is_group) : NULL;
}

/* The caller frees it. */
static tensord_group *group_of(PyObject *self)
{
    tensord_group *group = NULL;
    tensord_error *error = NULL;
    if (result_of(self) && tensord_op_group(OP(self), &group, &error) != TENSORD_OK)
        raise_error(error);
    return group;
}

PyObject *op_contents(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tensord_group *group = group_of(self);
    PyObject *entries = group ? PyDict_New() : NULL;
    for (size_t i = 0; entries && i < tensord_group_count(group); i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        add_entry(&entries, tensor, tensor->offset);
    }
    tensord_group_free(group);
    return entries;
}

/* `trees` is a dict, as a set that keeps its order. This frees `group`. */
static bool add_tree(PyObject *trees, tensord_group *group)
{
    size_t size = 0;
    const void *data = tensord_group_tree(group, &size);
    PyObject *tree = data ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : NULL;
    bool ok = !data || (tree && PyDict_SetItem(trees, tree, Py_None) == 0);
    Py_XDECREF(tree);
    tensord_group_free(group);
    return ok;
}

static bool add_trees(PyObject *trees, PyObject *self)
{
    tensord_group *group = NULL;
    size_t count = 0;
    for (; tensord_op_source_group(OP(self), count, &group, NULL) == TENSORD_OK; count++)
        if (!add_tree(trees, group))
            return false;
    return count || ((group = group_of(self)) && add_tree(trees, group));
}

PyObject *op_trees(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *trees = PyDict_New();
    PyObject *list = trees && add_trees(trees, self) ? PyDict_Keys(trees) : NULL;
    Py_XDECREF(trees);
    return list;
}

PyObject *op_group_metadata(PyObject *self, PyObject *Py_UNUSED(unused))
{
    tensord_group *group = group_of(self);
    if (!group)
        return NULL;
    size_t size = 0;
    const void *data = tensord_group_metadata(group, &size);
    PyObject *metadata = PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
    tensord_group_free(group);
    return metadata;
}

/* A tensor that was mapped in pieces has no address, so it is copied after all. */
static PyObject *join_pieces(const struct tensord_result *result)
{
    Py_ssize_t size = result->mapped_count ? (Py_ssize_t)result->tensor->bytes : 0;
    PyObject *joined = PyByteArray_FromStringAndSize(NULL, size);
    if (!joined)
        return NULL;
    char *next = PyByteArray_AsString(joined);
    for (size_t i = 0; i < result->mapped_count; i++) {
        const struct tensord_range *range = &result->mapped[i];
        uint64_t count = range->indexes ? range->count : MAX(range->count, 1);
        for (uint64_t piece = 0; piece < count; piece++) {
            uint64_t index = range->indexes ? range->indexes[piece] : piece;
            next = mempcpy(next, (char *)range->base + range->offset + range->stride * index,
                           range->length);
        }
    }
    return joined;
}

PyObject *op_memory(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const struct tensord_result *result = result_of(self);
    if (!result)
        return NULL;
    tensord_block *block = tensord_op_block(OP(self));
    if (!block || !result->tensor->data)
        return Py_BuildValue("Ni", join_pieces(result), 0);
    Py_ssize_t offset = (char *)result->tensor->data - (char *)tensord_block_data(block);
    return Py_BuildValue("Nn", wrap_block(tensord_block_ref(block), result->mapped_count > 0),
                         offset);
}

PyObject *op_parts(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *entries = result_of(self) ? PyDict_New() : NULL;
    tensord_block *block = tensord_op_block(OP(self));
    uintptr_t base = block ? (uintptr_t)tensord_block_data(block) : 0;
    const struct tensord_tensor *part;
    for (size_t i = 0; entries && (part = tensord_op_part(OP(self), i)); i++)
        add_entry(&entries, part, part->data ? (uintptr_t)part->data - base : 0);
    return entries;
}

PyObject *op_block(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!result_of(self))
        return NULL;
    tensord_block *block = tensord_op_block(OP(self));
    return block ? wrap_block(tensord_block_ref(block), false)
                 : PyByteArray_FromStringAndSize(NULL, 0);
}
