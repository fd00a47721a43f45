/* Takes row dicts one at a time, and keeps their values by column. columns/collecting.py makes Arrow of them. */
#include "module.h"

#include <stdbool.h>
#include <string.h>

/* The leading members of an ndarray, which numpy's ABI fixes. The buffer protocol would cost more than the copy. */
typedef struct {
    PyObject_HEAD
    char *data;
    int rank;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

enum { C_CONTIGUOUS = 1, MOST_RESERVED = 32 << 20 };

/* A bytearray with room to spare. */
typedef struct {
    PyObject *owner;
    Py_ssize_t size;
} Bytes;

/* While its values are arrays of one dtype and rank, they are copied side by side. Later ones go into `rest`. */
typedef struct {
    PyObject *name, *dtype, *rest;
    Py_ssize_t arrays, rank, width;
    Bytes items, shapes;
} Column;

typedef struct {
    PyObject_HEAD
    PyObject *ndarray, *widths, *sizes, *keep;
    Column *columns;
    Py_ssize_t count, expected_rows;
} Collector;

/* The first append makes room for `times` of its size, within a limit. */
static bool append(Bytes *bytes, const void *from, Py_ssize_t size, Py_ssize_t times) {
    Py_ssize_t end = bytes->size + size;
    if (end > PyByteArray_Size(bytes->owner)) {
        Py_ssize_t spare = bytes->size ? bytes->size : size * Py_MAX(Py_MIN(times, MOST_RESERVED / size) - 1, 0);
        if (PyByteArray_Resize(bytes->owner, end + spare) < 0) return false;
    }
    if (size) memcpy(PyByteArray_AsString(bytes->owner) + bytes->size, from, size);
    bytes->size = end;
    return true;
}

static bool joins_arrays(const Collector *self, Column *column, const Array *array) {
    if (!(array->flags & C_CONTIGUOUS) || PyList_Size(column->rest)) return false;
    if (!column->dtype) {
        PyObject *width = PyDict_GetItem(self->widths, array->dtype);
        if (!width) return false;
        column->dtype = Py_NewRef(array->dtype), column->rank = array->rank, column->width = PyLong_AsSsize_t(width);
    }
    return array->dtype == column->dtype && array->rank == column->rank && column->width > 0;
}

/* Returns the value's size, or -1. */
static Py_ssize_t put(const Collector *self, Column *column, PyObject *value) {
    PyObject *type = (PyObject *)Py_TYPE(value), *fixed;
    Py_ssize_t size = 0;
    if (type == self->ndarray && joins_arrays(self, column, (Array *)value)) {
        const Array *array = (Array *)value;
        size = column->width;
        for (int axis = 0; axis < array->rank; axis++) size *= array->shape[axis];
        column->arrays++;
        bool room = append(&column->items, array->data, size, self->expected_rows) &&
                    append(&column->shapes, array->shape, array->rank * sizeof *array->shape, self->expected_rows);
        return room ? size : -1;
    }
    if (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) {
        size = PyObject_Size(value);
    } else if ((fixed = PyDict_GetItem(self->sizes, type))) {
        size = PyLong_AsSsize_t(fixed);
    } else if (self->keep != Py_None) {
        PyObject *kept = PyObject_CallFunctionObjArgs(self->keep, value, NULL);
        if (!kept || !PyArg_Parse(kept, "(On)", &value, &size) || PyList_Append(column->rest, value) < 0) size = -1;
        Py_XDECREF(kept);
        return size;
    }
    return PyList_Append(column->rest, value) < 0 ? -1 : size;
}

/* add(row) -> its size; or None, with nothing added, unless it is a plain dict with the columns' names for keys. */
static PyObject *add(PyObject *object, PyObject *row) {
    Collector *self = (Collector *)object;
    PyObject *few[16], **values = few;
    Py_ssize_t found = 0, total = 0;
    if (!PyDict_CheckExact(row) || PyDict_Size(row) != self->count) Py_RETURN_NONE;
    if (self->count > 16 && !(values = PyMem_Calloc(self->count, sizeof *values))) return PyErr_NoMemory();
    while (found < self->count && (values[found] = PyDict_GetItemWithError(row, self->columns[found].name)))
        Py_INCREF(values[found++]);
    for (Py_ssize_t i = 0; i < found; i++) {
        if (found == self->count && total >= 0) {
            Py_ssize_t size = put(self, self->columns + i, values[i]);
            total = size < 0 || size > PY_SSIZE_T_MAX - total ? -1 : total + size;
        }
        Py_DECREF(values[i]);
    }
    if (values != few) PyMem_Free(values);
    if (PyErr_Occurred()) return NULL;
    if (total < 0) return PyErr_Format(PyExc_ValueError, "a value's size is negative or too large");
    return found < self->count ? Py_NewRef(Py_None) : PyLong_FromSsize_t(total);
}

/* columns() -> (arrays, dtype, rank, items, shapes, rest) for each. Call it once, after the last row. */
static PyObject *columns(PyObject *object, PyObject *unused) {
    Collector *self = (Collector *)object;
    PyObject *list = PyList_New(self->count);
    for (Py_ssize_t i = 0; list && i < self->count; i++) {
        Column *column = self->columns + i;
        PyObject *items = column->items.owner, *shapes = column->shapes.owner, *made = NULL;
        if (PyByteArray_Resize(items, column->items.size) == 0 && PyByteArray_Resize(shapes, column->shapes.size) == 0)
            made = Py_BuildValue("nOnOOO", column->arrays, column->dtype ? column->dtype : Py_None, column->rank, items,
                                 shapes, column->rest);
        if (!made || PyList_SetItem(list, i, made) < 0) Py_CLEAR(list);
    }
    return list;
}

static void destroy(PyObject *object) {
    Collector *self = (Collector *)object;
    PyTypeObject *type = Py_TYPE(object);
    for (Column *column = self->columns; column < self->columns + self->count; column++) {
        PyObject *held[] = {column->name, column->dtype, column->rest, column->items.owner, column->shapes.owner};
        for (int i = 0; i < 5; i++) Py_XDECREF(held[i]);
    }
    PyObject *held[] = {self->ndarray, self->widths, self->sizes, self->keep};
    for (int i = 0; i < 4; i++) Py_XDECREF(held[i]);
    PyMem_Free(self->columns);
    PyObject_Free(object);
    Py_DECREF(type);
}

/* Collector(names, ndarray, widths, sizes, keep, expected_rows) */
static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *names, *ndarray, *widths, *sizes, *keep;
    Py_ssize_t expected_rows;
    if (!PyArg_ParseTuple(args, "O!OO!O!On", &PyTuple_Type, &names, &ndarray, &PyDict_Type, &widths, &PyDict_Type,
                          &sizes, &keep, &expected_rows))
        return NULL;
    Collector *self = (Collector *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->ndarray = Py_NewRef(ndarray), self->widths = Py_NewRef(widths);
    self->sizes = Py_NewRef(sizes), self->keep = Py_NewRef(keep), self->expected_rows = expected_rows;
    bool room = (self->columns = PyMem_Calloc(PyTuple_Size(names) + 1, sizeof(Column))) || PyErr_NoMemory();
    while (room && self->count < PyTuple_Size(names)) {
        Column *column = self->columns + self->count;
        column->name = Py_NewRef(PyTuple_GetItem(names, self->count++));
        room = (column->rest = PyList_New(0)) && (column->items.owner = PyByteArray_FromStringAndSize(NULL, 0)) &&
               (column->shapes.owner = PyByteArray_FromStringAndSize(NULL, 0));
    }
    if (!room) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyMethodDef methods[] = {{"add", add, METH_O, NULL}, {"columns", columns, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
PyType_Spec collector_spec = {"raydata_feed._native.Collector", sizeof(Collector), 0, Py_TPFLAGS_DEFAULT, slots};
