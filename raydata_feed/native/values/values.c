/* The loops between columns and Python's own values. They make and read Python objects, so they hold the GIL. */
#include "module.h"

#include <stdbool.h>
#include <string.h>

/* make_dicts(columns, count) -> a dict for each row of a dict of lists. */
static PyObject *make_dicts(PyObject *self, PyObject *args) {
    PyObject *columns, *name, *column;
    Py_ssize_t count, place = 0, width = 0;
    if (!PyArg_ParseTuple(args, "O!n", &PyDict_Type, &columns, &count)) return NULL;
    /* Each row starts as a copy of this one, so that it never has to grow. */
    PyObject *blank = PyDict_New(), *names = PyDict_Keys(columns), *lists = PyDict_Values(columns), *rows = NULL;
    PyObject **keys = PyMem_Calloc(2 * PyDict_Size(columns) + 1, sizeof *keys);
    bool sound = blank && names && lists && (keys || PyErr_NoMemory());
    for (; sound && place < PyList_Size(names); place++, width++) {
        name = keys[2 * place] = PyList_GetItem(names, place);
        column = keys[2 * place + 1] = PyList_GetItem(lists, place);
        if (!PyList_Check(column) || PyList_Size(column) != count)
            sound = PyErr_Format(PyExc_ValueError, "column %R is not a list of %zd values", name, count);
        else sound = PyDict_SetItem(blank, name, Py_None) == 0;
    }
    if (sound) rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < count; i++) {
        PyObject *row = PyDict_Copy(blank);
        sound = row && PyList_Append(rows, row) == 0;
        for (place = 0; sound && place < width; place++) {
            PyObject *value = PyList_GetItem(keys[2 * place + 1], i);
            sound = value && PyDict_SetItem(row, keys[2 * place], value) == 0;
        }
        Py_XDECREF(row);
        if (!sound) Py_CLEAR(rows);
    }
    PyMem_Free(keys);
    Py_XDECREF(blank);
    Py_XDECREF(names);
    Py_XDECREF(lists);
    return rows;
}

enum { SHORT_TEXT = 16, RECENT = 64 };

/* make_strings(data, offsets) -> a str for each run of UTF-8. Short ones, such as a chat's roles, are shared. */
static PyObject *make_strings(PyObject *self, PyObject *args) {
    Py_buffer data, bounds;
    if (!PyArg_ParseTuple(args, "y*y*", &data, &bounds)) return NULL;
    const int64_t *offsets = bounds.buf;
    Py_ssize_t count = bounds.len / 8 - 1;
    struct { const char *text; int64_t size; PyObject *made; } recent[RECENT] = {0}, *slot;
    PyObject *list = count < 0 ? PyErr_Format(PyExc_ValueError, "there are no offsets") : PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        int64_t start = offsets[i], stop = offsets[i + 1];
        PyObject *made;
        if (start < 0 || start > stop || stop > data.len) {
            made = PyErr_Format(PyExc_ValueError, "a run lies outside its buffer");
        } else {
            const char *text = (const char *)data.buf + start;
            int64_t size = stop - start;
            bool is_short = size && size <= SHORT_TEXT;
            slot = is_short ? recent + (size_t)(size * 7 + text[0] * 3 + text[size - 1]) % RECENT : NULL;
            if (slot && slot->size == size && !memcmp(slot->text, text, size)) made = Py_NewRef(slot->made);
            else made = PyUnicode_DecodeUTF8(text, size, NULL);
            if (slot) slot->text = text, slot->size = size, slot->made = made;
        }
        if (!made || PyList_SetItem(list, i, made) < 0) Py_CLEAR(list);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&bounds);
    return list;
}

/* pack_strings(values, offsets, allocate) -> the UTF-8 of a tuple of str, side by side. It fills `offsets`. */
static PyObject *pack_strings(PyObject *self, PyObject *args) {
    PyObject *values, *allocate;
    Py_buffer bounds;
    if (!PyArg_ParseTuple(args, "O!w*O", &PyTuple_Type, &values, &bounds, &allocate)) return NULL;
    Py_ssize_t count = PyTuple_Size(values), size = 0;
    int64_t *offsets = bounds.buf, total = 0;
    PyObject *owners = PyList_New(0);
    bool sound = owners && (bounds.len == 8 * (count + 1) || PyErr_Format(PyExc_ValueError, "offsets do not fit"));
    for (Py_ssize_t i = 0; sound && i < count; i++, total += size)
        sound = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(values, i), &size);
    char *out = sound ? new_buffer(allocate, owners, total) : NULL;
    if (out) offsets[0] = total = 0;
    for (Py_ssize_t i = 0; out && i < count; i++) {
        const char *text = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(values, i), &size); /* which the str has kept */
        memcpy(out + total, text, size);
        offsets[i + 1] = total += size;
    }
    PyObject *result = out ? Py_NewRef(PyList_GetItem(owners, 0)) : NULL;
    Py_XDECREF(owners);
    PyBuffer_Release(&bounds);
    return result;
}

/* pack_numbers(values, floats, out) -> whether all are plain floats, or plain ints that int64 holds. */
static PyObject *pack_numbers(PyObject *self, PyObject *args) {
    PyObject *values;
    Py_buffer out;
    int floats, overflow = 0;
    if (!PyArg_ParseTuple(args, "O!pw*", &PyList_Type, &values, &floats, &out)) return NULL;
    Py_ssize_t count = PyList_Size(values), done = 0;
    for (; out.len == 8 * count && !overflow && done < count; done++) {
        PyObject *value = PyList_GetItem(values, done);
        if (floats && PyFloat_CheckExact(value)) ((double *)out.buf)[done] = PyFloat_AsDouble(value);
        else if (!floats && PyLong_CheckExact(value))
            ((int64_t *)out.buf)[done] = PyLong_AsLongLongAndOverflow(value, &overflow);
        else break;
    }
    PyBuffer_Release(&out);
    return PyBool_FromLong(done == count && !overflow);
}

PyMethodDef values_methods[] = {
    {"make_dicts", make_dicts, METH_VARARGS, NULL},
    {"make_strings", make_strings, METH_VARARGS, NULL},
    {"pack_strings", pack_strings, METH_VARARGS, NULL},
    {"pack_numbers", pack_numbers, METH_VARARGS, NULL},
    {0},
};
