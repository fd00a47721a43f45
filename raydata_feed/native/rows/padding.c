/* Padding of ragged rows. */
#include "module.h"

#include "copying.h"

/* pad_runs(data, starts, stops, blank, out): row i of `out` is data[starts[i]:stops[i]], then the rest of `blank`. */
static PyObject *pad_runs(PyObject *self, PyObject *args) {
    Py_buffer data, starts, stops, blank, out;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*", &data, &starts, &stops, &blank, &out)) return NULL;
    const int64_t *from = starts.buf, *to = stops.buf;
    Py_ssize_t count = starts.len / 8, width = blank.len;
    int sound = stops.len == starts.len && (!width || count <= out.len / width);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; sound && width && i < count; i++) {
        sound = 0 <= from[i] && from[i] <= to[i] && to[i] <= data.len && to[i] - from[i] <= width;
        if (!sound) break;
        char *row = (char *)out.buf + i * width;
        Py_ssize_t size = to[i] - from[i];
        const char *start = (const char *)data.buf + from[i], *rest = (const char *)blank.buf + size;
        copy_past_cache(row, start, size, start + size);
        copy_past_cache(row + size, rest, width - size, rest);
    }
    settle_lines();
    Py_END_ALLOW_THREADS
    Py_buffer *views[] = {&data, &starts, &stops, &blank, &out};
    for (int i = 0; i < 5; i++) PyBuffer_Release(views[i]);
    if (!sound) return PyErr_Format(PyExc_ValueError, "a run lies outside its buffer");
    Py_RETURN_NONE;
}

PyMethodDef padding_methods[] = {{"pad_runs", pad_runs, METH_VARARGS, NULL}, {0}};
