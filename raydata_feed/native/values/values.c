/* The loops between columns and Python's own values. They make and read Python objects, so they hold the GIL. */
#include "module.h"

#include <stdbool.h>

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

PyMethodDef values_methods[] = {{"make_dicts", make_dicts, METH_VARARGS, NULL}, {0}};
