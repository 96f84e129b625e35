/* Named arguments. PyArg_ParseTupleAndKeywords would build a dict for every call, which costs more
 * than the rest of a small publish's Python. */
#include "client/python/native/native.h"

/* The search starts after the last match, since callers name arguments in the table's order. */
static const struct parameter *find_parameter(PyObject *name, const struct parameter *parameters,
                                              size_t count, size_t *next)
{
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    for (size_t tried = 0; text && tried < count; tried++) {
        const struct parameter *parameter = &parameters[*next];
        *next = *next + 1 < count ? *next + 1 : 0;
        if (parameter->name[0] == text[0] && strcmp(parameter->name, text) == 0)
            return parameter;
    }
    PyErr_Format(PyExc_TypeError, "there is no argument %R", name);
    return NULL;
}

bool parse_named(PyObject *const *values, Py_ssize_t unnamed, PyObject *names,
                 const struct parameter *parameters, size_t count)
{
    if (unnamed) {
        PyErr_SetString(PyExc_TypeError, "every argument needs its name");
        return false;
    }
    Py_ssize_t given = names ? PyTuple_Size(names) : 0;
    size_t next = 0;
    for (Py_ssize_t i = 0; i < given; i++) {
        const struct parameter *parameter =
            find_parameter(PyTuple_GetItem(names, i), parameters, count, &next);
        if (!parameter || !parameter->parse(parameter, values[i]))
            return false;
    }
    return true;
}

bool as_object(const struct parameter *parameter, PyObject *value)
{
    if (value != Py_None)
        *(PyObject **)parameter->target = value;
    return true;
}

bool as_text(const struct parameter *parameter, PyObject *value)
{
    if (value == Py_None)
        return true;
    if (!PyUnicode_Check(value)) {
        PyErr_Format(PyExc_TypeError, "`%s` must be a string, not %R", parameter->name,
                     Py_TYPE(value));
        return false;
    }
    Py_ssize_t size;
    const char *text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text)
        return false;
    *(const char **)parameter->target = text;
    return strlen(text) == (size_t)size ||
           raise_invalid("`%s` cannot hold a null character", parameter->name);
}

bool as_path(const struct parameter *parameter, PyObject *value)
{
    return PyArg_Parse(value, "y", parameter->target);
}

bool as_bytes(const struct parameter *parameter, PyObject *value)
{
    return value == Py_None || PyArg_Parse(value, "s#", parameter->target, parameter->size);
}

bool as_flag(const struct parameter *parameter, PyObject *value)
{
    int truth = PyObject_IsTrue(value);
    if (truth > 0)
        *(uint64_t *)parameter->target |= parameter->flag;
    return truth >= 0;
}

static bool is_word(PyObject *value, const char *word)
{
    return PyUnicode_Check(value) && PyUnicode_CompareWithASCIIString(value, word) == 0;
}

bool as_priority(const struct parameter *parameter, PyObject *value)
{
    if (is_word(value, "normal"))
        return true;
    *(uint64_t *)parameter->target |= TENSORD_LOW_PRIORITY;
    return is_word(value, "low") ||
           raise_invalid("`priority` is \"normal\" or \"low\", not %R", value);
}

static bool parse_integer(const struct parameter *parameter, PyObject *value, int64_t least,
                          int64_t most, int64_t *number)
{
    int overflow;
    *number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (*number == -1 && PyErr_Occurred())
        return false;
    return (!overflow && *number >= least && *number <= most) ||
           raise_invalid("`%s` cannot be %S", parameter->name, value);
}

bool as_int64(const struct parameter *parameter, PyObject *value)
{
    return parse_integer(parameter, value, INT64_MIN, INT64_MAX, parameter->target);
}

bool as_uint32(const struct parameter *parameter, PyObject *value)
{
    int64_t number;
    if (!parse_integer(parameter, value, (int64_t)parameter->least, UINT32_MAX, &number))
        return false;
    *(uint32_t *)parameter->target = number;
    return true;
}

bool as_uint64(const struct parameter *parameter, PyObject *value)
{
    return parse_integer(parameter, value, 0, INT64_MAX, parameter->target);
}

bool as_duration(const struct parameter *parameter, PyObject *value)
{
    if (value == Py_None)
        return true;
    double seconds = PyFloat_AsDouble(value);
    if (seconds < 0 && PyErr_Occurred())
        return false;
    if (!(seconds >= 0))
        return raise_invalid("a duration cannot be %S seconds", value);
    /* Never 0, which the library takes for its default. */
    int64_t nanoseconds = (int64_t)MIN(seconds * (double)SECOND, (double)DURATION_MAX);
    *(int64_t *)parameter->target = MAX(nanoseconds, 1);
    return true;
}

bool as_site(const struct parameter *parameter, PyObject *value)
{
    struct tensord_site *site = parameter->target;
    if (!PyTuple_CheckExact(value) || PyTuple_Size(value) != 2)
        return PyArg_Parse(value, "(IL);`site` comes from Archive.site", &site->table,
                           &site->handle);
    site->table = PyLong_AsUnsignedLongMask(PyTuple_GetItem(value, 0));
    site->handle = PyErr_Occurred() ? 0 : PyLong_AsLongLong(PyTuple_GetItem(value, 1));
    return !PyErr_Occurred();
}
